"""The routed experts on a GPU for any number of tokens: XLA sorts them, and four launches do the rest."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.backend import Backend
from pallas_kernels.experts.gpu.grouped import Grouped, Table
from pallas_kernels.experts.gpu.rows import Combine, Scatter
from pallas_kernels.experts.gpu.tiling import WARPGROUPS, group_rows, suits_kernel
from pallas_kernels.experts.groups import Groups, sort_choices
from pallas_kernels.experts.routing import Routes
from pallas_kernels.experts.weights import ExpertWeights, Glu, Projection
from pallas_kernels.matmul.gpu.tiling import kind_of
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.weight import Weight
from pallas_kernels.mosaic import Ref, launcher
from pallas_kernels.mosaic.stages import Stage
from pallas_kernels.padding import pad_to, round_up

Rows = BFloat16[Array, "groups rows _"]


def fuses_gate(experts: ExpertWeights, backend: Backend) -> bool:
    """Whether the gate is fused into the product before it, and the others need nothing added."""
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
    tokens, padded = len(x), _padded(x, backend)
    sorted_shape = jax.ShapeDtypeStruct((groups.choices.size, padded.shape[1]), x.dtype)
    inputs = _launch(Scatter(*padded.shape), "experts_scatter", WARPGROUPS, sorted_shape)(padded, places)
    activations = _multiply(
        inputs.reshape(-1, rows, padded.shape[1]), (experts.gate, experts.up), experts.glu, groups, backend
    )
    results = _multiply(activations, (experts.down,), None, groups, backend).reshape(len(inputs), -1)
    summed = [jax.ShapeDtypeStruct((1, tokens, results.shape[1]), x.dtype)]
    combine = _launch(Combine(tokens, results.shape[1]), "experts_combine", WARPGROUPS, [summed])
    ((y,),) = combine(results, places, routes.weights.astype(jnp.float32))
    return y[0, :, : x.shape[1]].astype(jnp.float32)


@functools.partial(jax.jit, static_argnames="backend")
def grouped_matmul(x: Rows, weight: Weight, groups: Groups, backend: Backend) -> Rows:
    """The rows of a group that is not in use may be anything."""
    return _multiply(x, (Projection(weight),), None, groups, backend)[..., : weight.shape[-2]]


def _multiply(
    x: Rows, projections: tuple[Projection, ...], glu: Glu | None, groups: Groups, backend: Backend
) -> Rows:
    """The outputs are padded to whole tiles, with finite values."""
    kernel = Grouped.of(projections[0], glu, groups.rows, len(x), backend)
    run = _launch(kernel, "matmul_grouped", kernel.tiling.warpgroups, kernel.result(len(x)))
    table, padded = Table(groups.used, groups.experts), _padded(x, backend)
    return run(padded.reshape(-1, padded.shape[2]), kernel.stacks(*projections), table).reshape(
        *x.shape[:2], -1
    )


def _padded(x: BFloat16[Array, "*rows inputs"], backend: Backend) -> BFloat16[Array, "*rows _"]:
    """Only Hopper's copies read zeros beyond the end."""
    return pad_to(x, round_up(x.shape[-1], 64 if backend == "hopper" else DEPTH))


def _launch(stage: Stage, name: str, warpgroups: int, out_type: Any) -> Callable[..., Any]:
    def body(*refs: Ref, **shared: Ref) -> None:
        stage.run(lax.axis_index("blocks"), shared, *refs)

    return launcher(body, name, {"blocks": stage.blocks}, False, warpgroups, stage.shared_memory(), out_type)
