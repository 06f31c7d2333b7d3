"""What follows a product, in plain XLA: a gate, or the addition of a residual."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.matmul.weight import Weight

Activation = Callable[[Array], Array]


def finish(products: tuple[Array, ...], residual: Array | None, gate: Activation | None) -> tuple[Array, ...]:
    if residual is None:
        return apply_gate(products, gate)
    return ((residual + products[0]).astype(products[0].dtype),)


def apply_gate(products: tuple[Array, ...], gate: Activation | None) -> tuple[Array, ...]:
    if gate is None:
        return products
    gates, values = (y.astype(jnp.float32) for y in products)
    return ((gate(gates) * values).astype(products[0].dtype),)


def check_shapes(
    x: tuple[int, ...], weights: tuple[Weight, ...], residual: Array | None, gate: Activation | None
) -> None:
    for weight in weights:
        if weight.shape[1] != x[1]:
            raise ValueError(f"x has {x[1]} inputs, but a weight has {weight.shape[1]}")
    if gate and (len(weights) != 2 or weights[0].shape != weights[1].shape):
        raise ValueError("a gate needs two weights of one shape")
    if residual is not None and [residual.shape] != [(x[0], weight.shape[0]) for weight in weights]:
        raise ValueError("a residual needs one weight, and the shape of the product")
