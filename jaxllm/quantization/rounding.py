"""Round-to-nearest quantisation with a zero point for each group."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.checks import check_choice, is_integer, must_be
from jaxllm.errors import InputError
from pallas_kernels.matmul import Codes
from pallas_kernels.matmul.layouts.affine import SMALLEST_GROUP
from pallas_kernels.padding import pad_to, round_up

BITS = {"int4": 4, "int8": 8}
GROUP_SIZE = 128
PER_CHANNEL = -1
ALREADY_QUANTIZED = "the model is already quantised; quantise the float one that it was made from"


@dataclasses.dataclass(frozen=True)
class Rounding:
    bits: int
    group_size: int

    def __call__(self, weight: Float[Array, "*experts outputs inputs"]) -> Codes:
        if weight.ndim > 2:
            return jax.vmap(self)(weight)
        return round_to_nearest(weight, self.bits, self.group_for(weight.shape[1]))

    def group_for(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else min(self.group_size, inputs)


def choose_rounding(quantize: str | None, group_size: int | None) -> Rounding | None:
    """Checks the user's choices and fills in the default."""
    if quantize is None:
        if group_size is not None:
            raise InputError.of_option("group_size", "needs quantize='int4' or 'int8'")
        return None
    check_choice("quantize", quantize, list(BITS))
    size = GROUP_SIZE if group_size is None else group_size
    if not is_integer(size) or (size != PER_CHANNEL and (size < 1 or size % SMALLEST_GROUP)):
        raise must_be("group_size", f"a multiple of {SMALLEST_GROUP}, or -1 for whole rows", size)
    return Rounding(BITS[quantize], int(size))


def in_groups(matrix: Float[Array, "outputs inputs"], size: int) -> Float[Array, "outputs groups size"]:
    """A short last group is filled with zeros, which every group's range includes anyway."""
    return pad_to(matrix, round_up(matrix.shape[1], size)).reshape(len(matrix), -1, size)


@functools.partial(jax.jit, static_argnames=("bits", "group_size"))
def round_to_nearest(
    weight: Float[Array, "outputs inputs"], bits: int, group_size: int = GROUP_SIZE
) -> Codes:
    outputs, inputs = weight.shape
    top = 2**bits - 1
    groups = in_groups(weight.astype(jnp.float32), group_size)
    low, high = jnp.minimum(groups.min(-1), 0), jnp.maximum(groups.max(-1), 0)
    # Rounded to bfloat16 before the values are chosen, so the kernel's product loses nothing more; and
    # upwards, so that the steps still span the group.
    scales = jax.lax.reduce_precision((high - low) / top * (1 + 2**-8), exponent_bits=8, mantissa_bits=7)
    scales = jnp.where(jnp.isnan(groups).any(-1), jnp.nan, scales)  # A CPU's min and max can pass over a NaN.
    steps = jnp.where(scales > 0, scales, 1)
    zeros = jnp.clip(jnp.round(-low / steps), 0, top)
    values = jnp.clip(jnp.round(groups / steps[..., None]) + zeros[..., None], 0, top)
    values = values.reshape(outputs, -1)[:, :inputs].astype(jnp.uint8)
    return Codes(values, scales.astype(jnp.bfloat16), zeros.astype(jnp.uint8), bits, group_size)
