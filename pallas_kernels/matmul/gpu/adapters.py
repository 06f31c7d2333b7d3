"""Low-rank adapters in a chain: a stage that shrinks the tokens, and the next one's expanding of them.

Their factors are small, so they go from global memory straight into registers. A stack of adapters, among
which each token chooses, is larger: the ordinary kernel shrinks for it, and `add_expanded` expands.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.matmul.adapter import RANK_MULTIPLE
from pallas_kernels.matmul.gpu.registers import each_own_row, load_left
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.mosaic import READ_ONLY, WGMMA, Index, Ref
from pallas_kernels.mosaic.prefetch import prefetch
from pallas_kernels.mosaic.products import warp_product, zeros
from pallas_kernels.mosaic.threads import (
    SCALAR,
    block_barrier,
    divide,
    first_column,
    index,
    thread_in_warpgroup,
    word,
)
from pallas_kernels.padding import cdiv

CHUNK = 32  # The inputs that a warp multiplies at a time: 16 bytes for each of four threads.


@dataclasses.dataclass(frozen=True)
class Shrink:
    """The tokens times each adapter's `a`. Every block gives a part of each sum.

    Warp roles: all warps of all blocks take chunks of the inputs in turn, for 16 rows of `a` at a time. The
    first warpgroup of a block adds up what its warps found.
    """

    tokens: int
    ranks: int  # Of all the adapters together.
    blocks: int = 4  # The multiprocessors that a link of 128 blocks leaves free.

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        """Tiles of 16 ranks. Each is contiguous, so that a warpgroup stores it at once."""
        return jax.ShapeDtypeStruct(
            (self.ranks // RANK_MULTIPLE, self.blocks, self.tokens * RANK_MULTIPLE), "bfloat16"
        )

    def shared_memory(self) -> dict[str, Ref]:
        return {
            "parts": plgpu.SMEM((4 * lax.axis_size("warpgroup"), self.tokens * RANK_MULTIPLE), jnp.float32)
        }

    def run(
        self,
        block: Index,
        shared: Ref,
        x: Ref,
        factors: Sequence[Ref],
        out: Ref,
        await_inputs: Callable[[], None],
    ) -> None:
        wg, parts = lax.axis_index("warpgroup"), shared["parts"]
        worker, workers = wg * self.blocks + block, lax.axis_size("warpgroup") * self.blocks

        def shrink(a: Ref, first: int, tile: Index) -> None:
            rows = a.at[pl.ds(tile * RANK_MULTIPLE, RANK_MULTIPLE)]
            _multiply_chunks(x, rows, parts.at[pl.ds(4 * wg, 4)], worker, workers)
            block_barrier()

            @pl.when(wg == 0)
            def _() -> None:
                total = functools.reduce(jnp.add, [parts[warp] for warp in range(parts.shape[0])])
                out[first + tile, block] = total.astype(out.dtype)

            block_barrier()

        prefetch(factors, worker, workers)
        await_inputs()
        first = 0
        for a in factors:
            pl.loop(0, a.shape[0] // RANK_MULTIPLE)(functools.partial(shrink, a, first))
            first += a.shape[0] // RANK_MULTIPLE


class Expand(NamedTuple):
    """What 16 ranks of an adapter add to a tile of one `side`. For another weight's tile, its scale is 0."""

    side: int
    scale: Float32[Array, ""]
    b: BFloat16[Array, "ROWS 16"]
    parts: Sequence[BFloat16[Array, "16 tokens"]] = ()

    @staticmethod
    def of(side: int, scale: float, b: Ref, tile: Index, paired: bool) -> list["Expand"]:
        """`tile` counts from its weight's first."""
        own = jnp.clip(tile, 0, b.shape[0] // ROWS - 1)
        factors = [
            b.at[pl.ds(own * ROWS, ROWS), pl.ds(i, RANK_MULTIPLE)]
            for i in range(0, b.shape[1], RANK_MULTIPLE)
        ]
        return [Expand(side, jnp.where(own == tile, scale, 0.0), load_left(each, paired)) for each in factors]

    def with_parts(self, shrunk: Ref, tokens: pl.Slice) -> "Expand":
        """`shrunk` is its tile of the result of `Shrink`."""
        parts, layout = shrunk.reshape(shrunk.shape[0], -1, RANK_MULTIPLE), plgpu.Layout.MMA_RHS(jnp.bfloat16)
        own = [parts.at[block, tokens].transpose((1, 0)) for block in range(shrunk.shape[0])]
        return self._replace(parts=[plgpu.load(each, layout=layout, optimized=False) for each in own])

    def product(self) -> Float32[Array, "ROWS tokens"]:
        total = zeros(self.parts[0].shape[1])
        for part in self.parts:
            total = plgpu.mma(total, self.b, part)
        return total * self.scale


def add_expanded(
    b: Ref, shrunk: Ref, paired: bool, chunk: Index, y: Float32[Array, "ROWS tokens"]
) -> Float32[Array, "ROWS tokens"]:
    """For a stack of adapters, which has many ranks: `y + b @ shrunk.T` over one chunk of them."""
    result = plgpu.ShapeDtypeStruct(y.shape, y.dtype, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA, READ_ONLY, READ_ONLY, SCALAR), return_type=result)
    def run(_: Any, y: Any, b: ir.Value, shrunk: ir.Value, chunk: Any) -> mgpu.FragmentedArray:
        chunk, registers = arith.index_cast(ir.IndexType.get(), chunk.registers.item()), y.registers.copy()
        upper, lower = (_own_eight(b, row, chunk) for row in each_own_row(paired))
        tiles = registers.reshape(-1, 2)
        for pairs, sums in zip(tiles, _add_chunk(tiles, upper, lower, shrunk, chunk), strict=True):
            pairs[0], pairs[1] = sums
        return mgpu.FragmentedArray(_registers=registers, _layout=y.layout, _is_signed=None)

    return run(y, b, shrunk, jnp.int32(chunk))


def _own_eight(matrix: ir.Value, row: ir.Value, chunk: ir.Value) -> list[ir.Value]:
    """A thread holds eight consecutive inputs of both factors. That is not mma's order, but both have it."""
    column = arith.addi(arith.muli(chunk, index(CHUNK)), arith.muli(first_column(), index(4)))
    eight = vector.load(ir.VectorType.get((8,), ir.BF16Type.get()), matrix, [row, column], alignment=16)
    words = vector.bitcast(ir.VectorType.get((4,), word(0).type), eight)
    return [vector.extract(words, [], [i]) for i in range(4)]


def _add_chunk(
    sums: Any, upper: list[ir.Value], lower: list[ir.Value], x: ir.Value, chunk: ir.Value
) -> list[Any]:
    """To a warp's sums for each eight tokens of `x`, their product with this thread's two rows."""
    row, sums = divide(divide(thread_in_warpgroup(), 32)[1], 4)[0], list(sums)
    for tile in range(len(sums)):
        right = _own_eight(x, arith.addi(row, index(8 * tile)), chunk)
        for i in (0, 2):
            left = upper[i], lower[i], upper[i + 1], lower[i + 1]
            sums[tile] = warp_product(sums[tile], left, right[i : i + 2])
    return sums


def _multiply_chunks(x: Ref, a: Ref, parts: Ref, worker: Index, workers: int) -> None:
    """Each warp's sums over its own chunks, as [tokens, 16] in its row of `parts`."""
    tokens, chunks = x.shape[0], x.shape[1] // CHUNK

    @plgpu.inline_mgpu(arg_types=(SCALAR, READ_ONLY, READ_ONLY, plgpu.RefType()))
    def run(_: Any, worker: mgpu.FragmentedArray, x: ir.Value, a: ir.Value, parts: ir.Value) -> None:
        warp, lane = divide(thread_in_warpgroup(), 32)
        row, quarter = divide(lane, 4)
        first = arith.index_cast(ir.IndexType.get(), worker.registers.item())
        first = arith.addi(arith.muli(first, index(4)), warp)

        f32, rows = ir.F32Type.get(), (row, arith.addi(row, index(8)))
        sums = [[vector.broadcast(ir.VectorType.get((2,), f32), mgpu.c(0.0, f32))] * 2] * (tokens // 8)
        for turn in range(cdiv(chunks, 4 * workers)):
            wanted = arith.addi(first, index(4 * workers * turn))
            chunk = arith.minui(wanted, index(chunks - 1))
            inside = arith.cmpi(arith.CmpIPredicate.eq, wanted, chunk)
            upper, lower = (
                [arith.select(inside, w, word(0)) for w in _own_eight(a, own, chunk)] for own in rows
            )
            sums = _add_chunk(sums, upper, lower, x, chunk)
        own = arith.addi(arith.muli(quarter, index(2 * RANK_MULTIPLE)), row)
        for tile, half, token in np.ndindex(tokens // 8, 2, 2):
            place = arith.addi(own, index((8 * tile + token) * RANK_MULTIPLE + 8 * half))
            memref.store(vector.extract(sums[tile][half], [], [token]), parts, [warp, place])

    run(jnp.int32(worker), x, a, parts)
