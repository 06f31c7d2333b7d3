"""Below Pallas: a thread's own indices, inline PTX, and barriers among threads."""

from collections.abc import Sequence
from typing import Any

from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm

SCALAR = plgpu.Layout.WG_SPLAT(())  # How inline code takes a Pallas scalar.


@plgpu.inline_mgpu()
def warpgroup_barrier(_: Any) -> None:
    mgpu.warpgroup_barrier()


@plgpu.inline_mgpu()
def block_barrier(_: Any) -> None:
    gpu.barrier()


def index(value: int) -> ir.Value:
    return mgpu.c(value, ir.IndexType.get())


def word(value: int) -> ir.Value:
    return mgpu.c(value, ir.IntegerType.get_signless(32))


def thread_in_warpgroup() -> ir.Value:
    return arith.remui(gpu.thread_id(gpu.Dimension.x), index(128))


def first_column() -> ir.Value:
    """The first of the two columns that this thread holds in every eight of the wgmma layout."""
    return arith.muli(arith.remui(thread_in_warpgroup(), index(4)), index(2))


def ptx(text: str, *words: ir.Value) -> ir.Value:
    """Inline PTX from 32-bit registers $1, $2... to the register $0."""
    return llvm.inline_asm(ir.IntegerType.get_signless(32), list(words), text, "=r" + ",r" * len(words))


def multiply_pairs(a: ir.Value, b: ir.Value, plus: ir.Value | None = None) -> ir.Value:
    """Words of two bfloat16s, subnormal ones too. Ampere has no other instruction for them."""
    return ptx("fma.rn.bf16x2 $0, $1, $2, $3;", a, b, word(0x80008000) if plus is None else plus)


def effect(text: str, *values: ir.Value) -> None:
    """Inline PTX that reads the registers $0, $1... and touches memory."""
    constraints = [{"i32": "r", "i64": "l", "f32": "f"}[str(value.type)] for value in values]
    void = ir.Type.parse("!llvm.void")
    llvm.inline_asm(void, list(values), text, ",".join([*constraints, "~{memory}"]), has_side_effects=True)


def instruction(text: str) -> None:
    """Inline PTX that has an effect and no operands."""
    plgpu.inline_mgpu()(lambda _: effect(text))()


def pause(cycles: int) -> None:
    """A spin wait: `nanosleep` may take twice as long as it is asked to."""
    instruction(
        f"""{{
        .reg .pred early;
        .reg .b32 start, passed;
        mov.u32 start, %clock;
        again: mov.u32 passed, %clock;
        sub.u32 passed, passed, start;
        setp.lt.u32 early, passed, {cycles};
        @early bra again;
    }}"""
    )


def divide(value: ir.Value, divisor: int) -> tuple[ir.Value, ir.Value]:
    return arith.divui(value, index(divisor)), arith.remui(value, index(divisor))


def tiled_place(tiles: ir.Value, row: ir.Value, column: ir.Value) -> list[ir.Value]:
    """Where an element of a matrix is in its swizzled tiles."""
    tiles_type = ir.MemRefType(tiles.type)
    tile_columns, itemsize = tiles_type.shape[-1], mgpu.bytewidth(tiles_type.element_type)
    (row_tile, tile_row), (column_tile, tile_column) = divide(row, 8), divide(column, tile_columns)
    # The swizzle XORs the number of a 16-byte chunk with that of its 128-byte line.
    line, _ = divide(tile_row, 128 // (tile_columns * itemsize))
    return [row_tile, column_tile, tile_row, arith.xori(tile_column, arith.muli(line, index(16 // itemsize)))]


def pointer(ref: ir.Value, place: Sequence[ir.Value] = ()) -> ir.Value:
    return mgpu.utils.memref_ptr(mgpu.memref_slice(ref, tuple(place)) if place else ref)


def address(ref: ir.Value, place: Sequence[ir.Value] = ()) -> ir.Value:
    """As an integer: of 32 bits in shared memory, and 64 in global."""
    bits = 32 if mgpu.utils.is_smem_ref(ref) else 64
    return llvm.ptrtoint(ir.IntegerType.get_signless(bits), pointer(ref, place))
