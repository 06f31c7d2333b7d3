"""`x @ weight.T` for float weights and for quantised ones that stay packed."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.epilogue import Activation, check_shapes, finish
from pallas_kernels.matmul.layouts import pack, unpack
from pallas_kernels.matmul.norm import Normed, PartialNorm, fuses_norm, materialize
from pallas_kernels.matmul.weight import Codes, PackedWeight, Weight
from pallas_kernels.matmul.xla import reference

__all__ = [
    "Activation",
    "Codes",
    "Normed",
    "PackedWeight",
    "Weight",
    "add_and_normalize",
    "matmul",
    "pack",
    "unpack",
]


def matmul(
    x: Float[Array, "tokens inputs"] | Normed,
    weights: Sequence[Weight],
    *,
    backend: Backend,
    gate: Activation | None = None,
    residual: Float[Array, "tokens outputs"] | None = None,
    out_dtype: DTypeLike | None = None,
    upcoming: Sequence[Weight] = (),
) -> tuple[Float[Array, "tokens _"], ...]:
    """The product of `x` with each weight, in one launch where the weights are of one kind.

    With `gate`, there are two weights and one result: `gate(first product) * second product`.
    With `residual`, there is one weight, and the result is `residual + product`.
    `upcoming` is a hint: the weights that will be multiplied next.
    """
    return _matmul(x, tuple(weights), residual, None, tuple(upcoming), gate, out_dtype or x.dtype, backend)[0]


def add_and_normalize(
    x: Float[Array, "tokens inputs"],
    weight: Weight,
    residual: Float[Array, "tokens outputs"],
    scale: Float32[Array, " outputs"],
    eps: float,
    *,
    backend: Backend,
    upcoming: Sequence[Weight] = (),
) -> Normed:
    """`residual + x @ weight.T`, and its RMS norm as the next matmul's input."""
    fused = scale if fuses_norm(residual, backend) else None
    (y,), partial_norm = _matmul(
        x, (weight,), residual, fused, tuple(upcoming), None, residual.dtype, backend
    )
    return (
        Normed(y, scale, partial_norm, eps, x.dtype)
        if partial_norm
        else Normed.of(y, scale, eps, x.dtype, backend)
    )


def _matmul(
    x: Array | Normed,
    weights: tuple[Weight, ...],
    residual: Array | None,
    scale: Array | None,
    upcoming: tuple[Weight, ...],
    gate: Activation | None,
    out_dtype: DTypeLike,
    backend: Backend,
) -> tuple[tuple[Array, ...], PartialNorm | None]:
    check_shapes(x.shape, weights, residual, gate)

    def by_reference(
        x: Array | Normed, weights: tuple[Weight, ...], residual: Array | None
    ) -> tuple[Array, ...]:
        return reference.matmul(materialize(x), weights, residual, gate, out_dtype)

    if backend == "xla":
        return by_reference(x, weights, residual), None
    if backend == "tpu":
        from pallas_kernels.matmul.tpu import kernel  # Other chips need not wait for Pallas to be imported.

        def by_kernel(x: Array | Normed, weights: tuple[Weight, ...], residual: Array | None, *_: Any) -> Any:
            return kernel.matmul(materialize(x), weights, residual, gate, out_dtype), None

    else:
        from pallas_kernels.matmul.gpu import launch, tiling  # Mosaic GPU is not importable everywhere.

        if len({tiling.kind_of(weight) for weight in weights}) > 1:
            products = tuple(matmul(x, [w], backend=backend, out_dtype=out_dtype)[0] for w in weights)
            return finish(products, residual, gate), None
        if not tiling.suits_kernel(x, weights[0], backend):
            return by_reference(x, weights, residual), None
        x = x if isinstance(x, Normed) and x.partial_norm and backend == "hopper" else materialize(x)
        by_kernel = functools.partial(launch.matmul, gate=gate, out_dtype=out_dtype, backend=backend)

    def with_partial_norm(x: Any, weights: Any, residual: Any, scale: Array | None, _: Any) -> Any:
        products = by_reference(x, weights, residual)
        return products, None if scale is None else PartialNorm.of(products[0], scale)

    run = jax.custom_jvp(lambda *operands: by_kernel(*operands))
    run.defjvp(functools.partial(jax.jvp, with_partial_norm))
    return run(x, weights, residual, scale, upcoming)
