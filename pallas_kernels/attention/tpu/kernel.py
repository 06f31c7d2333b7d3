"""Ragged paged attention on a TPU, in Pallas.

A step of the grid takes one tile of a sequence's new tokens, with all its heads, and runs an online
softmax over the blocks of keys that the tile sees. A page arrives in one DMA, into one of two slots:
while a block is multiplied the next is on its way, be it this tile's or the next tile's first.
XLA gathers the queries into tiles, so that the kernel slices nothing that is not aligned.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels.attention.batch import RaggedBatch, Tiles, locate_rows, plan_tiles
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.scoring import Scoring, Sinks
from pallas_kernels.attention.tpu.softmax import Softmax, Span
from pallas_kernels.attention.tpu.tiling import SHORT_ROWS, Tiling, divide_batch, query_width
from pallas_kernels.backend import LANES, SUBLANES
from pallas_kernels.padding import cdiv, pad_to, round_up
from pallas_kernels.tpu import SMEM_BUDGET, Ref, compiler_params

Index = Int32[Array, ""]


@functools.partial(jax.jit, static_argnames="scoring")
def paged_attention(
    q: BFloat16[Array, "tokens heads dim"],
    pages: KVPages,
    batch: RaggedBatch,
    sinks: Sinks | None,
    scoring: Scoring,
) -> BFloat16[Array, "tokens heads dim"]:
    tokens, heads, dim = q.shape
    kv_heads, width = pages.entries.shape[1], query_width(pages)
    group = heads // kv_heads
    value_lane = pages.entries.shape[-1] // 2 % width  # Not 0 where a value shares its key's register.
    result = jnp.zeros_like(q)
    for part, t, count in divide_batch(tokens, heads, pages, batch):
        tiles = plan_tiles(part, count, t.queries)
        tiled = q.at[tiles.row[:, None] + jnp.arange(t.queries)].get(mode="clip")
        tiled = tiled.reshape(count, t.queries, kv_heads, -1).swapaxes(1, 2).reshape(count, kv_heads, -1, dim)
        tiled = pad_to(tiled, t.rows, width)
        out = _attend_tiles(tiled, pages, batch.page_table, tiles, sinks, scoring, t, group)
        out = out[:, :, : t.queries * group, value_lane : value_lane + dim]
        out = out.reshape(count, kv_heads, t.queries, -1).swapaxes(1, 2).reshape(-1, heads, dim)

        # Each sequence has whole tiles in `out`, after those of the sequences before it.
        rows, padded_new = locate_rows(part, tokens), cdiv(part.new, t.queries) * t.queries
        source = (jnp.cumsum(padded_new) - padded_new - part.cached)[rows.sequence] + rows.position
        result = jnp.where(rows.used[:, None, None], out.at[source].get(mode="clip"), result)
    return result


class _Scratch(NamedTuple):
    slots: KVPages
    arrivals: KVPages  # A semaphore for each slot.
    next_slot: Ref
    softmax: Softmax


def _attend_tiles(
    q: BFloat16[Array, "tiles kv_heads rows width"],
    pages: KVPages,
    page_table: Int32[Array, "sequences pages"],
    tiles: Tiles,
    sinks: Sinks | None,
    scoring: Scoring,
    t: Tiling,
    group: int,
) -> BFloat16[Array, "tiles kv_heads rows width"]:
    count, kv_heads, _, _ = q.shape
    page_size = pages.entries.shape[3]
    block_keys = t.pages * page_size

    def kernel(
        tiles: Tiles,
        table: Ref,
        next_table: Ref,
        q_ref: Ref,
        pool: KVPages,
        sinks_ref: Ref,
        out_ref: Ref,
        scratch: _Scratch,
    ) -> None:
        def keys_of(tile: Index) -> Span:
            position = tiles.position[tile]
            return Span(jnp.int32(scoring.first_key(position)), position + tiles.queries[tile])

        def for_each_copy(act: Callable, table: Ref, span: Span, block: Index, slot: Index) -> None:
            first = jnp.maximum(block * t.pages, lax.div(span.first, page_size))
            last = jnp.minimum((block + 1) * t.pages, lax.div(span.end + page_size - 1, page_size))

            @pl.loop(first, last)
            def _(index: Index) -> None:
                page = table[lax.div(index, LANES), lax.rem(index, LANES)]

                def copy(source: Ref, slots: Ref, arrivals: Ref) -> None:
                    target = slots.at[slot, index - block * t.pages]
                    act(pltpu.make_async_copy(source.at[page], target, arrivals.at[slot]))

                jax.tree.map(copy, pool, scratch.slots, scratch.arrivals)

        fetch = functools.partial(for_each_copy, lambda copy: copy.start())
        wait = functools.partial(for_each_copy, lambda copy: copy.wait())

        tile = pl.program_id(0)
        span, next_span = keys_of(tile), keys_of(tile + 1)
        first, last = lax.div(span.first, block_keys), lax.div(span.end + block_keys - 1, block_keys)

        @pl.when(tile == 0)
        def _() -> None:
            scratch.next_slot[0] = 0
            fetch(table, span, first, jnp.int32(0))

        scratch.softmax.reset()
        if sinks is not None:
            scratch.softmax.start_with_sinks(sinks_ref, group)
        row = lax.broadcasted_iota(jnp.int32, (t.rows, block_keys), 0)
        positions = tiles.position[tile] + lax.div(row, group)

        @pl.loop(first, last)
        def _(block: Index) -> None:
            slot = scratch.next_slot[0]
            scratch.next_slot[0] = 1 - slot
            lax.cond(
                block + 1 < last,
                lambda: fetch(table, span, block + 1, 1 - slot),
                # After the last tile comes a spare one, which has no pages.
                lambda: fetch(next_table, next_span, lax.div(next_span.first, block_keys), 1 - slot),
            )
            wait(table, span, block, slot)
            arrived = jax.tree.map(lambda slots: slots.at[slot], scratch.slots)

            # One head of a short tile is too little work to hide the matrix unit's latency.
            @pl.loop(0, kv_heads, unroll=t.rows <= SHORT_ROWS)
            def _(head: Index) -> None:
                scratch.softmax.add(head, q_ref[head], positions, arrived, block * block_keys, span, scoring)

        scratch.softmax.finish(out_ref)

    # The whole table can be larger than SMEM, so the pipeline brings the rows of this tile and the next.
    table = jnp.clip(page_table, 0, len(pages.entries) - 1)
    table = pad_to(table, round_up(table.shape[1], SUBLANES * LANES)).reshape(len(table), -1, LANES)
    tiles = jax.tree.map(lambda field: pad_to(field, count + 1), tiles)
    if 4 * (4 * table[0].size + len(tiles) * (count + 1) + kv_heads * group) > SMEM_BUDGET:
        raise ValueError(
            f"{page_table.shape[1]} pages a sequence and {count} tiles of queries are too many for a TPU's "
            "scalar memory: use a larger page_size or fewer tokens a step"
        )

    def table_row(ahead: int) -> pl.BlockSpec:
        return pl.BlockSpec(
            (None, *table.shape[1:]),
            lambda tile, tiles: (tiles.sequence[tile + ahead], 0, 0),
            memory_space=pltpu.SMEM,
        )

    tile_spec = pl.BlockSpec((None, *q.shape[1:]), lambda tile, _: (tile, 0, 0, 0))
    pool_specs = jax.tree.map(lambda _: pl.BlockSpec(memory_space=pl.ANY), pages)
    sinks_spec = None if sinks is None else pl.BlockSpec(memory_space=pltpu.SMEM)
    scratch: Any = _Scratch(
        jax.tree.map(lambda pool: pltpu.VMEM((2, t.pages, *pool.shape[1:]), pool.dtype), pages),
        jax.tree.map(lambda _: pltpu.SemaphoreType.DMA((2,)), pages),
        pltpu.SMEM((1,), jnp.int32),
        Softmax.allocate(*q.shape[1:]),
    )
    return pl.pallas_call(
        kernel,
        out_shape=jax.ShapeDtypeStruct(q.shape, q.dtype),
        grid_spec=pltpu.PrefetchScalarGridSpec(
            num_scalar_prefetch=1,
            grid=(jnp.maximum((tiles.queries > 0).sum(dtype=jnp.int32), 1),),
            in_specs=[table_row(0), table_row(1), tile_spec, pool_specs, sinks_spec],
            out_specs=tile_spec,
            scratch_shapes=[scratch],
        ),
        compiler_params=compiler_params("arbitrary"),
        name="paged_attention",
    )(tiles, table, table, q, pages, sinks)
