"""The layout of a quantised weight for Mosaic GPU kernels.

A record holds a tile of ROWS outputs by DEPTH inputs: first its values, in the order in which the
128 threads of a warpgroup hold a wgmma operand, so that each reads its share in 16-byte loads and
shuffles nothing; then an affine word for each row and group. That word is the scale as a float32
with the zero point in its lowest byte, which a 16-bit scale leaves free.

A thread's two rows of the operand are neighbouring outputs, so that it can store them as one word.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.matmul.weight import Codes, PackedWeight, join_lanes, split_lanes
from pallas_kernels.padding import pad_to

ROWS = 64
DEPTH = 128
SMALLEST_GROUP = 16  # The depth of one wgmma instruction.

# Output = (tile, warp, lane row, half); input = (record, load, word, column tile, lane column, pair).
# Stored: tile, record, load, thread (warp, lane row, lane column), word, lane (pair, column tile, half).
_VALUE_ORDER = (0, 4, 5, 1, 2, 8, 6, 9, 7, 3)
# Output = (tile, row); group = (record, group). Stored: tile, record, group, row.
_AFFINE_ORDER = (0, 2, 3, 1)


def value_words(bits: int) -> int:
    return ROWS * DEPTH * bits // 32


def stored_group(group_size: int, inputs: int) -> int:
    """The inputs that share one affine word."""
    return DEPTH if group_size >= inputs else math.gcd(group_size, DEPTH)


def _axes(tiles: int, depth: int, bits: int, group: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (tiles, 4, 8, 2, depth, bits // 2, 4, 8 // bits, 4, 2), (tiles, ROWS, depth, DEPTH // group)


def pack(codes: Codes) -> PackedWeight:
    outputs, inputs = codes.values.shape
    tiles, depth = -(-outputs // ROWS), -(-inputs // DEPTH)
    group = stored_group(codes.group_size, inputs)
    value_axes, affine_axes = _axes(tiles, depth, codes.bits, group)

    values = pad_to(codes.values, tiles * ROWS, depth * DEPTH).reshape(value_axes).transpose(_VALUE_ORDER)
    words = join_lanes(values.reshape(tiles, depth, -1, 32 // codes.bits), codes.bits)

    fine = codes.regroup(group)
    affine = lax.bitcast_convert_type(fine.scales.astype(jnp.float32), jnp.uint32) >> 8 << 8 | fine.zeros
    affine = pad_to(affine, tiles * ROWS, depth * DEPTH // group).reshape(affine_axes)
    affine = affine.transpose(_AFFINE_ORDER).reshape(tiles, depth, -1)

    packed = lax.bitcast_convert_type(jnp.concatenate([words, affine], -1), jnp.int32)
    # The kernel has no use for a float32 scale's last byte, but unpacking must give it back.
    exact_scales = (codes.scales,) if codes.scales.dtype == jnp.float32 else ()
    return PackedWeight.of(codes, "hopper", (packed, *exact_scales))


def unpack(weight: PackedWeight) -> Codes:
    packed, *exact_scales = weight.arrays
    outputs, inputs = weight.shape
    tiles, depth, _ = packed.shape
    group = stored_group(weight.group_size, inputs)
    value_axes, affine_axes = _axes(tiles, depth, weight.bits, group)

    def restore(stored: jnp.ndarray, axes: tuple[int, ...], order: tuple[int, ...]) -> jnp.ndarray:
        stored = stored.reshape([axes[axis] for axis in order])
        return stored.transpose(*np.argsort(order)).reshape(tiles * ROWS, -1)[:outputs]

    words, affine = jnp.split(lax.bitcast_convert_type(packed, jnp.uint32), [value_words(weight.bits)], -1)
    values = restore(split_lanes(words, weight.bits), value_axes, _VALUE_ORDER)[:, :inputs]
    affine = restore(affine, affine_axes, _AFFINE_ORDER)[:, np.arange(0, inputs, weight.group_size) // group]
    scales = lax.bitcast_convert_type(affine >> 8 << 8, jnp.float32).astype(weight.scale_dtype)
    zeros = (affine & 0xFF).astype(jnp.uint8)
    return Codes(values, exact_scales[0] if exact_scales else scales, zeros, weight.bits, weight.group_size)
