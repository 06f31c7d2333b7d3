"""Asking for the next kernel's weights, so that memory stays busy from one launch to the next."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith

from pallas_kernels.mosaic import READ_ONLY, Index, Ref
from pallas_kernels.mosaic.threads import SCALAR, address, effect, index, thread_in_warpgroup

_PIECE = 8192


def prefetch(refs: Sequence[Ref], worker: Index, workers: int, wanted: float | None = None) -> None:
    """Each of `workers` warpgroups asks Hopper's L2 for its part of `wanted` bytes, and does not wait.

    The pieces are spread evenly, and at most every other one, so that the reader meets hits and misses in
    turn, whatever its tiling. Without `wanted`, it asks for all.
    """
    sizes = [math.prod(ref.shape) * ref.dtype.itemsize for ref in refs]
    stride = _PIECE * (max(2, round(sum(sizes) / wanted)) if wanted else 1)

    @plgpu.inline_mgpu(arg_types=(SCALAR, *[READ_ONLY] * len(refs)))
    def run(_: Any, worker: mgpu.FragmentedArray, *refs: ir.Value) -> None:
        rank = arith.index_cast(ir.IndexType.get(), worker.registers.item())
        rank = arith.addi(rank, arith.muli(thread_in_warpgroup(), index(workers)))
        offset = arith.index_cast(ir.IntegerType.get_signless(64), arith.muli(rank, index(stride)))
        for ref, size in zip(refs, sizes, strict=True):
            with mgpu.when(arith.cmpi(arith.CmpIPredicate.ult, rank, index(size // stride))):
                effect(f"cp.async.bulk.prefetch.L2.global [$0], {_PIECE};", arith.addi(address(ref), offset))

    if refs:
        run(jnp.int32(worker), *refs)
