"""Device functions that the Mosaic GPU kernels share."""

from collections.abc import Callable
from typing import Any

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, gpu, llvm
from jaxtyping import Array, Int32

Ref = Any  # Pallas has no one type for references, barriers and their slices.
Index = Int32[Array, ""] | int

MULTIPROCESSORS = 132  # An H100 SXM's. Tilings aim to fill them; nothing breaks with another number.
SHARED_MEMORY = 227 * 1024
WGMMA_ROWS = 64

WGMMA = plgpu.Layout.WGMMA
BF16_TILES = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))
F32_TILES = (plgpu.TilingTransform((8, 8)), plgpu.SwizzleTransform(32))
MANUAL_BARRIERS = plgpu.CompilerParams(
    lowering_semantics=plgpu.LoweringSemantics.Lane,
    unsafe_no_auto_barriers=True,
    reduction_scratch_bytes=0,
    approx_math=True,
)


@plgpu.inline_mgpu()
def warpgroup_barrier(_: Any) -> None:
    mgpu.warpgroup_barrier()


@plgpu.inline_mgpu()
def block_barrier(_: Any) -> None:
    gpu.barrier()


def fetch_contiguous(source: Ref, target: Ref, barrier: Ref) -> None:
    # Promising the bounds turns the copy into a plain bulk one, with no tensor descriptor.
    plgpu.copy_gmem_to_smem(source, target, barrier, oob_mode=plgpu.OOBFillMode.PROMISE_IN_BOUNDS)


def fill_slots(fetch: Callable[[Index], None], steps: Index, stages: int) -> None:
    pl.loop(0, lax.min(steps, stages))(fetch)


def refill_shared_slot(
    fetch: Callable[[Index], None], step: Index, steps: Index, stages: int, warpgroups: int, free: Ref
) -> None:
    """Called by each warpgroup once all of its warps have read `step`'s slot.

    The first warpgroup refills it. With others to wait for, it does so a step later, so that they
    can drift apart and one can use the tensor cores while another does not.
    """
    if warpgroups == 1:
        pl.when(step + stages < steps)(lambda: fetch(step + stages))
        return
    plgpu.barrier_arrive(free.at[lax.rem(step, stages)])
    done = step - 1 if stages > 2 else step

    @pl.when((lax.axis_index("warpgroup") == 0) & (done >= 0) & (done + stages < steps))
    def _() -> None:
        plgpu.barrier_wait(free.at[lax.rem(done, stages)])
        fetch(done + stages)


def index(value: int) -> ir.Value:
    return mgpu.c(value, ir.IndexType.get())


def thread_in_warpgroup() -> ir.Value:
    return arith.remui(gpu.thread_id(gpu.Dimension.x), index(128))


def first_column() -> ir.Value:
    """The first of the two columns that this thread holds in every eight of the wgmma layout."""
    return arith.muli(arith.remui(thread_in_warpgroup(), index(4)), index(2))


def ptx(text: str, *words: ir.Value) -> ir.Value:
    """Inline PTX from 32-bit registers $1, $2... to the register $0."""
    return llvm.inline_asm(ir.IntegerType.get_signless(32), list(words), text, "=r" + ",r" * len(words))
