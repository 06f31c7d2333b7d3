"""The matmul on Hopper, in Pallas Mosaic GPU.

It computes the transpose, `weight @ x.T`: weights are wgmma's wide operand and tokens its narrow
one, so eight tokens fill an instruction. Quantised weights are unpacked in registers.

A warpgroup streams one tile of outputs through its own slots of shared memory. The first
warpgroup of a block also fetches the tokens that all of them multiply. When a cluster shares the
inputs out, its first block adds the others' sums, in a fixed order. With a gate, warpgroups work
in pairs, and the second hands its product to the first.
"""

import functools
import itertools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from pallas_kernels import mosaic
from pallas_kernels.matmul.records import DEPTH, ROWS
from pallas_kernels.matmul.reference import Activation
from pallas_kernels.matmul.registers import dequantize, load_transposed, store_transposed
from pallas_kernels.matmul.tiling import Tiling, choose_tiling
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import BF16_TILES, F32_TILES, WGMMA, Index, Ref
from pallas_kernels.padding import pad_to, round_up


@functools.partial(jax.jit, static_argnames=("gate", "out_dtype", "tiling"))
def matmul(
    x: BFloat16[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
    tiling: Tiling | None = None,
) -> tuple[Float[Array, "tokens _"], ...]:
    tokens, inputs = x.shape
    t = tiling or choose_tiling(tokens, weights, gate is not None)
    packed = weights[0] if isinstance(weights[0], PackedWeight) else None
    record = packed.arrays[0].shape[2] if packed else DEPTH  # Its length along a weight's second axis.
    first_tiles = [0, *itertools.accumulate(pl.cdiv(weight.shape[0], ROWS) for weight in weights)]
    tiles, all_steps = first_tiles[-1], pl.cdiv(inputs, DEPTH) // t.records
    part_steps = pl.cdiv(all_steps, t.split)

    def kernel(
        x_gmem: Ref,
        w_gmems: list[Ref],
        residual_gmem: Ref,
        out_gmem: Ref,
        x_then_products: Ref,
        w_smem: Ref,
        partial_sums: Ref,
        x_ready: Ref,
        w_ready: Ref,
        x_free: Ref,
        summed: Ref,
    ) -> None:
        x_smem, products = x_then_products
        wg = lax.axis_index("warpgroup")
        part = lax.axis_index("part") if t.split > 1 else 0
        token_span = pl.ds(lax.axis_index("tokens") * t.tokens, t.tokens)
        # Spare warpgroups of the last block repeat the last tile, or the last pair.
        tile = lax.axis_index("tiles") * t.warpgroups + wg
        out_tile = lax.min(lax.div(tile, 2), tiles // 2 - 1) if gate else lax.min(tile, tiles - 1)
        tile = out_tile + lax.rem(wg, 2) * (tiles // 2) if gate else out_tile
        own_outputs = token_span, pl.ds(out_tile * ROWS, ROWS)
        steps = jnp.clip(all_steps - part * part_steps, 0, part_steps)

        def span(step: Index, length: int) -> pl.Slice:
            return pl.ds((part * part_steps + step) * t.records * length, t.records * length)

        def w_slot(step: Index) -> Index:
            return wg * t.stages + lax.rem(step, t.stages)

        def fetch_w_from(w_gmem: Ref, own_tile: Index, step: Index) -> None:
            target = w_smem.at[w_slot(step)], w_ready.at[w_slot(step)]
            if packed:
                mosaic.fetch_contiguous(w_gmem.at[own_tile, span(step, record)], *target)
            else:
                plgpu.copy_gmem_to_smem(w_gmem.at[pl.ds(own_tile * ROWS, ROWS), span(step, record)], *target)

        def fetch_w(step: Index) -> None:
            for w_gmem, (first, end) in zip(w_gmems, itertools.pairwise(first_tiles), strict=True):
                pl.when((tile >= first) & (tile < end))(
                    functools.partial(fetch_w_from, w_gmem, tile - first, step)
                )

        def fetch_x(step: Index) -> None:
            slot = lax.rem(step, t.stages)
            plgpu.copy_gmem_to_smem(
                x_gmem.at[token_span, span(step, DEPTH)], x_smem.at[slot], x_ready.at[slot]
            )

        def accumulate(acc: Ref) -> Float32[Array, "ROWS tokens"]:
            @pl.loop(0, steps)
            def _(step: Index) -> None:
                slot = lax.rem(step, t.stages)
                plgpu.barrier_wait(w_ready.at[w_slot(step)])
                for r in range(t.records):
                    w = w_smem.at[w_slot(step), ..., pl.ds(r * record, record)]
                    w = dequantize(w, packed) if packed else w
                    if r == 0:
                        plgpu.barrier_wait(x_ready.at[slot])
                    plgpu.wgmma(acc, w, x_smem.at[slot, :, pl.ds(r * DEPTH, DEPTH)].transpose((1, 0)))
                plgpu.wgmma_wait(0)
                mosaic.warpgroup_barrier()
                pl.when(step + t.stages < steps)(lambda: fetch_w(step + t.stages))
                mosaic.refill_shared_slot(fetch_x, step, steps, t.stages, t.warpgroups, x_free)

            return acc[...]

        mosaic.fill_slots(fetch_w, steps, t.stages)
        pl.when(wg == 0)(lambda: mosaic.fill_slots(fetch_x, steps, t.stages))
        y = pl.run_scoped(accumulate, plgpu.ACC((ROWS, t.tokens), jnp.float32))

        def store(y: Float32[Array, "ROWS tokens"]) -> None:
            store_transposed(y, out_gmem.at[own_outputs], packed is not None)

        def finish() -> None:
            total = y
            if residual is not None:
                total += load_transposed(residual_gmem.at[own_outputs], packed is not None)
            if t.split > 1:
                plgpu.barrier_wait(summed)
                for other in range(t.split - 1):
                    total += plgpu.load(partial_sums.at[wg, other], layout=WGMMA, optimized=False)
            if gate:
                _store_gated(total, gate, products, store)
            else:
                store(total)

        def send() -> None:
            target = partial_sums.at[wg, part - 1]
            plgpu.async_store_smem(
                y, target, summed, cluster_idx=jnp.int32(0), cluster_dim="part", optimized=False
            )

        if t.split > 1:
            lax.cond(part == 0, finish, send)
        else:
            finish()

    token_tiles = pl.cdiv(tokens, t.tokens)
    out_tiles = first_tiles[:2] if gate else first_tiles
    out_shape = token_tiles * t.tokens, out_tiles[-1] * ROWS
    out = plgpu.kernel(
        kernel,
        out_type=jax.ShapeDtypeStruct(out_shape, out_dtype),
        scratch_types=_scratch(t, record, packed is not None, gate is not None),
        grid=(token_tiles, pl.cdiv(tiles, t.warpgroups)),
        grid_names=("tokens", "tiles"),
        cluster=(t.split,) if t.split > 1 else (),
        cluster_names=("part",) if t.split > 1 else (),
        num_threads=t.warpgroups,
        thread_name="warpgroup",
        compiler_params=mosaic.MANUAL_BARRIERS,
        kernel_name=f"matmul_int{packed.bits}" if packed else "matmul_bf16",
    )(
        pad_to(x, round_up(tokens, 8), round_up(inputs, 64)),
        [w.arrays[0].reshape(len(w.arrays[0]), -1) if isinstance(w, PackedWeight) else w for w in weights],
        None if residual is None else pad_to(residual, *out_shape),
    )
    starts = [first * ROWS for first in out_tiles[:-1]]
    return tuple(out[:tokens, start : start + w.shape[0]] for start, w in zip(starts, weights, strict=False))


def _store_gated(
    y: Float32[Array, "ROWS tokens"], gate: Activation, products: Ref, store: Callable[[Array], None]
) -> None:
    pair, is_gate = lax.div(lax.axis_index("warpgroup"), 2), lax.rem(lax.axis_index("warpgroup"), 2) == 0
    mosaic.block_barrier()  # The products take the place of the tokens.

    @pl.when(~is_gate)
    def _() -> None:
        products[pair] = y

    mosaic.block_barrier()
    pl.when(is_gate)(lambda: store(gate(y) * plgpu.load(products.at[pair], layout=WGMMA)))


def _scratch(t: Tiling, record: int, packed: bool, gated: bool) -> list:
    w_slots, senders = t.warpgroups * t.stages, t.warpgroups * (t.split - 1)
    unused = plgpu.SMEM((8,), jnp.float32)
    sums_shape = (t.warpgroups, t.split - 1, ROWS, t.tokens)
    return [
        plgpu.RefUnion(
            plgpu.SMEM((t.stages, t.tokens, t.records * DEPTH), jnp.bfloat16, transforms=BF16_TILES),
            plgpu.SMEM((t.warpgroups // 2, ROWS, t.tokens), jnp.float32, transforms=F32_TILES)
            if gated
            else unused,
        ),
        plgpu.SMEM((w_slots, t.records * record), jnp.int32)
        if packed
        else plgpu.SMEM((w_slots, ROWS, t.records * record), jnp.bfloat16, transforms=BF16_TILES),
        plgpu.SMEM(sums_shape, jnp.float32, transforms=F32_TILES) if senders else None,
        plgpu.Barrier(num_barriers=t.stages),
        plgpu.Barrier(num_barriers=w_slots),
        plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=t.stages) if t.warpgroups > 1 else None,
        plgpu.Barrier(num_arrivals=senders) if senders else None,
    ]
