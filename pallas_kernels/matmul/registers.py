"""Moving the matmul's operands into registers and its result out, a thread at a time."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.matmul.records import DEPTH, ROWS, stored_group, value_words
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic import WGMMA, Ref, first_column, index, ptx, thread_in_warpgroup

# The low bits of each half of $1 -> two bfloat16s that are the values plus a constant, exactly.
# Up to seven bits ORed into the mantissa of 128.0 read as 128 + value. An eighth chooses between
# subtracting 128 and 256.
_WIDEN = {
    4: "lop3.b32 $0, $1, 0x000f000f, 0x43004300, 0xea;",
    8: """{
        .reg .b32 low, high;
        lop3.b32 low, $1, 0x007f007f, 0x43004300, 0xea;
        lop3.b32 high, $1, 0x00800080, 0x43004300, 0xae;
        sub.rn.bf16x2 $0, low, high;
    }""",
}
# What truncating the scale in $1 to bfloat16 leaves out, in both halves.
_SCALE_REMAINDER = """{
    .reg .b32 whole, high;
    and.b32 whole, $1, 0xffffff00;
    and.b32 high, $1, 0xffff0000;
    sub.f32 whole, whole, high;
    cvt.rn.bf16x2.f32 $0, whole, whole;
}"""


def dequantize(record: Ref, weight: PackedWeight) -> BFloat16[Array, "ROWS DEPTH"]:
    """One record in shared memory -> a wgmma operand, each value rounded once."""
    bits, group = weight.bits, stored_group(weight.group_size, weight.shape[1])
    operand = plgpu.ShapeDtypeStruct((ROWS, DEPTH), jnp.bfloat16, layout=WGMMA)

    def dequantize_pair(word: ir.Value, affine: ir.Value) -> ir.Value:
        # What depends on `affine` alone is computed once: the compiler merges the repeats.
        zero = ptx(_WIDEN[bits], ptx("prmt.b32 $0, $1, $1, 0x0000;", affine))
        scale = ptx("prmt.b32 $0, $1, $1, 0x3232;", affine)
        centred = ptx("sub.rn.bf16x2 $0, $1, $2;", ptx(_WIDEN[bits], word), zero)
        if weight.scale_dtype == jnp.bfloat16:
            return ptx("mul.rn.bf16x2 $0, $1, $2;", centred, scale)
        correction = ptx("mul.rn.bf16x2 $0, $1, $2;", centred, ptx(_SCALE_REMAINDER, affine))
        return ptx("fma.rn.bf16x2 $0, $1, $2, $3;", centred, scale, correction)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=operand)
    def run(_: Any, record: ir.Value) -> mgpu.FragmentedArray:
        i32, thread = ir.IntegerType.get_signless(32), thread_in_warpgroup()

        def load(count: int, offset: int, slot: ir.Value) -> list[ir.Value]:
            at = arith.addi(index(offset), arith.muli(slot, index(count)))
            words = vector.load(ir.VectorType.get((count,), i32), record, [at], alignment=4 * count)
            return [vector.extract(words, [], [i]) for i in range(count)]

        row_pair = arith.divui(thread, index(4))
        affine = [load(2, value_words(bits) + g * ROWS, row_pair) for g in range(DEPTH // group)]
        words = [word for offset in range(0, value_words(bits), 512) for word in load(4, offset, thread)]
        registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape((ROWS, DEPTH)), object)
        for i in range(registers.size):
            word, place = divmod(i, 16 // bits)
            column_tile, half = divmod(i, 2)
            shifted = arith.shrui(words[word], mgpu.c(bits * place, i32))
            pair = dequantize_pair(shifted, affine[8 * column_tile // group][half])
            registers.flat[i] = mgpu.utils.bitcast(pair, ir.VectorType.get((2,), ir.BF16Type.get()))
        return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

    return run(record)


def load_transposed(source: Ref, rows_paired: bool) -> Float32[Array, "ROWS tokens"]:
    """Reads `source.T` from global memory. `rows_paired` puts its rows in a record's order."""
    result = plgpu.ShapeDtypeStruct(source.shape[::-1], jnp.float32, layout=WGMMA)

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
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
            for half, values in enumerate(zip(*columns, strict=True)):
                halves[half] = _join(values)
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


def _join(values: Sequence[ir.Value]) -> ir.Value:
    return vector.from_elements(ir.VectorType.get((len(values),), values[0].type), list(values))
