"""Where and how a model computes: the mesh, the rules that spread it there, the dtypes and the kernels."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jaxtyping import Array

from pallas_kernels.backend import Backend

DATA, FSDP, MODEL, EXPERT = "data", "fsdp", "model", "expert"

Axis = Literal["vocab", "heads", "kv_heads", "mlp", "experts"]

# The mesh axes over which each logical axis of the weights is split. Sequences go over all the others.
RULES: dict[Axis, tuple[str, ...]] = {
    "vocab": (EXPERT, MODEL),
    "heads": (EXPERT, MODEL),
    "kv_heads": (EXPERT, MODEL),
    "mlp": (MODEL,),
    "experts": (EXPERT,),
}

# A user's mesh may call its axes anything. These names say what an axis is for.
_MODEL_NAMES, _DATA_NAMES = (MODEL, "tensor", "tp", "mp"), (DATA, "batch", "dp", FSDP, "replica")


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh
    dtype: np.dtype  # Of the arithmetic.
    param_dtype: np.dtype  # Of the float matrices.
    kernels: Backend
    split_axes: frozenset[Axis]  # A logical axis that does not divide is whole on each device.
    fsdp: int = 1  # Between uses, so many replicas share each matrix out among them; see fsdp.py.

    @property
    def stream_dtype(self) -> np.dtype:
        """Residual streams outgrow float16."""
        return jnp.dtype(jnp.float32) if self.dtype == jnp.float16 else self.dtype

    @functools.cached_property
    def roles(self) -> dict[str, str]:
        """What this mesh calls the axes of RULES. Unnamed, the model's is the last not named for data."""
        names = self.mesh.axis_names
        named = [name for name in _MODEL_NAMES if name in names]
        named += [name for name in reversed(names) if name not in (*_DATA_NAMES, EXPERT)]
        return ({MODEL: named[0]} if named else {}) | ({EXPERT: EXPERT} if EXPERT in names else {})

    @functools.cached_property
    def data_axes(self) -> tuple[str, ...] | None:
        """The mesh axes for sequences, if they hold more than one replica."""
        sizes = self.mesh.shape
        return tuple(name for name in sizes if name not in self.roles.values() and sizes[name] > 1) or None

    @property
    def replicas(self) -> int:
        return math.prod(self.mesh.shape[name] for name in self.data_axes or ())

    def devices_for(self, axis: Axis) -> int:
        """How many devices the rules give a logical axis, whether or not it divides over them."""
        return math.prod(self.mesh.shape[name] for name in self._ruled(axis))

    def mesh_axes(self, axis: Axis | None) -> tuple[str, ...]:
        return self._ruled(axis) if axis in self.split_axes else ()

    def _ruled(self, axis: Axis) -> tuple[str, ...]:
        names = (self.roles[role] for role in RULES[axis] if role in self.roles)
        return tuple(name for name in names if self.mesh.shape[name] > 1)

    def spec(self, *axes: Axis | None) -> PartitionSpec:
        return PartitionSpec(*(self.mesh_axes(axis) or None for axis in axes))

    def sharding(self, *axes: Axis | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def fsdp_dimension(self, spec: PartitionSpec, shape: tuple[int, ...]) -> int | None:
        """The first along which a device's shard of a matrix divides. Vectors are too small to matter."""
        if self.fsdp == 1 or len(shape) < 2:
            return None
        shard = NamedSharding(self.mesh, spec).shard_shape(shape)
        return next((index for index, size in enumerate(shard) if size % self.fsdp == 0), None)

    def stored(self, spec: PartitionSpec, shape: tuple[int, ...]) -> PartitionSpec:
        """Where an array is kept that is computed with as `spec` says."""
        if (dimension := self.fsdp_dimension(spec, shape)) is None:
            return spec
        names = [*map(_as_tuple, spec), *[()] * (len(shape) - len(spec))]
        return PartitionSpec(
            *((*own, FSDP) if i == dimension else own or None for i, own in enumerate(names))
        )

    def shards(self, axis: Axis | None) -> int:
        return self.devices_for(axis) if axis in self.split_axes else 1

    def row_axis(self, rows: int) -> tuple[str, ...] | None:
        """The mesh axes for a batch. Every replica computes all of one that does not divide."""
        return None if rows % self.replicas else self.data_axes

    @property
    def replicated_axes(self) -> list[str]:
        """What has several devices, and does not divide over them."""
        return [axis for axis in RULES if axis not in self.split_axes and self.devices_for(axis) > 1]

    @property
    def automatic(self) -> "Placement":
        """With Auto axis types, under which weights are built and converted."""
        return dataclasses.replace(self, mesh=Mesh(self.mesh.devices, self.mesh.axis_names))

    def on_devices(self, function: Callable, in_specs: tuple, out_specs: Any) -> Callable:
        """`function`, run by each device on its shard of each argument."""
        run = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        if not self.mesh.explicit_axes:
            return run
        # shard_map itself moves its arguments only along Auto axes.
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, _explicit(spec, self.mesh)), in_specs)
        return lambda *arguments: run(*jax.tree.map(_reshard, shardings, arguments))

    # These are for use inside `on_devices`. They do nothing along an axis that is not split.

    def all_reduce(self, x: Array, *axes: Axis | None) -> Array:
        return lax.psum(x, names) if (names := sum(map(self.mesh_axes, axes), ())) else x

    def all_gather(self, x: Array, axis: Axis | None) -> Array:
        """Every device's columns of `x`, side by side."""
        return lax.all_gather(x, names, axis=x.ndim - 1, tiled=True) if (names := self.mesh_axes(axis)) else x

    def shard_index(self, axis: Axis | None) -> Array | int:
        return lax.axis_index(names) if (names := self.mesh_axes(axis)) else 0

    def own_columns(self, x: Array, axis: Axis | None) -> Array:
        """The inverse of `all_gather`."""
        return x.reshape(*x.shape[:-1], self.shards(axis), -1)[..., self.shard_index(axis), :]


def _reshard(sharding: NamedSharding, tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.sharding.reshard(array, sharding), tree)


def _as_tuple(names: Any) -> tuple[str, ...]:
    """One dimension of a PartitionSpec."""
    return names if isinstance(names, tuple) else (names,) if names else ()


def _explicit(spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    return PartitionSpec(*(tuple(n for n in _as_tuple(names) if n in mesh.explicit_axes) for names in spec))


def with_auto_axes(function: Callable, mesh: Mesh | AbstractMesh, out_specs: Any) -> Callable:
    """`function`, with XLA choosing the shardings inside it even on a mesh with Explicit axes."""
    if not mesh.explicit_axes:
        return function
    specs = jax.tree.map(lambda spec: _explicit(spec, mesh), out_specs)

    def run(*arguments: Any) -> Any:
        with jax.sharding.use_abstract_mesh(mesh.abstract_mesh if isinstance(mesh, Mesh) else mesh):
            return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=specs)(*arguments)

    return run


@contextlib.contextmanager
def no_context_mesh() -> Iterator[None]:
    """Suspends a caller's `jax.set_mesh`, under which JAX refuses arrays on any other mesh."""
    with contextlib.nullcontext() if jax.sharding.get_abstract_mesh().empty else jax.set_mesh(None):
        yield
