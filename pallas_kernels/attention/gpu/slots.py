"""Making a sequence's last slots of keys and values in shared memory fit to be multiplied."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from pallas_kernels.attention.gpu.registers import WARPS, row_numbers, scatter_rows, warp_rows
from pallas_kernels.attention.gpu.tokens import PerRow
from pallas_kernels.mosaic import Index, Ref


def set_rows(half: list[Ref], rows: PerRow, arrays: list[Array]) -> None:
    """`half` and `arrays` are entries, then any scales. Rows outside the slot are skipped."""
    keys, dim = half[0].shape
    rows = jnp.where(rows < keys, rows, -1)
    scatter_rows(half[0], rows, arrays[0], warp_rows(dim), tiled=True)
    for target, scales in zip(half[1:], arrays[1:], strict=True):
        scatter_rows(target.reshape(keys, 1), rows, scales, warp_rows(dim))


def clear_from(values: list[Ref], count: Index) -> None:
    """Zeroes the rows from `count` on: a weight of zero does not hide a NaN left in an unused row."""
    keys, dim = values[0].shape
    layout = warp_rows(dim)
    zeros = [
        plgpu.layout_cast(jnp.zeros(shape, ref.dtype), held)
        for ref, shape, held in zip(
            values, ((4 * WARPS, dim), (4 * WARPS,)), (layout, layout.reduce(1)), strict=False
        )
    ]
    pl.loop(count, keys, step=4 * WARPS)(
        lambda row: set_rows(values, row + row_numbers(4 * WARPS, layout), zeros)
    )
