"""Round-to-nearest quantisation with a zero point for each group."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from pallas_kernels.matmul import Codes
from pallas_kernels.padding import pad_to, round_up

BITS = {"int4": 4, "int8": 8}
GROUP_SIZE = 128


def bits_of(quantize: str) -> int:
    if quantize not in BITS:
        raise ValueError(f"quantize must be 'int4' or 'int8', not {quantize!r}")
    return BITS[quantize]


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def round_to_nearest(
    weight: Float[Array, "outputs inputs"], bits: int, group_size: int = GROUP_SIZE
) -> Codes:
    outputs, inputs = weight.shape
    top = 2**bits - 1
    groups = pad_to(weight.astype(jnp.float32), round_up(inputs, group_size)).reshape(outputs, -1, group_size)
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    # Rounded to bfloat16 before the values are chosen, so the kernel's product loses nothing more.
    scales = jax.lax.reduce_precision((high - low) / top, exponent_bits=8, mantissa_bits=7)
    steps = jnp.where(scales > 0, scales, 1)
    zeros = jnp.clip(jnp.round(-low / steps), 0, top)
    values = jnp.clip(jnp.round(groups / steps[..., None]) + zeros[..., None], 0, top)
    values = values.reshape(outputs, -1)[:, :inputs].astype(jnp.uint8)
    return Codes(values, scales.astype(jnp.bfloat16), zeros.astype(jnp.uint8), bits, group_size)
