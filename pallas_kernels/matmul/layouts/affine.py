"""How the GPU's layout and the TPU's store scales and zero points.

An affine word is a group's scale as a float32, with its zero point in the lowest byte, which a 16-bit scale
leaves free.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, UInt8, UInt32

from pallas_kernels.matmul.weight import Codes, PackedWeight

DEPTH = 128  # The inputs that a kernel unpacks at a time. No stored group is larger.
SMALLEST_GROUP = 16  # The depth of one wgmma instruction.


def stored_group(group_size: int, inputs: int) -> int:
    """The inputs that share one affine word."""
    return DEPTH if group_size >= inputs else math.gcd(group_size, DEPTH)


def affine_words(codes: Codes) -> UInt32[Array, "outputs stored_groups"]:
    fine = codes.regroup(stored_group(codes.group_size, codes.values.shape[1]))
    return lax.bitcast_convert_type(fine.scales.astype(jnp.float32), jnp.uint32) >> 8 << 8 | fine.zeros


def exact_scales(codes: Codes) -> tuple[Array, ...]:
    """A kernel has no use for a float32 scale's last byte, but unpacking must give it back."""
    return (codes.scales,) if codes.scales.dtype == jnp.float32 else ()


def codes_from_affine(
    weight: PackedWeight,
    values: UInt8[Array, "outputs inputs"],
    affine: UInt32[Array, "outputs stored_groups"],
    exact: Array | None = None,
) -> Codes:
    inputs = weight.shape[1]
    affine = affine[:, np.arange(0, inputs, weight.group_size) // stored_group(weight.group_size, inputs)]
    scales = lax.bitcast_convert_type(affine >> 8 << 8, jnp.float32).astype(weight.scale_dtype)
    zeros = (affine & 0xFF).astype(jnp.uint8)
    return weight.codes(values, scales if exact is None else exact, zeros)
