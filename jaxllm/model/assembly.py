"""Putting weights on their shards, packed for the kernels, and taking them off again."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxllm.model.fsdp import stored_specs
from jaxllm.model.linear import Linear, LinearSpec, Lora
from jaxllm.model.sharding import Axis, Placement
from jaxllm.model.specs import ArraySpec, Spec, map_weights
from jaxllm.model.transformer import Model, check_whole
from pallas_kernels.matmul import Codes, PackedWeight, pack, unpack
from pallas_kernels.matmul.adapter import Adapter


def for_inference(model: Model) -> Model:
    """With master weights rounded, and gathered along `fsdp`, once and not at every step."""
    check_whole(model)
    model = without_masters(model)
    return model if model.placement.fsdp == 1 else placed(model, dataclasses.replace(model.placement, fsdp=1))


def without_masters(model: Model) -> Model:
    """With its float weights in the arithmetic's dtype, each where it is."""
    if model.placement.param_dtype == model.dtype:
        return model

    def rounded(_: str, spec: Spec, weight: Any) -> Any:
        if isinstance(spec, ArraySpec):
            return weight.astype(model.dtype) if spec.table else weight
        packed = isinstance(weight.weight, PackedWeight)
        return weight if packed else weight.replace(weight=weight.weight.astype(model.dtype))

    placement = dataclasses.replace(model.placement, param_dtype=model.dtype)
    return map_weights(rounded, model, model.placement).replace(placement=placement)


def with_rounded_adapters(model: Model) -> Model:
    """The same function for many steps: the kernels need not convert its adapters at each."""

    def is_lora(node: Any) -> bool:
        return isinstance(node, Lora) and node.a.ndim == 2  # Those of experts are left to XLA.

    if model.kernels != "hopper":
        return model
    return jax.tree.map(lambda node: _rounded(node) if is_lora(node) else node, model, is_leaf=is_lora)


@jax.jit
def _rounded(lora: Lora) -> Lora:
    return Lora(**vars(Adapter(lora.a, lora.b, lora.scale).rounded()))


def placed(model: Model, placement: Placement | None = None) -> Model:
    """With every array on its shards, as a new part's are not, nor any after `jax.device_get`.

    No other is copied. A new `placement` must suit the packed weights, as `reshard` makes sure.
    """
    check_whole(model)
    model = model if placement in (None, model.placement) else model.replace(placement=placement)
    specs = stored_specs(model, model.placement)
    shardings = jax.tree.map(functools.partial(jax.NamedSharding, model.mesh), specs)

    def in_place(array: Any, sharding: jax.NamedSharding) -> bool:
        own = None if isinstance(array, jax.core.Tracer) else getattr(array, "sharding", None)
        return getattr(own, "mesh", None) == sharding.mesh and sharding.is_equivalent_to(own, array.ndim)

    return (
        model if jax.tree.all(jax.tree.map(in_place, model, shardings)) else jax.device_put(model, shardings)
    )


def place_array(array: ArrayLike, spec: ArraySpec, placement: Placement) -> Array:
    return _place(array, spec.held_as(placement), placement, *spec.axes)


def place_linear(
    weight: ArrayLike | Codes,
    spec: LinearSpec,
    placement: Placement,
    bias: ArrayLike | None = None,
    order: ArrayLike | None = None,
) -> Linear:
    """Column i of `weight` multiplies input `order[i]`."""
    outputs, inputs = spec.axes
    return spec.linear(
        _pack_shards(weight, spec, placement)
        if isinstance(weight, Codes)
        else _place(weight, placement.param_dtype, placement, *spec.stacked_axes(outputs, inputs)),
        bias=None if bias is None else _place(bias, jnp.float32, placement, *spec.stacked_axes(outputs)),
        order=None if order is None else _place(order, jnp.int32, placement, *spec.stacked_axes(inputs)),
        group_size=weight.group_size if isinstance(weight, Codes) else None,
    )


def place_lora(lora: Lora, spec: LinearSpec, placement: Placement) -> Lora:
    layout = spec.lora_specs(placement, lora.scale)
    return jax.tree.map(
        lambda array, axes: _store(jnp.asarray(array, jnp.float32), axes, placement), lora, layout
    )


def _place(array: ArrayLike, dtype: DTypeLike, placement: Placement, *axes: Axis | None) -> Array:
    return _store(jnp.asarray(array, dtype), placement.spec(*axes), placement)


def _store(array: Array, spec: PartitionSpec, placement: Placement) -> Array:
    sharding = jax.NamedSharding(placement.mesh, placement.stored(spec, array.shape))
    return jax.lax.with_sharding_constraint(array, sharding)


def shard_group_size(group_size: int, spec: LinearSpec, placement: Placement) -> int:
    """A group that two devices share becomes several."""
    shards = placement.shards(spec.axes[1])
    return group_size if shards == 1 else math.gcd(group_size, spec.shape[1] // shards)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack_shards(codes: Codes, spec: LinearSpec, placement: Placement) -> PackedWeight:
    """Each device packs its own shard."""
    codes = codes.regroup(shard_group_size(codes.group_size, spec, placement))
    codes = _with_row_scales(codes, placement.shards(spec.axes[1]))
    packed = _on_shards(functools.partial(pack, backend=placement.kernels), spec, placement)(codes)
    layout = placement.spec(*spec.stacked_axes(*spec.axes))
    return jax.tree.map(lambda array: _store(array, layout, placement), packed)


@functools.partial(jax.jit, static_argnums=1)
def unpack_linear(linear: Linear, placement: Placement) -> Codes:
    """The codes that `place_linear` was given, whatever the chip and the mesh."""
    assert linear.group_size is not None
    codes = _on_shards(unpack, linear.spec(placement), placement)(linear.weight)
    return _with_row_scales(codes.regroup(linear.group_size), 1)


def _with_row_scales(codes: Codes, copies: int) -> Codes:
    """Each of the devices that share a row needs its scale."""
    if codes.row_scales is None:
        return codes
    return dataclasses.replace(codes, row_scales=codes.row_scales[..., :1].repeat(copies, -1))


def _on_shards(function: Callable, spec: LinearSpec, placement: Placement) -> Callable:
    layout = placement.spec(*spec.stacked_axes(*spec.axes))
    return placement.on_devices(function, (layout,), layout)
