"""The matmul in plain XLA. It defines the result, and runs on every chip."""

import functools
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backend import precision_for
from pallas_kernels.matmul import records, tpu_layout, words
from pallas_kernels.matmul.weight import Codes, PackedWeight, Weight
from pallas_kernels.padding import pad_to

Activation = Callable[[Array], Array]


def unpack(weight: PackedWeight) -> Codes:
    """The inverse of packing, for any layout."""
    return {"hopper": records, "tpu": tpu_layout, "xla": words}[weight.layout].unpack(weight)


def matmul(
    x: Float[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
) -> tuple[Float[Array, "tokens _"], ...]:
    def product(weight: Weight) -> Array:
        if isinstance(weight, PackedWeight):
            if weight.layout == "xla":
                return words.product(x, weight, out_dtype)
            weight = unpack(weight.after(x)).dequantize(x.dtype)
        on_cpu, elsewhere = (functools.partial(dot, out_dtype=out_dtype) for dot in (_dot_on_cpu, _dot))
        return lax.platform_dependent(x, weight.astype(x.dtype), cpu=on_cpu, default=elsewhere)

    return finish(tuple(map(product, weights)), residual, gate)


def _dot(a: Float[Array, "m k"], b: Float[Array, "n k"], out_dtype: DTypeLike) -> Float[Array, "m n"]:
    return jnp.einsum("mk,nk->mn", a, b, precision=precision_for(a.dtype), preferred_element_type=out_dtype)


def _dot_on_cpu(
    x: Float[Array, "m k"], weight: Float[Array, "n k"], out_dtype: DTypeLike
) -> Float[Array, "m n"]:
    """Steers round XLA's slow paths. The barriers stop it from undoing that."""
    if x.dtype == jnp.float32 and 1 < len(x) <= 32:  # It would repack the weight if that came second.
        return lax.optimization_barrier(_dot(weight, x, out_dtype)).T
    if x.dtype == jnp.bfloat16:  # For one token, or a bfloat16 result, it would widen the whole weight first.
        padded = lax.optimization_barrier(pad_to(x, max(len(x), 2), x.shape[1]))
        return lax.optimization_barrier(_dot(padded, weight, jnp.float32))[: len(x)].astype(out_dtype)
    return _dot(x, weight, out_dtype)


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
