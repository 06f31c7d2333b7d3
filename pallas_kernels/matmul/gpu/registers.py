"""Moving the matmul's operands into registers and its result out, a thread at a time."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, memref, vector
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.matmul.layouts.affine import stored_group
from pallas_kernels.matmul.layouts.gpu import E2M1_MOVES, ROWS, value_words
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import PER_ROW, READ_ONLY, WGMMA, Ref
from pallas_kernels.mosaic.threads import first_column, index, multiply_pairs, ptx, thread_in_warpgroup, word

# What truncating the scale in $1 to bfloat16 leaves out, in both halves of $0.
_SCALE_REMAINDER = """{
    .reg .b32 whole, high;
    and.b32 whole, $1, 0xffffff00;
    and.b32 high, $1, 0xffff0000;
    sub.f32 whole, whole, high;
    cvt.rn.bf16x2.f32 $0, whole, whole;
}"""
_BOTH_HALVES = [  # ptxas folds these into the multiplication that follows.
    f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; mov.b32 $0, {{{half}, {half}}}; }}"
    for half in ("low", "high")
]
# One multiplication makes an MXFP4 weight, 2**64 times too small. Scales from 2**66 on become infinite.
E2M1_HEADROOM = 64
_ROW_VALUES = plgpu.ShapeDtypeStruct((ROWS,), jnp.float32, layout=PER_ROW)


def _power_of_two(exponent: int, negative: bool = False) -> ir.Value:
    """In both halves of a word, as bfloat16."""
    return word((negative << 15 | exponent + 127 << 7) * 0x10001)


def _dequantize_pair(
    packed: ir.Value, shift: int, affine: ir.Value, weight: PackedWeight, unscaled: bool
) -> ir.Value:
    """The values at bit `shift` of each half of a word -> two bfloat16 weights, each rounded once.

    A byte read as a bfloat16 is exactly its value times 2**-133. So a mask and a multiply-add give
    (value - zero) / 64. What depends on `affine` alone is computed once: the compiler merges repeats.
    """
    byte, bit = divmod(shift, 8)
    values = arith.andi(arith.shrui(packed, word(8 * byte)), word((2**weight.bits - 1 << bit) * 0x10001))
    minus_zero = multiply_pairs(ptx("prmt.b32 $0, $1, 0, 0x4040;", affine), _power_of_two(127, negative=True))
    centred = multiply_pairs(values, _power_of_two(127 - bit), minus_zero)
    if unscaled:
        return centred
    scale = multiply_pairs(ptx("prmt.b32 $0, $1, $1, 0x3232;", affine), _power_of_two(6))
    if weight.scale_dtype == jnp.bfloat16:
        return multiply_pairs(centred, scale)
    remainder = multiply_pairs(ptx(_SCALE_REMAINDER, affine), _power_of_two(6))
    return multiply_pairs(centred, scale, multiply_pairs(centred, remainder))


def _e2m1_pair(packed: ir.Value, pair: int, exponents: ir.Value, byte: int) -> ir.Value:
    """A pair of a word, whose scale is that `byte` -> two bfloat16 weights, but for E2M1_HEADROOM."""

    def moved(bits: ir.Value, rotation: int, mask: int) -> ir.Value:
        return arith.andi(llvm.intr_fshl(bits, bits, word(rotation)), word(mask * 0x10001))

    values = functools.reduce(arith.ori, [moved(packed, *move) for move in E2M1_MOVES[pair]])
    scales = multiply_pairs(moved(exponents, (7, 31)[byte % 2], 0x7F80), _power_of_two(126 - E2M1_HEADROOM))
    return multiply_pairs(values, ptx(_BOTH_HALVES[byte // 2], scales))


def dequantize(
    record: Ref, start: int, size: int, weight: PackedWeight, unscaled: bool
) -> tuple[BFloat16[Array, "ROWS size"], Float32[Array, " ROWS"] | None]:
    """`size` inputs from `start` of a record in shared memory -> an operand in registers.

    If `unscaled`, they lie in one group, and the product with them has yet to be multiplied by the scales.
    """
    bits, group = weight.bits, stored_group(weight.group_size, weight.shape[1])
    record_words = record.shape[0]
    operand = plgpu.ShapeDtypeStruct((ROWS, size), jnp.bfloat16, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(READ_ONLY,), return_type=(operand, _ROW_VALUES))
    def run(_: Any, record: ir.Value) -> tuple[mgpu.FragmentedArray, ...]:
        i32, thread = ir.IntegerType.get_signless(32), thread_in_warpgroup()

        def load(count: int, offset: int, slot: ir.Value) -> list[ir.Value]:
            at = arith.addi(index(offset), arith.muli(slot, index(count)))
            words = vector.load(ir.VectorType.get((count,), i32), record, [at], alignment=4 * count)
            return [vector.extract(words, [], [i]) for i in range(count)]

        row_pair = arith.divui(thread, index(4))
        affine = [load(2, at, row_pair) for at in range(value_words(bits), record_words, ROWS)]
        words = [each for offset in range(0, value_words(bits), 512) for each in load(4, offset, thread)]
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((ROWS, size)), object)
        for i in range(start // 4, (start + size) // 4):  # The compiler drops the loads that go unused.
            which, place = divmod(i, 16 // bits)
            column_tile, half = divmod(i, 2)
            own = 8 * column_tile // group
            if weight.encoding == "mxfp4":
                pair = _e2m1_pair(words[which], place, affine[own // 4][half], own % 4)
            else:
                pair = _dequantize_pair(words[which], bits * place, affine[own][half], weight, unscaled)
            registers.flat[i - start // 4] = mgpu.utils.bitcast(
                pair, ir.VectorType.get((2,), ir.BF16Type.get())
            )
        scales = [
            arith.bitcast(ir.F32Type.get(), arith.andi(each, word(~0xFF)))
            for each in affine[start // group * unscaled]
        ]
        matrix = mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)
        return matrix, _per_row(scales)

    matrix, scales = run(record)
    return matrix, 64 * scales if unscaled else None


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
