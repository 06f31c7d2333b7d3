"""Logit bias, `min_tokens` and the three penalties, from tables that stay on the device."""

import itertools
from collections import Counter
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float32, Int32

from jaxllm.engine.execution.acceptance import drafts_above
from jaxllm.engine.request import GenerationRequest


class History(NamedTuple):
    """A row over the vocabulary for each request that needs one."""

    bias: Float32[Array, "*slots vocab"]
    stops: Bool[Array, "*slots vocab"]
    in_prompt: Bool[Array, "*slots vocab"]
    counts: Int32[Array, "*slots vocab"]  # Of the tokens drawn so far.


def empty_history(*shape: int, zeros: Any = np.zeros) -> History:
    return History(*(zeros(shape, dtype) for dtype in (np.float32, np.bool_, np.bool_, np.int32)))


def entries_of(request: GenerationRequest, slot: int) -> Float32[np.ndarray, "entries 4"]:
    """The slot, table, token and value of what matters. A whole row takes too long to send."""
    sampling = request.sampling
    tables: tuple[Mapping[int, float], ...] = (
        sampling.logit_bias or {},
        dict.fromkeys(request.stop_ids if sampling.min_tokens else (), 1),
        dict.fromkeys(request.prompt if sampling.repetition_penalty != 1 else (), 1),
        Counter(request.tokens[len(request.prompt) :]),
    )
    sizes = list(map(len, tables))
    entries = np.full((sum(sizes), 4), slot, np.float32)
    entries[:, 1] = np.arange(len(tables)).repeat(sizes)
    entries[:, 2] = np.fromiter(itertools.chain(*tables), np.float32)
    entries[:, 3] = np.fromiter(itertools.chain(*(table.values() for table in tables)), np.float32)
    return entries


def clear(history: History, slots: Int32[Array, " slots"]) -> History:
    return History(*(table.at[slots].set(jnp.zeros((), table.dtype), mode="drop") for table in history))


def write(history: History, entries: Float32[Array, "entries 4"]) -> History:
    """Slots out of range, and ids that can never be drawn, are left out."""
    slots, tables, tokens = entries[:, :3].T.astype(jnp.int32)

    def written(number: int, table: Array) -> Array:
        rows = jnp.where(tables == number, slots, len(table))
        return table.at[rows, tokens].set(entries[:, 3].astype(table.dtype), mode="drop")

    return History(*itertools.starmap(written, enumerate(history)))


def adjust(
    logits: Float32[Array, "rows vocab"], history: History, draws: dict[str, Array], verifies: bool
) -> Float32[Array, "rows vocab"]:
    """Applies each row's options, in vLLM's order. A row whose slot is out of range is left as it is."""
    rows = History(*(table.at[draws["slot"]].get(mode="fill", fill_value=0) for table in history))
    if verifies:
        above, drafted = drafts_above(draws["draft"])
        index = jnp.arange(len(logits))[:, None], draws["draft"][above]
        rows = rows._replace(counts=rows.counts.at[index].add(drafted.astype(jnp.int32)))
    too_early = draws["position"] < draws["min_length"]
    logits = jnp.where(rows.stops & too_early[:, None], -jnp.inf, logits + rows.bias)
    drawn = rows.counts > 0
    repetition = jnp.where(rows.in_prompt | drawn, draws["repetition_penalty"][:, None], 1.0)
    logits = jnp.where(logits > 0, logits / repetition, logits * repetition)
    return (
        logits
        - draws["frequency_penalty"][:, None] * rows.counts
        - draws["presence_penalty"][:, None] * drawn
    )


def record(
    history: History,
    slots: Int32[Array, " rows"],
    tokens: Int32[Array, " rows"],
    accepted: Bool[Array, " rows"],
) -> History:
    return history._replace(
        counts=history.counts.at[slots, tokens].add(accepted.astype(jnp.int32), mode="drop")
    )
