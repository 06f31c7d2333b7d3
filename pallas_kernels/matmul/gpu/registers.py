"""Moving the matmul's operands into registers and its result out, a thread at a time."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, memref, vector
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.matmul.gpu.unpacking import SHORTFALL, affine_word, unpack_pair
from pallas_kernels.matmul.layouts.gpu import ROWS, value_words
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import PER_ROW, READ_ONLY, WGMMA, Ref
from pallas_kernels.mosaic.threads import first_column, index, thread_in_warpgroup, word

_ROW_VALUES = plgpu.ShapeDtypeStruct((ROWS,), jnp.float32, layout=PER_ROW)


def dequantize(
    record: Ref, start: int, size: int, weight: PackedWeight, unscaled: bool
) -> tuple[BFloat16[Array, "ROWS size"], Float32[Array, " ROWS"] | None]:
    """`size` inputs from `start` of a record in shared memory -> an operand in registers.

    If `unscaled`, they share an affine word, and their product has yet to be multiplied by the scales.
    """
    bits, record_words = weight.bits, record.shape[0]
    operand = plgpu.ShapeDtypeStruct((ROWS, size), jnp.bfloat16, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=(operand, _ROW_VALUES))
    def run(_: Any, record: ir.Value) -> tuple[mgpu.FragmentedArray, ...]:
        i32, thread = ir.IntegerType.get_signless(32), thread_in_warpgroup()

        def load(count: int, offset: int, slot: ir.Value) -> list[ir.Value]:
            at = arith.addi(index(offset), arith.muli(slot, index(count)))
            words = vector.load(ir.VectorType.get((count,), i32), record, [at], alignment=4 * count)
            return [vector.extract(words, [], [i]) for i in range(count)]

        row_pair = arith.divui(thread, index(4))
        per_group = [load(2, at, row_pair) for at in range(value_words(bits), record_words, ROWS)]
        rows = list(zip(*per_group, strict=True))
        words = [each for offset in range(0, value_words(bits), 512) for each in load(4, offset, thread)]
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((ROWS, size)), object)
        for i in range(start // 4, (start + size) // 4):  # The compiler drops the loads that go unused.
            registers.flat[i - start // 4] = mgpu.utils.bitcast(
                unpack_pair(words, rows[i % 2], i, weight, unscaled),
                ir.VectorType.get((2,), ir.BF16Type.get()),
            )
        scales = [
            arith.bitcast(
                ir.F32Type.get(), arith.andi(affine_word(row, start * unscaled, weight), word(~0xFF))
            )
            for row in rows
        ]
        matrix = mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
        return matrix, _per_row(scales)

    matrix, scales = run(record)
    return matrix, 2 ** SHORTFALL[weight.encoding] * scales if unscaled else None


def load_rows(source: Ref, rows_paired: bool) -> Float32[Array, " ROWS"]:
    """A value for each output, from global memory."""

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=_ROW_VALUES)
    def run(_: Any, source: ir.Value) -> mgpu.FragmentedArray:
        return _per_row([memref.load(source, [row]) for row in each_own_row(rows_paired)])

    return run(source)


def load_left(source: Ref, rows_paired: bool) -> BFloat16[Array, "ROWS depth"]:
    """mma's left operand, from global memory."""
    layout = plgpu.Layout.MMA_LHS(jnp.bfloat16)
    result = plgpu.ShapeDtypeStruct(source.shape, jnp.bfloat16, layout=layout)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=result)
    def run(_: Any, source: ir.Value) -> mgpu.FragmentedArray:
        pair, rows = ir.VectorType.get((2,), ir.BF16Type.get()), each_own_row(rows_paired)
        registers = np.empty(layout.to_mgpu().registers_shape(result.shape), object)
        for column_tile, halves in enumerate(registers.reshape(-1, 2)):
            column = arith.addi(first_column(), index(8 * column_tile))
            halves[0], halves[1] = (vector.load(pair, source, [row, column], alignment=4) for row in rows)
        return mgpu.FragmentedArray(_registers=registers, _layout=layout.to_mgpu(), _is_signed=None)

    return run(source)


def sum_rows(y: Float32[Array, "ROWS tokens"], scratch: Ref) -> Float32[Array, " tokens"]:
    """Pallas's own sum would use one scratch for all warpgroups."""
    result = plgpu.ShapeDtypeStruct(y.shape[1:], y.dtype, layout=WGMMA.reduce(0))
    add = plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()), return_type=result)
    return add(lambda _, y, scratch: y.reduce("add", 0, scratch))(y, scratch)


def store_sums(sums: Float32[Array, " tokens"], out: Ref) -> None:
    """Newer JAX refuses a plain store to global memory that fills no whole cache line."""
    store = plgpu.inline_mgpu(arg_types=(WGMMA.reduce(0), plgpu.RefType()))
    store(lambda _, sums, out: sums.store_untiled(out, optimized=False))(sums, out)


def load_transposed(source: Ref, rows_paired: bool) -> Float32[Array, "ROWS tokens"]:
    """Reads `source.T` from global memory. `rows_paired` puts its rows in a record's order."""
    result = plgpu.ShapeDtypeStruct(source.shape[::-1], jnp.float32, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=result)
    def run(_: Any, source: ir.Value) -> mgpu.FragmentedArray:
        element, f32 = ir.MemRefType(source.type).element_type, ir.F32Type.get()
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(result.shape), object)
        for column_tile, halves in enumerate(registers.reshape(-1, 2)):
            columns = []
            for token in _own_tokens(column_tile):
                values = []
                for row, count in _own_rows(rows_paired):
                    run_type, alignment = (
                        ir.VectorType.get((count,), element),
                        count * mgpu.bytewidth(element),
                    )
                    loaded = vector.load(run_type, source, [token, row], alignment=alignment)
                    values += [vector.extract(loaded, [], [i]) for i in range(count)]
                columns.append(values if element == f32 else [arith.extf(f32, value) for value in values])
            for half, pair in enumerate(zip(*columns, strict=True)):
                halves[half] = _join(pair)
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return run(source)


def store_transposed(y: Float32[Array, "ROWS tokens"], out: Ref, rows_paired: bool) -> None:
    """Writes `y.T` to global memory. `rows_paired` says that its rows are in a record's order."""

    @plgpu.inline_mgpu(arg_types=(WGMMA, plgpu.RefType()))
    def run(_: Any, y: mgpu.FragmentedArray, out: ir.Value) -> None:
        element = ir.MemRefType(out.type).element_type
        for column_tile, halves in enumerate(y.registers.reshape(-1, 2)):
            for column, token in enumerate(_own_tokens(column_tile)):
                values = (vector.extract(half, [], [column]) for half in halves)
                for row, count in _own_rows(rows_paired):
                    stored = _join([next(values) for _ in range(count)])
                    if element != y.mlir_dtype:
                        stored = arith.truncf(ir.VectorType.get((count,), element), stored)
                    vector.store(stored, out, [token, row], alignment=count * mgpu.bytewidth(element))

    run(y, out)


def _own_tokens(column_tile: int) -> list[ir.Value]:
    return [arith.addi(first_column(), index(8 * column_tile + column)) for column in range(2)]


def _own_rows(rows_paired: bool) -> list[tuple[ir.Value, int]]:
    """This thread's two outputs, as the start and the length of each run of them."""
    row_pair = arith.divui(thread_in_warpgroup(), index(4))
    if rows_paired:
        return [(arith.muli(row_pair, index(2)), 2)]
    row = arith.addi(row_pair, arith.andi(row_pair, index(~7)))  # Warp w holds the 16 rows from 16 w.
    return [(row, 1), (arith.addi(row, index(8)), 1)]


def each_own_row(rows_paired: bool) -> list[ir.Value]:
    return [arith.addi(row, index(i)) for row, count in _own_rows(rows_paired) for i in range(count)]


def _per_row(values: Sequence[ir.Value]) -> mgpu.FragmentedArray:
    layout = PER_ROW.to_mgpu()
    registers = np.empty(layout.registers_shape((ROWS,)), object)
    registers.flat[0], registers.flat[1] = (_join([value]) for value in values)
    return mgpu.FragmentedArray(_registers=registers, _layout=layout, _is_signed=None)


def _join(values: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), list(values))
