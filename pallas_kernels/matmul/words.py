"""The layout of a quantised weight for plain XLA, and the products that read it without unpacking it.

A word holds consecutive inputs of one output, and outputs run along the last axis. So every operation
below is elementwise along that axis, which XLA turns into good code on CPU and GPU alike.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import precision_for
from pallas_kernels.matmul.weight import Codes, PackedWeight, join_lanes, split_lanes
from pallas_kernels.padding import pad_to, round_up


def _in_words(inputs: Array, group_size: int, bits: int) -> Array:
    """[rows, inputs] -> [rows, groups, words, lanes], padded with zeros."""
    rows, group, lanes = len(inputs), min(group_size, inputs.shape[1]), 32 // bits
    groups = pad_to(inputs, round_up(inputs.shape[1], group)).reshape(rows, -1, group)
    return pad_to(groups, round_up(group, lanes)).reshape(rows, groups.shape[1], -1, lanes)


def pack(codes: Codes) -> PackedWeight:
    """Words [1, groups, words, outputs], then scales and zeros [1, groups, 1, outputs]."""
    words = join_lanes(_in_words(codes.values, codes.group_size, codes.bits), codes.bits)
    arrays = words, codes.scales[..., None], codes.zeros[..., None]
    return PackedWeight.of(codes, "xla", tuple(jnp.moveaxis(array, 0, -1)[None] for array in arrays))


def unpack(weight: PackedWeight) -> Codes:
    words, scales, zeros = (jnp.moveaxis(array[0], -1, 0) for array in weight.arrays)
    outputs, inputs = weight.shape
    groups = split_lanes(words, weight.bits).reshape(*words.shape[:2], -1)[..., : weight.group_size]
    values = groups.reshape(outputs, -1)[:, :inputs]
    return Codes(values, scales[..., 0], zeros[..., 0], weight.bits, weight.group_size)


def product(
    x: Float[Array, "tokens inputs"], weight: PackedWeight, out_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    x = _in_words(x, weight.group_size, weight.bits)
    by_dot = functools.partial(_by_dot, out_dtype=out_dtype)
    on_cpu = functools.partial(_by_shares, out_dtype=out_dtype) if len(x) <= 2 else by_dot
    elsewhere = functools.partial(_by_runs, out_dtype=out_dtype) if len(x) <= 4 else by_dot
    return lax.platform_dependent(x, weight, cpu=on_cpu, default=elsewhere)


def _parts(weight: PackedWeight) -> tuple[Array, Float32[Array, "..."], Float32[Array, "..."]]:
    words, scales, zeros = (array[0] for array in weight.arrays)
    return words, scales.astype(jnp.float32), zeros.astype(jnp.float32)


def _by_dot(
    x: Float[Array, "tokens groups words lanes"], weight: PackedWeight, out_dtype: DTypeLike
) -> Float[Array, "tokens outputs"]:
    words, scales, zeros = (part[:, :, None] for part in _parts(weight.after(x)))
    shifts = np.arange(0, 32, weight.bits, dtype=np.uint32)[:, None]
    values = (words >> shifts & 2**weight.bits - 1).astype(jnp.int32).astype(jnp.float32)
    dense = ((values - zeros) * scales).astype(x.dtype).reshape(-1, weight.shape[0])
    flat = lax.optimization_barrier(x).reshape(len(x), -1)
    return jnp.matmul(flat, dense, precision=precision_for(x.dtype), preferred_element_type=out_dtype)


def _word_products(
    x: Float[Array, "tokens groups words lanes"], weight: PackedWeight
) -> list[Float32[Array, "groups words outputs"]]:
    """For each of a few tokens, each word's share of the product, before its scale."""
    (words, _, zeros), bits = _parts(weight), weight.bits

    def lane(shift: int) -> Array:
        """2**bits + value, made by putting the value at the top of a mantissa: converting it is slower."""
        move = 23 - bits - shift
        mantissa = (words << move if move >= 0 else words >> -move) & 2**bits - 1 << 23 - bits
        return lax.bitcast_convert_type(mantissa | 127 + bits << 23, jnp.float32)

    lanes = [lane(shift) - (zeros + 2**bits) for shift in range(0, 32, bits)]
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
