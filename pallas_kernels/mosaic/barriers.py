"""Hopper's barriers that count bytes, for the copies that Pallas lacks: inline code cannot take its own."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels.mosaic import Index, Ref
from pallas_kernels.mosaic.threads import SCALAR, address, effect, instruction, ptx

_WAIT = """{
    .reg .pred full;
    again: mbarrier.try_wait.parity.shared::cta.b64 full, [$0], $1;
    @!full bra again;
}"""


def shared_memory(*shape: int) -> Ref:
    return plgpu.SMEM((*shape, 2), jnp.int32)


def initialize(barriers: Iterable[ir.Value]) -> None:
    """By one thread, which the others must then wait for."""
    for barrier in barriers:
        effect("mbarrier.init.shared::cta.b64 [$0], 1;", address(barrier))
    effect("fence.mbarrier_init.release.cluster;")


def expect(barrier: ir.Value, size: ir.Value) -> None:
    """By one thread. The phase ends when `size` bytes have come."""
    effect("mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], $1;", address(barrier), size)


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
def wait(_: Any, barrier: ir.Value, parity: mgpu.FragmentedArray) -> None:
    effect(_WAIT, address(barrier), parity.registers.item())


def open_to_cluster(barrier: Ref, size: Index) -> None:
    """Expects `size` bytes from `store_remotely`, once the blocks have met."""

    @plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
    def run(_: Any, barrier: ir.Value, size: mgpu.FragmentedArray) -> None:
        with mgpu.single_thread(mgpu.ThreadSubset.BLOCK):
            initialize([barrier])
        effect("bar.warp.sync -1;")  # racecheck takes the initialisation for the whole warp's.
        with mgpu.single_thread(mgpu.ThreadSubset.BLOCK):
            expect(barrier, size.registers.item())

    run(barrier, jnp.int32(size))


def arrive_in_cluster() -> None:
    """Every thread calls this, and later `await_cluster`."""
    instruction("barrier.cluster.arrive.relaxed.aligned;")


def await_cluster() -> None:
    instruction("barrier.cluster.wait.aligned;")


def store_remotely(
    block: ir.Value,
    target: ir.Value,
    barrier: ir.Value,
    floats: Sequence[ir.Value],
    only: ir.Value | None = None,
) -> None:
    """At the address `target` in another block of the cluster, counted by that block's `barrier`.

    Pallas's store, or a barrier of the whole cluster, first waits for all of the sender's memory traffic.
    """
    at, signal = (ptx("mapa.shared::cluster.u32 $0, $1, $2;", x, block) for x in (target, address(barrier)))
    names = ", ".join(f"${2 + i}" for i in range(len(floats)))
    operands = f".f32 [$0], {names}" if len(floats) == 1 else f".v{len(floats)}.f32 [$0], {{{names}}}"
    text = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes{operands}, [$1];"
    mgpu.utils.inline_ptx(text, at, signal, *floats, predicate=only)
