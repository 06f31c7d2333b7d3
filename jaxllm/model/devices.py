"""What a mesh's devices have, told alike to every host."""

import contextlib
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding, PartitionSpec

from jaxllm.model.sharding import no_context_mesh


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
