"""Sorting the tokens' choices into groups of rows, each of one expert, so that no token is dropped."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.padding import cdiv


class Groups(NamedTuple):
    """Groups have the same number of rows. An expert has as many groups as its tokens fill, maybe none.

    A choice is a token's number times `top_k`, plus the place of the expert among the token's.
    """

    used: Int32[Array, "1"]  # How many groups are in use. They come first.
    experts: Int32[Array, " groups"]
    choices: Int32[Array, "groups rows"]  # -1 where a row is empty.

    @property
    def rows(self) -> int:
        return self.choices.shape[1]


def most_groups(choices: int, experts: int, rows: int) -> int:
    return min(choices, experts + (choices - experts) // rows) if choices > experts else choices


def sort_choices(
    chosen: Int32[Array, "tokens top_k"], experts: int, rows: int
) -> tuple[Groups, Int32[Array, "tokens top_k"]]:
    """Also each choice's place among all the rows: past their end, if its expert is not in the stack."""
    size, own = most_groups(chosen.size, experts, rows), (chosen >= 0) & (chosen < experts)
    takes = (chosen[:, :, None] == jnp.arange(experts)).any(1).astype(jnp.int32)
    so_far = takes.cumsum(0, dtype=jnp.int32)
    ends = (sizes := cdiv(so_far[-1], rows)).cumsum(dtype=jnp.int32)
    places = jnp.take_along_axis((ends - sizes) * rows + so_far - 1, chosen, axis=1, mode="clip")
    places = jnp.where(own, places, size * rows)
    numbers = jnp.arange(chosen.size, dtype=jnp.int32)
    choices = jnp.full(size * rows, -1, jnp.int32).at[places.ravel()].set(numbers, mode="drop")
    owners = (jnp.arange(size)[:, None] >= ends[:-1]).sum(1, dtype=jnp.int32)
    return Groups(ends[-1:], owners, choices.reshape(size, rows)), places


def gather_tokens(
    x: Float[Array, "tokens hidden"], groups: Groups, top_k: int
) -> Float[Array, "groups rows hidden"]:
    """Empty rows hold zeros."""
    # With a copy for each choice, which XLA never writes out, the gradient is a sum in a fixed order.
    return take_rows(jnp.repeat(x, top_k, axis=0), groups.choices)


def take_rows(
    rows: Float[Array, "rows width"], places: Int32[Array, "*shape"]
) -> Float[Array, "*shape width"]:
    """A place outside gives zeros. No row may be taken twice."""
    return rows.at[places].get(mode="fill", fill_value=0, wrap_negative_indices=False, unique_indices=True)


def weighted_sum(
    results: Float[Array, "tokens top_k hidden"], weights: Float32[Array, "tokens top_k"]
) -> Float32[Array, "tokens hidden"]:
    """In the order of a token's choices. A result whose weight is 0 may be anything."""
    # A finite result stays, since it is its weight's gradient.
    results = jnp.where((weights[..., None] == 0) & ~jnp.isfinite(results), 0, results)
    terms = jnp.unstack(results * weights[..., None], axis=1)
    return sum(terms[1:], terms[0])
