"""Ragged paged attention on Hopper, in Pallas Mosaic GPU.

A block takes one KV head and one tile of a sequence's new tokens. The rows of its wgmma operands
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

from pallas_kernels import mosaic
from pallas_kernels.attention.batch import RaggedBatch, Tiles, most_tiles, plan_tiles
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.reference import MASKED
from pallas_kernels.attention.registers import PER_ROW, gather_rows, scatter_rows
from pallas_kernels.attention.scores import Scoring
from pallas_kernels.attention.tiling import Tiling, choose_tiling
from pallas_kernels.mosaic import BF16_TILES, WGMMA, WGMMA_ROWS, Index, Ref

Softmax = tuple[Float32[Array, "rows dim"], Float32[Array, " rows"], Float32[Array, " rows"]]
"""The weighted sum of values so far, the highest product, and the sum of the weights."""


@functools.partial(jax.jit, static_argnames=("scoring", "tiling"))
def paged_attention(
    q: BFloat16[Array, "tokens heads dim"],
    pages: KVPages,
    batch: RaggedBatch,
    scoring: Scoring,
    tiling: Tiling | None = None,
) -> BFloat16[Array, "tokens heads dim"]:
    tokens, heads, dim = q.shape
    _, kv_heads, _, page_size, _ = pages.entries.shape
    t = tiling or choose_tiling(tokens, heads, pages, batch)
    group, quantized = heads // kv_heads, pages.scales is not None
    tile_size = t.warpgroups * WGMMA_ROWS // group
    tile_count = most_tiles(batch, tokens, tile_size)
    piece = min(page_size, t.keys)  # The keys of one copy.
    to_log2 = scoring.scale * math.log2(math.e)

    def kernel(q_gmem: Ref, pool: KVPages, page_table: Ref, tiles: Tiles, *outputs_and_scratch: Ref) -> None:
        # The last tiles of a prompt see the most keys, so they start first.
        tile = Tiles(*(field[tile_count - 1 - lax.axis_index("tile")] for field in tiles))
        pl.when(tile.queries > 0)(lambda: attend(q_gmem, pool, page_table, tile, *outputs_and_scratch))

    def attend(
        q_gmem: Ref,
        pool: KVPages,
        page_table: Ref,
        tile: Tiles,
        outputs: list[Ref],
        q_smem: Ref,
        slots: KVPages,
        widened: Ref,
        ready: Ref,
        free: Ref,
    ) -> None:
        head, split, wg = (lax.axis_index(name) for name in ("head", "split", "warpgroup"))
        end = tile.position + tile.queries
        first, last = lax.div(scoring.first_key(tile.position), t.keys), lax.div(end + t.keys - 1, t.keys)
        share = lax.div(last - first + t.splits - 1, t.splits)
        first += split * share
        steps = jnp.clip(last - first, 0, share)

        def fetch(step: Index) -> None:
            slot = lax.rem(step, t.stages)
            for offset in range(0, t.keys, piece):
                # Past the end, any piece will do: it is masked.
                position = lax.min((first + step) * t.keys + offset, lax.div(end - 1, piece) * piece)
                page = page_table[tile.sequence, lax.div(position, page_size)]
                within = pl.ds(lax.rem(position, page_size) if piece < page_size else 0, piece)
                for half in range(2):
                    source = ((page * kv_heads + head) * 2 + half, within)
                    target = (slot, half, pl.ds(offset, piece))
                    plgpu.copy_gmem_to_smem(pool.entries.at[source], slots.entries.at[target], ready.at[slot])
                    if quantized:
                        mosaic.fetch_contiguous(
                            pool.scales.at[source], slots.scales.at[target], ready.at[slot]
                        )

        def release(step: Index) -> None:
            mosaic.refill_shared_slot(fetch, step, steps, t.stages, t.warpgroups, free)

        pl.when(wg == 0)(lambda: mosaic.fill_slots(fetch, steps, t.stages))
        row = wg * WGMMA_ROWS + plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=PER_ROW)
        token = lax.div(row, group)
        real, token = token < tile.queries, jnp.minimum(token, tile.queries - 1)
        flat_row = (tile.row + token) * heads + head * group + lax.rem(row, group)
        # Not kept in registers: ptxas 13 reuses them for the second wgmma's operand if that has their shape.
        q_smem[wg] = gather_rows(q_gmem, flat_row)
        plgpu.commit_smem()

        def visit(step: Index, softmax: Softmax) -> Softmax:
            slot, start = lax.rem(step, t.stages), (first + step) * t.keys
            plgpu.barrier_wait(ready.at[slot])
            if quantized:
                kv = widened.at[wg]
                _widen(slots.entries.at[slot], slots.scales.at[slot], kv, end - start)
                release(step)
            else:
                kv = slots.entries.at[slot]
                pl.when(start + t.keys > end)(lambda: _clear_from(kv.at[1], end - start))
            products = scoring.cap(_query_key(q_smem.at[wg], kv.at[0]))
            all_visible = scoring.sees(tile.position, start + t.keys - 1) & scoring.sees(end - 1, start)
            products = lax.cond(
                all_visible, lambda: products, lambda: _mask(products, tile.position + token, start, scoring)
            )
            softmax = _add_values(softmax, products, kv.at[1], to_log2)
            mosaic.warpgroup_barrier()
            if not quantized:
                release(step)
            return softmax

        out, peak, total = lax.fori_loop(0, steps, visit, _empty_softmax(dim))
        out_rows = jnp.where(real, split * tokens * heads + flat_row, -1)
        out *= _per_row(1 / jnp.maximum(total, -1 / MASKED), dim)
        scatter_rows(outputs[0], out_rows, out.astype(outputs[0].dtype))
        if t.splits > 1:
            scatter_rows(outputs[1], out_rows, _per_row(peak * to_log2 + jnp.log2(total), dim))

    partial = [jax.ShapeDtypeStruct((t.splits * tokens * heads, dim), jnp.float32)] * 2
    (outputs,) = plgpu.kernel(
        kernel,
        out_type=[partial if t.splits > 1 else [jax.ShapeDtypeStruct((tokens * heads, dim), q.dtype)]],
        scratch_types=_scratch(t, dim, t.keys // piece, quantized),
        grid=(tile_count, kv_heads, t.splits),
        grid_names=("tile", "head", "split"),
        num_threads=t.warpgroups,
        thread_name="warpgroup",
        compiler_params=mosaic.MANUAL_BARRIERS,
        kernel_name="paged_attention",
    )(
        q.reshape(-1, dim),
        jax.tree.map(lambda array: array.reshape(-1, *array.shape[3:]), pages),
        # Also makes a new array: XLA passes a slice in place, at an alignment that Mosaic refuses.
        jnp.clip(batch.page_table, 0, len(pages.entries) - 1),
        plan_tiles(batch, tile_count, tile_size),
    )
    out = _merge_splits(*outputs, t.splits) if t.splits > 1 else outputs[0]
    return out.astype(q.dtype).reshape(q.shape)


def _scratch(t: Tiling, dim: int, pieces: int, quantized: bool) -> list:
    shape = (2, t.keys, dim)
    slots = KVPages(plgpu.SMEM((t.stages, *shape), jnp.bfloat16, transforms=BF16_TILES))
    if quantized:
        int8_tiles = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(64))
        entries = plgpu.SMEM((t.stages, *shape), jnp.int8, transforms=int8_tiles)
        slots = KVPages(entries, plgpu.SMEM((t.stages, 2, t.keys), jnp.float32))
    return [
        plgpu.SMEM((t.warpgroups, WGMMA_ROWS, dim), jnp.bfloat16, transforms=BF16_TILES),
        slots,
        plgpu.SMEM((t.warpgroups, *shape), jnp.bfloat16, transforms=BF16_TILES) if quantized else None,
        plgpu.Barrier(num_arrivals=2 * pieces * len(jax.tree.leaves(slots)), num_barriers=t.stages),
        plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=t.stages) if t.warpgroups > 1 else None,
    ]


def _per_row(values: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (len(values), columns), [0]), WGMMA)


def _clear_from(values: Ref, count: Index) -> None:
    """Zeroes the rows from `count` on: a weight of zero does not hide a NaN left in an unused slot."""
    for start in range(0, values.shape[0], WGMMA_ROWS):
        for column in range(0, values.shape[1], 64):
            part = values.at[pl.ds(start, WGMMA_ROWS), pl.ds(column, 64)]
            row = plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=WGMMA)
            part[...] = jnp.where(row < count - start, part[...], 0)
    plgpu.commit_smem()


def _widen(entries: Ref, scales: Ref, target: Ref, count: Index) -> None:
    """int8 keys and values -> bfloat16, with zeros from row `count` on."""
    layout = plgpu.Layout.WGMMA_UPCAST_2X
    row = plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=layout.reduce(1))
    for half in range(2):
        scale = plgpu.load(scales.at[half], layout=layout.reduce(1), optimized=False)
        scale = jnp.where(row < count, scale, 0).astype(jnp.bfloat16)
        wide = plgpu.load(entries.at[half], layout=layout).astype(jnp.bfloat16)
        target[half] = wide * plgpu.layout_cast(lax.broadcast_in_dim(scale, wide.shape, [0]), layout)
    plgpu.commit_smem()


def _query_key(queries: Ref, keys: Ref) -> Float32[Array, "rows keys"]:
    def multiply(acc: Ref) -> Array:
        plgpu.wgmma(acc, queries, keys.transpose((1, 0)))
        return acc[...]

    return pl.run_scoped(multiply, plgpu.ACC((WGMMA_ROWS, keys.shape[0]), jnp.float32))


def _mask(
    products: Float32[Array, "rows keys"], positions: Int32[Array, " rows"], start: Index, scoring: Scoring
) -> Float32[Array, "rows keys"]:
    keys = plgpu.broadcasted_iota(jnp.int32, products.shape, 1, layout=WGMMA)
    return jnp.where(scoring.sees(_per_row(positions - start, products.shape[1]), keys), products, -jnp.inf)


def _empty_softmax(dim: int) -> Softmax:
    return (
        plgpu.layout_cast(jnp.zeros((WGMMA_ROWS, dim), jnp.float32), WGMMA),
        plgpu.layout_cast(jnp.full(WGMMA_ROWS, MASKED, jnp.float32), PER_ROW),
        plgpu.layout_cast(jnp.zeros(WGMMA_ROWS, jnp.float32), PER_ROW),
    )


def _add_values(
    softmax: Softmax, products: Float32[Array, "rows keys"], values: Ref, to_log2: float
) -> Softmax:
    out, peak, total = softmax
    new_peak = jnp.maximum(peak, products.max(1))
    decay = jnp.exp2((peak - new_peak) * to_log2)
    weights = jnp.exp2(products * to_log2 - _per_row(new_peak * to_log2, products.shape[1]))
    total = total * decay + weights.sum(1)
    multiply = pl.run_state(lambda acc: plgpu.wgmma(acc, weights.astype(jnp.bfloat16), values))
    return multiply(plgpu.ACC.init(out * _per_row(decay, out.shape[1]))), new_peak, total


def _merge_splits(
    outs: Float32[Array, "splits*rows dim"], log2_totals: Float32[Array, "splits*rows dim"], splits: int
) -> Float32[Array, "rows dim"]:
    # Unrolled and with no broadcast, or XLA makes it several kernels.
    logs = jnp.split(log2_totals, splits)
    peak = functools.reduce(jnp.maximum, logs)
    weights = [jnp.exp2(log - peak) for log in logs]
    return sum(weight * out for weight, out in zip(weights, jnp.split(outs, splits), strict=True)) / sum(
        weights
    )
