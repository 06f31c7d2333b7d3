"""Which products the GPU kernel takes, and how it divides them among blocks."""

import dataclasses
import itertools
from collections.abc import Hashable

import jax.numpy as jnp
from jax.experimental.pallas import cdiv
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.records import DEPTH, ROWS, first_tiles
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.padding import round_up

MOST_FLOAT_TOKENS = 64  # Above this, cuBLAS multiplies a float weight faster.
MOST_MMA_TOKENS = 256  # Above this, writing the weight out for cuBLAS costs less than mma.sync loses.
MOST_ACCUMULATORS = 512  # Tokens times warpgroups: half of a multiprocessor's registers.


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int  # Of a block.
    warpgroups: int  # Of a block. Each has its own tile of outputs, and they share the tokens.
    split: int  # Blocks that share the inputs out.
    stages: int  # Slots of the pipeline.
    records: int  # In each slot.
    overlap: bool = (
        False  # Unpacking a slot starts before the last one's products end, at the cost of a stage.
    )


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind can share a launch."""
    if isinstance(weight, PackedWeight):
        return weight.layout, weight.bits, weight.group_size, weight.scale_dtype
    return weight.dtype, _fills_swizzle_tiles(weight)


def suits_kernel(x: Array, weight: Weight, backend: Backend) -> bool:
    if x.dtype != jnp.bfloat16:
        return False
    if isinstance(weight, PackedWeight):
        return weight.layout == "hopper" and (backend == "hopper" or len(x) <= MOST_MMA_TOKENS)
    streamable = backend == "hopper" and weight.dtype == jnp.bfloat16 and _fills_swizzle_tiles(weight)
    return streamable and len(x) <= MOST_FLOAT_TOKENS


def _fills_swizzle_tiles(weight: Array) -> bool:
    return weight.shape[0] % 8 == 0 and weight.shape[1] % 64 == 0


def choose_tiling(tokens: int, weights: tuple[Weight, ...], gated: bool, backend: Backend) -> Tiling:
    first, tiles = weights[0], first_tiles(weights)[-1]
    depth = cdiv(first.shape[1], DEPTH)
    record = 4 * first.arrays[0].shape[2] if isinstance(first, PackedWeight) else 2 * ROWS * DEPTH  # Bytes.
    if backend == "mma":
        return _fill_the_chip(tokens, tiles, depth, record)
    return _fastest_on_hopper(tokens, tiles, depth, record, isinstance(first, PackedWeight), gated)


def _fill_the_chip(tokens: int, tiles: int, depth: int, record: int) -> Tiling:
    """Small blocks, about four for each multiprocessor."""
    token_tiles = cdiv(tokens, 64)
    width = round_up(cdiv(tokens, token_tiles), 8)
    split = max(1, min(4 * MULTIPROCESSORS // (token_tiles * tiles), depth // 4, 8))
    slots = SHARED_MEMORY["mma"] // 2 // (2 * width * DEPTH + record)
    records = 2 if depth % 2 == 0 and slots >= 6 else 1
    return Tiling(width, 1, split, max(2, min(slots // records, 3)), records)


def _fastest_on_hopper(tokens: int, tiles: int, depth: int, record: int, packed: bool, gated: bool) -> Tiling:
    estimates = {}
    # Float weights need no unpacking, so a few warpgroups keep memory busy.
    choices = ((1, 2, 4), (1, 2, 4, 8)) if packed else ((1, 2), (1, 2))
    for most_tokens, warpgroups, split in itertools.product((256, 128), *choices):
        token_tiles = cdiv(tokens, most_tokens)
        width = round_up(cdiv(tokens, token_tiles), 8)
        if (gated and warpgroups == 1) or warpgroups * width > MOST_ACCUMULATORS or split > depth:
            continue
        blocks = token_tiles * cdiv(tiles, warpgroups) * split
        turns = cdiv(blocks, MULTIPROCESSORS)  # The blocks of the busiest multiprocessor.
        if split > 2 and width > 8 and 2 * blocks > MULTIPROCESSORS:
            continue  # Large clusters of large blocks leave multiprocessors empty.
        slot = 2 * width * DEPTH + warpgroups * record
        partial_sums = warpgroups * (split - 1) * ROWS * width * 4
        # As many blocks as registers allow should be resident together, if shared memory allows too.
        for resident in range(min(turns, max(1, (4 if width <= 128 else 2) // warpgroups)), 0, -1):
            slots = (SHARED_MEMORY["hopper"] // resident - partial_sums - 2048) // slot
            if slots >= 3:
                break
        else:
            continue
        records = 2 if packed and depth % 2 == 0 and slots >= 6 else 1
        stages = min(slots // records, 2 if split == 8 else 3 if resident * warpgroups * records > 4 else 4)
        tiling = Tiling(width, warpgroups, split, stages, records, overlap=packed and width >= 64)
        estimates[tiling] = _microseconds(tiling, cdiv(depth, split), turns, resident, slot)
    return min(estimates, key=estimates.__getitem__)


def _microseconds(tiling: Tiling, depth: int, turns: int, resident: int, slot_bytes: int) -> float:
    """Fitted on an H100. A record takes a warpgroup's latency, or its share of the arithmetic or of L2."""
    latency = (0.25 + 0.0027 * tiling.tokens) * (1 + 0.3 * (tiling.warpgroups > 1))
    arithmetic = tiling.warpgroups * (0.16 + 0.0018 * tiling.tokens)
    rounds = cdiv(turns, resident)
    bound = max(rounds * latency, turns * arithmetic, turns * slot_bytes / 55e3)
    return depth * (bound + 0.15 * rounds * latency) + rounds * (
        2 + (tiling.split > 1) * (0.5 + 0.02 * tiling.tokens)
    )
