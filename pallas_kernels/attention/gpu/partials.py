"""Passing partial attention results through shared memory, from warp to warp and from block to block.

A buffer has a row for each part and query: the mean, then the log-sum-exp.
"""

import functools
from typing import Any

import jax.numpy as jnp
from jax.experimental.mosaic import gpu as mgpu
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.extend.mlir import ir
from jaxlib.mlir.dialects import arith, vector

from pallas_kernels.attention.gpu.registers import (
    Layout,
    gather_rows,
    own_pieces,
    per_row,
    scatter_rows,
    warp_rows,
)
from pallas_kernels.attention.gpu.softmax import PartialAttention, merge
from pallas_kernels.attention.gpu.tokens import PerRow
from pallas_kernels.mosaic import WGMMA, Index, Ref, barriers
from pallas_kernels.mosaic.threads import address, divide, index, thread_in_warpgroup

PADDING = 8  # Columns that put neighbouring rows in different banks.


def buffer(parts: int, rows: int, dim: int) -> Ref:
    return plgpu.SMEM((parts * rows, dim + PADDING), jnp.float32)


def put(target: Ref, rows: PerRow, part: PartialAttention, layout: Layout) -> None:
    scatter_rows(target, rows, part.mean, layout)
    scatter_rows(target, rows, part.lse, WGMMA, column=part.mean.shape[1])


def take(source: Ref, rows: PerRow, parts: int, *others: PartialAttention) -> PartialAttention:
    """Merges each row's parts, and `others`, in the `warp_rows` layout."""
    dim = source.shape[1] - PADDING
    layout, starts = warp_rows(dim), range(0, source.shape[0], source.shape[0] // parts)
    own = [
        PartialAttention(*(gather_rows(source, start + rows, layout, at) for at in (slice(dim), dim)))
        for start in starts
    ]
    return merge([*own, *others], functools.partial(per_row, columns=dim, layout=layout))


def open_inbox(barrier: Ref, rows: Index, dim: int) -> None:
    """Expects this many rows. All the blocks of a cluster call this, and later `send`."""
    barriers.open_to_cluster(barrier, rows * (dim + 1) * 4)
    barriers.arrive_in_cluster()


def send(inbox: Ref, barrier: Ref, blocks: PerRow, rows: PerRow, part: PartialAttention) -> None:
    """Stores each row in the inbox of its block. A negative row is skipped."""
    dim = part.mean.shape[1]
    layout = warp_rows(dim)

    @plgpu.inline_mgpu(
        arg_types=(
            *[plgpu.RefType()] * 2,
            *[layout.reduce(1)] * 2,
            PartialAttention(layout, layout.reduce(1)),
        )
    )
    def run(
        _: Any,
        inbox: ir.Value,
        barrier: ir.Value,
        blocks: mgpu.FragmentedArray,
        rows: mgpu.FragmentedArray,
        part: Any,
    ) -> None:
        first_lane = arith.cmpi(arith.CmpIPredicate.eq, divide(thread_in_warpgroup(), 32)[1], index(0))
        for values, only in zip(part, (None, first_lane), strict=True):
            for (row, own), block in zip(
                own_pieces(rows, values.registers, layout, dim), blocks.registers.flat, strict=True
            ):
                wanted = arith.cmpi(arith.CmpIPredicate.sge, row, index(0))
                wanted = wanted if only is None else arith.andi(wanted, only)
                for place, column in own:
                    register, to = values.registers.flat[place], vector.extract(block, [], [0])
                    floats = [vector.extract(register, [], [i]) for i in range(register.type.shape[0])]
                    barriers.store_remotely(to, address(inbox, [row, column]), barrier, floats, wanted)

    barriers.await_cluster()
    run(inbox, barrier, blocks, rows, part)
