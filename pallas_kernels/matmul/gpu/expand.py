"""The second product of low-rank adapters, in the GPU matmul kernel's epilogue.

Both factors are small, so they go from global memory straight into registers.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, BFloat16, Float32

from pallas_kernels.matmul.gpu.registers import load_left
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.mosaic import Index, Ref
from pallas_kernels.mosaic.products import zeros


class Expand(NamedTuple):
    """What an adapter adds to a tile of one `side`. Its scale is 0 if the tile is another weight's."""

    side: int
    scale: Float32[Array, ""] | float
    b: BFloat16[Array, "ROWS rank"]
    column: int  # Where its product with `a` starts among those of all the adapters.
    shrunk: BFloat16[Array, "rank tokens"] | None = None

    @staticmethod
    def of(side: int, scale: float, b: Ref, column: int, tile: Index, paired: bool) -> "Expand":
        """`tile` counts from its weight's first."""
        own = jnp.clip(tile, 0, b.shape[0] // ROWS - 1)
        rows = load_left(b.at[pl.ds(own * ROWS, ROWS)], paired)
        return Expand(side, jnp.where(own == tile, scale, 0.0), rows, column)

    def with_shrunk(self, shrunk: Ref, tokens: pl.Slice) -> "Expand":
        own = shrunk.at[tokens, pl.ds(self.column, self.b.shape[1])].transpose((1, 0))
        return self._replace(
            shrunk=plgpu.load(own, layout=plgpu.Layout.MMA_RHS(jnp.bfloat16), optimized=False)
        )

    def product(self) -> Float32[Array, "ROWS tokens"]:
        assert self.shrunk is not None
        return plgpu.mma(zeros(self.shrunk.shape[1]), self.b, self.shrunk) * self.scale
