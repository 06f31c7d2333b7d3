"""Attention's two products by single warps, with mma.sync.

Each warp has 16 rows of queries and a share of a slot's keys: all of them, or when there are too few
queries for four warps, one of `warp_splits` parts. int8 entries are widened on their way to the tensor cores.
"""

import functools
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.attention.gpu.registers import FOUR_COLUMNS
from pallas_kernels.attention.gpu.widening import ALTERNATES, NEIGHBOURS, as_word, widen
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Ref, tiles_of
from pallas_kernels.mosaic.products import warp_product, zeros
from pallas_kernels.mosaic.threads import (
    address,
    divide,
    first_column,
    index,
    thread_in_warpgroup,
    tiled_place,
    word,
)


def query_column(column: ir.Value) -> ir.Value:
    """Where to keep a query's column for int8 keys, of which a thread takes four columns and not two."""
    (sixteen, within), (pair, odd) = divide(column, 16), divide(divide(column, 4)[1], 2)
    terms = (sixteen, 16), (pair, 8), (divide(within, 4)[0], 2), (odd, 1)
    return functools.reduce(arith.addi, [arith.muli(term, index(size)) for term, size in terms])


def times_keys(queries: Ref, keys: list[Ref]) -> Float32[Array, "64 share"]:
    """`queries` has 64 / warp_splits rows. `keys` are entries, then any scales."""
    (rows, dim), warp_splits = queries.shape, WGMMA_ROWS // queries.shape[0]
    share = keys[0].shape[0] // warp_splits
    result = plgpu.ShapeDtypeStruct((WGMMA_ROWS, share), jnp.float32, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA, _types([queries])[0], _types(keys)), return_type=result)
    def run(
        _: Any, total: mgpu.FragmentedArray, queries: ir.Value, held: list[ir.Value]
    ) -> mgpu.FragmentedArray:
        total = total.copy()
        sums, (warp, lane) = total.registers.reshape(-1, 2, 2), divide(thread_in_warpgroup(), 32)
        first_row, (chunk, row) = divide(arith.muli(warp, index(16)), rows)[1], divide(lane, 16)
        for column in range(0, dim, step := 32 // keys[0].dtype.itemsize):
            lefts = [
                _load_matrices(queries, arith.addi(first_row, row), column + i, chunk)
                for i in range(0, step, 16)
            ]
            for block, key in enumerate(_own_keys(share, warp_splits)):
                for i, right in enumerate(_key_operands(key, column, *held)):
                    sums[block, i % 2] = warp_product(sums[block, i % 2], lefts[i // 2], right)
        return total

    return run(zeros(share), queries, keys)


def add_values(
    total: Float32[Array, "64 dim"], weights: BFloat16[Array, "64 share"], values: list[Ref], rows: int
) -> Float32[Array, "64 dim"]:
    """With int8 values, the columns of `total` are in an order of their own, which `in_order` undoes.

    If a warp has at most eight `rows`, an instruction's other eight hold the next columns. That frees
    enough registers for one more block on a multiprocessor.
    """
    (keys, dim), share = values[0].shape, weights.shape[1]
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(WGMMA, WGMMA, _types(values)), return_type=result)
    def run(
        _: Any, total: mgpu.FragmentedArray, weights: mgpu.FragmentedArray, held: list[ir.Value]
    ) -> mgpu.FragmentedArray:
        total = total.copy()
        sums = total.registers.reshape(-1, 2)
        if rows <= 8:
            sums[:, 1] = vector.broadcast(sums[0, 1].type, mgpu.c(0.0, total.mlir_dtype))
            sums = total.registers.reshape(-1, 2, 2)[:, :, 0]
        for left, key in zip(weights.registers.reshape(-1, 4), _own_keys(share, keys // share), strict=True):
            a, b, c, d = map(as_word, left)
            lefts = [[a, word(0), c, word(0)], [word(0), a, word(0), c]] if rows <= 8 else [[a, b, c, d]]
            for column in range(0, dim, 32 // values[0].dtype.itemsize):
                for tile, right in enumerate(_value_operands(key, column, *held), column // 8):
                    place, half = divmod(tile, len(lefts))
                    sums[place] = warp_product(sums[place], lefts[half], right)
        return total

    return run(total, weights, values)


def in_order(total: Float32[Array, "64 dim"]) -> Float32[Array, "64 dim"]:
    """Of every 16 columns, the even ones came first."""
    result = plgpu.ShapeDtypeStruct(total.shape, total.dtype, layout=FOUR_COLUMNS)

    @plgpu.inline_mgpu(arg_types=(WGMMA,), return_type=result)
    def run(_: Any, total: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        layout = FOUR_COLUMNS.to_mgpu()
        registers = np.empty(layout.registers_shape(total.shape), object)
        for i, (even, odd) in enumerate(total.registers.reshape(-1, 2, 2).swapaxes(1, 2).reshape(-1, 2)):
            registers.flat[i] = vector.shuffle(even, odd, [0, 2, 1, 3])
        return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)

    return run(total)


def _types(matrix: list[Ref]) -> list[Any]:
    return [plgpu.RefType(tiles_of(matrix[0].dtype, matrix[0].shape[1])), plgpu.RefType()][: len(matrix)]


def _own_keys(share: int, warp_splits: int) -> list[ir.Value]:
    """The first of every 16 in this warp's share."""
    first = arith.muli(divide(thread_in_warpgroup(), 128 // warp_splits)[0], index(share))
    return [arith.addi(first, index(offset)) for offset in range(0, share, 16)]


def _key_operands(
    key: ir.Value, column: int, entries: ir.Value, scales: ir.Value | None = None
) -> list[list[ir.Value]]:
    """32 bytes of 16 keys: for every 16 columns, two words for the first eight keys and two for the rest."""
    lane = divide(thread_in_warpgroup(), 32)[1]
    eighth, row = divide(lane, 8)
    half, chunk = divide(eighth, 2)
    a, b, c, d = _load_matrices(
        entries, arith.addi(key, arith.addi(row, arith.muli(half, index(8)))), column, chunk
    )
    if scales is None:
        return [[a, b], [c, d]]
    first, second = _load_scales(scales, arith.addi(key, divide(lane, 4)[0]), (0, 8))
    return [
        widen(four, (scale, scale), NEIGHBOURS)
        for four, scale in ((a, first), (c, second), (b, first), (d, second))
    ]


def _value_operands(
    key: ir.Value, column: int, entries: ir.Value, scales: ir.Value | None = None
) -> list[list[ir.Value]]:
    """32 bytes of 16 values: two words for every eight columns."""
    chunk, row = divide(divide(thread_in_warpgroup(), 32)[1], 16)
    a, b, c, d = _load_matrices(entries, arith.addi(key, row), column, chunk, ".trans")
    if scales is None:
        return [[a, b], [c, d]]
    # Transposed as pairs of bytes, a word has two columns of one value and then of the next.
    s, t, u, v = _load_scales(scales, arith.addi(key, first_column()), (0, 1, 8, 9))
    halves = [
        (widen(early, (s, t), ALTERNATES), widen(late, (u, v), ALTERNATES))
        for early, late in ((a, b), (c, d))
    ]
    return [[early[odd], late[odd]] for early, late in halves for odd in range(2)]


def _load_matrices(
    entries: ir.Value, row: ir.Value, column: int, chunk: ir.Value, order: str = ""
) -> tuple[ir.Value, ...]:
    """Each lane names 16 bytes, the `chunk`th from `column` of `row`; eight lanes' make a matrix."""
    i32, tiles = ir.IntegerType.get_signless(32), ir.MemRefType(entries.type)
    itemsize = mgpu.bytewidth(tiles.element_type)
    first = address(entries, tiled_place(entries, row, arith.muli(chunk, index(16 // itemsize))))
    # Derived from the first column's address, the others take no registers.
    tile, within = divmod(column, tiles.shape[-1])
    at = arith.addi(arith.xori(first, word(within * itemsize)), word(tile * 8 * tiles.shape[-1] * itemsize))
    text = f"ldmatrix.sync.aligned.m8n8.x4{order}.shared.b16 {{$0,$1,$2,$3}}, [$4];"
    return mgpu.utils.inline_ptx(text, at, result_types=[i32] * 4, has_side_effects=True, convergent=True)


def _load_scales(scales: ir.Value, key: ir.Value, offsets: tuple[int, ...]) -> list[ir.Value]:
    return [memref.load(scales, [arith.addi(key, index(offset))]) for offset in offsets]
