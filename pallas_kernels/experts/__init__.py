"""A mixture of experts: each token goes through the MLPs that its router chose, and no others are read."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.experts.composed import Rows, composed
from pallas_kernels.experts.routing import Router, Routes, route
from pallas_kernels.experts.weights import ExpertWeights, Glu, Projection
from pallas_kernels.experts.xla import grouped

__all__ = ["ExpertWeights", "Glu", "Projection", "Router", "Routes", "route", "routed_experts"]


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
    rows = grouped.group_rows(routes.experts.size, experts.count)
    return composed(x, routes, experts, whole_width, grouped.grouped_matmul, rows)
