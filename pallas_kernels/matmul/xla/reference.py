"""The reference matmul, for float weights and for every packed layout."""

import functools

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backend import precision_for
from pallas_kernels.matmul.epilogue import Activation, finish
from pallas_kernels.matmul.layouts import unpack
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.matmul.xla import packed_ints
from pallas_kernels.padding import pad_to

_MOST_MERGED = 5e6  # Copying so few weights takes less than another launch.


def matmul(
    x: Float[Array, "tokens inputs"],
    weights: tuple[Weight, ...],
    residual: Float[Array, "tokens outputs"] | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
) -> tuple[Float[Array, "tokens _"], ...]:
    def product(x: Array, weight: Weight) -> Array:
        if isinstance(weight, PackedWeight):
            if weight.layout == "xla":
                return packed_ints.product(x, weight, out_dtype)
            weight = unpack(weight.after(x)).dequantize(x.dtype)
        on_cpu, elsewhere = (functools.partial(dot, out_dtype=out_dtype) for dot in (_dot_on_cpu, _dot))
        return lax.platform_dependent(x, weight.astype(x.dtype), cpu=on_cpu, default=elsewhere)

    products: list[Array] = []
    apart = sum(weight.size for weight in weights if not isinstance(weight, PackedWeight)) > _MOST_MERGED
    for weight in weights:
        if apart and products:  # XLA merges a GPU's independent products of one x, by copying their weights.
            x, products = lax.platform_dependent(
                (x, products), cuda=lax.optimization_barrier, default=lambda x: x
            )
        products.append(product(x, weight))
    return finish(tuple(products), residual, gate)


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
