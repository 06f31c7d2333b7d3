"""Choosing a model's placement from the user's options and what its parts allow."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh
from jax.typing import DTypeLike

from jaxllm.checks import check_choice, check_count, must_be
from jaxllm.errors import attributed_to
from jaxllm.model.sharding import DATA, EXPERT, FSDP, MODEL, RULES, Placement
from jaxllm.model.specs import is_linear, weights, whole_axes
from jaxllm.model.transformer import Model
from pallas_kernels.backend import choose_backend

WIDEST_AUTO_SPLIT = 8  # The GPUs of one host, between which an all-reduce is quick.
FLOAT_DTYPES = ("bfloat16", "float16", "float32")


def make_mesh(data: int = 1, model: int = 1, expert: int = 1, fsdp: int = 1) -> Mesh:
    """A mesh of as many of the first devices. Sequences go over `data`, and weights over `model`.

    `expert` gives each device whole experts. Both sequences and weights go over `fsdp`, where a block gathers
    its weights to compute. Each of these two is an axis of the mesh only if it is more than 1.
    """
    devices, sizes = jax.devices(), {DATA: data, FSDP: fsdp, EXPERT: expert, MODEL: model}
    for name, size in sizes.items():
        check_count(name, size)
    sizes = {name: size for name, size in sizes.items() if size > 1 or name in (DATA, MODEL)}
    if (count := math.prod(sizes.values())) > len(devices):
        wanted = " by ".join(f"{name}={size}" for name, size in sizes.items())
        raise ValueError(f"a mesh of {wanted} does not fit {len(devices)} device(s)")
    auto = (jax.sharding.AxisType.Auto,) * len(sizes)
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), auto, devices=devices[:count])


def place(
    blueprint: Model,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    kernels: str = "auto",
    param_dtype: DTypeLike | None = None,
) -> Model:
    """The blueprint with a placement: the user's choices, checked, and the defaults."""
    mesh = _resolve_mesh(mesh, blueprint)
    device = mesh.devices.flat[0]
    arithmetic = _one_of("dtype", _default_dtype(device) if dtype is None else dtype, FLOAT_DTYPES)
    stored = arithmetic if param_dtype is None else param_dtype
    stored = _one_of("param_dtype", stored, sorted({arithmetic.name, "float32"}))
    with attributed_to("kernels"):
        backend = choose_backend(device, arithmetic, kernels)
    whole = Placement(mesh, arithmetic, stored, backend, frozenset(), mesh.shape.get(FSDP, 1))
    return _split(blueprint, whole)


def imagined_on(blueprint: Model, shards: int, mesh_axis: str = MODEL) -> Model:
    """Split over devices that need not exist: good only for sizes."""
    mesh: Any = AbstractMesh((shards,), (mesh_axis,))
    return _split(blueprint, dataclasses.replace(blueprint.placement, mesh=mesh, fsdp=1))


def _split(blueprint: Model, placement: Placement) -> Model:
    axes = {axis for axis in RULES if placement.devices_for(axis) > 1} - whole_axes(
        blueprint, placement
    ).keys()
    return blueprint.replace(placement=dataclasses.replace(placement, split_axes=frozenset(axes)))


def _one_of(option: str, dtype: DTypeLike, allowed: Sequence[str]) -> np.dtype:
    name = jnp.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    check_choice(option, name, allowed)
    return jnp.dtype(name)


def _resolve_mesh(mesh: Mesh | str | None, blueprint: Model) -> Mesh:
    if mesh is None:
        return Mesh(np.array([jax.local_devices()[:1]]), (DATA, MODEL))
    if mesh == "auto":  # Beyond its KV heads, splitting a model only duplicates its cache.
        kv_heads = (spec.kv_heads for spec in blueprint.kv_specs)
        shards = math.gcd(jax.device_count(), WIDEST_AUTO_SPLIT, *kv_heads)
        # Whole experts come first: theirs are narrow MLPs, whose columns seldom divide well.
        counts = [each.experts for each in weights(blueprint).values() if is_linear(each) and each.experts]
        expert = math.gcd(shards, *counts) if counts else 1
        return make_mesh(jax.device_count() // shards, shards // expert, expert)
    if not isinstance(mesh, Mesh):
        raise must_be("mesh", "'auto' or a jax.sharding.Mesh", mesh)
    return mesh


def _default_dtype(device: jax.Device) -> str:
    if device.platform == "cpu":
        return "float32"  # XLA multiplies one bfloat16 token ten times slower there.
    return "float16" if getattr(device, "compute_capability", "").startswith("7.") else "bfloat16"
