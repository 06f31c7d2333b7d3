"""Moving scattered rows between memory and a warpgroup's registers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, Int32, Shaped

from pallas_kernels.mosaic import READ_ONLY, WGMMA, Ref, tiles_of
from pallas_kernels.mosaic.threads import divide, index, thread_in_warpgroup, tiled_place

Layout = Any  # Of a matrix in registers. Neighbouring lanes hold neighbouring columns.
WARPS = 4
FOUR_COLUMNS = plgpu.Layout.WGMMA_8BIT  # As WGMMA, but a thread's columns come in fours.


@functools.cache
def warp_rows(dim: int) -> Layout:
    """A warp to each row, so that a few rows take few instructions. A thread has both of RoPE's partners."""
    run = min(dim // 64, 2)
    tiling = plgpu.Tiling(((WARPS, 32 * run), (run,)))
    return plgpu.Layout.TILED(tiling, warp_dims=(-3,), lane_dims=(-2,), vector_dim=-1)


def row_numbers(count: int, layout: Layout) -> Int32[Array, " count"]:
    return plgpu.broadcasted_iota(jnp.int32, (count,), 0, layout=layout.reduce(1))


def per_row(
    values: Shaped[Array, " rows"], columns: int, layout: Layout = WGMMA
) -> Shaped[Array, "rows columns"]:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (len(values), columns), [0]), layout)


def gather_rows(
    source: Ref, rows: Int32[Array, " rows"], layout: Layout, columns: int | slice = slice(None)
) -> Shaped[Array, "rows *columns"]:
    """`source[rows, columns]`, for one column or a run of them from the first."""
    single, signed = isinstance(columns, int), True if source.dtype == jnp.int32 else None
    shape = (len(rows), *np.empty(source.shape[1])[columns].shape)
    result = plgpu.ShapeDtypeStruct(shape, source.dtype, layout=layout.reduce(1) if single else layout)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY, layout.reduce(1)), return_type=result)
    def run(_: Any, source: ir.Value, rows: mgpu.FragmentedArray) -> mgpu.FragmentedArray:
        held: Any = result.layout.to_mgpu()
        element = ir.MemRefType(source.type).element_type
        register = ir.VectorType.get((held.vector_length,), element)
        registers = np.empty(held.registers_shape(shape), object)
        for row, own in own_pieces(rows, registers, layout, columns if isinstance(columns, int) else 0):
            for place, column in own:
                registers.flat[place] = vector.load(
                    register, source, [row, column], alignment=mgpu.bytewidth(register)
                )
        return mgpu.FragmentedArray(_registers=registers, _layout=held, _is_signed=signed)

    return run(source, rows)


def scatter_rows(
    target: Ref,
    rows: Int32[Array, " rows"],
    values: Shaped[Array, "rows *columns"],
    layout: Layout,
    column: int = 0,
    tiled: bool = False,
    reorder: Callable[[ir.Value], ir.Value] | None = None,
) -> None:
    """Stores whole rows, or one value of each in `column`. A negative row is skipped."""
    target_type = plgpu.RefType(tiles_of(target.dtype, target.shape[-1]) if tiled else ())

    @plgpu.inline_mgpu(
        arg_types=(target_type, layout.reduce(1), layout if values.ndim == 2 else layout.reduce(1))
    )
    def run(_: Any, target: ir.Value, rows: mgpu.FragmentedArray, values: mgpu.FragmentedArray) -> None:
        for row, own in own_pieces(rows, values.registers, layout, column):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.sge, row, index(0))):
                for place, start in own:
                    register = values.registers.flat[place]
                    start = start if reorder is None else reorder(start)
                    at = tiled_place(target, row, start) if tiled else [row, start]
                    vector.store(register, target, at, alignment=mgpu.bytewidth(register.type))

    run(target, rows, values)


def own_pieces(
    rows: mgpu.FragmentedArray, registers: np.ndarray, layout: Layout, column: int
) -> Iterator[tuple[ir.Value, list[tuple[int, ir.Value]]]]:
    """Each row of this thread, with the flat place and first column of each of its registers.

    A vector, with one value to a row, counts as `column`.
    """
    held = layout.to_mgpu()
    width, run = held.base_tile_shape[1], held.vector_length
    first = arith.muli(divide(thread_in_warpgroup(), width // run)[1], index(run))
    places = np.arange(registers.size).reshape(len(registers), registers.size // rows.registers.size, -1)
    for row, own in zip(
        rows.registers.flat, places.swapaxes(1, 2).reshape(rows.registers.size, -1), strict=True
    ):
        columns = [arith.addi(first, index(tile * width)) for tile in range(len(own))]
        if registers.shape == rows.registers.shape:
            columns = [index(column)]
        yield (
            arith.index_cast(ir.IndexType.get(), vector.extract(row, [], [0])),
            list(zip(own, columns, strict=True)),
        )
