"""Several kernels in one launch on Hopper. The grid has the blocks of each such stage in turn.

A block takes a multiprocessor as soon as one is free and starts on what it can; only then does it wait for
the earlier stages. Their blocks have all started by then, however few the GPU holds at once, provided that it
starts blocks in order. NVIDIA's do, although CUDA does not promise it.

One thread of a block polls the completion counter before the block reads its inputs, and adds to it after the
block's last store. A block must have waited for all earlier stages by then, or the count would mislead.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, Protocol

from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.mosaic import Index, Ref, completion_counter
from pallas_kernels.padding import round_up

CLUSTER = 2  # The blocks of a cluster, for all stages of a launch.

Wait = Callable[[], None]


class Stage(Protocol):
    @property
    def blocks(self) -> int: ...

    @property
    def run(self) -> Callable[..., None]:
        """Takes the block's rank in the stage, its shared memory, and the stage's own arguments."""

    def shared_memory(self) -> dict[str, Ref]: ...


def blocks_in_grid(stage: Stage) -> int:
    """One that only fills a cluster must do no harm."""
    return round_up(stage.blocks, CLUSTER)


def block_in_grid() -> Index:
    return lax.axis_index(("clusters", "split"))


@dataclasses.dataclass
class Grid:
    """Hands its blocks out to stages, inside the kernel."""

    blocks: int
    counter: Ref
    placed: int = 0

    def all_so_far(self) -> Wait:
        return functools.partial(completion_counter.wait, self.counter, self.placed)

    def place(self, stage: Stage, *arguments: Any) -> None:
        rank, blocks = block_in_grid() - self.placed, blocks_in_grid(stage)
        self.placed += blocks

        def run(**shared: Ref) -> None:
            stage.run(rank, shared, *arguments)
            if self.placed < self.blocks:
                completion_counter.add_block(self.counter)

        @pl.when((rank >= 0) & (rank < blocks))
        def _() -> None:
            pl.run_scoped(run, collective_axes="warpgroup", **stage.shared_memory())
