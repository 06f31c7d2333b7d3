"""The description of one ragged batch, and its division into tiles of queries."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Int32

from pallas_kernels.padding import cdiv

FEW_TOKENS = 8


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class RaggedBatch:
    """Which sequence each token of a flat run belongs to, and where its keys and values live.

    Sequence s has `cached[s]` tokens in its pages, and `new[s]`, at most `max_new`, in the rows from
    `starts[s]` on. An unused sequence has no new tokens. Unused table entries may name any page.

    When `max_new` is at most FEW_TOKENS, no sequence may read what another writes in the same step.
    `shares_pages` is a hint that neighbouring sequences have long prefixes in the same pages.
    """

    page_table: Int32[Array, "sequences pages"]
    starts: Int32[Array, " sequences"]
    cached: Int32[Array, " sequences"]
    new: Int32[Array, " sequences"]
    max_new: int = dataclasses.field(metadata={"static": True})
    shares_pages: bool = dataclasses.field(default=False, metadata={"static": True})


class Rows(NamedTuple):
    sequence: Int32[Array, " tokens"]
    position: Int32[Array, " tokens"]
    used: Bool[Array, " tokens"]


def locate_rows(batch: RaggedBatch, tokens: int) -> Rows:
    sequence, offset, used = _find_runs(batch.starts, batch.new, tokens)
    return Rows(sequence, jnp.where(used, batch.cached[sequence] + offset, 0), used)


class Tiles(NamedTuple):
    """Runs of consecutive queries, each within one sequence. Spare tiles come last, with no queries."""

    sequence: Int32[Array, " tiles"]
    row: Int32[Array, " tiles"]
    position: Int32[Array, " tiles"]
    queries: Int32[Array, " tiles"]


def most_tiles(batch: RaggedBatch, tokens: int, tile_size: int) -> int:
    sequences = min(batch.new.shape[0], tokens)
    return min(sequences * cdiv(batch.max_new, tile_size), sequences + (tokens - sequences) // tile_size)


def plan_tiles(batch: RaggedBatch, tiles: int, tile_size: int) -> Tiles:
    counts = cdiv(batch.new, tile_size)
    sequence, index, used = _find_runs(jnp.cumsum(counts) - counts, counts, tiles)
    offset = index * tile_size
    queries = jnp.minimum(batch.new[sequence] - offset, tile_size)
    fields = (sequence, batch.starts[sequence] + offset, batch.cached[sequence] + offset, queries)
    return Tiles(*(jnp.where(used, field, 0) for field in fields))


def _find_runs(
    starts: Int32[Array, " runs"], lengths: Int32[Array, " runs"], size: int
) -> tuple[Int32[Array, " size"], Int32[Array, " size"], Bool[Array, " size"]]:
    """For each index below `size`: the run that covers it, its offset there, and whether any does."""
    index = jnp.arange(size, dtype=jnp.int32)
    offsets = index[:, None] - starts
    runs = jnp.arange(starts.shape[0], dtype=jnp.int32)
    run = jnp.where((offsets >= 0) & (offsets < lengths), runs, -1).max(1)
    return jnp.maximum(run, 0), index - starts[run], run >= 0
