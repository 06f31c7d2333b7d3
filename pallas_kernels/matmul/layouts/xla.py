"""The layout of a quantised weight for plain XLA.

A 32-bit word holds consecutive inputs of one output, and outputs run along the last axis.
"""

import jax
import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.matmul.weight import Codes, PackedWeight, join_lanes, split_lanes
from pallas_kernels.padding import pad_to, round_up


def in_lanes(inputs: Array, group_size: int, bits: int) -> Array:
    """[rows, inputs] -> [rows, groups, words, lanes], padded with zeros."""
    rows, group, lanes = len(inputs), min(group_size, inputs.shape[1]), 32 // bits
    groups = pad_to(inputs, round_up(inputs.shape[1], group)).reshape(rows, -1, group)
    return pad_to(groups, round_up(group, lanes)).reshape(rows, groups.shape[1], -1, lanes)


def pack(codes: Codes) -> PackedWeight:
    """Words [1, groups, words, outputs], scales [1, groups, 1, outputs], then zeros or row scales."""
    packed_ints = join_lanes(in_lanes(codes.values, codes.group_size, codes.bits), codes.bits)
    per_group = jax.tree.leaves((codes.scales, codes.zeros, codes.row_scales))
    arrays = packed_ints, *(array[..., None] for array in per_group)
    return PackedWeight.of(codes, "xla", tuple(jnp.moveaxis(array, 0, -1)[None] for array in arrays))


def parts(weight: PackedWeight) -> tuple[Array, Array, Array | None, Array | None]:
    """Words, scales, zeros and row scales, without their first axis."""
    packed_ints, scales, *third = (array[0] for array in weight.arrays)
    zeros, row_scales = (third[0] if weight.encoding == each else None for each in ("int", "nvfp4"))
    return packed_ints, scales, zeros, row_scales


def unpack(weight: PackedWeight) -> Codes:
    packed_ints, *per_group = jax.tree.map(lambda array: jnp.moveaxis(array, -1, 0), parts(weight))
    outputs, inputs = weight.shape
    groups = split_lanes(packed_ints, weight.bits).reshape(*packed_ints.shape[:2], -1)[
        ..., : weight.group_size
    ]
    values = groups.reshape(outputs, -1)[:, :inputs]
    return weight.codes(values, *jax.tree.map(lambda array: array[..., 0], per_group))
