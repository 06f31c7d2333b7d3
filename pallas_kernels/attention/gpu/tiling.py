"""How the GPU kernel divides a ragged batch among blocks."""

import dataclasses

from jax.extend.backend import get_default_device

from pallas_kernels.attention.batch import FEW_TOKENS, RaggedBatch, most_tiles
from pallas_kernels.attention.pages import GPU_HEAD_SIZES, KVPages
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import MULTIPROCESSORS, WGMMA_ROWS


@dataclasses.dataclass(frozen=True)
class Tiling:
    tokens: int  # Of a tile.
    warpgroups: int  # Of a block. Each has its own query rows, and they share the keys.
    keys: int  # In each slot of the pipeline.
    stages: int  # Slots.
    splits: int = 1  # Split-KV: the blocks that divide one tile's keys among them.
    clustered: bool = False  # They merge their results themselves.
    short: bool = False  # Each tile is all of one sequence's new tokens.
    warp_splits: int = 1  # Into which a short tile's warps divide each slot's keys.
    piece: int = 128  # The most keys in one copy. Copies beyond a sequence's end are skipped.


def choose_tiling(tokens: int, heads: int, pages: KVPages, batch: RaggedBatch, backend: Backend) -> Tiling:
    _, kv_heads, _, page_size, dim = pages.entries.shape
    group, longest = heads // kv_heads, batch.page_table.shape[1] * page_size
    rows = batch.max_new * group
    # The parts that a short tile's warps merge must fit in shared memory.
    if batch.max_new <= FEW_TOKENS and rows <= WGMMA_ROWS and rows * dim <= WGMMA_ROWS * 128:
        return _short_tiling(rows, longest, pages, batch, backend)
    # Prefill reads its keys from L2, which cannot keep up unless two warpgroups share each read.
    # A short one does better to spread over more multiprocessors.
    few = group <= WGMMA_ROWS and tokens * heads <= MULTIPROCESSORS * WGMMA_ROWS
    warpgroups = 1 if rows <= WGMMA_ROWS or few else _most_warpgroups(pages, backend)
    keys = 128 if warpgroups == 2 and dim <= 128 and pages.scales is None else 64
    tile_size = warpgroups * WGMMA_ROWS // group
    blocks = most_tiles(batch, tokens, tile_size) * kv_heads
    stages = _stages(blocks, dim, backend) if warpgroups == 1 else 2
    return Tiling(tile_size, warpgroups, keys, stages, _splits(blocks, longest, keys))


def cascade_tiling(group: int, dim: int, backend: Backend) -> Tiling:
    """Of cascade attention's first launch, over the shared pages."""
    return Tiling(WGMMA_ROWS // group, 1, 64, _stages(MULTIPROCESSORS + 1, dim, backend))


def suits_kernel(heads: int, pages: KVPages, backend: Backend) -> bool:
    """One token's query heads for a KV head must fit in a block."""
    _, kv_heads, _, _, dim = pages.entries.shape
    return dim in GPU_HEAD_SIZES and heads // kv_heads <= _most_warpgroups(pages, backend) * WGMMA_ROWS


def use_cascade(batch: RaggedBatch, kv_heads: int, group: int, tiling: Tiling) -> bool:
    """A pass over the shared pages pays only when sequences would otherwise queue for multiprocessors."""
    crowded = len(batch.new) * kv_heads > MULTIPROCESSORS
    return batch.shares_pages and batch.max_new == 1 and crowded and WGMMA_ROWS // group > 2 and tiling.short


def _short_tiling(rows: int, longest: int, pages: KVPages, batch: RaggedBatch, backend: Backend) -> Tiling:
    _, kv_heads, _, _, dim = pages.entries.shape
    blocks, quantized = len(batch.new) * kv_heads, pages.scales is not None
    splits = max(1, min(MULTIPROCESSORS // blocks, longest // 128))
    # The clusters must have enough blocks to draw most of the memory's bandwidth.
    cluster = min(
        _largest_cluster() if 4 <= blocks < 8 and longest > 4096 else 8, 2 ** (splits.bit_length() - 1)
    )
    clustered = backend == "hopper" and cluster > 1 and (cluster * blocks >= 64 or longest <= 4096)
    splits = cluster if clustered else _splits(blocks, longest, 64)
    warp_splits = 4 if rows <= 16 else 2 if rows <= 32 else 1
    # Small copies waste less of a last page, but only other blocks can hide the time they take to issue.
    crowding = (blocks > MULTIPROCESSORS) + (blocks > 8 * MULTIPROCESSORS)
    piece = max(64 >> crowding, 32 if quantized else 16)
    stages = _stages(blocks, dim, backend) + (quantized and not crowding)
    if (
        clustered
        and splits <= 8
        and warp_splits == 4
        and dim <= 128
        and 2 * blocks * splits <= MULTIPROCESSORS
        and longest > 8192
    ):
        stages = 6  # Half of the multiprocessors have to keep memory busy, and shared memory has the room.
    return Tiling(batch.max_new, 1, 64, stages, splits, clustered, True, warp_splits, piece)


def _largest_cluster() -> int:
    """CUDA promises 8. A cluster lies within one group of multiprocessors, and a whole H100's have 16."""
    return 16 if getattr(get_default_device(), "core_count", 0) >= MULTIPROCESSORS else 8


def _splits(blocks: int, longest: int, keys: int) -> int:
    """XLA's merge is a second pass, so each split should have several slots' worth of keys at its longest."""
    return max(1, min(MULTIPROCESSORS // blocks, longest // (8 * keys)))


def _stages(blocks: int, dim: int, backend: Backend) -> int:
    if backend == "mma":
        return 2 if dim <= 128 else 1  # All that 99 KB hold.
    # Where a block has a multiprocessor to itself, it needs a deeper pipeline to keep memory busy.
    return 3 if blocks <= MULTIPROCESSORS and dim <= 128 else 2


def _most_warpgroups(pages: KVPages, backend: Backend) -> int:
    """The widened copy of the largest int8 slots takes the shared memory of a second warpgroup."""
    return 1 if backend == "mma" or (pages.scales is not None and pages.entries.shape[-1] == 256) else 2
