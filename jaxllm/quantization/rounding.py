"""Round-to-nearest quantisation with a zero point for each group."""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.checks import check_choice, is_integer, must_be
from jaxllm.errors import InputError
from jaxllm.model.linear import LinearSpec
from pallas_kernels.matmul import Codes
from pallas_kernels.matmul.layouts.affine import SMALLEST_GROUP
from pallas_kernels.matmul.weight import Encoding
from pallas_kernels.padding import pad_to, round_up

BITS = {"int4": 4, "int8": 8}
GROUP_SIZE = 128
PER_CHANNEL = -1
ALREADY_QUANTIZED = "the model is already quantised; quantise the float one that it was made from"


@dataclasses.dataclass(frozen=True)
class Rounding:
    bits: int
    group_size: int
    encoding: Encoding = "int"

    def covers(self, spec: LinearSpec) -> bool:
        """MXFP4 is for experts alone, as gpt-oss has it."""
        return not spec.exact and (self.encoding == "int" or spec.experts is not None)

    def __call__(self, weight: Float[Array, "*experts outputs inputs"]) -> Codes:
        if weight.ndim > 2:
            return jax.vmap(self)(weight)
        if self.encoding == "mxfp4":
            return round_to_mxfp4(weight, self.group_size)
        return round_to_nearest(weight, self.bits, self.group_for(weight.shape[1]))

    def group_for(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else min(self.group_size, inputs)


MXFP4 = Rounding(4, 32, "mxfp4")


def leaves_floats(stored: Iterable[Rounding]) -> bool:
    """Whether a checkpoint that is stored so has anything for `quantize=` to round."""
    return all(each.encoding == "mxfp4" for each in stored)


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


def round_to_mxfp4(weight: Float[Array, "outputs inputs"], group_size: int) -> Codes:
    """Each group takes the smallest power of two with which 6, the largest 4-bit float, spans it."""
    groups = in_groups(weight.astype(jnp.float32), group_size)
    exponents = jnp.ceil(jnp.log2(jnp.abs(groups).max(-1) / 6)).clip(-126, 127).astype(jnp.int32)
    scales = jax.lax.bitcast_convert_type((exponents + 127) << 23, jnp.float32)
    size = jnp.abs(groups) / scales[..., None]
    magnitudes = jnp.round(jnp.minimum(jnp.minimum(size * 2, size + 2), size / 2 + 4))  # Inverts `decode`.
    values = (magnitudes + 8 * (groups < 0)).reshape(len(weight), -1)[:, : weight.shape[1]]
    zeros = jnp.zeros(scales.shape, jnp.uint8)
    return Codes(values.astype(jnp.uint8), scales.astype(jnp.bfloat16), zeros, 4, group_size, "mxfp4")
