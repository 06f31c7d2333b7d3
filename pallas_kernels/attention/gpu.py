"""Ragged paged attention in Pallas Mosaic GPU.

A block takes one KV head and one tile of a sequence's new tokens. The rows of its products
are those tokens times the query heads that share the KV head; in decode most rows are spare, which
costs nothing while memory is the limit. Every warpgroup runs an online softmax over its own 64
rows, and the first also fetches the pages that all of them read. When several blocks split a
tile's keys, XLA merges their results.
"""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.attention.batch import RaggedBatch, Tiles, most_tiles, plan_tiles
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.registers import FOUR_COLUMNS, WIDENED_UNIT, gather_rows, scatter_rows, widen
from pallas_kernels.attention.scores import Scoring
from pallas_kernels.attention.softmax import Softmax, merge, per_row
from pallas_kernels.attention.tiling import Tiling, choose_tiling
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import MANUAL_BARRIERS, PER_ROW, WGMMA, WGMMA_ROWS, Index, Ref, tiled
from pallas_kernels.mosaic.products import add_product, zeros
from pallas_kernels.mosaic.rings import BulkRing, Copy, ThreadRing
from pallas_kernels.mosaic.threads import publish, warpgroup_barrier


@functools.partial(jax.jit, static_argnames=("scoring", "backend", "tiling"))
def paged_attention(
    q: BFloat16[Array, "tokens heads dim"],
    pages: KVPages,
    batch: RaggedBatch,
    scoring: Scoring,
    backend: Backend,
    tiling: Tiling | None = None,
) -> BFloat16[Array, "tokens heads dim"]:
    tokens, heads, dim = q.shape
    _, kv_heads, _, page_size, _ = pages.entries.shape
    t = tiling or choose_tiling(tokens, heads, pages, batch, backend)
    group, quantized = heads // kv_heads, pages.scales is not None
    tile_size = t.warpgroups * WGMMA_ROWS // group
    tile_count = most_tiles(batch, tokens, tile_size)
    piece = min(page_size, t.keys)  # The keys of one copy.
    unit = WIDENED_UNIT if quantized else 1.0
    to_log2 = scoring.scale * math.log2(math.e)

    def kernel(
        q_gmem: Ref, pool: Ref, page_table: Ref, tiles: Tiles, outputs: list[Ref], **shared: Ref
    ) -> None:
        # The last tiles of a prompt see the most keys, so they start first.
        tile = Tiles(*(field[tile_count - 1 - lax.axis_index("tile")] for field in tiles))
        pl.when(tile.queries > 0)(lambda: attend(q_gmem, pool, page_table, tile, outputs, shared))

    def attend(q_gmem: Ref, pool: Ref, page_table: Ref, tile: Tiles, outputs: list[Ref], shared: Ref) -> None:
        q_smem, slots = shared["queries"], shared["slots"]
        head, split, wg = (lax.axis_index(name) for name in ("head", "split", "warpgroup"))
        end = tile.position + tile.queries
        first, last = lax.div(scoring.first_key(tile.position), t.keys), lax.div(end + t.keys - 1, t.keys)
        share = lax.div(last - first + t.splits - 1, t.splits)
        first += split * share
        steps = jnp.clip(last - first, 0, share)

        def fetch(step: Index, slot: Index, copy: Copy) -> None:
            for offset in range(0, t.keys, piece):
                # Past the end, any piece will do: it is masked.
                position = lax.min((first + step) * t.keys + offset, lax.div(end - 1, piece) * piece)
                page = page_table[tile.sequence, lax.div(position, page_size)]
                within = pl.ds(lax.rem(position, page_size) if piece < page_size else 0, piece)
                for half in range(2):
                    plane = (page * kv_heads + head) * 2 + half
                    for source, target in zip(pool, slots, strict=True):
                        copy(source.at[plane, within], target.at[slot, half, pl.ds(offset, piece)])

        ring: BulkRing | ThreadRing = ThreadRing(fetch, steps, t.stages)
        if backend == "hopper":
            ring = BulkRing(fetch, steps, t.stages, shared["ready"], shared["free"])
        ring.fill()
        row = wg * WGMMA_ROWS + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=PER_ROW)
        token = lax.div(row, group)
        real, token = token < tile.queries, jnp.minimum(token, tile.queries - 1)
        flat_row = (tile.row + token) * heads + head * group + lax.rem(row, group)
        # Not kept in registers: ptxas 13 reuses them for the second wgmma's operand if that has their shape.
        q_smem[wg] = gather_rows(q_gmem, flat_row)
        publish(backend)

        def visit(step: Index, softmax: Softmax) -> Softmax:
            slot, start = ring.wait(step), (first + step) * t.keys
            if quantized:
                kv = shared["widened"].at[wg]
                _widen_slot(slots[0].at[slot], slots[1].at[slot], kv, end - start, backend)
                ring.release(step)
            else:
                kv = slots[0].at[slot]
                pl.when(start + t.keys > end)(lambda: _clear_from(kv.at[1], end - start, backend))
            products = add_product(zeros(t.keys), q_smem.at[wg], kv.at[0].transpose((1, 0)), backend)
            products = scoring.cap(products * unit)
            all_visible = scoring.sees(tile.position, start + t.keys - 1) & scoring.sees(end - 1, start)
            products = lax.cond(
                all_visible, lambda: products, lambda: _mask(products, tile.position + token, start, scoring)
            )
            softmax = softmax.add(products, to_log2, kv.at[1], backend)
            warpgroup_barrier()
            if not quantized:
                ring.release(step)
            return softmax

        softmax = lax.fori_loop(0, steps, visit, Softmax.empty(dim))
        out_rows = jnp.where(real, flat_row, -1)
        scatter_rows(outputs[0].at[split], out_rows, (softmax.mean() * unit).astype(outputs[0].dtype))
        if t.splits > 1:
            scatter_rows(outputs[1].at[split], out_rows, softmax.log_weight())

    result = jax.ShapeDtypeStruct((t.splits, tokens * heads, dim), jnp.float32 if t.splits > 1 else q.dtype)
    (outputs,) = plgpu.kernel(
        kernel,
        out_type=[[result] * min(t.splits, 2)],
        scratch_types=_shared_memory(t, dim, t.keys // piece, quantized, backend),
        grid=(tile_count, kv_heads, t.splits),
        grid_names=("tile", "head", "split"),
        num_threads=t.warpgroups,
        thread_name="warpgroup",
        compiler_params=MANUAL_BARRIERS,
        kernel_name="paged_attention",
    )(
        q.reshape(-1, dim),
        [array.reshape(-1, *array.shape[3:]) for array in jax.tree.leaves(pages)],
        # Also makes a new array: XLA passes a slice in place, at an alignment that Mosaic refuses.
        jnp.clip(batch.page_table, 0, len(pages.entries) - 1),
        plan_tiles(batch, tile_count, tile_size),
    )
    out = merge(*outputs) if t.splits > 1 else outputs[0]
    return out.astype(q.dtype).reshape(q.shape)


def _shared_memory(t: Tiling, dim: int, pieces: int, quantized: bool, backend: Backend) -> dict[str, Ref]:
    slots = [tiled(jnp.int8 if quantized else jnp.bfloat16, t.stages, 2, t.keys, dim)]
    shared = {"queries": tiled(jnp.bfloat16, t.warpgroups, WGMMA_ROWS, dim), "slots": slots}
    if quantized:
        slots.append(plgpu.SMEM((t.stages, 2, t.keys), jnp.float32))
        shared["widened"] = tiled(jnp.bfloat16, t.warpgroups, 2, t.keys, dim)
    if backend == "hopper":
        free = plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=t.stages)
        shared["ready"] = plgpu.Barrier(num_arrivals=2 * pieces * len(slots), num_barriers=t.stages)
        shared["free"] = free if t.warpgroups > 1 else None
    return shared


def _clear_from(values: Ref, count: Index, backend: Backend) -> None:
    """Zeroes the rows from `count` on: a weight of zero does not hide a NaN left in an unused slot."""
    for start in range(0, values.shape[0], WGMMA_ROWS):
        for column in range(0, values.shape[1], 64):
            part = values.at[pl.ds(start, WGMMA_ROWS), pl.ds(column, 64)]
            row = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=WGMMA)
            part[...] = jnp.where(row < count - start, part[...], 0)
    publish(backend)


def _widen_slot(entries: Ref, scales: Ref, target: Ref, count: Index, backend: Backend) -> None:
    """int8 keys and values -> bfloat16, with zeros from row `count` on."""
    row = plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=FOUR_COLUMNS.reduce(1))
    for half in range(2):
        scale = plgpu.load(scales.at[half], layout=FOUR_COLUMNS.reduce(1), optimized=False)
        target[half] = widen(
            plgpu.load(entries.at[half], layout=FOUR_COLUMNS), jnp.where(row < count, scale, 0)
        )
    publish(backend)


def _mask(
    products: Float32[Array, "rows keys"], positions: Int32[Array, " rows"], start: Index, scoring: Scoring
) -> Float32[Array, "rows keys"]:
    keys = plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=WGMMA)
    return jnp.where(scoring.sees(per_row(positions - start, products.shape[1]), keys), products, -jnp.inf)
