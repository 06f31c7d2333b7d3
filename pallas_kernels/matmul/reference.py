"""The matmul in plain XLA. It defines the result, and runs on every chip."""

from collections.abc import Callable

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backend import precision_for
from pallas_kernels.matmul import records, tpu_layout
from pallas_kernels.matmul.weight import Codes, PackedWeight, Weight, join_lanes, split_lanes
from pallas_kernels.padding import pad_to, round_up

Activation = Callable[[Array], Array]


def pack(codes: Codes) -> PackedWeight:
    outputs, inputs = codes.values.shape
    lanes = 32 // codes.bits
    values = pad_to(codes.values, round_up(inputs, lanes)).reshape(outputs, -1, lanes)
    return PackedWeight.of(codes, "xla", (join_lanes(values, codes.bits), codes.scales, codes.zeros))


def unpack(weight: PackedWeight) -> Codes:
    """The inverse of packing, for any layout."""
    if weight.layout == "hopper":
        return records.unpack(weight)
    if weight.layout == "tpu":
        return tpu_layout.unpack(weight)
    words, scales, zeros = weight.arrays
    outputs, inputs = weight.shape
    values = split_lanes(words, weight.bits).reshape(outputs, -1)[:, :inputs]
    return Codes(values, scales, zeros, weight.bits, weight.group_size)


def matmul(
    x: Float[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
) -> tuple[Float[Array, "tokens _"], ...]:
    def product(weight: Weight) -> Array:
        dense = unpack(weight).dequantize(x.dtype) if isinstance(weight, PackedWeight) else weight
        return jnp.einsum(
            "ti,oi->to",
            x,
            dense.astype(x.dtype),
            precision=precision_for(x.dtype),
            preferred_element_type=out_dtype,
        )

    return finish(tuple(map(product, weights)), residual, gate)


def finish(products: tuple[Array, ...], residual: Array | None, gate: Activation | None) -> tuple[Array, ...]:
    if residual is None:
        return apply_gate(products, gate)
    return ((residual + products[0]).astype(products[0].dtype),)


def apply_gate(products: tuple[Array, ...], gate: Activation | None) -> tuple[Array, ...]:
    if gate is None:
        return products
    gates, values = (y.astype(jnp.float32) for y in products)
    return ((gate(gates) * values).astype(products[0].dtype),)
