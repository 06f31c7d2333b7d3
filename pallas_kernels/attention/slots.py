"""Making a slot of keys and values in shared memory fit to be multiplied."""

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16

from pallas_kernels.attention.registers import FOUR_COLUMNS, widen
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Index, Ref


def clear_from(slot: Ref, count: Index, last: BFloat16[Array, "64 dim"] | None = None) -> None:
    """Zeroes the rows from `count` on: a weight of zero does not hide a NaN left in an unused row.

    The row before them becomes `last`, which has the same values in all its rows.
    """
    for start in range(0, slot.shape[0], WGMMA_ROWS):
        for column in range(0, slot.shape[1], 64):
            part = slot.at[pl.ds(start, WGMMA_ROWS), pl.ds(column, 64)]
            row = start + plgpu.broadcasted_iota(jnp.int32, part.shape, 0, layout=WGMMA)
            kept = (
                part[...]
                if last is None
                else jnp.where(row == count - 1, last[:, column : column + 64], part[...])
            )
            part[...] = jnp.where(row < count, kept, 0)


def widen_slot(entries: Ref, scales: Ref, target: Ref, count: Index) -> None:
    """int8 keys and values -> bfloat16 in units of WIDENED_UNIT, with zeros from row `count` on."""
    row = plgpu.broadcasted_iota(jnp.int32, (WGMMA_ROWS,), 0, layout=FOUR_COLUMNS.reduce(1))
    for half in range(2):
        scale = plgpu.load(scales.at[half], layout=FOUR_COLUMNS.reduce(1), optimized=False)
        target[half] = widen(
            plgpu.load(entries.at[half], layout=FOUR_COLUMNS), jnp.where(row < count, scale, 0)
        )
