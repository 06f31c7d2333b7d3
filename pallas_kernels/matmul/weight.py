"""The one quantised weight, `(value - zero) * scale` per group of inputs: unpacked and packed."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Inexact, Integer, UInt8, UInt32

from pallas_kernels.backend import Backend

STATIC = {"static": True}

# What a stored value means. An "int" is itself, and only that has a zero point. With "fp8" it is an 8-bit
# float (E4M3), and with the others a 4-bit one (E2M1). The scales of "mxfp4" are powers of two in bfloat16.
# Those of "nvfp4" are E4M3 themselves, which spans so little that a row has a second scale.
Encoding = Literal["int", "fp8", "mxfp4", "nvfp4"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codes:
    """A quantised matrix with a byte for each value: the form in which weights enter and leave.

    The last group is shorter when `group_size` does not divide the inputs. A stack of experts' matrices has
    one more axis before the others, here and when it is packed.
    """

    values: UInt8[Array, "outputs inputs"]
    scales: Inexact[Array, "outputs groups"]
    zeros: UInt8[Array, "outputs groups"] | None
    bits: int = dataclasses.field(metadata=STATIC)
    group_size: int = dataclasses.field(metadata=STATIC)
    encoding: Encoding = dataclasses.field(default="int", metadata=STATIC)
    row_scales: Float32[Array, "outputs 1"] | None = None

    def regroup(self, size: int) -> "Codes":
        """The same matrix in groups of `size`, which must not span two different scales."""
        if size == self.group_size:
            return self
        source = np.arange(0, self.values.shape[-1], size) // self.group_size
        scales, zeros = jax.tree.map(lambda array: array[..., source], (self.scales, self.zeros))
        return dataclasses.replace(self, scales=scales, zeros=zeros, group_size=size)

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        def per_input(per_group: Array) -> Array:
            repeated = jnp.repeat(per_group.astype(jnp.float32), self.group_size, axis=-1)
            return repeated[..., : self.values.shape[-1]]

        values = decode(self.values, self.encoding)
        centred = values if self.zeros is None else values - per_input(self.zeros)
        return (centred * per_input(whole_scales(self.scales, self.row_scales))).astype(dtype)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class PackedWeight:
    """A quantised matrix in the order that one back end reads it.

    Every array runs over outputs on its first axis and over inputs on its second, so that packed
    shards can be laid side by side. `shape` is that of one shard.
    """

    arrays: tuple[Array, ...]
    layout: Backend = dataclasses.field(metadata=STATIC)
    shape: tuple[int, int] = dataclasses.field(metadata=STATIC)
    bits: int = dataclasses.field(metadata=STATIC)
    group_size: int = dataclasses.field(metadata=STATIC)
    scale_dtype: np.dtype = dataclasses.field(metadata=STATIC)
    encoding: Encoding = dataclasses.field(default="int", metadata=STATIC)

    @classmethod
    def of(cls, codes: Codes, layout: Backend, arrays: tuple[Array, ...]) -> "PackedWeight":
        outputs, inputs = codes.values.shape
        settings = codes.bits, codes.group_size, codes.scales.dtype, codes.encoding
        return cls(arrays, layout, (outputs, inputs), *settings)

    @property
    def name(self) -> str:
        return weight_name(self.bits, self.encoding)

    def codes(
        self, values: Array, scales: Array, zeros: Array | None = None, row_scales: Array | None = None
    ) -> Codes:
        return Codes(values, scales, zeros, self.bits, self.group_size, self.encoding, row_scales)

    def after(self, x: Float[Array, "..."]) -> "PackedWeight":
        """The same weight, seeming to depend on x, or XLA unpacks all layers before it multiplies one.

        An optimization barrier would say this better, but jax 0.10 removes it too early on CPU.
        """
        packed_ints, *others = self.arrays
        nothing = lax.population_count(jnp.signbit(x.ravel()[0]).astype(packed_ints.dtype)) >> 6
        return dataclasses.replace(self, arrays=(packed_ints | nothing, *others))


Weight = Float[Array, "outputs inputs"] | PackedWeight


def weight_name(bits: int, encoding: Encoding) -> str:
    return f"int{bits}" if encoding == "int" else encoding


def decode(values: Integer[Array, "*shape"], encoding: Encoding) -> Float32[Array, "*shape"]:
    """A float is read from the lowest bits, whatever lies above them. E4M3's two NaNs read as 480."""
    if encoding == "int":
        return values.astype(jnp.float32)
    exponent_bits, mantissa_bits = (4, 3) if encoding == "fp8" else (2, 1)
    values, sign_bit, bias = (
        values.astype(jnp.int32),
        exponent_bits + mantissa_bits,
        2**exponent_bits // 2 - 1,
    )
    widened = ((values & 2**sign_bit - 1) << 23 - mantissa_bits) + (127 - bias << 23)
    normal = lax.bitcast_convert_type(widened, jnp.float32)
    # A subnormal value has no leading one. It cannot pass through a subnormal float32, which CPUs flush.
    magnitude = jnp.minimum(normal, 2 * normal - 2.0 ** (1 - bias))
    return jnp.where(values & 1 << sign_bit == 0, magnitude, -magnitude)


def whole_scales(scales: Inexact[Array, "..."], row_scales: Array | None) -> Float32[Array, "..."]:
    if row_scales is None:
        return scales.astype(jnp.float32)
    return decode(lax.bitcast_convert_type(scales, jnp.uint8), "fp8") * row_scales


def join_lanes(lanes: UInt8[Array, "*words lanes"], bits: int) -> UInt32[Array, "*words"]:
    """Lane i becomes bits [i * bits, (i + 1) * bits) of a word."""
    shifts = np.arange(0, 32, bits, dtype=np.uint32)
    return (lanes.astype(jnp.uint32) << shifts).sum(-1, dtype=jnp.uint32)


def split_lanes(
    packed_ints: UInt32[Array, "*words"],
    bits: int,
    order: tuple[int, ...] | None = None,
    axis: int = -1,
    dtype: DTypeLike = jnp.uint8,
) -> Integer[Array, "..."]:
    """The inverse of `join_lanes`, for NumPy arrays too. The new `axis` counts from the end."""
    later = -1 - axis
    shifts = bits * np.array(order or range(32 // bits), np.uint32).reshape(-1, *[1] * later)
    return (packed_ints[..., None, *[slice(None)] * later] >> shifts & 2**bits - 1).astype(dtype)
