"""A mixture of experts: each token goes through the MLPs that its router chose, and no others are read."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import sequential_vmap
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import GPU_BACKENDS, SUBLANES, Backend
from pallas_kernels.experts.composed import Rows, composed
from pallas_kernels.experts.routing import Router, Routes, route
from pallas_kernels.experts.weights import ExpertWeights, Glu, Projection
from pallas_kernels.experts.xla import grouped

__all__ = ["ExpertWeights", "Glu", "Projection", "Router", "Routes", "route", "routed_experts"]

Kernel = Callable[[Array, Routes, ExpertWeights], Array]


def routed_experts(
    x: Float[Array, "tokens hidden"],
    routes: Routes,
    experts: ExpertWeights,
    *,
    backend: Backend,
    whole_width: Callable[[Rows], Rows] = lambda activations: activations,
) -> Float32[Array, "tokens hidden"]:
    """The weighted sum of each token's experts, added in the order of its choices.

    Where devices split the experts' width and `down` has an `order`, `whole_width` gathers its inputs.
    """
    experts.check(x.shape[1])
    if not routes.experts.shape == routes.weights.shape == (len(x), routes.experts.shape[-1]):
        raise ValueError(f"routes must have a row of experts and one of weights for each of {len(x)} tokens")
    own = (routes.experts >= 0) & (routes.experts < experts.count)
    routes = Routes(routes.experts, jnp.where(own, routes.weights, 0))
    if (
        backend in GPU_BACKENDS
        and x.dtype == jnp.bfloat16
        and (kernel := _on_gpu(experts, backend, whole_width))
    ):
        return _differentiable(kernel, whole_width)(x, routes, experts)
    if backend == "tpu":
        return _differentiable(_on_tpu(whole_width), whole_width)(x, routes, experts)
    return _by_reference(x, routes, experts, whole_width)


def _on_tpu(whole_width: Callable[[Rows], Rows]) -> Kernel:
    from pallas_kernels.experts.tpu import kernel  # Other chips need not wait for Pallas to be imported.

    def run(x: Array, routes: Routes, experts: ExpertWeights) -> Array:
        rows = max(grouped.group_rows(routes.experts.size, experts), SUBLANES)
        return composed(x, routes, experts, whole_width, kernel.grouped_matmul, rows)

    return run


def _on_gpu(experts: ExpertWeights, backend: Backend, whole_width: Callable[[Rows], Rows]) -> Kernel | None:
    from pallas_kernels.experts.gpu import launch, tiling  # Mosaic GPU is not importable everywhere.

    if launch.fuses_gate(experts, backend):
        return functools.partial(launch.routed_experts, backend=backend)
    if not all(
        tiling.suits_kernel(each.weight, backend) for each in (experts.gate, experts.up, experts.down)
    ):
        return None

    def apart(x: Array, routes: Routes, experts: ExpertWeights) -> Array:
        rows = tiling.group_rows(routes.experts.size, experts.count, backend)
        multiply = functools.partial(launch.grouped_matmul, backend=backend)
        return composed(x, routes, experts, whole_width, multiply, rows)

    return apart


def _by_reference(
    x: Array, routes: Routes, experts: ExpertWeights, whole_width: Callable[[Rows], Rows]
) -> Float32[Array, "tokens hidden"]:
    rows = grouped.group_rows(routes.experts.size, experts)
    return composed(x, routes, experts, whole_width, grouped.grouped_matmul, rows)


def _differentiable(by_kernel: Kernel, whole_width: Callable[[Rows], Rows]) -> Kernel:
    """The kernel's result with the reference's derivative. `by_kernel` must close over no traced value.

    Under `jax.checkpoint`, the first pass of a gradient thus runs only the kernel.
    """

    def jvp(operands: Any, tangents: Any) -> tuple[Array, Array]:
        leaves, tree = jax.tree.flatten(operands)
        moving = {i: t for i, t in enumerate(jax.tree.leaves(tangents)) if not isinstance(t, SymbolicZero)}

        def by_reference(moved: dict[int, Array]) -> Array:
            x, routes, experts = jax.tree.unflatten(
                tree, [moved.get(i, leaf) for i, leaf in enumerate(leaves)]
            )
            return _by_reference(x, routes, experts, whole_width)

        return run(*operands), jax.jvp(by_reference, ({i: leaves[i] for i in moving},), (moving,))[1]

    # Each example of a `vmap` has its own groups.
    run = jax.custom_jvp(lambda *operands: sequential_vmap(by_kernel)(*operands))
    run.defjvp(jvp, symbolic_zeros=True)
    return run
