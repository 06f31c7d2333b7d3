"""A ring (see `rings`) for consecutive memory that is read once, on Hopper.

Its copies are the first to be evicted from L2, which then keeps the activations, the kernels' code and
what has been prefetched.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic import READ_ONLY, Index, Ref, barriers
from pallas_kernels.mosaic.threads import SCALAR, address, effect, index, warpgroup_barrier, word

_COPY = """{
    .reg .b64 policy, source;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    mad.wide.u32 source, $2, 4, $1;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [$0], [source], $3, [$4], policy;
}"""


@dataclasses.dataclass(frozen=True)
class StreamRing:
    """One warpgroup's. Each of a step's `reads` is which of `sources`, and its first 32-bit word there.

    With n reads, slot s is the rows of `slots` from n * s on.
    """

    sources: Sequence[Ref]
    reads: Callable[[Index], Sequence[tuple[Index, Index]]]
    steps: Index
    stages: int
    slots: Ref
    ready: Ref
    first_slot: Index

    def fill(self) -> None:
        @plgpu.inline_mgpu(arg_types=(plgpu.RefType(),))
        def initialize(_: Any, own: ir.Value) -> None:
            with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
                barriers.initialize(mgpu.memref_slice(own, stage) for stage in range(self.stages))

        initialize(self.ready.at[pl.ds(self.first_slot, self.stages)])
        warpgroup_barrier()
        for step in range(self.stages):
            self._start(step)

    def wait(self, step: Index) -> Index:
        barriers.wait(self.ready.at[self._slot(step)], lax.div(step, self.stages) & 1)
        return self._slot(step)

    def release(self, step: Index) -> None:
        self._start(step + self.stages)

    def _slot(self, step: Index) -> Index:
        return self.first_slot + lax.rem(step, self.stages)

    def _start(self, step: Index) -> None:
        words, slot = self.slots.shape[1], self._slot(step)
        reads = [[jnp.int32(which), start] for which, start in self.reads(step)]

        @plgpu.inline_mgpu(
            arg_types=([[SCALAR] * 2] * len(reads), *[plgpu.RefType()] * 2, *[READ_ONLY] * len(self.sources))
        )
        def copy(_: Any, reads: Any, targets: ir.Value, ready: ir.Value, *sources: ir.Value) -> None:
            with _issuing_thread():
                barriers.expect(ready, word(4 * words * len(reads)))
                for row, (which, start) in enumerate(reads):
                    source = address(sources[0])
                    for number, other in enumerate(sources[1:], 1):
                        chosen = arith.cmpi(arith.CmpIPredicate.eq, which.registers.item(), word(number))
                        source = arith.select(chosen, address(other), source)
                    target, size = address(targets, [index(row)]), word(4 * words)
                    effect(_COPY, target, source, start.registers.item(), size, address(ready))

        refs = self.slots.at[pl.ds(slot * len(reads), len(reads))], self.ready.at[slot], *self.sources
        pl.when(step < self.steps)(lambda: copy(reads, *refs))


@contextlib.contextmanager
def _issuing_thread() -> Iterator[None]:
    """Of warpgroup n's nth warp. The first warps of all share a scheduler, which would do all the issuing."""
    warp = mgpu.warp_idx()
    own = arith.andi(arith.xori(warp, arith.shrui(warp, word(2))), word(3))
    with (
        mgpu.when(arith.cmpi(arith.CmpIPredicate.eq, own, word(0))),
        mgpu.single_thread(mgpu.ThreadSubset.WARP),
    ):
        yield
