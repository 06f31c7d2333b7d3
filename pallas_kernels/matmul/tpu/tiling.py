"""Which products the TPU kernel takes, and how it divides them into blocks."""

import dataclasses
import itertools

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.backend import LANES, SUBLANES
from pallas_kernels.matmul.layouts.affine import DEPTH, stored_group
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.padding import cdiv, round_up
from pallas_kernels.tpu import VMEM_BUDGET, vmem_bytes

CHUNK_SLABS = SUBLANES  # Unrolled in one iteration of the loop. Their affine words fill whole registers.
MOST_PARTIAL_SUMS = 64  # Tokens times a slab's groups. Beyond it, scaling the weights is less work.
FEWEST_STEPS = 4  # Nothing overlaps the first block's copy or the last block's arithmetic.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block has all the inputs, so that no sum outlives it."""

    tokens: int
    tiles: int  # Of LANES outputs.
    scales_sums: bool  # Whether scales and zero points go on each group's sum, and not on each weight.


def suits_kernel(x: Array, weight: Weight) -> bool:
    """Here and below, the weight may be a stack of experts'."""
    if x.dtype != jnp.bfloat16 or (isinstance(weight, PackedWeight) and weight.layout != "tpu"):
        return False
    return planned_bytes(Tiling(SUBLANES, 1, False), weight) <= VMEM_BUDGET


def choose_tiling(tokens: int, weight: Weight) -> Tiling:
    """The largest block that fits, tokens first: each block of tokens unpacks the weight again."""
    outputs, inputs = weight.shape[-2:]
    slab_groups = DEPTH // stored_group(weight.group_size, inputs) if isinstance(weight, PackedWeight) else 1
    most_tiles = cdiv(cdiv(outputs, LANES), FEWEST_STEPS)
    for most_tokens, tiles in itertools.product((512, 256, 128, 64, 16), (4, 2)):
        blocks = cdiv(tokens, most_tokens)
        # Several blocks of bfloat16 rows must each start on a register.
        rows = round_up(cdiv(tokens, blocks), SUBLANES if blocks == 1 else 2 * SUBLANES)
        # Two tiles fill the matrix unit of a v6e.
        tiles = min(tiles, round_up(most_tiles, 2), cdiv(outputs, LANES))
        tiling = Tiling(rows, tiles, rows * slab_groups <= MOST_PARTIAL_SUMS)
        if planned_bytes(tiling, weight) <= VMEM_BUDGET:
            return tiling
    return Tiling(SUBLANES, 1, False)


def planned_bytes(tiling: Tiling, weight: Weight) -> int:
    """The VMEM of two of every block, and of a chunk's intermediate values if all of them spill."""
    columns = tiling.tiles * LANES
    x = vmem_bytes((tiling.tokens, round_up(weight.shape[-1], DEPTH)), jnp.bfloat16)
    if isinstance(weight, PackedWeight):
        stored = sum(vmem_bytes((tiling.tiles, *array.shape[-2:]), jnp.int32) for array in weight.arrays[:2])
    else:
        stored = vmem_bytes((columns, weight.shape[-1]), weight.dtype)
    sums = vmem_bytes((tiling.tokens, columns), jnp.float32)
    chunk = vmem_bytes((CHUNK_SLABS * DEPTH, columns + tiling.tokens), jnp.float32)
    return 2 * (x + stored + 2 * sums) + 2 * sums + 2 * chunk
