"""A count of the blocks that have finished, for those that read their results."""

import functools
from typing import NamedTuple

from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.mosaic import Ref
from pallas_kernels.mosaic.threads import block_barrier, instruction, warpgroup_barrier


class Tally(NamedTuple):
    """Every thread of a block calls its methods."""

    semaphore: Ref

    @staticmethod
    def new() -> "Tally":
        """Zero at each launch."""
        # XLA clears all of a program's vectors in one launch, but copies a constant into each scalar.
        return Tally(pl.get_global(plgpu.SemaphoreType.REGULAR((2,))).at[0])

    def add_block(self) -> None:
        """After its last store."""
        block_barrier()

        @pl.when(lax.axis_index("warpgroup") == 0)
        def _() -> None:
            plgpu.semaphore_signal(self.semaphore, memory_scope="gpu")

    def wait(self, blocks: int) -> None:
        """Afterwards, loads and bulk copies see what those blocks stored."""
        if blocks:
            poll = functools.partial(
                plgpu.semaphore_wait, self.semaphore, blocks, decrement=False, memory_scope="gpu"
            )
            # Polling ends in a warpgroup's barrier, and racecheck wants all to pass equally many.
            lax.cond(lax.axis_index("warpgroup") == 0, poll, warpgroup_barrier)
            block_barrier()
            instruction("fence.proxy.async.global;")
