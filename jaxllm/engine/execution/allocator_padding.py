"""Keeping a program's workspace at one address on a GPU.

The allocator takes each array from the smallest free range that holds it. If a step's small arrays find
none of their own, they move the workspace, and XLA then updates every node of its CUDA graph, which
takes longer than a small batch's step.
"""

import jax
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array

_SMALLEST = 4096
_LARGEST_FOR_A_DRAW = 65536  # A draw has three arrays, and the layers one. Three steps' may be alive.


class AllocatorPadding:
    def __init__(self, mesh: Mesh) -> None:
        self._devices = [device for device in mesh.local_devices if device.platform == "gpu"]
        self._fences: dict[int, list[list[Array]]] = {}

    def keep(self, size: int) -> None:
        """Leaves free ranges for arrays of up to `size` bytes, each between two arrays that stay."""
        size = max(_SMALLEST, 1 << (size - 1).bit_length())
        if size not in self._fences:
            arrays = [np.empty(size, np.uint8)] * (25 if size <= _LARGEST_FOR_A_DRAW else 9)
            rows = [jax.device_put(arrays, device) for device in self._devices]
            self._fences[size] = [row[::2] for row in jax.block_until_ready(rows)]
