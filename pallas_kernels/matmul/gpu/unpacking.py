"""One thread's arithmetic on the words of a record, which makes bfloat16 weights of them, two in a word.

What depends on a group alone is written for each pair, and computed once: the compiler merges repeats.
"""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm

from pallas_kernels.matmul.layouts.affine import stored_group
from pallas_kernels.matmul.layouts.gpu import E2M1_MOVES, affine_group
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.mosaic.threads import multiply_pairs, ptx, word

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
# An unscaled weight is too small by this power of two: one multiplication can lift a subnormal no further.
# MXFP4 is never scaled again, so its sums make up for it, and scales from 2**66 on become infinite.
SHORTFALL = {"int": 6, "fp8": 6, "nvfp4": 7, "mxfp4": 64}


def unpack_pair(
    values: Sequence[ir.Value], scales: Sequence[ir.Value], pair: int, weight: PackedWeight, unscaled: bool
) -> ir.Value:
    """Of a thread's pairs in a record, that of this number. `scales` are the words of that pair's row."""
    which, place = divmod(pair, 16 // weight.bits)
    column = pair // 2 * 8
    group = column // stored_group(weight.group_size, weight.shape[1])
    if weight.encoding == "mxfp4":
        return _mxfp4_pair(values[which], place, scales[group // 4], group % 4)
    affine = affine_word(scales, column, weight)
    if weight.encoding == "nvfp4":
        exact = _nvfp4_pair(values[which], place, scales[group // 4], group % 4)
    elif weight.encoding == "fp8":
        exact = multiply_pairs(_e4m3_pair(values[which], place), _power_of_two(120 - SHORTFALL["fp8"]))
    else:
        exact = _int_pair(values[which], place, affine, weight.bits)
    return exact if unscaled else _scaled(exact, affine, weight)


def affine_word(scales: Sequence[ir.Value], column: int, weight: PackedWeight) -> ir.Value:
    """Among a row's words in a record."""
    return scales[-1 if weight.encoding == "nvfp4" else column // affine_group(weight)]


def _power_of_two(exponent: int, negative: bool = False) -> ir.Value:
    """In both halves of a word, as bfloat16."""
    return word((negative << 15 | exponent + 127 << 7) * 0x10001)


def _moved(bits: ir.Value, rotation: int, mask: int) -> ir.Value:
    """Rotated to the left, and then masked in each half."""
    return arith.andi(llvm.intr_fshl(bits, bits, word(rotation)), word(mask * 0x10001))


def _scaled(exact: ir.Value, affine: ir.Value, weight: PackedWeight) -> ir.Value:
    """Each weight is rounded once."""
    lift = _power_of_two(SHORTFALL[weight.encoding])
    scale = multiply_pairs(ptx("prmt.b32 $0, $1, $1, 0x3232;", affine), lift)
    if weight.scale_dtype == jnp.bfloat16:
        return multiply_pairs(exact, scale)
    remainder = multiply_pairs(ptx(_SCALE_REMAINDER, affine), lift)
    return multiply_pairs(exact, scale, multiply_pairs(exact, remainder))


def _int_pair(packed: ir.Value, place: int, affine: ir.Value, bits: int) -> ir.Value:
    """A byte read as a bfloat16 is its value times 2**-133, so a mask and a multiply-add centre it."""
    byte, bit = divmod(bits * place, 8)
    values = arith.andi(arith.shrui(packed, word(8 * byte)), word((2**bits - 1 << bit) * 0x10001))
    minus_zero = multiply_pairs(ptx("prmt.b32 $0, $1, 0, 0x4040;", affine), _power_of_two(127, negative=True))
    return multiply_pairs(values, _power_of_two(127 - bit), minus_zero)


def _e4m3_pair(packed: ir.Value, byte: int) -> ir.Value:
    """That byte of each half, times 2**-120."""
    return arith.ori(_moved(packed, (8, 0)[byte], 0x8000), _moved(packed, (4, 28)[byte], 0x07F0))


def _e2m1_pair(packed: ir.Value, place: int) -> ir.Value:
    """Times 2**-126."""
    return functools.reduce(arith.ori, [_moved(packed, *move) for move in E2M1_MOVES[place]])


def _mxfp4_pair(packed: ir.Value, place: int, exponents: ir.Value, byte: int) -> ir.Value:
    values, lift = _e2m1_pair(packed, place), _power_of_two(126 - SHORTFALL["mxfp4"])
    scales = multiply_pairs(_moved(exponents, (7, 31)[byte % 2], 0x7F80), lift)
    return multiply_pairs(values, ptx(_BOTH_HALVES[byte // 2], scales))


def _nvfp4_pair(packed: ir.Value, place: int, group_scales: ir.Value, byte: int) -> ir.Value:
    """Times its group's scale, which loses nothing: the product has six significant bits."""
    scales = multiply_pairs(_e4m3_pair(group_scales, byte % 2), _power_of_two(120))
    scales = multiply_pairs(scales, _power_of_two(126 - SHORTFALL["nvfp4"]))
    return multiply_pairs(_e2m1_pair(packed, place), ptx(_BOTH_HALVES[byte // 2], scales))
