"""Moving a model to another mesh, or only to another way of holding it."""

import dataclasses
from typing import Any

import jax
from jax.sharding import Mesh

from jaxllm.model.assembly import place_linear, placed, unpack_linear
from jaxllm.model.linear import LinearSpec
from jaxllm.model.placement import place
from jaxllm.model.sharding import Placement, no_context_mesh
from jaxllm.model.specs import Spec, blueprint, map_weights
from jaxllm.model.transformer import Model, check_whole
from pallas_kernels.backend import unmet_need
from pallas_kernels.matmul import PackedWeight


@no_context_mesh()
def reshard(model: Model, mesh: Mesh | str | None, *, kernels: str | None = None) -> Model:
    """The same weights on `mesh`, as `load` would have put them there. Arrays that need not move are shared.

    It keeps its `kernels` if the new devices can run them.
    """
    check_whole(model)
    source, parts = model.placement, blueprint(model, model.placement)
    target = place(parts, mesh, source.dtype, kernels or "auto", source.param_dtype).placement
    if kernels is None and not unmet_need(source.kernels, target.mesh.devices.flat[0], source.dtype):
        target = dataclasses.replace(target, kernels=source.kernels)
    return placed(_repacked(placed(model, source.automatic), target.automatic), target)


def _repacked(model: Model, target: Placement) -> Model:
    """Quantised weights are packed for one shard and back end. Each that must change goes by its codes."""
    source = model.placement

    def repack(_: str, spec: Spec, weight: Any) -> Any:
        if not (isinstance(spec, LinearSpec) and isinstance(weight.weight, PackedWeight)):
            return weight
        if source.kernels == target.kernels and all(source.shards(a) == target.shards(a) for a in spec.axes):
            return weight
        codes = jax.device_put(
            unpack_linear(weight, source), target.sharding(*spec.stacked_axes(spec.axes[0]))
        )
        return weight.replace(weight=jax.block_until_ready(place_linear(codes, spec, target).weight))

    return map_weights(repack, model, source).replace(placement=target)
