"""The end of the GPU attention kernel: merging what a tile's warps and blocks found, and storing it."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention.gpu import partials
from pallas_kernels.attention.gpu.block import Block
from pallas_kernels.attention.gpu.registers import (
    WARPS,
    Layout,
    gather_rows,
    per_row,
    row_numbers,
    scatter_rows,
    warp_rows,
)
from pallas_kernels.attention.gpu.softmax import PartialAttention
from pallas_kernels.attention.gpu.tokens import PerRow
from pallas_kernels.mosaic import WGMMA, barriers
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import cdiv, round_up


def read_prefix(block: Block) -> list[PartialAttention]:
    """What cascade attention's first launch found in the shared pages."""
    if block.operands.prefix is None:
        return []
    layout, (means, lses) = warp_rows(block.kernel.dim), block.operands.prefix
    rows, written = block.output_rows(row_numbers(block.kernel.rows, layout)), block.work.start > 0
    mean, lse = gather_rows(means, rows, layout), gather_rows(lses, rows, layout, 0)
    return [PartialAttention(jnp.where(written, mean, 0), jnp.where(written, lse, -jnp.inf))]


def merge_and_store(
    block: Block, part: PartialAttention, layout: Layout, prefix: list[PartialAttention]
) -> None:
    """Merges the warps' parts. Then the blocks of a cluster deal the rows out, and merge theirs."""
    k, t, found = block.kernel, block.kernel.tiling, block.shared["slots_then_parts"][1]
    warp_split, row = block.warp_splits_and_rows()
    partials.put(found, jnp.where(row < k.rows, warp_split * k.rows + row, -1), part, layout)
    warpgroup_barrier()
    layout = warp_rows(k.dim)
    row = row_numbers(k.rows, layout)
    part = partials.take(found, row, t.warp_splits, *prefix)
    if not t.clustered:
        return store(block, part, row, layout)
    inbox, received, split = block.shared["inbox"], block.shared["received"], lax.axis_index("split")
    real, each = block.work.queries * k.group, cdiv(k.rows, t.splits)
    place = jnp.where(row < real, split * each + lax.div(row, t.splits), -1)
    partials.send(inbox, received, lax.rem(row, t.splits), place, part)

    @pl.when(split < real)
    def _() -> None:
        barriers.wait(received, jnp.int32(0))
        own = row_numbers(round_up(each, WARPS), layout)
        store(
            block, partials.take(inbox, jnp.minimum(own, each - 1), t.splits), own * t.splits + split, layout
        )


def store(block: Block, part: PartialAttention, row: PerRow, layout: Layout) -> None:
    """The mean, and the log-sum-exp if another kernel is to merge it."""
    k = block.kernel
    rows = jnp.where(row < block.work.queries * k.group, block.output_rows(row), -1)
    means, *others = (out.at[0 if k.tiling.clustered else lax.axis_index("split")] for out in block.outputs)
    scatter_rows(means, rows, part.mean.astype(means.dtype), layout)
    for target in others:
        held = layout if k.tiling.short else WGMMA
        scatter_rows(target, rows, per_row(part.lse, target.shape[1], held), held)
