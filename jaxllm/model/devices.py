"""What a mesh's devices have, told alike to every host."""

import contextlib
import os
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.model.sharding import no_context_mesh

# The environment variables for the share of a GPU that JAX may use. JAX refuses to start if both are set.
MEMORY_FRACTION, _DEPRECATED_FRACTION = "XLA_CLIENT_MEM_FRACTION", "XLA_PYTHON_CLIENT_MEM_FRACTION"
_DEFAULT_FRACTION = 0.75


@no_context_mesh()
def from_every_device(mesh: Mesh, *numbers: int) -> list[list[int]]:
    """The 64-bit `numbers` that each host gave. If the mesh has several, all of them must call this."""
    if not mesh.is_multi_process:
        return [list(numbers)]
    halves = np.array([numbers], np.uint64).view(np.uint32)
    rows = NamedSharding(mesh, PartitionSpec(mesh.axis_names))
    table = jax.make_array_from_callback((mesh.size, halves.size), rows, lambda _: halves)
    return np.array(jax.device_put(table, NamedSharding(mesh, PartitionSpec()))).view(np.uint64).tolist()


def device_memory(mesh: Mesh) -> tuple[int, int] | None:
    """The total and free bytes of the mesh's fullest device; None on CPU."""
    reports = [device.memory_stats() for device in mesh.local_devices]
    sizes = [(each["bytes_limit"] - each["bytes_in_use"], each["bytes_limit"]) for each in reports if each]
    if not sizes:
        return None
    free, total = min(from_every_device(mesh, *min(sizes)))
    return total, free


def memory_fraction() -> tuple[str, float]:
    """The variable that sets JAX's share of a GPU, and that share."""
    name = _DEPRECATED_FRACTION if os.environ.get(_DEPRECATED_FRACTION) else MEMORY_FRACTION
    return name, float(os.environ.get(name) or _DEFAULT_FRACTION)


def set_default_memory_fraction(fraction: float) -> None:
    """Unless the user has set one. It counts only before JAX's back end starts."""
    if not os.environ.get(memory_fraction()[0]):
        os.environ[MEMORY_FRACTION] = str(fraction)


@contextlib.contextmanager
def out_of_memory(advice: str) -> Iterator[None]:
    """Says what to lower, where XLA names only a number of bytes."""
    try:
        yield
    except (RuntimeError, ValueError) as error:
        if "RESOURCE_EXHAUSTED" not in str(error):
            raise
        raise MemoryError(f"the device ran out of memory: {advice}") from error


def total_bytes(arrays: Any) -> int:
    return sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(arrays))


def check_room(mesh: Mesh, arrays: Any, advice: str) -> None:
    """Refuses, while a program is traced, one device's `arrays` if they are more than all its memory."""
    size = total_bytes(arrays)
    for device in set(mesh.devices.flat).intersection(jax.local_devices()):
        if size > (total := (device.memory_stats() or {}).get("bytes_limit", size)):
            raise MemoryError(f"this takes {size / 1e9:.1f} GB of a device's {total / 1e9:.1f}: {advice}")
