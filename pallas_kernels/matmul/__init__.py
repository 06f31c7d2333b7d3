"""`x @ weight.T` for float weights and for int4 and int8 weights that stay packed."""

import functools
from collections.abc import Sequence

import jax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from pallas_kernels.backend import GPU_BACKENDS, Backend
from pallas_kernels.matmul import records, reference, tpu_layout, words
from pallas_kernels.matmul.reference import Activation, unpack
from pallas_kernels.matmul.weight import Codes, PackedWeight, Weight

__all__ = ["Codes", "PackedWeight", "Weight", "matmul", "pack", "unpack"]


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
    x: Float[Array, "tokens inputs"],
    weights: Sequence[Weight],
    *,
    backend: Backend,
    gate: Activation | None = None,
    residual: Float[Array, "tokens outputs"] | None = None,
    out_dtype: DTypeLike | None = None,
) -> tuple[Float[Array, "tokens _"], ...]:
    """The product of `x` with each weight, in one launch where the weights are of one kind.

    With `gate`, there are two weights and one result: `gate(first product) * second product`.
    With `residual`, there is one weight, and the result is `residual + product`.
    """
    for weight in weights:
        if weight.shape[1] != x.shape[1]:
            raise ValueError(f"x has {x.shape[1]} inputs, but a weight has {weight.shape[1]}")
    if gate and (len(weights) != 2 or weights[0].shape != weights[1].shape):
        raise ValueError("a gate needs two weights of one shape")
    if residual is not None and [residual.shape] != [(len(x), weight.shape[0]) for weight in weights]:
        raise ValueError("a residual needs one weight, and the shape of the product")
    operands = x, tuple(weights), residual, gate, out_dtype or x.dtype
    return reference.matmul(*operands) if backend == "xla" else _kernel_matmul(*operands, backend)


@functools.partial(jax.custom_jvp, nondiff_argnums=(3, 4, 5))
def _kernel_matmul(
    x: Array,
    weights: tuple[Weight, ...],
    residual: Array | None,
    gate: Activation | None,
    out_dtype: DTypeLike,
    backend: Backend,
) -> tuple[Array, ...]:
    if backend == "tpu":
        from pallas_kernels.matmul import tpu  # Other chips need not wait for Pallas to be imported.

        return tpu.matmul(x, weights, residual, gate, out_dtype)
    from pallas_kernels.matmul import gpu, tiling  # Mosaic GPU is not importable everywhere.

    if len({tiling.kind_of(weight) for weight in weights}) > 1:
        products = tuple(_kernel_matmul(x, (w,), None, None, out_dtype, backend)[0] for w in weights)
        return reference.finish(products, residual, gate)
    if not tiling.suits_kernel(x, weights[0], backend):
        return reference.matmul(x, weights, residual, gate, out_dtype)
    return gpu.matmul(x, weights, residual, gate, out_dtype, backend)


@_kernel_matmul.defjvp
def _differentiate_reference(
    gate: Activation | None, out_dtype: DTypeLike, _: Backend, primals: tuple, tangents: tuple
) -> tuple[tuple[Array, ...], tuple[Array, ...]]:
    return jax.jvp(functools.partial(reference.matmul, gate=gate, out_dtype=out_dtype), primals, tangents)
