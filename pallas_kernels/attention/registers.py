"""Attention's work a thread at a time: moving scattered rows, and widening int8."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, BFloat16, Float, Float32, Int8, Int32

from pallas_kernels.mosaic import PER_ROW, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.mosaic.threads import first_column, index, multiply_pairs, ptx, word

FOUR_COLUMNS = plgpu.Layout.WGMMA_UPCAST_2X
WIDENED_UNIT = 2.0**33  # What a 1 in `widen`'s result stands for.


def gather_rows(source: Ref, rows: Int32[Array, " 64"], *sequel: Ref) -> Float[Array, "64 columns"]:
    """Rows beyond `source` are read from `sequel`, which has its shape."""
    shape = (WGMMA_ROWS, source.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(PER_ROW, *[plgpu.RefType()] * (1 + len(sequel))),
        return_type=plgpu.ShapeDtypeStruct(shape, source.dtype, layout=WGMMA),
    )
    def run(_: Any, rows: mgpu.FragmentedArray, first: ir.Value, *others: ir.Value) -> mgpu.FragmentedArray:
        element, length = ir.MemRefType(first.type).element_type, index(ir.MemRefType(first.type).shape[0])
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        for row, own in zip(_own_rows(rows), registers.reshape(-1, 2).T, strict=True):
            source = first
            for other in others:
                beyond = arith.cmpi(arith.CmpIPredicate.sge, row, length)
                source, row = (
                    arith.select(beyond, other, source),
                    arith.select(beyond, arith.subi(row, length), row),
                )
            for tile in range(len(own)):
                at = [row, arith.addi(first_column(), index(8 * tile))]
                own[tile] = vector.load(
                    ir.VectorType.get((2,), element), source, at, alignment=_pair_bytes(element)
                )
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return run(rows, source, *sequel)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, WGMMA))
def scatter_rows(_: Any, target: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
    """A negative row is skipped."""
    for row, own in zip(_own_rows(rows), values.registers.reshape(-1, 2).T, strict=True):
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, index(0))):
            for tile, pair in enumerate(own):
                at = [row, arith.addi(first_column(), index(8 * tile))]
                vector.store(pair, target, at, alignment=_pair_bytes(values.mlir_dtype))


def widen(entries: Int8[Array, "64 dim"], scales: Float32[Array, " 64"]) -> BFloat16[Array, "64 dim"]:
    """`entries * scales / WIDENED_UNIT` in one multiply-add: as a bfloat16, a byte b reads b * 2**-133."""
    per_row = FOUR_COLUMNS.reduce(1)
    result = plgpu.ShapeDtypeStruct(entries.shape, jnp.bfloat16, layout=FOUR_COLUMNS)

    @plgpu.inline_mgpu(arg_types=(FOUR_COLUMNS, per_row, per_row), return_type=result)
    def run(_: Any, entries: mgpu.FragmentedArray, *terms: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        i32 = ir.IntegerType.get_signless(32)
        registers = np.empty_like(entries.registers)
        for i, four in enumerate(entries.registers.flat):
            floats = (mgpu.utils.bitcast(term.registers.flat[i % 2], i32) for term in terms)
            factor, offset = (ptx("prmt.b32 $0, $1, $1, 0x3232;", each) for each in floats)
            unsigned = arith.xori(mgpu.utils.bitcast(four, i32), word(0x80808080))
            pairs = [ptx(f"prmt.b32 $0, $1, 0, {bytes_};", unsigned) for bytes_ in ("0x4140", "0x4342")]
            wide = vector.from_elements(
                ir.VectorType.get((2,), i32), [multiply_pairs(p, factor, offset) for p in pairs]
            )
            registers.flat[i] = vector.bitcast(ir.VectorType.get((4,), ir.BF16Type.get()), wide)
        return mgpu.FragmentedArray(_registers=registers, _layout=entries.layout, _is_signed=None)

    return run(entries, scales * (2.0**133 / WIDENED_UNIT), scales * (-128 / WIDENED_UNIT))


def _own_rows(rows: mgpu.FragmentedArray) -> list[ir.Value]:
    return [arith.index_cast(ir.IndexType.get(), vector.extract(row, [], [0])) for row in rows.registers.flat]


def _pair_bytes(element: ir.Type) -> int:
    return 2 * mgpu.bytewidth(element)
