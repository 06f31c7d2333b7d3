"""`x @ weight.T` for float weights and for int4 and int8 weights that stay packed."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import GPU_BACKENDS, Backend
from pallas_kernels.matmul import records, reference, tpu_layout, words
from pallas_kernels.matmul.norm import Halfway, Normed, computed, goes_halfway
from pallas_kernels.matmul.reference import Activation, check_shapes, unpack
from pallas_kernels.matmul.weight import Codes, PackedWeight, Weight

__all__ = ["Codes", "Normed", "PackedWeight", "Weight", "add_and_normalize", "matmul", "pack", "unpack"]


def pack(codes: Codes, backend: Backend) -> PackedWeight:
    """Lays a quantised matrix out for the back end that will multiply it."""
    if codes.bits not in (4, 8):
        raise ValueError(f"weights must have 4 or 8 bits, not {codes.bits}")
    group = records.stored_group(codes.group_size, codes.values.shape[1])
    if backend in GPU_BACKENDS and group >= records.SMALLEST_GROUP:
        return records.pack(codes)
    if backend == "tpu" and group >= records.SMALLEST_GROUP:
        return tpu_layout.pack(codes)
    return words.pack(codes)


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
    fused = scale if goes_halfway(residual, backend) else None
    (y,), halfway = _matmul(x, (weight,), residual, fused, tuple(upcoming), None, residual.dtype, backend)
    return Normed(y, scale, halfway, eps, x.dtype) if halfway else Normed.of(y, scale, eps, x.dtype, backend)


def _matmul(
    x: Array | Normed,
    weights: tuple[Weight, ...],
    residual: Array | None,
    scale: Array | None,
    upcoming: tuple[Weight, ...],
    gate: Activation | None,
    out_dtype: DTypeLike,
    backend: Backend,
) -> tuple[tuple[Array, ...], Halfway | None]:
    check_shapes(x.shape, weights, residual, gate)

    def by_reference(
        x: Array | Normed, weights: tuple[Weight, ...], residual: Array | None
    ) -> tuple[Array, ...]:
        return reference.matmul(computed(x), weights, residual, gate, out_dtype)

    if backend == "xla":
        return by_reference(x, weights, residual), None
    if backend == "tpu":
        from pallas_kernels.matmul import tpu  # Other chips need not wait for Pallas to be imported.

        def by_kernel(x: Array | Normed, weights: tuple[Weight, ...], residual: Array | None, *_: Any) -> Any:
            return tpu.matmul(computed(x), weights, residual, gate, out_dtype), None

    else:
        from pallas_kernels.matmul import gpu, tiling  # Mosaic GPU is not importable everywhere.

        if len({tiling.kind_of(weight) for weight in weights}) > 1:
            products = tuple(matmul(x, [w], backend=backend, out_dtype=out_dtype)[0] for w in weights)
            return reference.finish(products, residual, gate), None
        if not tiling.suits_kernel(x, weights[0], backend):
            return by_reference(x, weights, residual), None
        x = x if isinstance(x, Normed) and x.halfway and backend == "hopper" else computed(x)
        by_kernel = functools.partial(gpu.matmul, gate=gate, out_dtype=out_dtype, backend=backend)

    def with_halfway(x: Any, weights: Any, residual: Any, scale: Array | None, _: Any) -> Any:
        products = by_reference(x, weights, residual)
        return products, None if scale is None else Halfway.of(products[0], scale)

    run = jax.custom_jvp(lambda *operands: by_kernel(*operands))
    run.defjvp(functools.partial(jax.jvp, with_halfway))
    return run(x, weights, residual, scale, upcoming)
