"""How the TPU kernel divides a ragged batch into tiles of queries and blocks of keys."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp

from pallas_kernels.attention.batch import RaggedBatch, most_tiles
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.backend import LANES, SUBLANES
from pallas_kernels.padding import round_up
from pallas_kernels.tpu import VMEM_BUDGET, vmem_bytes

SHORT_ROWS = 64  # Few enough that reading the keys takes longer than the arithmetic.
LONG_ROWS = 512
BLOCK_BYTES = 2 << 20  # Enough to hide a step's fixed costs; more would be wasted on short contexts.
MOST_KEYS = 512


@dataclasses.dataclass(frozen=True)
class Tiling:
    queries: int  # Tokens of a tile.
    rows: int  # Those tokens times the query heads of one KV head, padded to whole registers.
    pages: int  # Of a block of keys.


class Launch(NamedTuple):
    batch: RaggedBatch
    tiling: Tiling
    most_tiles: int


def divide_batch(tokens: int, heads: int, pages: KVPages, batch: RaggedBatch) -> list[Launch]:
    """Long tiles take as much of each sequence as fills them, and short tiles take the rest.

    A decoding sequence then costs no more beside a prompt than alone.
    """
    most_new = min(batch.max_new, tokens)
    short = _choose_tiling(SHORT_ROWS, heads, pages, most_new)
    long = _choose_tiling(LONG_ROWS, heads, pages)
    if not short.queries < long.queries <= most_new:
        return [Launch(batch, short, most_tiles(batch, tokens, short.queries))]
    rest = batch.new % long.queries
    filled = batch.new - rest
    ends = RaggedBatch(batch.page_table, batch.starts + filled, batch.cached + filled, rest, long.queries - 1)
    return [
        Launch(dataclasses.replace(batch, new=filled), long, tokens // long.queries),
        Launch(ends, short, most_tiles(ends, tokens, short.queries)),
    ]


def _choose_tiling(most_rows: int, heads: int, pages: KVPages, most_queries: int = LONG_ROWS) -> Tiling:
    _, kv_heads, _, page_size, width = pages.entries.shape
    group = heads // kv_heads
    keys = MOST_KEYS
    while keys > LANES and keys * kv_heads * width * pages.entries.dtype.itemsize > BLOCK_BYTES:
        keys //= 2
    queries = min(max(most_rows // group, 1), most_queries)
    while queries:
        tiling = Tiling(queries, round_up(queries * group, 2 * SUBLANES), max(keys // page_size, 1))
        if planned_bytes(tiling, pages) <= VMEM_BUDGET:
            return tiling
        queries //= 2
    raise ValueError(f"a page_size of {page_size} is too large for a TPU's vector memory")


def query_width(pages: KVPages) -> int:
    """A key and a value that share one register's lanes are multiplied whole."""
    return max(pages.entries.shape[-1] // 2, LANES)


def planned_bytes(tiling: Tiling, pages: KVPages) -> int:
    """The VMEM of two of every block, of the softmax's state, and of one head's intermediate values."""
    _, kv_heads, _, page_size, width = pages.entries.shape
    keys = tiling.pages * page_size
    slot = sum(vmem_bytes((tiling.pages, *pool.shape[1:]), pool.dtype) for pool in pages if pool is not None)
    q = vmem_bytes((kv_heads, tiling.rows, query_width(pages)), jnp.bfloat16)
    state = vmem_bytes((kv_heads, tiling.rows, query_width(pages) + 2 * LANES), jnp.float32)
    scores, widened = (vmem_bytes((keys, size), jnp.float32) for size in (tiling.rows, width))
    return 2 * (slot + 2 * q) + state + 6 * scores + 2 * widened
