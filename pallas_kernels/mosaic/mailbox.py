"""Split-K's exchange through shared memory, within a block or a cluster.

Each warpgroup has a matrix of partial sums. It sends each run of columns to the warpgroup that adds it up.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import vector
from jaxtyping import Array, Bool, Float32

from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Index, Ref, barriers
from pallas_kernels.mosaic.threads import address, block_barrier, index, thread_in_warpgroup, word


@dataclasses.dataclass(frozen=True)
class Mailbox:
    """Run r of a matrix's columns goes to block `r % blocks`, into its box `r // blocks`.

    All warpgroups `send`; in a cluster, after `open`. Those that `wait` can then `read`. A block has several
    groups of senders, which share nothing else.
    """

    boxes: Ref
    barrier: Ref  # None without a cluster.
    blocks: int
    borrowed: bool  # The boxes lie over memory that is in use until `send`.

    @staticmethod
    def shared_memory(boxes: int, groups: int, senders: int, columns: int) -> Ref:
        return plgpu.SMEM((boxes, groups, senders, columns // 8, 128, 4), jnp.float32)

    @property
    def columns(self) -> int:
        """Of a run."""
        return 8 * self.boxes.shape[3]

    def open(self) -> None:
        if self.blocks > 1:
            barriers.open_to_cluster(self.barrier, 4 * self.boxes.size)
            if not self.borrowed:
                barriers.arrive_in_cluster()

    def send(
        self,
        group: Index,
        sender: Index,
        matrix: Float32[Array, "64 runs*columns"],
        only: Bool[Array, ""] | bool,
    ) -> None:
        local = self.blocks == 1
        if self.borrowed:
            (block_barrier if local else barriers.arrive_in_cluster)()
        if not local:
            barriers.await_cluster()

        @pl.when(only)
        def _() -> None:
            for run, first in enumerate(range(0, matrix.shape[1], self.columns)):
                slot = self.boxes.at[run // self.blocks, group, sender]
                columns = matrix[:, first : first + self.columns]
                if local:
                    _store(slot, columns)
                else:
                    _store_in_block(run % self.blocks, slot, self.barrier, columns)

        if local:
            block_barrier()

    def wait(self) -> None:
        if self.blocks > 1:
            barriers.wait(self.barrier, jnp.int32(0))

    def read(self, box: Index, group: Index, sender: Index) -> Float32[Array, "64 columns"]:
        result = plgpu.ShapeDtypeStruct((WGMMA_ROWS, self.columns), jnp.float32, layout=WGMMA)

        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),), return_type=result)
        def run(_: Any, slot: ir.Value) -> mgpu.FragmentedArray:
            four = ir.VectorType.get((4,), ir.F32Type.get())
            registers = np.empty(mgpu.WGMMA_LAYOUT.registers_shape(result.shape), object)
            for tile, pairs in enumerate(registers.reshape(-1, 2)):
                values = vector.load(four, slot, [index(tile), thread_in_warpgroup(), index(0)], alignment=16)
                pairs[0], pairs[1] = (mgpu.utils.vector_slice(values, slice(i, i + 2)) for i in (0, 2))
            return mgpu.FragmentedArray(_registers=registers, _layout=mgpu.WGMMA_LAYOUT, _is_signed=None)

        return run(self.boxes.at[box, group, sender])


def _fours(matrix: mgpu.FragmentedArray) -> list[list[ir.Value]]:
    """This thread's values in each tile of eight columns."""
    tiles = matrix.registers.reshape(-1, 2)
    return [[vector.extract(pair, [], [i]) for pair in pairs for i in range(2)] for pairs in tiles]


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), WGMMA))
def _store(_: Any, slot: ir.Value, matrix: mgpu.FragmentedArray) -> None:
    for tile, values in enumerate(_fours(matrix)):
        four = vector.from_elements(ir.VectorType.get((4,), matrix.mlir_dtype), values)
        vector.store(four, slot, [index(tile), thread_in_warpgroup(), index(0)], alignment=16)


def _store_in_block(block: int, slot: Ref, barrier: Ref, matrix: Float32[Array, "64 columns"]) -> None:
    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), plgpu.RefType(), WGMMA))
    def run(_: Any, slot: ir.Value, barrier: ir.Value, matrix: mgpu.FragmentedArray) -> None:
        for tile, values in enumerate(_fours(matrix)):
            target = address(slot, [index(tile), thread_in_warpgroup()])
            barriers.store_remotely(word(block), target, barrier, values)

    run(slot, barrier, matrix)
