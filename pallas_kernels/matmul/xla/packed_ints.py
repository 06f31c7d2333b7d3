"""Products with a weight that is packed in the layout of `layouts.xla`.

Every operation is elementwise along the outputs, which XLA turns into good code on CPU and GPU alike.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import precision_for
from pallas_kernels.matmul.layouts.xla import in_lanes, parts
from pallas_kernels.matmul.weight import PackedWeight, decode, split_lanes, whole_scales


def product(
    x: Float[Array, "tokens inputs"], weight: PackedWeight, out_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    x = in_lanes(x, weight.group_size, weight.bits)
    by_dot = functools.partial(_by_dot, out_dtype=out_dtype)
    on_cpu = functools.partial(_by_shares, out_dtype=out_dtype) if len(x) <= 2 else by_dot
    elsewhere = functools.partial(_by_runs, out_dtype=out_dtype) if len(x) <= 4 else by_dot
    return lax.platform_dependent(x, weight, cpu=on_cpu, default=elsewhere)


def _parts(weight: PackedWeight) -> tuple[Array, Float32[Array, "..."], Float32[Array, "..."] | None]:
    packed_ints, scales, zeros, row_scales = parts(weight)
    return packed_ints, whole_scales(scales, row_scales), None if zeros is None else zeros.astype(jnp.float32)


def _by_dot(
    x: Float[Array, "tokens groups words lanes"], weight: PackedWeight, out_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    packed_ints, scales, zeros = _parts(weight.after(x))
    values = decode(split_lanes(packed_ints, weight.bits, axis=-2, dtype=jnp.int32), weight.encoding)
    centred = values if zeros is None else values - zeros[:, :, None]
    dense = (centred * scales[:, :, None]).astype(x.dtype).reshape(-1, weight.shape[0])
    flat = lax.optimization_barrier(x).reshape(len(x), -1)
    return jnp.matmul(flat, dense, precision=precision_for(x.dtype), preferred_element_type=out_dtype)


def _word_products(
    x: Float[Array, "tokens groups words lanes"], weight: PackedWeight
) -> list[Float32[Array, "groups words outputs"]]:
    """For each of a few tokens, each word's share of the product, before its scale."""
    (packed_ints, _, zeros), bits = _parts(weight), weight.bits

    def lane(shift: int) -> Array:
        """2**bits + value, made by putting the value at the top of a mantissa: converting it is slower."""
        move = 23 - bits - shift
        mantissa = (packed_ints << move if move >= 0 else packed_ints >> -move) & 2**bits - 1 << 23 - bits
        return lax.bitcast_convert_type(mantissa | 127 + bits << 23, jnp.float32)

    lanes = [
        decode(packed_ints >> shift, weight.encoding) if zeros is None else lane(shift) - (zeros + 2**bits)
        for shift in range(0, 32, bits)
    ]
    return [
        functools.reduce(jnp.add, [lane * token[..., i, None] for i, lane in enumerate(lanes)])
        for token in lax.optimization_barrier(x.astype(jnp.float32))
    ]


def _by_runs(
    x: Float[Array, "tokens groups words lanes"], weight: PackedWeight, out_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    """Sums runs of four words first. For longer sums a GPU has too few threads, or writes every share out."""

    def add_up(arrays: list[Array], *axes: int) -> list[Array]:
        """One reduction with many operands, so that the words are read once."""
        return lax.reduce(arrays, [np.float32(0)] * len(x), lambda a, b: list(map(lax.add, a, b)), axes)

    runs = x.shape[1], -1, math.gcd(x.shape[2], 4), weight.shape[0]
    sums = add_up([shares.reshape(runs) for shares in _word_products(x, weight)], 2)
    return jnp.stack(add_up([each * _parts(weight)[1] for each in sums], 0, 1)).astype(out_dtype)


def _by_shares(
    x: Float[Array, "tokens groups words lanes"], weight: PackedWeight, out_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    """For a sum, the CPU would write out every lane, or not vectorise at all."""
    shares = [_parts(weight)[1] * share for share in _word_products(x, weight.after(x))]
    ones = jnp.ones(shares[0].size // weight.shape[0], jnp.float32)
    sums = [ones @ share.reshape(len(ones), -1) for share in lax.optimization_barrier(shares)]
    return jnp.stack(sums).astype(out_dtype)
