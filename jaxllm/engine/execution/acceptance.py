"""Which of a step's draws stand, worked out on the device so that the next step need not wait for the host.

A sequence has a run of rows. The first follows a known token, and each other one a guess.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Int32

from jaxllm.engine.limits import MAX_DRAFTS


def guesses_above(
    guesses: Int32[Array, " rows"],
) -> tuple[Int32[np.ndarray, "rows depth"], Bool[Array, "rows depth"]]:
    """Each row and those just above it, and which of them hold a guess of its own sequence."""
    above = np.maximum(np.arange(len(guesses))[:, None] - np.arange(MAX_DRAFTS), 0)
    return above, jnp.cumsum(guesses[above] < 0, axis=1) == 0


def standing(guesses: Int32[Array, " rows"], tokens: Int32[Array, " rows"]) -> Bool[Array, " rows"]:
    """The tokens that were not drawn after a wrong guess."""
    above, guessed = guesses_above(guesses)
    return (~guessed | (guesses[above] == tokens[above - 1])).all(1)


def outcomes(
    guesses: Int32[Array, " rows"], tokens: Int32[Array, " rows"], stands: Bool[Array, " rows"]
) -> Int32[Array, "rows 2"]:
    """For each sequence in turn: its newest token, and how many of its guesses were right."""
    sequence = jnp.cumsum(guesses < 0) - 1
    own = jax.nn.one_hot(sequence, len(guesses), dtype=bool, axis=0) & stands
    return jnp.column_stack([tokens[jnp.where(own, jnp.arange(len(guesses)), 0).max(1)], own.sum(1) - 1])
