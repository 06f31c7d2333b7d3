"""Loading and storing scattered rows of global memory, straight from the wgmma layout."""

from typing import Any

import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Float, Int32

from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Ref, first_column, index

PER_ROW = WGMMA.reduce(1)


def gather_rows(source: Ref, rows: Int32[Array, " 64"]) -> Float[Array, "64 columns"]:
    shape = (WGMMA_ROWS, source.shape[1])

    @plgpu.inline_mgpu(
        arg_types=(plgpu.RefType(), PER_ROW),
        return_type=plgpu.ShapeDtypeStruct(shape, source.dtype, layout=WGMMA),
    )
    def run(_: Any, source: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        element = ir.MemRefType(source.type).element_type
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(shape), object)
        for row, own in zip(_own_rows(rows), registers.reshape(-1, 2).T, strict=True):
            for tile in range(len(own)):
                at = [row, arith.addi(first_column(), index(8 * tile))]
                own[tile] = vector.load(
                    ir.VectorType.get((2,), element), source, at, alignment=_pair_bytes(element)
                )
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return run(source, rows)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), PER_ROW, WGMMA))
def scatter_rows(_: Any, target: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
    """A negative row is skipped."""
    for row, own in zip(_own_rows(rows), values.registers.reshape(-1, 2).T, strict=True):
        with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, index(0))):
            for tile, pair in enumerate(own):
                at = [row, arith.addi(first_column(), index(8 * tile))]
                vector.store(pair, target, at, alignment=_pair_bytes(values.mlir_dtype))


def _own_rows(rows: mgpu.FragmentedArray) -> list[ir.Value]:
    return [arith.index_cast(ir.IndexType.get(), vector.extract(row, [], [0])) for row in rows.registers.flat]


def _pair_bytes(element: ir.Type) -> int:
    return 2 * mgpu.bytewidth(element)
