"""The routed experts on a GPU for any number of tokens: XLA sorts and sums, and `grouped` multiplies."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32, Int32

from pallas_kernels.backend import Backend
from pallas_kernels.experts.gpu.grouped import Grouped, Table
from pallas_kernels.experts.gpu.tiling import group_rows, suits_kernel
from pallas_kernels.experts.groups import Groups, sort_choices, take_rows, weighted_sum
from pallas_kernels.experts.routing import Routes
from pallas_kernels.experts.weights import ExpertWeights, Glu, Projection
from pallas_kernels.matmul.gpu.tiling import kind_of
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic import Ref, launcher
from pallas_kernels.padding import pad_to, round_up

Rows = BFloat16[Array, "groups rows _"]


def fuses_gate(experts: ExpertWeights, backend: Backend) -> bool:
    """Whether two launches do for the three projections, with nothing between them."""
    gate, up, _ = projections = experts.gate, experts.up, experts.down
    plain = all(each.is_plain and suits_kernel(each.weight, backend) for each in projections)
    return plain and experts.glu.in_kernel and kind_of(gate.weight) == kind_of(up.weight)


@functools.partial(jax.jit, static_argnames="backend")
def routed_experts(
    x: BFloat16[Array, "tokens hidden"], routes: Routes, experts: ExpertWeights, backend: Backend
) -> Float32[Array, "tokens hidden"]:
    """For experts of which `fuses_gate` is true."""
    rows = group_rows(routes.experts.size, experts.count, backend)
    groups, places = sort_choices(routes.experts, experts.count, rows)
    tokens = _gather(x, jnp.maximum(groups.choices, 0) // places.shape[1])
    activations = _multiply(tokens, (experts.gate, experts.up), experts.glu, groups, backend)
    results = _multiply(activations, (experts.down,), None, groups, backend)
    results = take_rows(results.reshape(-1, results.shape[2]), places)
    return weighted_sum(results[..., : x.shape[1]], routes.weights)


@functools.partial(jax.jit, static_argnames="backend")
def grouped_matmul(x: Rows, weight: Weight, groups: Groups, backend: Backend) -> Rows:
    """The rows of a group that is not in use may be anything."""
    return _multiply(x, (Projection(weight),), None, groups, backend)[..., : weight.shape[-2]]


def _gather(x: BFloat16[Array, "tokens hidden"], tokens: Int32[Array, "groups rows"]) -> Rows:
    return x.at[tokens].get(mode="promise_in_bounds", wrap_negative_indices=False)


def _multiply(
    x: Rows, projections: tuple[Projection, ...], glu: Glu | None, groups: Groups, backend: Backend
) -> Rows:
    """The outputs are padded to whole tiles, with finite values."""
    kernel = Grouped.of(projections[0], glu, groups.rows, len(x), backend)

    def body(*refs: Ref, **shared: Ref) -> None:
        kernel.run(lax.axis_index("blocks"), shared, *refs)

    grid, warpgroups = {"blocks": kernel.blocks}, kernel.tiling.warpgroups
    run = launcher(
        body, "matmul_grouped", grid, False, warpgroups, kernel.shared_memory(), kernel.result(len(x))
    )
    # Only Hopper's copies read zeros beyond the end.
    padded = pad_to(x, round_up(x.shape[2], 64 if backend == "hopper" else kernel.tiling.inputs))
    table = Table(groups.used.astype(jnp.int32), groups.experts.astype(jnp.int32))
    return run(padded.reshape(-1, padded.shape[2]), kernel.stacks(*projections), table).reshape(
        *x.shape[:2], -1
    )
