"""Which drafts are accepted, worked out on the device so that the next step need not wait for the host.

A sequence has a run of rows. The first draws after a known token, and each other one after a draft.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxllm.engine.limits import MAX_DRAFTS


def drafts_above(
    drafts: Int32[Array, " rows"],
) -> tuple[Int32[np.ndarray, "rows depth"], Bool[Array, "rows depth"]]:
    """Each row and those just above it, and which of them hold a draft of its own sequence."""
    above = np.maximum(np.arange(len(drafts))[:, None] - np.arange(MAX_DRAFTS), 0)
    return above, jnp.cumsum(drafts[above] < 0, axis=1) == 0


def accepted_rows(drafts: Int32[Array, " rows"], tokens: Int32[Array, " rows"]) -> Bool[Array, " rows"]:
    """The rows whose draws count: their own draft, if any, and all those before it equal what was drawn."""
    above, drafted = drafts_above(drafts)
    return (~drafted | (drafts[above] == tokens[above - 1])).all(1)


def outcomes(
    drafts: Int32[Array, " rows"], tokens: Int32[Array, " rows"], accepted: Bool[Array, " rows"]
) -> Int32[Array, "rows 2"]:
    """For each sequence in turn: its newest token, and how many of its drafts were accepted."""
    sequence = jnp.cumsum(drafts < 0) - 1
    own = jax.nn.one_hot(sequence, len(drafts), dtype=bool, axis=0) & accepted
    return jnp.column_stack([tokens[jnp.where(own, jnp.arange(len(drafts)), 0).max(1)], own.sum(1) - 1])
