"""Which products the Hopper kernel takes, and how it divides them among blocks."""

import dataclasses
from collections.abc import Hashable

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.matmul.records import DEPTH, ROWS
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.padding import round_up

MOST_FLOAT_TOKENS = 64  # Above this, cuBLAS multiplies a float weight faster.


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int  # Of a block.
    warpgroups: int  # Of a block. Each has its own tile of outputs, and they share the tokens.
    split: int  # Blocks of a cluster, which share the inputs out.
    stages: int  # Slots of the pipeline.
    records: int  # In each slot.


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind can share a launch."""
    if isinstance(weight, PackedWeight):
        return weight.layout, weight.bits, weight.group_size, weight.scale_dtype
    return weight.dtype, _fills_swizzle_tiles(weight)


def suits_kernel(x: Array, weight: Weight) -> bool:
    if x.dtype != jnp.bfloat16:
        return False
    if isinstance(weight, PackedWeight):
        return weight.layout == "hopper"
    return weight.dtype == jnp.bfloat16 and _fills_swizzle_tiles(weight) and len(x) <= MOST_FLOAT_TOKENS


def _fills_swizzle_tiles(weight: Array) -> bool:
    return weight.shape[0] % 8 == 0 and weight.shape[1] % 64 == 0


def record_bytes(weight: Weight) -> int:
    return 4 * weight.arrays[0].shape[2] if isinstance(weight, PackedWeight) else 2 * ROWS * DEPTH


def shared_bytes(tiling: Tiling, weight: Weight) -> int:
    slot = tiling.records * (2 * tiling.tokens * DEPTH + tiling.warpgroups * record_bytes(weight))
    partial_sums = tiling.warpgroups * (tiling.split - 1) * ROWS * tiling.tokens * 4
    return tiling.stages * slot + partial_sums + 1024


def choose_tiling(tokens: int, weights: tuple[Weight, ...], gated: bool) -> Tiling:
    tiles = sum(-(-weight.shape[0] // ROWS) for weight in weights)
    depth = -(-weights[0].shape[1] // DEPTH)
    width = round_up(-(-tokens // -(-tokens // 256)), 8)
    warpgroups = 2 if gated or tokens > 256 else 1
    split = 1 if tiles > MULTIPROCESSORS or tokens > 128 else min(4 if tokens <= 16 else 2, depth)
    records = 2 if depth % 2 == 0 and tokens <= 16 and isinstance(weights[0], PackedWeight) else 1
    tiling = Tiling(width, warpgroups, split, 4, records)
    while shared_bytes(tiling, weights[0]) > SHARED_MEMORY:
        tiling = dataclasses.replace(tiling, stages=tiling.stages - 1)
    return tiling
