"""The layout of a quantised weight for Mosaic GPU kernels.

A record holds a tile of ROWS outputs by DEPTH inputs: first its values, in the order in which the
128 threads of a warpgroup hold a wgmma operand, so that each reads its share in 16-byte loads and
shuffles nothing; then an affine word (see `affine`) for each row and group.

4-bit floats need only a byte of that, so there a row has a word for every four groups, and in NVFP4 then an
affine word with its row scale. The bits of the values are shuffled within a word, as `E2M1_MOVES` says.

A thread's two rows of the operand are neighbouring outputs, so that it can store them as one word.
"""

import itertools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, UInt32

from pallas_kernels.matmul.layouts.affine import (
    DEPTH,
    affine_words,
    codes_from_affine,
    exact_scales,
    scale_words,
    stored_group,
)
from pallas_kernels.matmul.weight import Codes, PackedWeight, Weight, join_lanes, split_lanes
from pallas_kernels.padding import cdiv, pad_to, round_up

ROWS = 64  # The outputs of a tile, and the rows of one wgmma instruction.

# Output = (tile, warp, lane row, half); input = (record, load, word, column tile, lane column, pair).
# Stored: tile, record, load, thread (warp, lane row, lane column), word, lane (pair, column tile, half).
_VALUE_ORDER = (0, 4, 5, 1, 2, 8, 6, 9, 7, 3)
# Output = (tile, row); group = (record, group). Stored: tile, record, group, row.
_AFFINE_ORDER = (0, 2, 3, 1)

# An E2M1 value with its sign in bit 15 of a bfloat16, and the rest in bits 8 to 6, reads as itself times
# 2**-126. For each of a word's four pairs: the rotations to the left that take its bits there, and which.
E2M1_MOVES = (((6, 0x81C0),), ((2, 0x81C0),), ((28, 0x81C0),), ((0, 0x8180), (24, 0x0040)))
_SCALE_BYTE = {"mxfp4": 23, "nvfp4": 0}  # Its lowest bit, in an affine word.


def affine_group(weight: PackedWeight) -> int:
    """The inputs that share an affine word of a record."""
    return DEPTH if weight.encoding == "nvfp4" else stored_group(weight.group_size, weight.shape[1])


def value_words(bits: int) -> int:
    return ROWS * DEPTH * bits // 32


def first_tiles(weights: Sequence[Weight]) -> list[int]:
    """Where each weight's tiles start when their outputs are laid end to end; then their number."""
    return [0, *itertools.accumulate(cdiv(weight.shape[-2], ROWS) for weight in weights)]


def split_outputs(out: Float[Array, "tokens tiles*ROWS"], weights: Sequence[Weight]) -> tuple[Array, ...]:
    starts = [tile * ROWS for tile in first_tiles(weights)[:-1]]
    return tuple(out[:, start : start + w.shape[0]] for start, w in zip(starts, weights, strict=True))


def _axes(tiles: int, depth: int, bits: int, group: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    return (tiles, 4, 8, 2, depth, bits // 2, 4, 8 // bits, 4, 2), (tiles, ROWS, depth, DEPTH // group)


def _shuffle_e2m1(words: UInt32[Array, "*shape"], back: bool = False) -> UInt32[Array, "*shape"]:
    shuffled = jnp.zeros_like(words)
    for half, pair, bit in np.ndindex(2, 4, 4):
        place = (6, 7, 8, 15)[bit]
        (rotation,) = (rotation for rotation, mask in E2M1_MOVES[pair] if mask >> place & 1)
        source, target = (16 * half + 4 * pair + bit, (16 * half + place - rotation) % 32)[
            :: -1 if back else 1
        ]
        shuffled |= (words >> source & 1) << target
    return shuffled


def pack(codes: Codes) -> PackedWeight:
    outputs, inputs = codes.values.shape
    tiles, depth = cdiv(outputs, ROWS), cdiv(inputs, DEPTH)
    group = stored_group(codes.group_size, inputs)
    value_axes, affine_axes = _axes(tiles, depth, codes.bits, group)

    values = pad_to(codes.values, tiles * ROWS, depth * DEPTH).reshape(value_axes).transpose(_VALUE_ORDER)
    packed_ints = join_lanes(values.reshape(tiles, depth, -1, 32 // codes.bits), codes.bits)

    affine = pad_to(affine_words(codes), tiles * ROWS, depth * DEPTH // group).reshape(affine_axes)
    if codes.encoding in _SCALE_BYTE:
        packed_ints = _shuffle_e2m1(packed_ints)
        small = pad_to((affine >> _SCALE_BYTE[codes.encoding]).astype(jnp.uint8), round_up(DEPTH // group, 4))
        affine = join_lanes(small.reshape(tiles, ROWS, depth, -1, 4), 8)
    if codes.row_scales is not None:
        per_row = pad_to(scale_words(codes.row_scales), tiles * ROWS, 1).reshape(tiles, ROWS, 1, 1)
        affine = jnp.concatenate([affine, per_row.repeat(depth, 2)], -1)
    affine = affine.transpose(_AFFINE_ORDER).reshape(tiles, depth, -1)

    packed = lax.bitcast_convert_type(jnp.concatenate([packed_ints, affine], -1), jnp.int32)
    return PackedWeight.of(codes, "hopper", (packed, *exact_scales(codes)))


def unpack(weight: PackedWeight) -> Codes:
    packed, *exact = weight.arrays
    outputs, inputs = weight.shape
    tiles, depth, _ = packed.shape
    group = stored_group(weight.group_size, inputs)
    value_axes, affine_axes = _axes(tiles, depth, weight.bits, group)

    def restore(stored: Array, axes: tuple[int, ...], order: tuple[int, ...]) -> Array:
        stored = stored.reshape([axes[axis] for axis in order])
        return stored.transpose(*np.argsort(order)).reshape(tiles * ROWS, -1)[:outputs]

    packed_ints, affine = jnp.split(
        lax.bitcast_convert_type(packed, jnp.uint32), [value_words(weight.bits)], -1
    )
    if weight.encoding in _SCALE_BYTE:
        packed_ints = _shuffle_e2m1(packed_ints, back=True)
        small = split_lanes(affine.reshape(tiles, depth, -1, ROWS), 8, axis=-2, dtype=jnp.uint32)
        affine = small.reshape(tiles, depth, -1, ROWS)[:, :, : DEPTH // group] << _SCALE_BYTE[weight.encoding]
    values = restore(split_lanes(packed_ints, weight.bits), value_axes, _VALUE_ORDER)[:, :inputs]
    return codes_from_affine(weight, values, restore(affine, affine_axes, _AFFINE_ORDER), *exact)
