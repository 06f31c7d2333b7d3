"""How the GPU's layout and the TPU's store scales and zero points.

An affine word is a group's scale as a float32, with its zero point in the lowest byte, which a 16-bit scale
leaves free. In NVFP4 the float32 is the product of both scales, and that byte is the group's own.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, UInt8, UInt32

from pallas_kernels.matmul.weight import Codes, PackedWeight, whole_scales

DEPTH = 128  # The inputs that a kernel unpacks at a time. No stored group is larger.
SMALLEST_GROUP = 16  # The depth of one wgmma instruction.


def stored_group(group_size: int, inputs: int) -> int:
    """The inputs that share one affine word."""
    return DEPTH if group_size >= inputs else math.gcd(group_size, DEPTH)


def scale_words(scales: Float32[Array, "*shape"]) -> UInt32[Array, "*shape"]:
    """Affine words whose lowest byte is 0."""
    return lax.bitcast_convert_type(scales, jnp.uint32) >> 8 << 8


def affine_words(codes: Codes) -> UInt32[Array, "outputs stored_groups"]:
    fine = codes.regroup(stored_group(codes.group_size, codes.values.shape[1]))
    words = scale_words(whole_scales(fine.scales, fine.row_scales))
    if codes.encoding == "nvfp4":
        return words | lax.bitcast_convert_type(fine.scales, jnp.uint8)
    return words if fine.zeros is None else words | fine.zeros


def exact_scales(codes: Codes) -> tuple[Array, ...]:
    """A kernel has no use for a float32 scale's last byte, but unpacking must give it back."""
    if codes.row_scales is not None:
        return (codes.row_scales,)
    return (codes.scales,) if codes.scales.dtype == jnp.float32 else ()


def codes_from_affine(
    weight: PackedWeight,
    values: UInt8[Array, "outputs inputs"],
    affine: UInt32[Array, "outputs stored_groups"],
    exact: Array | None = None,
) -> Codes:
    inputs = weight.shape[1]
    affine = affine[:, np.arange(0, inputs, weight.group_size) // stored_group(weight.group_size, inputs)]
    lowest = (affine & 0xFF).astype(jnp.uint8)
    if weight.encoding == "nvfp4":
        return weight.codes(values, lax.bitcast_convert_type(lowest, weight.scale_dtype), row_scales=exact)
    scales = lax.bitcast_convert_type(affine >> 8 << 8, jnp.float32).astype(weight.scale_dtype)
    return weight.codes(
        values, scales if exact is None else exact, lowest if weight.encoding == "int" else None
    )
