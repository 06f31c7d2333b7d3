"""Where and how a model computes: the mesh, the arithmetic, the kernels, and what is split."""

import dataclasses
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from jax.typing import DTypeLike

from jaxllm.model.config import Config
from pallas_kernels.backend import Backend, choose_backend
from pallas_kernels.matmul.records import SMALLEST_GROUP

DATA, MODEL = "data", "model"
FLOAT_DTYPES = ("bfloat16", "float16", "float32")

Axis = Literal["vocab", "heads", "kv_heads", "mlp"]


def make_mesh(data: int = 1, model: int = 1) -> Mesh:
    """A mesh of the first `data * model` devices. Sequences go over `data`, weights over `model`."""
    devices = jax.devices()
    if min(data, model) < 1 or data * model > len(devices):
        raise ValueError(f"a mesh of data={data} by model={model} does not fit {len(devices)} device(s)")
    auto = (jax.sharding.AxisType.Auto,) * 2
    return jax.make_mesh((data, model), (DATA, MODEL), auto, devices=devices[: data * model])


@dataclasses.dataclass(frozen=True)
class Placement:
    mesh: Mesh
    dtype: np.dtype
    kernels: Backend
    split_axes: frozenset[Axis]

    def spec(self, *axes: Axis | None) -> PartitionSpec:
        return PartitionSpec(*(MODEL if axis in self.split_axes else None for axis in axes))

    def sharding(self, *axes: Axis | None) -> NamedSharding:
        return NamedSharding(self.mesh, self.spec(*axes))

    def shards(self, axis: Axis | None) -> int:
        return self.mesh.shape[MODEL] if axis in self.split_axes else 1

    def row_axis(self, rows: int) -> str | None:
        """The mesh axis for a batch. Every replica computes all of one that does not divide."""
        replicas = self.mesh.shape[DATA]
        return DATA if replicas > 1 and rows % replicas == 0 else None


def place(
    config: Config, mesh: Mesh | str | None = None, dtype: DTypeLike | None = None, kernels: str = "auto"
) -> Placement:
    """Checks the user's choices and fills in the defaults."""
    mesh = _resolve_mesh(mesh)
    device = mesh.devices.flat[0]
    name = _default_dtype(device) if dtype is None else dtype if isinstance(dtype, str) else jnp.dtype(dtype)
    if str(name) not in FLOAT_DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_DTYPES)}, not {str(name)!r}")
    arithmetic = jnp.dtype(name)
    backend = choose_backend(device, arithmetic, kernels)
    return Placement(mesh, arithmetic, backend, _split_axes(config, mesh.shape[MODEL]))


def _resolve_mesh(mesh: Mesh | str | None) -> Mesh:
    if mesh is None:
        return make_mesh()
    if mesh == "auto":
        return make_mesh(model=jax.device_count())
    if not isinstance(mesh, Mesh) or set(mesh.axis_names) != {DATA, MODEL}:
        raise ValueError(f"mesh must be 'auto' or a Mesh with the axes {DATA!r} and {MODEL!r}, not {mesh!r}")
    return Mesh(mesh.devices, mesh.axis_names, axis_types=(jax.sharding.AxisType.Auto,) * 2)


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
        layer.heads % shards == 0
        and layer.heads * layer.head_dim % width == 0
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
