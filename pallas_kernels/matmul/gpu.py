"""The matmul in Pallas Mosaic GPU.

It computes the transpose, `weight @ x.T`: weights are the tensor cores' wide operand and tokens
their narrow one, so eight tokens fill an instruction. Quantised weights are unpacked in registers.

A warpgroup streams one tile of outputs through its own slots of shared memory. The first warpgroup
of a block also fetches the tokens that all of them multiply. On Hopper, when a cluster shares the
inputs out, its first block adds the others' sums in a fixed order; and with a gate, warpgroups work
in pairs, the second handing its product to the first. Other chips leave both to XLA.
"""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.typing import DTypeLike
from jaxtyping import Array, BFloat16, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.records import DEPTH, ROWS, first_tiles, split_outputs
from pallas_kernels.matmul.reference import Activation, finish
from pallas_kernels.matmul.registers import dequantize, load_transposed, store_transposed
from pallas_kernels.matmul.tiling import Tiling, choose_tiling
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import WGMMA, Index, Ref, launcher, tiled
from pallas_kernels.mosaic.products import sum_products
from pallas_kernels.mosaic.rings import BulkRing, Copy, ThreadRing
from pallas_kernels.mosaic.threads import block_barrier, warpgroup_barrier
from pallas_kernels.padding import pad_to, round_up

Sums = Float32[Array, "ROWS tokens"]


@functools.partial(jax.jit, static_argnames=("gate", "out_dtype", "backend", "tiling"))
def matmul(
    x: BFloat16[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
    backend: Backend,
    tiling: Tiling | None = None,
) -> tuple[Float[Array, "tokens _"], ...]:
    tokens, inputs = x.shape
    t = tiling or choose_tiling(tokens, weights, gate is not None, backend)
    if backend == "hopper":  # Its copies read zeros beyond an array's end.
        x = pad_to(x, round_up(tokens, 8), round_up(inputs, 64))
        (out,) = _launch(x, weights, residual, gate, out_dtype, backend, t)
        return split_outputs(out[:tokens], weights[:1] if gate else weights)
    x = pad_to(x, round_up(tokens, t.tokens), round_up(inputs, DEPTH))
    parts = _launch(x, weights, None, None, jnp.float32, backend, t)
    # Added one by one, so that XLA fuses the sum into what follows.
    products = split_outputs(functools.reduce(jnp.add, parts)[:tokens], weights)
    return tuple(y.astype(out_dtype) for y in finish(products, residual, gate))


def _launch(
    x: BFloat16[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
    backend: Backend,
    t: Tiling,
) -> Float[Array, "parts padded_tokens padded_outputs"]:
    packed = weights[0] if isinstance(weights[0], PackedWeight) else None
    record = packed.arrays[0].shape[2] if packed else DEPTH  # Its length along a weight's second axis.
    tiles, all_steps = first_tiles(weights)[-1], pl.cdiv(x.shape[1], DEPTH) // t.records
    part_steps, clustered = pl.cdiv(all_steps, t.split), backend == "hopper" and t.split > 1

    def kernel(x_gmem: Ref, w_gmems: list[Ref], residual_gmem: Ref, out_gmem: Ref, **shared: Ref) -> None:
        (x_smem, products), w_smem = shared["tokens_then_products"], shared["weights"]
        wg, part = lax.axis_index("warpgroup"), lax.axis_index("part")
        token_span = pl.ds(lax.axis_index("tokens") * t.tokens, t.tokens)
        # Spare warpgroups of the last block repeat the last tile, or the last pair.
        tile = lax.axis_index("tiles") * t.warpgroups + wg
        out_tile = lax.min(lax.div(tile, 2), tiles // 2 - 1) if gate else lax.min(tile, tiles - 1)
        tile = out_tile + lax.rem(wg, 2) * (tiles // 2) if gate else out_tile
        own_outputs = token_span, pl.ds(out_tile * ROWS, ROWS)
        steps = jnp.clip(all_steps - part * part_steps, 0, part_steps)

        def span(step: Index, length: int) -> pl.Slice:
            return pl.ds((part * part_steps + step) * t.records * length, t.records * length)

        def fetch_w(step: Index, slot: Index, copy: Copy) -> None:
            def fetch(w_gmem: Ref, tile: Index) -> None:
                copy(
                    w_gmem.at[tile if packed else pl.ds(tile * ROWS, ROWS), span(step, record)],
                    w_smem.at[slot],
                )

            _with_owner(tile, weights, w_gmems, fetch)

        def fetch_x(step: Index, slot: Index, copy: Copy) -> None:
            copy(x_gmem.at[token_span, span(step, DEPTH)], x_smem.at[slot])

        def fetch_both(step: Index, slot: Index, copy: Copy) -> None:
            fetch_w(step, slot, copy)
            fetch_x(step, slot, copy)

        rings: Sequence[BulkRing | ThreadRing] = [ThreadRing(fetch_both, steps, t.stages)]
        if backend == "hopper":
            rings = [
                BulkRing(fetch_w, steps, t.stages, shared["w_ready"], first_slot=wg * t.stages),
                BulkRing(fetch_x, steps, t.stages, shared["x_ready"], shared["x_free"]),
            ]

        def factors(step: Index) -> Iterator[tuple[Array | Ref, Ref]]:
            w_slot = x_slot = rings[0].wait(step)
            size = t.records * DEPTH // 2  # With more than two pieces in flight, ptxas serialises them.
            for start in (0, size):
                if packed:
                    words = w_smem.at[w_slot, pl.ds(start // DEPTH * record, record)]
                    w = dequantize(words, start % DEPTH, size, packed)
                else:
                    w = w_smem.at[w_slot, :, pl.ds(start, size)]
                if start == 0 and len(rings) > 1:
                    x_slot = rings[1].wait(step)
                yield w, x_smem.at[x_slot, :, pl.ds(start, size)].transpose((1, 0))

        def release(step: Index) -> None:
            warpgroup_barrier()
            for ring in rings:
                ring.release(step)

        for ring in rings:
            ring.fill()
        y = sum_products(steps, factors, release, t.tokens, t.overlap, backend)

        def store(y: Sums) -> None:
            store_transposed(y, out_gmem.at[0 if clustered else part, *own_outputs], packed is not None)

        def complete(y: Sums) -> None:
            if residual is not None:
                y += load_transposed(residual_gmem.at[own_outputs], packed is not None)
            if clustered:
                plgpu.barrier_wait(shared["summed"])
                for other in range(t.split - 1):
                    y += plgpu.load(shared["partial_sums"].at[wg, other], layout=WGMMA, optimized=False)
            if gate:
                _store_gated(y, gate, products, store)
            else:
                store(y)

        def send(y: Sums) -> None:
            target = shared["partial_sums"].at[wg, part - 1], shared["summed"]
            plgpu.async_store_smem(y, *target, cluster_idx=jnp.int32(0), cluster_dim="part", optimized=False)

        if clustered:
            lax.cond(part == 0, complete, send, y)
        else:
            complete(y)

    token_tiles = pl.cdiv(len(x), t.tokens)
    out_shape = token_tiles * t.tokens, (tiles // 2 if gate else tiles) * ROWS
    return launcher(
        kernel,
        f"matmul_int{packed.bits}" if packed else "matmul_bf16",
        {"tokens": token_tiles, "tiles": pl.cdiv(tiles, t.warpgroups), "part": t.split},
        clustered,
        t.warpgroups,
        _shared_memory(t, record, packed is not None, gate is not None, backend),
        jax.ShapeDtypeStruct((1 if clustered else t.split, *out_shape), out_dtype),
    )(x, _operands(weights), None if residual is None else pad_to(residual, *out_shape))


def _operands(weights: Sequence[Weight]) -> list[Array]:
    """A quantised weight goes in as a row of records for each tile."""
    return [w.arrays[0].reshape(len(w.arrays[0]), -1) if isinstance(w, PackedWeight) else w for w in weights]


def _with_owner(
    tile: Index, weights: Sequence[Weight], refs: Sequence[Ref], use: Callable[[Ref, Index], None]
) -> None:
    """Calls `use` with the weight that a tile of all their outputs is in, and its number there."""
    for ref, (first, end) in zip(refs, itertools.pairwise(first_tiles(weights)), strict=True):
        pl.when((tile >= first) & (tile < end))(functools.partial(use, ref, tile - first))


def _store_gated(y: Sums, gate: Activation, products: Ref, store: Callable[[Sums], None]) -> None:
    pair, is_gate = lax.div(lax.axis_index("warpgroup"), 2), lax.rem(lax.axis_index("warpgroup"), 2) == 0
    block_barrier()  # The products take the place of the tokens.

    @pl.when(~is_gate)
    def _() -> None:
        products[pair] = y

    block_barrier()
    pl.when(is_gate)(lambda: store(gate(y) * plgpu.load(products.at[pair], layout=WGMMA)))


def _shared_memory(t: Tiling, record: int, packed: bool, gated: bool, backend: Backend) -> dict[str, Ref]:
    w_slots, senders = t.warpgroups * t.stages, t.warpgroups * (t.split - 1)
    slots = {
        "tokens_then_products": plgpu.RefUnion(
            tiled(jnp.bfloat16, t.stages, t.tokens, t.records * DEPTH),
            tiled(jnp.float32, t.warpgroups // 2, ROWS, t.tokens) if gated else tiled(jnp.float32, 8, 8),
        ),
        "weights": plgpu.SMEM((w_slots, t.records * record), jnp.int32)
        if packed
        else tiled(jnp.bfloat16, w_slots, ROWS, t.records * record),
    }
    if backend == "mma":
        return slots
    return slots | {
        "partial_sums": tiled(jnp.float32, t.warpgroups, t.split - 1, ROWS, t.tokens) if senders else None,
        "w_ready": plgpu.Barrier(num_barriers=w_slots),
        "x_ready": plgpu.Barrier(num_barriers=t.stages),
        "x_free": plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=t.stages)
        if t.warpgroups > 1
        else None,
        "summed": plgpu.Barrier(num_arrivals=senders) if senders else None,
    }
