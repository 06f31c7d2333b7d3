"""Handing matrices in registers to other warpgroups: of the block, or of a cluster's first block.

Pallas's own asynchronous store arrives on the remote barrier, which waits for all of the sender's
memory traffic. Here the receiver expects the bytes, so senders only store.
"""

import dataclasses
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, vector
from jaxtyping import Array, Float32

from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Index, Ref, barriers
from pallas_kernels.mosaic.threads import (
    address,
    block_barrier,
    effect,
    index,
    instruction,
    ptx,
    thread_in_warpgroup,
    word,
)

_SEND = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 [$0], {$2, $3, $4, $5}, [$1];"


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
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def run(_: Any, barrier: ir.Value) -> None:
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, gpu.thread_id(gpu.Dimension.x), index(0))):
                barriers.initialize([barrier])
                barriers.expect(barrier, 4 * self.slots.size)

        if self.barrier is not None:
            run(self.barrier)
            instruction("barrier.cluster.arrive.relaxed;")

    def send(self, slot: Index, matrix: Float32[Array, "64 columns"]) -> None:
        if self.barrier is None:
            _store(self.slots.at[slot], matrix)
            block_barrier()
        else:
            instruction("barrier.cluster.wait;")
            _store_in_first_block(self.slots.at[slot], self.barrier, matrix)

    def wait(self) -> None:
        if self.barrier is None:
            block_barrier()
        else:
            instruction("barrier.cluster.wait;")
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
    own = mgpu.memref_slice(slot, (0, thread_in_warpgroup()))
    target, signal = (ptx("mapa.shared::cluster.u32 $0, $1, 0;", address(ref)) for ref in (own, barrier))
    for tile, values in enumerate(_fours(matrix)):
        effect(_SEND, arith.addi(target, word(tile * 128 * 16)), signal, *values)
