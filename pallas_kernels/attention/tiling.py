"""How the Hopper kernel divides a ragged batch among blocks."""

import dataclasses

from pallas_kernels.attention.batch import RaggedBatch, most_tiles
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.mosaic import MULTIPROCESSORS, WGMMA_ROWS

LARGEST_GROUP = 2 * WGMMA_ROWS  # Query heads to a KV head: one token's must fit in a block.


@dataclasses.dataclass(frozen=True)
class Tiling:
    warpgroups: int  # Of a block. Each has its own query rows, and they share the keys.
    keys: int  # In each slot of the pipeline.
    stages: int  # Slots.
    splits: int  # Blocks that share one tile's keys out.


def choose_tiling(tokens: int, heads: int, pages: KVPages, batch: RaggedBatch) -> Tiling:
    _, kv_heads, _, page_size, dim = pages.entries.shape
    group = heads // kv_heads
    # Prefill reads its keys from L2, which cannot keep up unless two warpgroups share each read.
    warpgroups = 1 if batch.max_new * group <= WGMMA_ROWS else 2
    keys = 128 if warpgroups == 2 and dim <= 128 and pages.scales is None else 64
    blocks = most_tiles(batch, tokens, warpgroups * WGMMA_ROWS // group) * kv_heads
    # A split costs a second pass, so each should have several slots' worth of keys at its longest.
    longest = batch.page_table.shape[1] * page_size
    splits = max(1, min(MULTIPROCESSORS // blocks, longest // (8 * keys)))
    # Where blocks are few, a deeper pipeline stands in for their neighbours in keeping memory busy.
    stages = 3 if warpgroups == 2 or blocks <= 2 * MULTIPROCESSORS else 2
    if pages.scales is not None and dim == 256:
        stages = 2
    return Tiling(warpgroups, keys, stages, splits)
