"""Which products the Hopper kernel takes, and how it divides them among blocks."""

import dataclasses
import itertools
from collections.abc import Hashable

import jax.numpy as jnp
from jax.experimental.pallas import cdiv
from jaxtyping import Array

from pallas_kernels.matmul.records import DEPTH, ROWS
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.padding import round_up

MOST_FLOAT_TOKENS = 64  # Above this, cuBLAS multiplies a float weight faster.
MOST_ACCUMULATORS = 512  # Tokens times warpgroups: half of a multiprocessor's registers.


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


def choose_tiling(tokens: int, weights: tuple[Weight, ...], gated: bool) -> Tiling:
    """The tiling that a rough model of the chip expects to be fastest."""
    tiles = sum(cdiv(weight.shape[0], ROWS) for weight in weights)
    depth = cdiv(weights[0].shape[1], DEPTH)
    packed = isinstance(weights[0], PackedWeight)
    record = 4 * weights[0].arrays[0].shape[2] if packed else 2 * ROWS * DEPTH  # In bytes.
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
            slots = (SHARED_MEMORY // resident - partial_sums - 2048) // slot
            if slots >= 3:
                break
        else:
            continue
        records = 2 if packed and depth % 2 == 0 and slots >= 6 else 1
        stages = min(slots // records, 2 if split == 8 else 3 if resident * warpgroups * records > 4 else 4)
        tiling = Tiling(width, warpgroups, split, stages, records)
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
