"""The end of the GPU attention kernel: merging what a tile's warps and blocks found, and storing it."""

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.attention import parts
from pallas_kernels.attention.block import Block
from pallas_kernels.attention.registers import (
    WARPS,
    Layout,
    gather_rows,
    per_row,
    row_numbers,
    scatter_rows,
    warp_rows,
)
from pallas_kernels.attention.softmax import Part
from pallas_kernels.attention.tokens import PerRow
from pallas_kernels.mosaic import WGMMA, barriers
from pallas_kernels.mosaic.threads import warpgroup_barrier
from pallas_kernels.padding import round_up


def read_earlier(block: Block) -> list[Part]:
    if block.operands.earlier is None:
        return []
    layout, (means, log_weights) = warp_rows(block.kernel.dim), block.operands.earlier
    rows, written = block.output_rows(row_numbers(block.kernel.rows, layout)), block.work.start > 0
    mean, log_weight = gather_rows(means, rows, layout), gather_rows(log_weights, rows, layout, 0)
    return [Part(jnp.where(written, mean, 0), jnp.where(written, log_weight, -jnp.inf))]


def merge_and_store(block: Block, part: Part, layout: Layout, earlier: list[Part]) -> None:
    """Merges the warps' parts. Then the blocks of a cluster deal the rows out, and merge theirs."""
    k, t, found = block.kernel, block.kernel.tiling, block.shared["slots_then_parts"][1]
    way, row = block.ways_and_rows()
    parts.put(found, jnp.where(row < k.rows, way * k.rows + row, -1), part, layout)
    warpgroup_barrier()
    layout = warp_rows(k.dim)
    row = row_numbers(k.rows, layout)
    part = parts.take(found, row, t.ways, *earlier)
    if not t.clustered:
        return store(block, part, row, layout)
    inbox, received, split = block.shared["inbox"], block.shared["received"], lax.axis_index("split")
    real, each = block.work.queries * k.group, pl.cdiv(k.rows, t.splits)
    place = jnp.where(row < real, split * each + lax.div(row, t.splits), -1)
    parts.send(inbox, received, lax.rem(row, t.splits), place, part)

    @pl.when(split < real)
    def _() -> None:
        barriers.wait(received, jnp.int32(0))
        own = row_numbers(round_up(each, WARPS), layout)
        store(block, parts.take(inbox, jnp.minimum(own, each - 1), t.splits), own * t.splits + split, layout)


def store(block: Block, part: Part, row: PerRow, layout: Layout) -> None:
    """The mean, and the log weight if another kernel is to merge it."""
    k = block.kernel
    rows = jnp.where(row < block.work.queries * k.group, block.output_rows(row), -1)
    means, *others = (out.at[0 if k.tiling.clustered else lax.axis_index("split")] for out in block.outputs)
    scatter_rows(means, rows, part.mean.astype(means.dtype), layout)
    for target in others:
        held = layout if k.tiling.short else WGMMA
        scatter_rows(target, rows, per_row(part.log_weight, target.shape[1], held), held)
