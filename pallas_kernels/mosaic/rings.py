"""Ring buffers of slots in shared memory, which copies from global memory fill ahead of their use.

A kernel calls `fill` once. Then, for each step, it calls `wait`, reads the slot that this returns,
and calls `release` once all of the warpgroup's threads have done so.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, llvm, nvvm

from pallas_kernels.mosaic import READ_ONLY, Index, Ref, tiles_of
from pallas_kernels.mosaic.threads import (
    divide,
    index,
    instruction,
    pointer,
    thread_in_warpgroup,
    tiled_place,
    warpgroup_barrier,
)

Copy = Callable[[Ref, Ref], None]  # From global to shared memory: a vector, or a matrix into its tiles.
Fetch = Callable[[Index, Index, Copy], None]  # Issues a step's copies into a slot.


@dataclasses.dataclass(frozen=True)
class TmaRing:
    """Filled by Hopper's tensor memory accelerator. With `free`, several warpgroups read it."""

    fetch: Fetch
    steps: Index
    stages: int
    ready: Ref
    free: Ref = None
    first_slot: Index = 0
    readers: int | None = None  # The warpgroups that share it, unless all of the block's do.
    unrolled: bool = False  # Less code than the loop that ptxas makes, if a step has few copies.
    read_once: bool = False  # Its matrices are then the first to leave L2, which keeps code and activations.

    def fill(self) -> None:
        first_steps = lax.min(self.steps, self.stages)
        first_steps = first_steps if self.free is None else first_steps * self._leads()
        if self.unrolled:
            for step in range(self.stages):
                pl.when(step < first_steps)(functools.partial(self._start, step))
        else:
            pl.loop(0, first_steps)(self._start)

    def wait(self, step: Index) -> Index:
        plgpu.barrier_wait(self.ready.at[self._slot(step)])
        return self._slot(step)

    def release(self, step: Index) -> None:
        if self.free is None:
            pl.when(step + self.stages < self.steps)(lambda: self._start(step + self.stages))
            return
        plgpu.barrier_arrive(self.free.at[self._slot(step)])
        # Refilling a step late lets the warpgroups drift apart, and take turns on the tensor cores.
        done = step - 1 if self.stages > 3 else step

        @pl.when(self._leads() & (done >= 0) & (done + self.stages < self.steps))
        def _() -> None:
            plgpu.barrier_wait(self.free.at[self._slot(done)])
            self._start(done + self.stages)

    def _slot(self, step: Index) -> Index:
        return self.first_slot + lax.rem(step, self.stages)

    def _start(self, step: Index) -> None:
        def copy(source: Ref, target: Ref) -> None:
            # Promising a vector's bounds makes the copy a plain bulk one, with no tensor descriptor.
            bounds = plgpu.OOBFillMode.PROMISE_IN_BOUNDS if len(source.shape) == 1 else None
            plgpu.copy_gmem_to_smem(source, target, self.ready.at[self._slot(step)], oob_mode=bounds)
            if self.read_once and bounds is None:
                _evict_last_copy_first()

        self.fetch(step, self._slot(step), copy)

    def _leads(self) -> Any:
        """Whether this is the warpgroup that issues the copies."""
        wg = lax.axis_index("warpgroup")
        return (lax.rem(wg, self.readers) if self.readers else wg) == 0


@dataclasses.dataclass(frozen=True)
class CpAsyncRing:
    """Filled by one warpgroup's threads with cp.async, which checks no bounds. A kernel can have only one."""

    fetch: Fetch
    steps: Index
    stages: int

    def fill(self) -> None:
        pl.loop(0, self.stages)(self._start)

    def wait(self, step: Index) -> Index:
        instruction(f"cp.async.wait_group {self.stages - 1};")
        warpgroup_barrier()
        return lax.rem(step, self.stages)

    def release(self, step: Index) -> None:
        self._start(step + self.stages)

    def _start(self, step: Index) -> None:
        pl.when(step < self.steps)(lambda: self.fetch(step, lax.rem(step, self.stages), _copy_by_threads))
        instruction("cp.async.commit_group;")  # Even an empty one, since `wait` counts groups.


@plgpu.inline_mgpu()
def _evict_last_copy_first(_: Any) -> None:
    """Pallas's copy of a matrix takes no cache hint, so the operation that it emitted is replaced."""
    kind = nvvm.CpAsyncBulkTensorGlobalToSharedClusterOp
    copies = [op for op in ir.InsertionPoint.current.block.operations if isinstance(op, kind)]
    if not copies or copies[-1].l2CacheHint is not None:  # One that has the hint is an earlier copy.
        raise RuntimeError(f"jax {jax.__version__} emitted no {kind.OPERATION_NAME} to give a cache hint to")
    copy = copies[-1]
    text = "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;"
    policy = llvm.inline_asm(ir.IntegerType.get_signless(64), [], text, "=l")
    places = copy.dstMem, copy.tmaDescriptor, copy.coordinates, copy.mbar
    kind(*places, [], l2CacheHint=policy, predicate=copy.predicate)
    copy.erase()


def _copy_by_threads(source: Ref, target: Ref) -> None:
    """Pallas has this copy only for Ampere, so that no other chip could test it."""
    is_matrix, width = len(source.shape) == 2, source.shape[-1]
    chunk = 16 // source.dtype.itemsize
    chunks = math.prod(source.shape) // chunk

    @plgpu.inline_mgpu(
        arg_types=(READ_ONLY, plgpu.RefType(tiles_of(source.dtype, width) if is_matrix else ()))
    )
    def run(_: Any, source: ir.Value, target: ir.Value) -> None:
        for first in range(0, chunks, 128):
            own = arith.addi(thread_in_warpgroup(), index(first))
            start = arith.muli(own, index(chunk))
            row, column = divide(start, width)
            places = ([row, column], tiled_place(target, row, column)) if is_matrix else ([start], [start])
            inside = arith.cmpi(arith.CmpIPredicate.ult, thread_in_warpgroup(), index(chunks - first))
            with mgpu.when(inside):
                from_global = llvm.addrspacecast(llvm.PointerType.get(1), pointer(source, places[0]))
                to_shared = pointer(target, places[1])
                nvvm.cp_async_shared_global(to_shared, from_global, 16, nvvm.LoadCacheModifierKind.CG)

    run(source, target)
