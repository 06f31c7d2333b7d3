"""A ring (see `rings`) for consecutive memory that is read once, on Hopper.

Its copies are the first to be evicted from L2, which then keeps the activations, the kernels' code and
what has been prefetched.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic import READ_ONLY, Index, Ref, barriers
from pallas_kernels.mosaic.threads import SCALAR, address, effect, warpgroup_barrier, word

_COPY = """{
    .reg .b64 policy, source;
    createpolicy.fractional.L2::evict_first.b64 policy, 1.0;
    mad.wide.u32 source, $2, 4, $1;
    cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint
        [$0], [source], $3, [$4], policy;
}"""


@dataclasses.dataclass(frozen=True)
class StreamRing:
    """One warpgroup's. It reads `sources[which]`, as flat 32-bit words: each step from `start(step)` on."""

    sources: Sequence[Ref]
    which: Index
    start: Callable[[Index], Index]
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

        @plgpu.inline_mgpu(
            arg_types=(SCALAR, SCALAR, *[plgpu.RefType()] * 2, *[READ_ONLY] * len(self.sources))
        )
        def copy(
            _: Any, which: Any, start: Any, target: ir.Value, ready: ir.Value, *sources: ir.Value
        ) -> None:
            source = address(sources[0])
            for number, other in enumerate(sources[1:], 1):
                chosen = arith.cmpi(arith.CmpIPredicate.eq, which.registers.item(), word(number))
                source = arith.select(chosen, address(other), source)
            with mgpu.single_thread(mgpu.ThreadSubset.WARPGROUP):
                barriers.expect(ready, word(4 * words))
                effect(
                    _COPY, address(target), source, start.registers.item(), word(4 * words), address(ready)
                )

        place = jnp.int32(self.which), self.start(step)
        refs = self.slots.at[slot], self.ready.at[slot], *self.sources
        pl.when(step < self.steps)(lambda: copy(*place, *refs))
