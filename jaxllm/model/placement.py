"""Where and how a model computes: the mesh, the arithmetic, the kernels, and what is split."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxllm.inputs import check_count
from jaxllm.model.config import Config
from pallas_kernels.backend import Backend, choose_backend
from pallas_kernels.matmul.records import SMALLEST_GROUP

DATA, MODEL = "data", "model"
# A user's mesh may call its axes anything. These names say what an axis is for.
MODEL_NAMES, DATA_NAMES = (MODEL, "tensor", "tp", "mp"), (DATA, "batch", "dp", "fsdp", "replica")
WIDEST_AUTO_SPLIT = 8  # The GPUs of one host, between which an all-reduce is quick.
FLOAT_DTYPES = ("bfloat16", "float16", "float32")

Axis = Literal["vocab", "heads", "kv_heads", "mlp"]


def make_mesh(data: int = 1, model: int = 1) -> Mesh:
    """A mesh of the first `data * model` devices. Sequences go over `data`, weights over `model`."""
    devices = jax.devices()
    check_count("data", data)
    check_count("model", model)
    if data * model > len(devices):
        raise ValueError(f"a mesh of data={data} by model={model} does not fit {len(devices)} device(s)")
    auto = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh((data, model), (DATA, MODEL), auto, devices=devices[: data * model])


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh
    dtype: np.dtype  # Of the arithmetic.
    param_dtype: np.dtype  # Of the float matrices.
    kernels: Backend
    split_axes: frozenset[Axis]

    @functools.cached_property
    def model_axis(self) -> str | None:
        """The mesh axis for the weights: the one named for it, or else the last not named for data."""
        names = self.mesh.axis_names
        named = [name for name in MODEL_NAMES if name in names]
        return next(iter(named + [name for name in reversed(names) if name not in DATA_NAMES]), None)

    @functools.cached_property
    def data_axes(self) -> tuple[str, ...] | None:
        """The mesh axes for sequences: all the others, if they hold more than one replica."""
        names = (name for name, size in self.mesh.shape.items() if name != self.model_axis and size > 1)
        return tuple(names) or None

    @property
    def replicas(self) -> int:
        return self.mesh.size // self.mesh.shape.get(self.model_axis, 1)

    def spec(self, *axes: Axis | None) -> PartitionSpec:
        return PartitionSpec(*(self.model_axis if axis in self.split_axes else None for axis in axes))

    def sharding(self, *axes: Axis | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def shards(self, axis: Axis | None) -> int:
        return self.mesh.shape[self.model_axis] if axis in self.split_axes else 1

    def row_axis(self, rows: int) -> tuple[str, ...] | None:
        """The mesh axes for a batch. Every replica computes all of one that does not divide."""
        return None if rows % self.replicas else self.data_axes

    @property
    def replicated_axes(self) -> list[str]:
        """What does not divide over the model axis, if that has several devices."""
        return [a for a in get_args(Axis) if a not in self.split_axes and self.mesh.size > self.replicas]

    @property
    def automatic(self) -> "Placement":
        """With Auto axis types, under which weights are built and converted."""
        return dataclasses.replace(self, mesh=Mesh(self.mesh.devices, self.mesh.axis_names))

    def imagined_on(self, shards: int, config: Config) -> "Placement":
        """Split over devices that need not exist: good only for sizes."""
        mesh: Any = AbstractMesh((shards,), (MODEL,))
        return dataclasses.replace(self, mesh=mesh, split_axes=_split_axes(config, shards))

    def on_devices(self, function: Callable, in_specs: tuple, out_specs: Any) -> Callable:
        """`function`, run by each device on its shard of each argument."""
        run = jax.shard_map(function, mesh=self.mesh, in_specs=in_specs, out_specs=out_specs, check_vma=False)
        if not self.mesh.explicit_axes:
            return run
        # shard_map itself moves its arguments only along Auto axes.
        shardings = jax.tree.map(lambda spec: NamedSharding(self.mesh, _explicit(spec, self.mesh)), in_specs)
        return lambda *arguments: run(*jax.tree.map(_reshard, shardings, arguments))


def _reshard(sharding: NamedSharding, tree: Any) -> Any:
    return jax.tree.map(lambda array: jax.sharding.reshard(array, sharding), tree)


def _explicit(spec: PartitionSpec, mesh: Mesh | AbstractMesh) -> PartitionSpec:
    by_dimension = (names if isinstance(names, tuple) else (names,) for names in spec)
    return PartitionSpec(*(tuple(n for n in names if n in mesh.explicit_axes) for names in by_dimension))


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


def place(
    config: Config,
    mesh: Mesh | str | None = None,
    dtype: DTypeLike | None = None,
    kernels: str = "auto",
    param_dtype: DTypeLike | None = None,
) -> Placement:
    """Checks the user's choices and fills in the defaults."""
    mesh = _resolve_mesh(mesh, config)
    device = mesh.devices.flat[0]
    arithmetic = _one_of("dtype", _default_dtype(device) if dtype is None else dtype, FLOAT_DTYPES)
    stored = arithmetic if param_dtype is None else param_dtype
    stored = _one_of("param_dtype", stored, sorted({arithmetic.name, "float32"}))
    whole = Placement(mesh, arithmetic, stored, choose_backend(device, arithmetic, kernels), frozenset())
    return dataclasses.replace(whole, split_axes=_split_axes(config, mesh.size // whole.replicas))


def _one_of(option: str, dtype: DTypeLike, allowed: Sequence[str]) -> np.dtype:
    name = jnp.dtype(dtype).name if isinstance(dtype, type | np.dtype) else dtype
    if name not in allowed:
        raise ValueError(f"{option} must be one of {', '.join(allowed)}, not {name!r}")
    return jnp.dtype(name)


def _resolve_mesh(mesh: Mesh | str | None, config: Config) -> Mesh:
    if mesh is None:
        return Mesh(np.array([jax.local_devices()[:1]]), (DATA, MODEL))
    if mesh == "auto":  # Beyond its KV heads, splitting a model only duplicates its cache.
        shards = math.gcd(jax.device_count(), WIDEST_AUTO_SPLIT, *(layer.kv_heads for layer in config.layers))
        return make_mesh(jax.device_count() // shards, shards)
    if not isinstance(mesh, Mesh):
        raise ValueError(f"mesh must be 'auto' or a jax.sharding.Mesh, not {mesh!r}")
    return mesh


def _default_dtype(device: jax.Device) -> str:
    if device.platform == "cpu":
        return "float32"  # XLA multiplies one bfloat16 token ten times slower there.
    return "float16" if getattr(device, "compute_capability", "").startswith("7.") else "bfloat16"


def _split_axes(config: Config, shards: int) -> frozenset[Axis]:
    """The logical axes that divide over `shards` devices. The others are replicated."""
    if shards == 1:
        return frozenset()
    width = shards * SMALLEST_GROUP
    layers = config.layers
    heads = all(
        layer.heads * layer.head_dim % width == 0
        and (layer.kv_heads % shards == 0 or shards % layer.kv_heads == 0)
        for layer in layers
    )
    divides: dict[Axis, bool] = {
        "vocab": config.vocab_size % shards == 0,
        "heads": heads,
        "kv_heads": heads and all(layer.kv_heads % shards == 0 for layer in layers),
        "mlp": all(layer.mlp_size % width == 0 for layer in layers),
    }
    return frozenset(axis for axis, fits in divides.items() if fits)
