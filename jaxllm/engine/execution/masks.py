"""The tokens that each row of a draw may take: made on the host, and applied on the device."""

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxllm.engine.constraints import Constraint, allows, fill_masks
from jaxllm.engine.scheduling.plan import Step
from pallas_kernels.padding import cdiv


def make_masks(step: Step, rows: int, vocab: int) -> Int32[np.ndarray, "replicas*rows words"]:
    """The host must know every token before this step's. A row after a draft goes on from that draft."""
    masks = np.full((len(step) * rows, cdiv(vocab, 32)), -1, np.int32)
    wanted: list[tuple[Constraint, int, list[int]]] = []
    for replica, plan in enumerate(step):
        row = replica * rows
        for request in plan.draws:
            drafts = plan.drafts.get(request, [])
            if request.constraint and not request.finished:
                wanted.append((request.constraint, row, drafts))
            row += 1 + len(drafts)
    on_copies = False
    while wanted:
        fill_masks(masks, [(constraint, row) for constraint, row, _ in wanted])
        following = []
        for constraint, row, drafts in wanted:
            if drafts and allows(masks[row], drafts[0]):  # Otherwise the later rows never count.
                ahead = constraint if on_copies else constraint.copy()
                ahead.advance(drafts[0])
                following += [] if ahead.complete else [(ahead, row + 1, drafts[1:])]
        wanted, on_copies = following, True
    return masks


def apply_masks(
    logits: Float32[Array, "rows vocab"], masks: Int32[Array, "rows words"]
) -> Float32[Array, "rows vocab"]:
    bits = masks[:, :, None] >> jnp.arange(32, dtype=jnp.int32) & 1
    return jnp.where(bits.reshape(len(masks), -1)[:, : logits.shape[1]] == 1, logits, -jnp.inf)
