"""Handing matrices in registers to other warpgroups: of the block, or of a cluster's first block."""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, Float32

from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Index, Ref, barriers
from pallas_kernels.mosaic.threads import (
    address,
    block_barrier,
    index,
    thread_in_warpgroup,
    word,
)


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """Every warpgroup calls `open`, and later `send` or `wait`. Each slot is sent once."""

    slots: Ref
    barrier: Ref  # None without a cluster.

    @staticmethod
    def shared_memory(slots: int, columns: int, clustered: bool) -> tuple[Ref, Ref]:
        barrier = barriers.shared_memory() if clustered else None
        return plgpu.SMEM((slots, columns // 8, 128, 4), jnp.float32), barrier

    def open(self) -> None:
        if self.barrier is not None:
            barriers.open_to_cluster(self.barrier, 4 * self.slots.size)

    def send(self, slot: Index, matrix: Float32[Array, "64 columns"]) -> None:
        if self.barrier is None:
            _store(self.slots.at[slot], matrix)
            block_barrier()
        else:
            barriers.await_cluster()
            _store_in_first_block(self.slots.at[slot], self.barrier, matrix)

    def wait(self) -> None:
        if self.barrier is None:
            block_barrier()
        else:
            barriers.await_cluster()
            barriers.wait(self.barrier, jnp.int32(0))

    def read(self, slot: Index) -> Float32[Array, "64 columns"]:
        result = plgpu.ShapeDtypeStruct((WGMMA_ROWS, 8 * self.slots.shape[1]), jnp.float32, layout=WGMMA)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
        def run(_: Any, slot: ir.Value) -> mgpu.FragmentedArray:
            four = ir.VectorType.get((4,), ir.F32Type.get())
            registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(result.shape), object)
            for tile, pairs in enumerate(registers.reshape(-1, 2)):
                values = vector.load(four, slot, [index(tile), thread_in_warpgroup(), index(0)], alignment=16)
                pairs[0], pairs[1] = (mgpu.utils.vector_slice(values, slice(i, i + 2)) for i in (0, 2))
            return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

        return run(self.slots.at[slot])


def _fours(matrix: mgpu.FragmentedArray) -> list[list[ir.Value]]:
    """This thread's values in each tile of eight columns."""
    tiles = matrix.registers.reshape(-1, 2)
    return [[vector.extract(pair, [], [i]) for pair in pairs for i in range(2)] for pairs in tiles]


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), WGMMA))
def _store(_: Any, slot: ir.Value, matrix: mgpu.FragmentedArray) -> None:
    for tile, values in enumerate(_fours(matrix)):
        four = vector.from_elements(ir.VectorType.get((4,), matrix.mlir_dtype), values)
        vector.store(four, slot, [index(tile), thread_in_warpgroup(), index(0)], alignment=16)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), WGMMA))
def _store_in_first_block(_: Any, slot: ir.Value, barrier: ir.Value, matrix: mgpu.FragmentedArray) -> None:
    for tile, values in enumerate(_fours(matrix)):
        barriers.store_remotely(word(0), address(slot, [index(tile), thread_in_warpgroup()]), barrier, values)
