"""The routed experts as three grouped matmuls, with everything between them in plain XLA."""

from collections.abc import Callable

import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from pallas_kernels.experts.groups import Groups, gather_tokens, sort_choices, take_rows, weighted_sum
from pallas_kernels.experts.routing import Routes
from pallas_kernels.experts.weights import ExpertWeights, Projection
from pallas_kernels.experts.xla import grouped
from pallas_kernels.matmul.weight import Weight

Rows = Float[Array, "groups rows _"]
GroupedMatmul = Callable[[Rows, Weight, Groups], Rows]


def composed(
    x: Float[Array, "tokens hidden"],
    routes: Routes,
    experts: ExpertWeights,
    whole_width: Callable[[Rows], Rows],
    grouped_matmul: GroupedMatmul,
    group_rows: int,
) -> Float32[Array, "tokens hidden"]:
    """`routes` has a weight of 0 for each expert that is not in the stack."""
    groups, places = sort_choices(routes.experts, experts.count, group_rows)

    def per_group(stack: Array) -> Float[Array, "groups 1 _"]:
        return jnp.take(stack, groups.experts[:, None], axis=0, mode="clip")

    def project(
        rows: Rows, projection: Projection, widen: Callable[[Rows], Rows] = lambda rows: rows
    ) -> Rows:
        weight, bias, adapter, order = projection
        ordered = rows if order is None else jnp.take_along_axis(widen(rows), per_group(order), 2)
        y = grouped_matmul(ordered, weight, groups).astype(jnp.float32)
        if adapter:
            shrunk = grouped.grouped_matmul(rows, adapter.a, groups)
            y += grouped.grouped_matmul(shrunk, adapter.b, groups).astype(jnp.float32) * adapter.scale
        return y if bias is None else y + per_group(bias)

    rows = gather_tokens(x, groups, places.shape[1])
    activations = experts.glu(project(rows, experts.gate), project(rows, experts.up)).astype(x.dtype)
    results = project(activations, experts.down, whole_width).astype(x.dtype).reshape(-1, x.shape[1])
    return weighted_sum(take_rows(results, places), routes.weights)
