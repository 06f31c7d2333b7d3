"""How the GPU kernel divides a ragged batch among blocks."""

import dataclasses

from pallas_kernels.attention.batch import RaggedBatch, most_tiles
from pallas_kernels.attention.pages import GPU_HEAD_SIZES, KVPages
from pallas_kernels.attention.preparation import Preparation
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import MULTIPROCESSORS, WGMMA_ROWS


@dataclasses.dataclass(frozen=True)
class Tiling:
    warpgroups: int  # Of a block. Each has its own query rows, and they share the keys.
    keys: int  # In each slot of the pipeline.
    stages: int  # Slots.
    splits: int  # Blocks that share one tile's keys out.
    clustered: bool = False  # They merge their results themselves.


def choose_tiling(tokens: int, heads: int, pages: KVPages, batch: RaggedBatch, backend: Backend) -> Tiling:
    _, kv_heads, _, page_size, dim = pages.entries.shape
    group = heads // kv_heads
    # Prefill reads its keys from L2, which cannot keep up unless two warpgroups share each read.
    warpgroups = 1 if batch.max_new * group <= WGMMA_ROWS else _most_warpgroups(pages, backend)
    keys = 128 if warpgroups == 2 and dim <= 128 and pages.scales is None else 64
    blocks = most_tiles(batch, tokens, warpgroups * WGMMA_ROWS // group) * kv_heads
    # A split costs a second pass, so each should have several slots' worth of keys at its longest.
    longest = batch.page_table.shape[1] * page_size
    splits = max(1, min(MULTIPROCESSORS // blocks, longest // (8 * keys)))
    # Clusters have at most eight blocks, which must be enough to draw most of the memory's bandwidth.
    cluster = min(8, 2 ** (splits.bit_length() - 1))
    merges_rows = (
        backend == "hopper" and batch.max_new == 1 and group * dim % 128 == 0 and group * dim <= 1024
    )
    clustered = merges_rows and cluster > 1 and (cluster == splits or cluster * blocks >= 64)
    # Where a block has a multiprocessor to itself, it needs a deeper pipeline to keep memory busy.
    stages = 3 if warpgroups == 1 and blocks <= MULTIPROCESSORS and dim <= 128 else 2
    if backend == "mma":
        stages = 2 if dim <= 128 else 1  # All that 99 KB hold.
    return Tiling(warpgroups, keys, stages, cluster if clustered else splits, clustered)


def suits_kernel(heads: int, pages: KVPages, backend: Backend) -> bool:
    """One token's query heads for a KV head must fit in a block."""
    _, kv_heads, _, _, dim = pages.entries.shape
    return dim in GPU_HEAD_SIZES and heads // kv_heads <= _most_warpgroups(pages, backend) * WGMMA_ROWS


def can_write(heads: int, dim: int, preparation: Preparation, pages: KVPages, batch: RaggedBatch) -> bool:
    """In decode, the kernel can also prepare each new token and store it."""
    _, kv_heads, _, _, width = pages.entries.shape
    whole_turns = preparation.turns is None or preparation.turns.shape[1] == dim
    plain = pages.scales is None and dim == width and whole_turns and preparation.query_factors is None
    return plain and batch.max_new == 1 and heads // kv_heads + 2 <= WGMMA_ROWS


def reads_together(batch: RaggedBatch, kv_heads: int, tile_size: int, tiling: Tiling) -> bool:
    """A pass over the shared pages pays only when sequences would otherwise queue for multiprocessors."""
    crowded = len(batch.new) * kv_heads > MULTIPROCESSORS
    return batch.shares_pages and batch.max_new == 1 and crowded and tile_size > 2 and tiling.splits == 1


def _most_warpgroups(pages: KVPages, backend: Backend) -> int:
    """The widened copy of the largest int8 slots takes the shared memory of one more warpgroup."""
    return (2 if backend == "hopper" else 1) - (pages.scales is not None and pages.entries.shape[-1] == 256)
