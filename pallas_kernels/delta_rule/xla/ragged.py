"""The delta rule over one ragged batch. Its time follows the sequences and tokens that there really are."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float, Int32

from pallas_kernels.delta_rule.operands import DeltaWeights, Runs, States
from pallas_kernels.delta_rule.xla.chunk import CHUNK, advance

_SHORT_AT_ONCE = 8  # Sequences.

Outputs = Float[Array, "tokens value_heads value_dim"]
Progress = tuple[Int32[Array, " sequences"], States, Outputs]  # With the position that each has reached.


def ragged_delta_rule(
    inputs: Float[Array, "tokens columns"], weights: DeltaWeights, states: States, runs: Runs
) -> tuple[Outputs, States]:
    """In place when `states` is donated. Rows that belong to no sequence give zeros."""
    sizes = weights.sizes
    room = states.inputs.shape[2] - (sizes.taps - 1)
    reached = jnp.where(runs.cached > 0, states.lengths[runs.slots, 0], 0)
    progress = reached, states, jnp.zeros((len(inputs), sizes.value_heads, sizes.value_dim), inputs.dtype)
    # A short run has the last step's accepted drafts, a token, and this step's drafts.
    short = room + min(runs.max_new, 1 + room)
    is_short = runs.cached + runs.new - reached <= short
    run = functools.partial(_in_turns, inputs, weights, runs)
    progress = run(is_short, short, min(_SHORT_AT_ONCE, len(runs.new)), progress)
    if room + runs.max_new > short:
        progress = run(~is_short, min(room + runs.max_new, max(CHUNK, short)), 1, progress)
    return progress[2], progress[1]


def _in_turns(
    inputs: Float[Array, "tokens columns"],
    weights: DeltaWeights,
    runs: Runs,
    chosen: Bool[Array, " sequences"],
    size: int,
    at_once: int,
    progress: Progress,
) -> Progress:
    """Takes the `chosen` sequences to their ends, in turns of `size` tokens for each of `at_once`."""
    history, ends = weights.sizes.taps - 1, runs.cached + runs.new

    def unfinished(progress: Progress) -> Bool[Array, " sequences"]:
        return chosen & (runs.new > 0) & (progress[0] < ends)

    def turn(progress: Progress) -> Progress:
        (reached, states, out), waiting = progress, unfinished(progress)
        (picked,) = jnp.nonzero(waiting, size=at_once)
        real, own = jnp.arange(at_once) < waiting.sum(), jax.tree.map(lambda x: x[picked], runs)
        first, end = reached[picked], ends[picked]

        places = jnp.arange(history + size)
        positions = first[:, None] - history + places
        is_new, exists = positions >= own.cached[:, None], positions < end[:, None]
        rows = own.starts[:, None] + positions - own.cached[:, None]
        window = inputs.at[rows].get(mode="clip")
        if kept := states.inputs.shape[2]:
            stored = states.inputs[own.slots, 0][:, jnp.minimum(places, kept - 1)]
            window = jnp.where(is_new[..., None], window, stored)
        # Another sequence's NaN would survive a product with zero.
        window = jnp.where(exists[..., None], window, 0)
        matrices = jnp.where((first > 0)[:, None, None], states.matrices[own.slots], 0)

        taken = jnp.minimum(end - own.drafts - first, size)
        matrices, results = jax.vmap(functools.partial(advance, weights))(
            matrices, window, positions[:, history:], taken
        )
        later = jnp.take_along_axis(window, (taken[:, None] + jnp.arange(kept))[..., None], 1, mode="clip")
        written = States(matrices, later[:, None].astype(states.inputs.dtype), (first + taken)[:, None])
        return (
            _store(reached, picked, real, first + size),
            jax.tree.map(lambda pool, new: _store(pool, own.slots, real, new), states, written),
            _store(out, rows[:, history:], (real[:, None] & is_new & exists)[:, history:], results),
        )

    return lax.while_loop(lambda progress: unfinished(progress).any(), turn, progress)


def _store(array: Array, indices: Int32[Array, "*shape"], wanted: Bool[Array, "*shape"], new: Array) -> Array:
    return array.at[jnp.where(wanted, indices, len(array))].set(new.astype(array.dtype), mode="drop")
