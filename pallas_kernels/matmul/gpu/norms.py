"""RMS norms inside the GPU matmul kernel: the two halves of a `PartialNorm`, and the norm of a branch."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.matmul.gpu.registers import (
    load_rows,
    load_transposed,
    store_sums,
    store_transposed,
    sum_rows,
)
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.norm import SCRATCH
from pallas_kernels.mosaic import WGMMA, Index, Ref
from pallas_kernels.mosaic.products import across
from pallas_kernels.padding import cdiv

Tile = Float32[Array, "ROWS tokens"]


def inverse_rms(squares: Ref, size: int, eps: float, scratch: Ref) -> Float32[Array, " tokens"]:
    """From the sum of squares of each tile of a vector of this `size`."""
    row = plgpu.broadcasted_iota(jnp.int32, (ROWS, squares.shape[1]), 0, layout=WGMMA)
    pieces = []
    for first in range(0, size // ROWS, ROWS):
        piece = plgpu.load(squares.at[pl.ds(first, ROWS)], layout=WGMMA, optimized=False)
        pieces.append(jnp.where(first + row < size // ROWS, piece, 0))
    return lax.rsqrt(sum_rows(functools.reduce(jnp.add, pieces), scratch) * (1 / size) + eps)


def store_partial_norm(
    y: Tile,
    scale: Float32[Array, " ROWS"],
    partial_norm: Sequence[Ref],
    tile: Index,
    tokens: pl.Slice,
    paired: bool,
    scratch: Ref,
) -> None:
    (scaled, squares), y = partial_norm, y.astype(jnp.bfloat16).astype(jnp.float32)
    store_transposed(y * across(scale, y, 0), scaled.at[tokens, pl.ds(tile * ROWS, ROWS)], paired)
    store_sums(sum_rows(y * y, scratch), squares.at[tile, tokens])


@dataclasses.dataclass(frozen=True)
class BranchNorm:
    """A stage of a chain: it finishes the norm of a product, and adds that to the residual stream.

    Warp roles: each warpgroup takes every so many tiles, with all their tokens.
    """

    eps: float
    blocks: int

    def shared_memory(self) -> dict[str, Ref]:
        return {"row_sums": plgpu.SMEM((lax.axis_size("warpgroup"), SCRATCH), jnp.float32)}

    def run(
        self,
        block: Index,
        shared: Ref,
        branch: Sequence[Ref],
        residual: Ref,
        scale: Ref,
        outputs: Sequence[Ref],
        await_inputs: Callable[[], None],
    ) -> None:
        """`branch` is the product's PartialNorm. `outputs` are the new stream, and its own for `scale`."""
        (scaled, squares), (count, size) = branch, residual.shape
        wg, workers = lax.axis_index("warpgroup"), self.blocks * lax.axis_size("warpgroup")
        tiles = [  # Spare turns repeat the last tile.
            lax.min(turn * workers + wg * self.blocks + block, size // ROWS - 1)
            for turn in range(cdiv(size // ROWS, workers))
        ]
        columns, scratch = [pl.ds(tile * ROWS, ROWS) for tile in tiles], shared["row_sums"].at[wg]
        scales = [load_rows(scale.at[own], True) for own in columns]
        await_inputs()
        # All loads come before the first store, so that they are under way together.
        loaded = [[load_transposed(ref.at[:, own], True) for ref in (scaled, residual)] for own in columns]
        factors = inverse_rms(squares, size, self.eps, scratch)
        for tile, own, own_scale, (y, x) in zip(tiles, columns, scales, loaded, strict=True):
            x += y * across(factors, y, 1)
            store_transposed(x, outputs[0].at[0, :, own], True)
            store_partial_norm(x, own_scale, outputs[1:], tile, pl.ds(0, count), True, scratch)
