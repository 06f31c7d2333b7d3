"""Putting weights on their shards, packed for the kernels, and taking them off again."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array

from jaxllm.model.config import Config
from jaxllm.model.parameters import (
    Linear,
    LinearSpec,
    Lora,
    Model,
    Norm,
    Spec,
    TableSpec,
    check_whole,
    describe,
    partition_specs,
)
from jaxllm.model.placement import Axis, Placement
from pallas_kernels.matmul import Codes, PackedWeight, pack, unpack


def assemble(config: Config, placement: Placement, make: Callable[[str, Spec], Any]) -> Model:
    """Builds a model a part at a time: `make("layers.0.q", spec)` returns that part, placed."""
    parts = [make(path, spec) for path, spec in specs_by_path(config, placement).items()]
    return jax.tree.unflatten(jax.tree.structure(describe(config, placement)), parts)


def disassemble(model: Model) -> dict[str, tuple[Spec, Any]]:
    """The spec and the value of each part, by its path."""
    structure: Any = jax.tree.structure(describe(model.config, model.placement))
    parts = structure.flatten_up_to(model)
    specs = specs_by_path(model.config, model.placement)
    return {path: (spec, part) for (path, spec), part in zip(specs.items(), parts, strict=True)}


def replace_parts(model: Model, new: Mapping[str, Any]) -> Model:
    parts = disassemble(model)
    return assemble(model.config, model.placement, lambda path, _: new.get(path, parts[path][1]))


def for_inference(model: Model) -> Model:
    """With master weights rounded to the arithmetic's dtype once, and not at every step."""
    check_whole(model)
    if model.placement.param_dtype == model.dtype:
        return model
    rounded = {}
    for path, (spec, part) in disassemble(model).items():
        if isinstance(spec, TableSpec):
            rounded[path] = part.astype(model.dtype)
        elif isinstance(spec, LinearSpec) and not isinstance(part.weight, PackedWeight):
            rounded[path] = part.replace(weight=part.weight.astype(model.dtype))
    placement = dataclasses.replace(model.placement, param_dtype=model.dtype)
    return replace_parts(model, rounded).replace(placement=placement)


def placed(model: Model) -> Model:
    """With every array on its shards, as after `jax.device_get` they are not. No other is copied."""
    check_whole(model)
    shardings = _shardings(model)

    def in_place(array: Any, sharding: jax.NamedSharding) -> bool:
        return isinstance(array, jax.Array) and array.sharding.is_equivalent_to(sharding, array.ndim)

    return (
        model if jax.tree.all(jax.tree.map(in_place, model, shardings)) else jax.device_put(model, shardings)
    )


def retyped(model: Model, placement: Placement) -> Model:
    """The same buffers under a placement whose mesh differs at most in its axis types."""
    if placement == model.placement:
        return model
    model = model.replace(placement=placement)
    return jax.device_put(model, _shardings(model))


def _shardings(model: Model) -> Model:
    return jax.tree.map(functools.partial(jax.NamedSharding, model.mesh), partition_specs(model))


def specs_by_path(config: Config, placement: Placement) -> dict[str, Spec]:
    leaves = jax.tree.leaves_with_path(describe(config, placement))
    return {jax.tree_util.keystr(path, simple=True, separator="."): spec for path, spec in leaves}


def place_table(table: ArrayLike, spec: TableSpec | LinearSpec, placement: Placement) -> Array:
    return _place(table, placement.param_dtype, placement, *spec.axes)


def place_norm(scale: ArrayLike, placement: Placement, bias: ArrayLike | None = None) -> Norm:
    return Norm(
        _place(scale, jnp.float32, placement), None if bias is None else _place(bias, jnp.float32, placement)
    )


def place_linear(
    weight: ArrayLike | Codes,
    spec: LinearSpec,
    placement: Placement,
    bias: ArrayLike | None = None,
    order: ArrayLike | None = None,
) -> Linear:
    """Column i of `weight` multiplies input `order[i]`."""
    outputs, inputs = spec.axes
    return Linear(
        _pack_shards(weight, spec, placement)
        if isinstance(weight, Codes)
        else place_table(weight, spec, placement),
        None if bias is None else _place(bias, jnp.float32, placement, outputs),
        None if order is None else _place(order, jnp.int32, placement, inputs),
        weight.group_size if isinstance(weight, Codes) else None,
    )


def place_lora(lora: Lora, spec: LinearSpec, placement: Placement) -> Lora:
    layout = spec.lora_specs(placement, lora.scale)
    return jax.tree.map(
        lambda array, axes: jax.lax.with_sharding_constraint(
            jnp.asarray(array, jnp.float32), jax.NamedSharding(placement.mesh, axes)
        ),
        lora,
        layout,
    )


def _place(array: ArrayLike, dtype: DTypeLike, placement: Placement, *axes: Axis | None) -> Array:
    return jax.lax.with_sharding_constraint(jnp.asarray(array, dtype), placement.sharding(*axes))


def shard_group_size(group_size: int, spec: LinearSpec, placement: Placement) -> int:
    """A group that two devices share becomes several."""
    shards = placement.shards(spec.axes[1])
    return group_size if shards == 1 else math.gcd(group_size, spec.shape[1] // shards)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _pack_shards(codes: Codes, spec: LinearSpec, placement: Placement) -> PackedWeight:
    """Each device packs its own shard."""
    codes = codes.regroup(shard_group_size(codes.group_size, spec, placement))
    return _on_shards(functools.partial(pack, backend=placement.kernels), spec, placement)(codes)


@functools.partial(jax.jit, static_argnums=(1, 2))
def unpack_linear(linear: Linear, spec: LinearSpec, placement: Placement) -> Codes:
    """The codes that `place_linear` was given, whatever the chip and the mesh."""
    assert linear.group_size is not None
    return _on_shards(unpack, spec, placement)(linear.weight).regroup(linear.group_size)


def _on_shards(function: Callable, spec: LinearSpec, placement: Placement) -> Callable:
    layout = placement.spec(*spec.axes)
    return placement.on_devices(function, (layout,), layout)
