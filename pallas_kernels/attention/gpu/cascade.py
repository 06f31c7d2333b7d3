"""Cascade attention: finding the decoding sequences that can read their common pages together."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from pallas_kernels.attention.batch import RaggedBatch


def group_by_prefix(
    batch: RaggedBatch, page_size: int, multiple: int
) -> tuple[RaggedBatch, Int32[Array, " sequences"]]:
    """Groups neighbours whose tables start alike. Returns the groups, and the keys each sequence shares.

    A group is described as one sequence, in its first member's place: `cached` is the keys in common, a
    multiple of `multiple`, and `new` the members, whose rows are consecutive.
    """
    table, count = batch.page_table, len(batch.new)
    columns = jnp.arange(table.shape[1], dtype=jnp.int32)
    alike = jnp.where(table[1:] == table[:-1], table.shape[1], columns).min(1) * page_size
    common = jnp.minimum(alike, jnp.minimum(batch.cached[1:], batch.cached[:-1])) // multiple * multiple
    adjacent = (batch.new[1:] == 1) & (batch.new[:-1] == 1) & (batch.starts[1:] == batch.starts[:-1] + 1)
    links = jnp.pad(jnp.where(adjacent, common, 0), (2, 1))
    before, link, after = links[:-2], links[1:-1], links[2:]  # `link` joins a sequence to the one before.
    # A short link, such as a system prompt, would cut a whole group's prefix down to its own length.
    joined = 2 * link > jnp.maximum(before, after)

    group = jnp.cumsum(~joined) - 1
    members = jax.ops.segment_sum(jnp.ones_like(group), group, count)[group]
    shortest = jax.ops.segment_min(jnp.where(joined, link, jnp.iinfo(jnp.int32).max), group, count)[group]
    shared = jnp.where(members > 1, shortest, 0)
    new = jnp.where(~joined & (members > 1), members, 0)
    return dataclasses.replace(batch, cached=shared, new=new, max_new=count), shared
