"""The one quantised weight, `(value - zero) * scale` per group of inputs: unpacked and packed."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Integer, UInt8, UInt32

from pallas_kernels.backend import Backend

STATIC = {"static": True}

# What a stored value means. An "int" is itself. With "mxfp4" it is a 4-bit float (E2M1), every scale is a
# power of two in bfloat16, and every zero point is 0.
Encoding = Literal["int", "mxfp4"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Codes:
    """A quantised matrix with a byte for each value: the form in which weights enter and leave.

    The last group is shorter when `group_size` does not divide the inputs. A stack of experts' matrices has
    one more axis before the others, here and when it is packed.
    """

    values: UInt8[Array, "outputs inputs"]
    scales: Float[Array, "outputs groups"]
    zeros: UInt8[Array, "outputs groups"]
    bits: int = dataclasses.field(metadata=STATIC)
    group_size: int = dataclasses.field(metadata=STATIC)
    encoding: Encoding = dataclasses.field(default="int", metadata=STATIC)

    def regroup(self, size: int) -> "Codes":
        """The same matrix in groups of `size`, which must not span two different scales."""
        if size == self.group_size:
            return self
        source = np.arange(0, self.values.shape[-1], size) // self.group_size
        scales, zeros = self.scales[..., source], self.zeros[..., source]
        return dataclasses.replace(self, scales=scales, zeros=zeros, group_size=size)

    def dequantize(self, dtype: DTypeLike) -> Float[Array, "outputs inputs"]:
        def per_input(per_group: Array) -> Array:
            repeated = jnp.repeat(per_group.astype(jnp.float32), self.group_size, axis=-1)
            return repeated[..., : self.values.shape[-1]]

        values = decode(self.values, self.encoding)
        return ((values - per_input(self.zeros)) * per_input(self.scales)).astype(dtype)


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

    def codes(self, values: Array, scales: Array, zeros: Array) -> Codes:
        return Codes(values, scales, zeros, self.bits, self.group_size, self.encoding)

    def after(self, x: Float[Array, "..."]) -> "PackedWeight":
        """The same weight, seeming to depend on x, or XLA unpacks all layers before it multiplies one.

        An optimization barrier would say this better, but jax 0.10 removes it too early on CPU.
        """
        packed_ints, *others = self.arrays
        nothing = jax.lax.population_count(jnp.signbit(x.ravel()[0]).astype(packed_ints.dtype)) >> 6
        return dataclasses.replace(self, arrays=(packed_ints | nothing, *others))


Weight = Float[Array, "outputs inputs"] | PackedWeight


def decode(values: Integer[Array, "*shape"], encoding: Encoding) -> Float32[Array, "*shape"]:
    if encoding == "int":
        return values.astype(jnp.float32)
    # The magnitudes are 0, 0.5, 1, 1.5, 2, 3, 4 and 6. A CPU would flush a subnormal float to zero.
    magnitude = (values & 7).astype(jnp.float32)
    magnitude = jnp.maximum(jnp.maximum(magnitude * 0.5, magnitude - 2), magnitude * 2 - 8)
    return jnp.where(values & 8 == 0, magnitude, -magnitude)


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
