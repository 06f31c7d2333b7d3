"""Round-to-nearest quantisation, to integers and to small floats."""

import dataclasses
import functools
from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32, UInt8

from jaxllm.checks import check_choice, is_integer, must_be
from jaxllm.errors import InputError
from jaxllm.model.linear import LinearSpec
from pallas_kernels.matmul import Codes
from pallas_kernels.matmul.layouts.affine import SMALLEST_GROUP
from pallas_kernels.matmul.weight import Encoding, whole_scales
from pallas_kernels.padding import pad_to, round_up

GROUP_SIZE = 128
PER_CHANNEL = -1
LARGEST_E4M3, LARGEST_E2M1 = 448, 6
ALREADY_QUANTIZED = "the model is already quantised; quantise the float one that it was made from"


@dataclasses.dataclass(frozen=True)
class Rounding:
    bits: int
    group_size: int
    encoding: Encoding = "int"
    experts_only: bool = False

    def covers(self, spec: LinearSpec) -> bool:
        return not spec.exact and (spec.experts is not None or not self.experts_only)

    def __call__(self, weight: Float[Array, "*experts outputs inputs"]) -> Codes:
        if weight.ndim > 2:
            return jax.vmap(self)(weight)
        size = self.group_for(weight.shape[1])
        if self.encoding == "int":
            return round_to_nearest(weight, self.bits, size)
        groups = in_groups(weight.astype(jnp.float32), size)
        largest = jnp.where(jnp.isnan(groups).any(-1), jnp.nan, jnp.abs(groups).max(-1))
        scales, row_scales = _float_scales(largest, self.encoding)
        steps = whole_scales(scales, row_scales)
        scaled = (groups / jnp.where(steps > 0, steps, 1)[..., None]).reshape(len(weight), -1)
        values = encode(scaled[:, : weight.shape[1]], self.encoding)
        return Codes(values, scales, None, self.bits, size, self.encoding, row_scales)

    def group_for(self, inputs: int) -> int:
        return inputs if self.group_size == PER_CHANNEL else min(self.group_size, inputs)


FP8, NVFP4, MXFP4 = Rounding(8, PER_CHANNEL, "fp8"), Rounding(4, 16, "nvfp4"), Rounding(4, 32, "mxfp4")
MXFP4_EXPERTS = dataclasses.replace(MXFP4, experts_only=True)  # As gpt-oss has it.
CHOICES = {"int4": Rounding(4, GROUP_SIZE), "int8": Rounding(8, GROUP_SIZE), "fp8": FP8, "nvfp4": NVFP4}


def leaves_floats(stored: Iterable[Rounding]) -> bool:
    """Whether a checkpoint that is stored so has anything for `quantize=` to round."""
    return all(each.experts_only for each in stored)


def choose_rounding(quantize: str | None, group_size: int | None) -> Rounding | None:
    """Checks the user's choices and fills in the default."""
    if quantize is None:
        if group_size is not None:
            raise InputError.of_option("group_size", "needs quantize='int4', 'int8' or 'fp8'")
        return None
    check_choice("quantize", quantize, list(CHOICES))
    size = CHOICES[quantize].group_size if group_size is None else group_size
    if quantize == "nvfp4" and size != NVFP4.group_size:
        raise must_be("group_size", f"{NVFP4.group_size} in NVFP4", size)
    if not is_integer(size) or (size != PER_CHANNEL and (size < 1 or size % SMALLEST_GROUP)):
        raise must_be("group_size", f"a multiple of {SMALLEST_GROUP}, or -1 for whole rows", size)
    return dataclasses.replace(CHOICES[quantize], group_size=int(size))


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
    scales = _up_to_bfloat16((high - low) / top)
    scales = jnp.where(jnp.isnan(groups).any(-1), jnp.nan, scales)  # A CPU's min and max can pass over a NaN.
    steps = jnp.where(scales > 0, scales, 1)
    zeros = jnp.clip(jnp.round(-low / steps), 0, top)
    values = jnp.clip(jnp.round(groups / steps[..., None]) + zeros[..., None], 0, top)
    values = values.reshape(outputs, -1)[:, :inputs].astype(jnp.uint8)
    return Codes(values, scales.astype(jnp.bfloat16), zeros.astype(jnp.uint8), bits, group_size)


def _up_to_bfloat16(scales: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Before the values are chosen, so a kernel loses no more; upwards, so the steps still span a group."""
    return jax.lax.reduce_precision(scales * (1 + 2**-8), exponent_bits=8, mantissa_bits=7)


def _float_scales(
    largest: Float32[Array, "outputs groups"], encoding: Encoding
) -> tuple[Array, Float32[Array, "outputs 1"] | None]:
    """The scales and any row scales, with which the largest float is about each group's largest weight."""
    if encoding == "fp8":
        return _up_to_bfloat16(largest / LARGEST_E4M3).astype(jnp.bfloat16), None
    wanted = largest / LARGEST_E2M1
    if encoding == "mxfp4":
        exponents = jnp.ceil(jnp.log2(wanted)).clip(-126, 127).astype(jnp.int32)
        return jax.lax.bitcast_convert_type((exponents + 127) << 23, jnp.float32).astype(jnp.bfloat16), None
    whole = jnp.where(jnp.isnan(wanted).any(), jnp.nan, wanted.max() / LARGEST_E4M3)
    scales = encode(wanted / jnp.where(whole > 0, whole, 1), "fp8")
    return jax.lax.bitcast_convert_type(scales, jnp.float8_e4m3fn), jnp.full((len(largest), 1), whole)


def encode(numbers: Float32[Array, "*shape"], encoding: Encoding) -> UInt8[Array, "*shape"]:
    """The nearest small floats. It inverts `decode`."""
    if encoding == "fp8":
        nearest = numbers.clip(-LARGEST_E4M3, LARGEST_E4M3).astype(jnp.float8_e4m3fn)
        return jax.lax.bitcast_convert_type(nearest, jnp.uint8)
    size = jnp.abs(numbers)
    magnitudes = jnp.round(jnp.minimum(jnp.minimum(size * 2, size + 2), size / 2 + 4)).clip(max=7)
    return (magnitudes + 8 * (numbers < 0)).astype(jnp.uint8)
