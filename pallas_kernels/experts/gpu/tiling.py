"""Which experts the GPU kernel takes, and how it divides their products among blocks."""

import dataclasses
import math
from collections.abc import Iterator

import jax.numpy as jnp

from pallas_kernels.backend import Backend
from pallas_kernels.matmul.gpu.tiling import Problem, fills_swizzle_tiles, scales_sums
from pallas_kernels.matmul.layouts.affine import DEPTH
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.mosaic import MULTIPROCESSORS, SHARED_MEMORY
from pallas_kernels.padding import cdiv

SUMS = 2  # The tiles that a warpgroup multiplies together: a gate's and what it multiplies, or neighbours.
WARPGROUPS = 4  # Of a block on Hopper, unless their sums would not fit the registers.
WARPS = 4 * WARPGROUPS
MOST_CHAINED_ROWS = 32  # Of a group, with that many warpgroups.
_MOST_STAGES = 4
_SMALL_BUFFERS = 6 * 1024  # Barriers, each of which Pallas gives a kilobyte.


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A block does one item after another. An item is some tiles of outputs for one group of rows."""

    rows: int  # Of a group.
    inputs: int  # Of a step.
    readers: int  # The warpgroups that read the same inputs, for different tiles.
    parts: int  # Into which a block's warpgroups split the inputs.
    gated: bool
    scales_sums: bool
    stages: int = 2
    blocks: int = MULTIPROCESSORS

    @property
    def warpgroups(self) -> int:
        return self.readers * self.parts

    @property
    def own_tiles(self) -> int:
        """Of the result, for a warpgroup."""
        return 1 if self.gated else SUMS

    @property
    def item_tiles(self) -> int:
        return self.readers * self.own_tiles

    @property
    def mailbox(self) -> tuple[int, int, int, int]:
        return SUMS, self.readers, self.parts, self.rows


def suits_kernel(weight: Weight, backend: Backend) -> bool:
    if isinstance(weight, PackedWeight):
        return weight.layout == "hopper"
    return backend == "hopper" and weight.dtype == jnp.bfloat16 and fills_swizzle_tiles(weight)


def group_rows(choices: int, experts: int, backend: Backend) -> int:
    """Few experts get twice their share of tokens, so with so many rows nearly all are read once."""
    share = choices / experts
    most = 128 if share > 160 and backend == "hopper" else 64
    return min(max(8, 1 << (cdiv(2 * choices, experts) - 1).bit_length()), most)


def choose_tiling(p: Problem, groups: int, backend: Backend) -> Tiling:
    """`p` is the product of one group, of which there are about so many."""
    if backend == "mma":
        t = Tiling(p.tokens, DEPTH, 1, 1, p.gated, scales_sums(p, p.tokens))
        return dataclasses.replace(_deepest(p, t, SHARED_MEMORY["mma"] * 2 // 3), blocks=3 * MULTIPROCESSORS)
    return min(_candidates(p), key=lambda t: _microseconds(p, t, groups))


def _candidates(p: Problem) -> Iterator[Tiling]:
    warpgroups = {64: 3, 128: 2}.get(p.tokens, WARPGROUPS)
    inputs = DEPTH if p.group else DEPTH // 2  # Of floats, whole records would leave room for too few stages.
    for parts in (1, 2, 4) if p.tokens <= 32 else (1,):
        t = Tiling(p.tokens, inputs, warpgroups // parts, parts, p.gated, scales_sums(p, p.tokens))
        if _block_bytes(p, t) <= SHARED_MEMORY["hopper"]:
            yield _deepest(p, t, SHARED_MEMORY["hopper"])


def _deepest(p: Problem, t: Tiling, room: int) -> Tiling:
    deeper = (dataclasses.replace(t, stages=stages) for stages in range(_MOST_STAGES, 2, -1))
    fitting = (each for each in deeper if _block_bytes(p, each) <= room)
    return next(fitting, t)


def _block_bytes(p: Problem, t: Tiling) -> int:
    slot = (t.warpgroups * SUMS * p.record + t.parts * t.rows * 2 * DEPTH) * t.inputs // DEPTH
    mailbox = SUMS * t.warpgroups * t.rows * ROWS * 4 * (t.parts > 1)
    return t.stages * slot + mailbox + _SMALL_BUFFERS


def _microseconds(p: Problem, t: Tiling, groups: int) -> float:
    """Of the busiest block. With many items it waits for memory, and then for the last of them."""
    items = groups * cdiv(p.tiles // (1 + p.gated), t.item_tiles) / t.blocks
    record = 0.1 + 0.0019 * t.rows if p.group else 0.25
    step = t.warpgroups * (SUMS * record + 0.03) + 0.003 * t.rows * t.parts + 0.1 * (t.stages < 3)
    item = cdiv(p.depth, t.parts) * step + 0.3 * (1 + (t.parts > 1))
    if items <= 2:  # In a chain, the more blocks have an item, the more of them start late.
        return math.ceil(items) * item + 2 * min(items, 1) * (not p.gated)
    return max(items * item, groups * p.tiles * p.depth * p.record / 2.9e6) + 0.5 * item
