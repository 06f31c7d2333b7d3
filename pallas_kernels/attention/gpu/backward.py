"""The gradient of attention over whole sequences, in two Mosaic GPU kernels.

A block keeps a tile of tokens, and streams the tiles that it meets: first a tile of queries meets keys, and
then a tile of keys meets queries. That computes the weights twice, but no two blocks add to one result, so
every run gives the same bits.

Warp roles: a block is one warpgroup, which issues its own copies and multiplies. Each warp has 16 rows.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.attention.gpu.registers import gather_rows, per_row, row_numbers, scatter_rows
from pallas_kernels.attention.gpu.softmax import LOG2_E, Softmax
from pallas_kernels.attention.scoring import Scoring, Sinks
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import PER_ROW, WGMMA, Index, Ref, launcher, tiled
from pallas_kernels.mosaic import WGMMA_ROWS as TILE
from pallas_kernels.mosaic.products import across, add_product, zeros
from pallas_kernels.mosaic.rings import Copy, CpAsyncRing, TmaRing
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import pad_to, round_up

LARGEST_HEAD = 128  # A larger one's two sums would not fit in registers.
_STAGES = 2

Heads = BFloat16[Array, "batch length _ dim"]
Square = Float32[Array, "TILE TILE"]


class Operands(NamedTuple):
    """Their rows go through the tokens of one head of one sequence, and then of the next head."""

    q: Ref
    d_out: Ref
    keys: Ref
    values: Ref
    delta: Ref  # FlashAttention's D, `d_out @ out`: the weighted mean of the gradients of a query's weights.
    sinks: Ref  # A column, with only one row for each head; or None.


@functools.partial(jax.jit, static_argnames=("scoring", "backend"))
def gradients(
    q: Heads,
    keys: Heads,
    values: Heads,
    sinks: Sinks | None,
    out: Heads,
    d_out: Heads,
    scoring: Scoring,
    backend: Backend,
) -> tuple[Array | None, ...]:
    """Of the queries, the keys, the values and the sinks."""
    batch, length, heads, dim = q.shape
    padded, kv_heads = round_up(length, TILE), keys.shape[2]
    kernels = Kernels(padded // TILE, heads // kv_heads, scoring, backend)

    def flat(x: Array) -> Array:
        return pad_to(x.swapaxes(1, 2), padded, x.shape[-1]).reshape(-1, x.shape[-1])

    def launch(kernel: Callable[..., None], heads: int, *results: Array) -> Callable[..., list[Array]]:
        shared = {"own": tiled(q.dtype, 2, TILE, dim), "slots": tiled(q.dtype, _STAGES, 2, TILE, dim)}
        shared["ready"] = plgpu.Barrier(num_arrivals=2, num_barriers=_STAGES) if backend == "hopper" else None
        grid, shapes = {"tile": kernels.tiles, "head": batch * heads}, jax.eval_shape(lambda: list(results))
        return launcher(kernel, "attention_gradient", grid, False, 1, shared, shapes)

    delta = flat((d_out.astype(jnp.float32) * out.astype(jnp.float32)).sum(-1, keepdims=True))
    column = None if sinks is None else sinks[:, None]
    operands = Operands(flat(q), flat(d_out), flat(keys), flat(values), delta[:, 0], column)
    d_q, lses = launch(kernels.of_queries, heads, operands.q, delta)(operands)
    others = launch(kernels.of_keys, kv_heads, operands.keys, operands.values)(operands, lses[:, 0])
    found = [x.reshape(batch, -1, padded, dim)[:, :, :length].swapaxes(1, 2) for x in (d_q, *others)]
    if column is None:
        return *found, None
    # A sink is a key whose value is zero, so its logit's gradient is its weight times (0 - delta).
    weights = jnp.exp2(column * LOG2_E - lses.reshape(batch, heads, padded))
    return *found, -(weights * delta.reshape(weights.shape)).sum((0, 2))


@dataclasses.dataclass(frozen=True)
class Kernels:
    tiles: int  # Of a sequence.
    group: int  # Query heads to a KV head.
    scoring: Scoring
    backend: Backend

    def of_queries(self, operands: Operands, d_q: Ref, lses: Ref, **shared: Ref) -> None:
        """The gradient is a softmax's mean too: of the keys, each times a factor."""
        head, tile = lax.axis_index("head"), self.tiles - 1 - lax.axis_index("tile")  # The longest first.
        first, rows = lax.max(tile - self.scoring.reach(TILE, self.tiles), 0), self._rows(head, tile)
        steps, streamed = tile + 1 - first, (operands.keys, operands.values)
        ring = self._ring(
            streamed, lambda step: self._rows(lax.div(head, self.group), first + step), steps, shared
        )
        ring.fill()
        q, d_out = self._keep((operands.q, operands.d_out), rows, shared["own"])
        delta = per_row(plgpu.load(operands.delta.at[rows], layout=PER_ROW, optimized=False), TILE)

        def visit(step: Index, softmax: Softmax) -> Softmax:
            slot = shared["slots"].at[ring.wait(step)]
            products, uncap = self._products(q, slot.at[0], tile, first + step, query_axis=0)

            def add_keys(total: Array, weights: Array) -> Array:
                d_products = uncap(weights.astype(jnp.float32) * (self._times(d_out, slot.at[1]) - delta))
                return add_product(total, d_products, slot.at[0], self.backend)

            softmax = softmax.add(products, self.scoring.scale_log2, add_keys)
            warpgroup_barrier()
            ring.release(step)
            return softmax

        if operands.sinks is None:
            start = Softmax.empty(q.shape[1])
        else:
            heads = 0 * row_numbers(TILE, WGMMA) + lax.rem(head, operands.sinks.shape[0])
            start = Softmax.of_sinks(q.shape[1], operands.sinks, heads)
        part = lax.fori_loop(0, steps, visit, start).result(self.scoring.scale)
        _store(d_q, rows, part.mean)
        _store(lses, rows, part.lse)

    def of_keys(self, operands: Operands, lses: Ref, d_keys: Ref, d_values: Ref, **shared: Ref) -> None:
        """Its squares are transposed: a row for each key."""
        head, tile = lax.axis_index("head"), lax.axis_index("tile")
        reach = self.scoring.reach(TILE, self.tiles)
        steps, rows = lax.min(reach + 1, self.tiles - tile) * self.group, self._rows(head, tile)

        def queries(step: Index) -> pl.Slice:
            return self._rows(head * self.group + lax.rem(step, self.group), tile + lax.div(step, self.group))

        ring = self._ring((operands.q, operands.d_out), queries, steps, shared)
        ring.fill()
        keys, values = self._keep((operands.keys, operands.values), rows, shared["own"])

        def visit(step: Index, sums: tuple[Array, Array]) -> tuple[Array, Array]:
            lse, delta = (
                plgpu.load(each.at[queries(step)], layout=WGMMA.reduce(0), optimized=False)
                for each in (lses, operands.delta)
            )
            slot = shared["slots"].at[ring.wait(step)]
            q, d_out, query_tile = slot.at[0], slot.at[1], tile + lax.div(step, self.group)
            products, uncap = self._products(keys, q, query_tile, tile, query_axis=1)
            weights = jnp.exp2(products * self.scoring.scale_log2 - across(lse, products, 1))
            d_products = uncap(weights * (self._times(values, d_out) - across(delta, products, 1)))
            for_values = add_product(sums[1], weights.astype(jnp.bfloat16), d_out, self.backend)
            for_keys = add_product(sums[0], d_products, q, self.backend)
            warpgroup_barrier()
            ring.release(step)
            return for_keys, for_values

        for_keys, for_values = lax.fori_loop(0, steps, visit, (zeros(keys.shape[1]),) * 2)
        _store(d_keys, rows, for_keys * self.scoring.scale)
        _store(d_values, rows, for_values)

    def _rows(self, head: Index, tile: Index) -> pl.Slice:
        return pl.ds((head * self.tiles + tile) * TILE, TILE)

    def _ring(
        self, sources: tuple[Ref, Ref], rows: Callable[[Index], pl.Slice], steps: Index, shared: Ref
    ) -> TmaRing | CpAsyncRing:
        def fetch(step: Index, slot: Index, copy: Copy) -> None:
            for half, source in enumerate(sources):
                copy(source.at[rows(step)], shared["slots"].at[slot, half])

        if self.backend == "hopper":
            return TmaRing(fetch, steps, _STAGES, shared["ready"])
        return CpAsyncRing(fetch, steps, _STAGES)

    def _keep(self, sources: tuple[Ref, Ref], rows: pl.Slice, own: Ref) -> tuple[Ref, Ref]:
        row = row_numbers(TILE, WGMMA)
        for half, source in enumerate(sources):
            scatter_rows(own.at[half], row, gather_rows(source, rows.start + row, WGMMA), WGMMA, tiled=True)
        (plgpu.commit_smem if self.backend == "hopper" else warpgroup_barrier)()
        return own.at[0], own.at[1]

    def _times(self, own: Ref, other: Ref) -> Square:
        return add_product(zeros(TILE), own, other.transpose((1, 0)), self.backend)

    def _products(
        self, own: Ref, other: Ref, query_tile: Array, key_tile: Array, query_axis: int
    ) -> tuple[Square, Callable[[Square], BFloat16[Array, "TILE TILE"]]]:
        """Capped and masked; and what takes their gradient back through the cap."""
        products, uncap = jax.vjp(self.scoring.cap, self._times(own, other))
        query, key, sees = query_tile * TILE, key_tile * TILE, self.scoring.sees

        def masked() -> Square:
            places = [plgpu.broadcasted_iota(jnp.int32, (TILE, TILE), axis, layout=WGMMA) for axis in (0, 1)]
            return jnp.where(
                sees(query + places[query_axis], key + places[1 - query_axis]), products, -jnp.inf
            )

        runs = (query, query + TILE - 1), (key, key + TILE - 1)
        products = self.scoring.masked_if_needed(products, masked, *runs)
        return products, lambda gradient: uncap(gradient)[0].astype(jnp.bfloat16)


def _store(target: Ref, rows: pl.Slice, values: Float32[Array, "TILE *dim"]) -> None:
    scatter_rows(target, rows.start + row_numbers(TILE, WGMMA), values.astype(target.dtype), WGMMA)
