"""Hopper's barriers that count bytes, for the copies that Pallas lacks: inline code cannot take its own."""

from collections.abc import Iterable
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir

from pallas_kernels.mosaic import Ref
from pallas_kernels.mosaic.threads import SCALAR, address, effect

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


def expect(barrier: ir.Value, size: int) -> None:
    """By one thread. The phase ends when `size` bytes have come."""
    effect(f"mbarrier.arrive.expect_tx.shared::cta.b64 _, [$0], {size};", address(barrier))


@plgpu.inline_mgpu(arg_types=(plgpu.RefType(), SCALAR))
def wait(_: Any, barrier: ir.Value, parity: mgpu.FragmentedArray) -> None:
    effect(_WAIT, address(barrier), parity.registers.item())
