"""Which products the GPU kernel takes, and how it divides them among blocks."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.layouts.gpu import ROWS, affine_group, first_tiles
from pallas_kernels.matmul.norm import MOST_TOKENS, SCRATCH, Normed
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.mosaic.stages import CLUSTER
from pallas_kernels.padding import cdiv, round_up

MOST_FLOAT_TOKENS = 64  # Above this, cuBLAS multiplies a float weight faster.
MOST_SMALL_FLOAT_TOKENS = 256  # With a small one, the launches that the kernel fuses count for more.
MOST_MMA_TOKENS = 256  # Above this, writing the weight out for cuBLAS costs less than mma.sync loses.
MOST_TOKENS_TO_PREFETCH = 32  # Above this, memory is not what a matmul waits for.
MOST_ACCUMULATORS = 512  # Tokens times warpgroups: half of a multiprocessor's registers.
_FEWEST_SPARE_BLOCKS = 4  # What a link of 128 blocks leaves.


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int  # Of a block.
    tiles: int  # Of outputs, in a block. A split-K group has a warpgroup for each.
    split: int  # Split-K across blocks: so many divide the inputs among them.
    stages: int  # Slots of the pipeline.
    records: int  # In each slot.
    split_k_groups: int = 1  # Of warpgroups in a block. They divide the block's inputs further.
    overlap: bool = False  # Unpacking a slot starts before the last one's products end; it costs a stage.
    scales_sums: bool = False  # Each group's product is scaled, and not each weight.
    sides: int = 1  # Two with a gate: in one block if its tiles are even, or else in neighbouring blocks.
    prefetched: float = 12e6  # Bytes of the next weights: about what memory delivers between two launches.

    @property
    def warpgroups(self) -> int:
        return self.split_k_groups * self.tiles

    @property
    def parts(self) -> int:
        """Into which split-K divides the inputs, over all blocks and groups."""
        return self.senders // self.sides

    @property
    def sides_together(self) -> int:
        """Two where a gate and what it multiplies are in one block."""
        return math.gcd(self.sides, self.tiles)

    @property
    def out_tiles(self) -> int:
        """Of the result, that a block works on."""
        return self.tiles // self.sides_together

    @property
    def senders(self) -> int:
        """The warpgroups that work on one tile of the result."""
        return self.split_k_groups * self.split * self.sides_together

    @property
    def runs(self) -> int:
        """The runs of tokens into which the senders divide a tile, each to add up the parts of one."""
        return math.gcd(self.senders, self.tokens // 8)

    @property
    def mailbox(self) -> tuple[int, int, int, int]:
        return cdiv(self.runs, self.split), self.out_tiles, self.senders, self.tokens // self.runs

    @property
    def aliases_slots(self) -> bool:
        """The mailbox takes the tokens' slots. A cluster then waits longer, so a small one has its own."""
        return self.split == 1 or self.tokens > 64


def kind_of(weight: Weight) -> Hashable:
    """Weights of one kind can share a launch."""
    if isinstance(weight, PackedWeight):
        return weight.layout, weight.bits, weight.group_size, weight.scale_dtype, weight.encoding
    return weight.dtype, fills_swizzle_tiles(weight)


def suits_kernel(x: Array | Normed, weight: Weight, backend: Backend) -> bool:
    if x.dtype != jnp.bfloat16:
        return False
    if isinstance(weight, PackedWeight):
        return weight.layout == "hopper" and (backend == "hopper" or x.shape[0] <= MOST_MMA_TOKENS)
    streamable = backend == "hopper" and weight.dtype == jnp.bfloat16 and fills_swizzle_tiles(weight)
    return streamable and x.shape[0] <= (MOST_SMALL_FLOAT_TOKENS if weight.size < 4e6 else MOST_FLOAT_TOKENS)


def fills_swizzle_tiles(weight: Array) -> bool:
    return weight.shape[-2] % 8 == 0 and weight.shape[-1] % 64 == 0


class Problem(NamedTuple):
    tokens: int
    tiles: int
    depth: int  # Records of a tile.
    record: int  # Its bytes.
    group: int | None  # The inputs of an affine word; None for a float weight.
    gated: bool
    affine: bool = True  # Its records have affine words, as all but those of MXFP4 do.
    chained: bool = False  # It shares a launch with others, and has one block to a multiprocessor.

    @staticmethod
    def of(tokens: int, weights: tuple[Weight, ...], gated: bool) -> "Problem":
        first, record, group = weights[0], 2 * ROWS * DEPTH, None
        if isinstance(first, PackedWeight):
            record, group = 4 * first.arrays[0].shape[-1], affine_group(first)
        depth = cdiv(first.shape[-1], DEPTH)
        affine = isinstance(first, PackedWeight) and first.encoding != "mxfp4"
        return Problem(tokens, first_tiles(weights)[-1], depth, record, group, gated, affine)


def choose_tiling(problem: Problem, backend: Backend) -> Tiling:
    if backend == "mma":
        return _fill_the_chip(problem)
    if problem.chained and problem.group is None:
        return _chained_floats(problem)
    fitting = (t for t in _candidates(problem) if _block_bytes(problem, t) <= SHARED_MEMORY["hopper"])
    return min(fitting, key=functools.partial(_microseconds, problem))


def _fill_the_chip(p: Problem) -> Tiling:
    """Small blocks, about four for each multiprocessor."""
    token_tiles = cdiv(p.tokens, 64)
    width = round_up(cdiv(p.tokens, token_tiles), 8)
    split = max(1, min(4 * MULTIPROCESSORS // (token_tiles * p.tiles), p.depth // 4, 8))
    slots = SHARED_MEMORY["mma"] // 2 // (2 * width * DEPTH + p.record)
    records = 2 if p.depth % 2 == 0 and slots >= 6 else 1
    stages = max(2, min(slots // records, 3))
    return Tiling(width, 1, split, stages, records, scales_sums=scales_sums(p, width))


def _chained_floats(p: Problem) -> Tiling:
    """Blocks hold so much of their weights while they wait that prefetching more only delays them."""
    spread = p.tiles * (1 if p.gated else CLUSTER) <= MULTIPROCESSORS
    tiles, split = (1, CLUSTER) if spread else (1 + p.gated, 1)
    t = Tiling(p.tokens, tiles, split, 0, 1, 2 // tiles, overlap=True, sides=1 + p.gated, prefetched=0)
    return _deepest(p, t)


def beside_a_link(p: Problem, spare_blocks: int) -> Tiling:
    """For a stack of adapters, on the few multiprocessors that a link leaves. Its blocks wait for any others.

    Each reads much while memory is busy, so the slots go to one long ring and not to several short ones.
    """
    blocks = p.tiles * CLUSTER
    tiles = 1 if blocks <= spare_blocks or blocks // 2 < _FEWEST_SPARE_BLOCKS else 2
    return _deepest(p, Tiling(p.tokens, tiles, CLUSTER, 0, 1, overlap=True, prefetched=0))


def _deepest(p: Problem, t: Tiling) -> Tiling:
    steps = cdiv(p.depth, t.parts)
    deep = (dataclasses.replace(t, stages=stages) for stages in range(min(max(steps, 2), 6), 1, -1))
    return next(t for t in deep if _block_bytes(p, t) <= SHARED_MEMORY["hopper"])


def scales_sums(p: Problem, width: int) -> bool:
    """A group has far fewer sums than weights, unless it is small or the tokens are many."""
    return p.affine and p.group is not None and p.group >= max(4 * width, 64)


def _candidates(p: Problem) -> Iterator[Tiling]:
    # Float weights need no unpacking, so a few warpgroups keep memory busy.
    choices = ((4, 3, 2, 1), (1, 2, 4), (1, 2, 4)) if p.group else ((1, 2), (1, 2), (1,))
    widths = [
        round_up(cdiv(p.tokens, cdiv(p.tokens, most)), 8) for most in (256, 128, 64)[: 2 if p.group else 3]
    ]
    for width, tiles, split, split_k_groups in itertools.product(widths, *choices):
        overlap = width >= 64 and (bool(p.group) or p.tokens > MOST_FLOAT_TOKENS)
        t = Tiling(width, tiles, split, 0, 0, split_k_groups, overlap, scales_sums(p, width), 1 + p.gated)
        if t.sides > t.sides_together * split or t.senders > 8 or (p.chained and split > CLUSTER):
            continue
        if t.warpgroups > 4 or t.warpgroups * width > MOST_ACCUMULATORS or t.parts > p.depth:
            continue
        if tiles == 1 and (
            (width >= 128 and _blocks_per_sm(p, t) > 1) or (width > 32 and split_k_groups > 2)
        ):
            continue  # L2 could not deliver so many tokens for long, or the slots would be too few.
        resident, slots = _occupancy(p, t)
        if slots >= 3:
            rings = resident * t.warpgroups  # Of a multiprocessor. Many can each be short.
            roomy = slots >= (4 if rings >= 4 and width <= 16 else 6)
            records = 2 if p.group and p.depth % 2 == 0 and roomy else 1
            # A chain asks for less ahead, since one matmul's last results queue behind the next's weights.
            streaming = p.chained and p.tokens <= MOST_TOKENS_TO_PREFETCH
            deepest = 4 if rings * records <= 4 else 2 if streaming else 3
            stages = min(slots // records, deepest, cdiv(p.depth, t.parts * records))
            prefetched = 6e6 if streaming else 0 if p.chained else t.prefetched
            yield dataclasses.replace(t, stages=max(stages, 2), records=records, prefetched=prefetched)


def _blocks_per_sm(p: Problem, t: Tiling) -> int:
    """The blocks of the busiest multiprocessor. Clusters of four leave some without any."""
    blocks = cdiv(p.tokens, t.tokens) * cdiv(p.tiles // t.sides, t.out_tiles) * t.split
    return cdiv(blocks, MULTIPROCESSORS - 12 * (t.split > 2))


def _slot_bytes(p: Problem, t: Tiling) -> int:
    return t.split_k_groups * 2 * t.tokens * DEPTH + t.warpgroups * p.record


def _mailbox_bytes(t: Tiling) -> int:
    return math.prod(t.mailbox) * ROWS * 4 * (t.senders > 1)


def _sums_bytes(t: Tiling) -> int:
    """A mailbox that is not borrowed, and the scratch of a fused norm."""
    return (not t.aliases_slots) * _mailbox_bytes(t) + 4 * SCRATCH * t.warpgroups * (t.tokens <= MOST_TOKENS)


def _block_bytes(p: Problem, t: Tiling) -> int:
    """Of shared memory. Pallas rounds each buffer up to a kilobyte, even one that holds a single barrier."""
    small_buffers = 1 + (p.group is not None) + (t.split > 1) + (t.tokens > MOST_TOKENS)
    weights = t.stages * t.records * t.warpgroups * p.record
    slots = max(t.stages * t.records * _slot_bytes(p, t), weights + t.aliases_slots * _mailbox_bytes(t))
    return round_up(slots, 1024) + _sums_bytes(t) + 1024 * small_buffers


def _occupancy(p: Problem, t: Tiling) -> tuple[int, int]:
    """The blocks that registers and shared memory let a multiprocessor hold, and the records of a ring."""
    others = _sums_bytes(t) + 2048
    most = 1 if p.chained else max(1, (4 if t.tokens <= 128 else 2) // t.warpgroups)
    for resident in range(min(_blocks_per_sm(p, t), most), 0, -1):
        if (slots := (SHARED_MEMORY["hopper"] // resident - others) // _slot_bytes(p, t)) >= 3:
            break
    return resident, slots


def _microseconds(p: Problem, t: Tiling) -> float:
    """Fitted on an H100. A record takes a warpgroup's latency, and its share of the arithmetic or of L2."""
    blocks = _blocks_per_sm(p, t)
    waves = cdiv(blocks, _occupancy(p, t)[0])
    work = blocks * max(t.warpgroups * (0.12 + 0.0019 * t.tokens), _slot_bytes(p, t) / 100e3)
    ends = 1.4 + 0.1 * (t.split - 1) + 0.05 * t.tiles * t.tokens * (1 - 1 / t.split)
    # Clusters that share multiprocessors wait for one another's blocks.
    waiting = (t.split > 1) * (blocks - 1) * 0.1 * min(t.tokens, 32)
    return cdiv(p.depth, t.parts) * math.hypot(0.18 * waves, work) + waves * ends + waiting
