"""The layout of a quantised weight for the TPU kernel.

Outputs lie along the lanes, in tiles of LANES. Inputs lie along the sublanes, in slabs of DEPTH. A
slab's words are ordered so that one shift and one mask give a quarter of its inputs, in order, and
nothing moves between sublanes. A second array has an affine word for each group and output.
"""

import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.backend import LANES, SUBLANES
from pallas_kernels.matmul.layouts.affine import (
    DEPTH,
    affine_words,
    codes_from_affine,
    exact_scales,
    stored_group,
)
from pallas_kernels.matmul.weight import Codes, PackedWeight, join_lanes, split_lanes
from pallas_kernels.padding import cdiv, pad_to, round_up

QUARTERS = 4

# Output = (tile, lane); input = (slab, quarter, row, half). Stored: tile, slab, row, lane, (half, quarter).
# A word of 4-bit values has two halves, because it becomes two rows of bfloat16.
_VALUE_ORDER = (0, 2, 4, 1, 5, 3)


def slab_rows(bits: int) -> int:
    return DEPTH * bits // 32


def _value_axes(tiles: int, slabs: int, bits: int) -> tuple[int, ...]:
    return tiles, LANES, slabs, QUARTERS, slab_rows(bits), 8 // bits


def pack(codes: Codes) -> PackedWeight:
    outputs, inputs = codes.values.shape
    tiles, slabs = cdiv(outputs, LANES), cdiv(inputs, DEPTH)
    values = pad_to(codes.values, tiles * LANES, slabs * DEPTH).reshape(_value_axes(tiles, slabs, codes.bits))
    packed_ints = join_lanes(
        values.transpose(_VALUE_ORDER).reshape(tiles, -1, LANES, 32 // codes.bits), codes.bits
    )

    groups = round_up(slabs * DEPTH // stored_group(codes.group_size, inputs), SUBLANES)
    affine = pad_to(affine_words(codes), tiles * LANES, groups).reshape(tiles, LANES, groups).swapaxes(1, 2)
    signed = (lax.bitcast_convert_type(array, jnp.int32) for array in (packed_ints, affine))
    return PackedWeight.of(codes, "tpu", (*signed, *exact_scales(codes)))


def unpack(weight: PackedWeight) -> Codes:
    packed_ints, affine = (lax.bitcast_convert_type(array, jnp.uint32) for array in weight.arrays[:2])
    outputs, inputs = weight.shape
    tiles = len(packed_ints)
    axes = _value_axes(tiles, packed_ints.shape[1] // slab_rows(weight.bits), weight.bits)
    values = split_lanes(packed_ints, weight.bits).reshape([axes[axis] for axis in _VALUE_ORDER])
    values = values.transpose(*np.argsort(_VALUE_ORDER)).reshape(tiles * LANES, -1)[:outputs, :inputs]
    affine = affine.swapaxes(1, 2).reshape(tiles * LANES, -1)[:outputs]
    return codes_from_affine(weight, values, affine, *weight.arrays[2:])
