"""Ragged paged attention in Pallas Mosaic GPU: the launches of `kernel` that a batch needs.

Decoding sequences with pages in common first read those together, as the rows of one tile, and then
each goes on with its own. When several blocks split a tile's keys, they merge their results within
a cluster if they can; otherwise XLA does.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, BFloat16

from pallas_kernels.attention.batch import RaggedBatch, most_tiles, plan_tiles
from pallas_kernels.attention.kernel import Kernel, Operands, Work
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.preparation import Preparation
from pallas_kernels.attention.scores import Scoring
from pallas_kernels.attention.sharing import group_by_prefix
from pallas_kernels.attention.softmax import merge
from pallas_kernels.attention.tiling import Tiling, choose_tiling, reads_together
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import WGMMA_ROWS, launcher


@functools.partial(jax.jit, static_argnames=("scoring", "backend", "tiling"))
def paged_attention(
    rows: BFloat16[Array, "tokens rows dim"],
    preparation: Preparation | None,
    pages: KVPages,
    batch: RaggedBatch,
    scoring: Scoring,
    backend: Backend,
    tiling: Tiling | None = None,
) -> tuple[BFloat16[Array, "tokens heads dim"], KVPages]:
    """`rows` are queries. With `preparation` they are raw queries, keys and values, and pages are written."""
    tokens, _, dim = rows.shape
    count, kv_heads, _, page_size, _ = pages.entries.shape
    writes, quantized = preparation is not None, pages.scales is not None
    heads = rows.shape[1] - 2 * kv_heads * writes
    t = tiling or choose_tiling(tokens, heads, pages, batch, backend)
    kernel = Kernel(heads, kv_heads, dim, page_size, quantized, scoring, backend, t, writes)
    tile_size = t.warpgroups * WGMMA_ROWS // kernel.group

    tiles = plan_tiles(batch, most_tiles(batch, tokens, tile_size), tile_size)
    start = jnp.broadcast_to(scoring.first_key(tiles.position), tiles.position.shape)
    if preparation is not None and preparation.norms is not None:
        preparation = dataclasses.replace(preparation, norms=jax.tree.map(jnp.atleast_2d, preparation.norms))
    pool = [array.reshape(-1, *array.shape[3:]) for array in jax.tree.leaves(pages)]
    # Clipping also makes a new array: XLA passes a slice in place, at an alignment that Mosaic refuses.
    page_table = jnp.clip(batch.page_table, 0, count - 1)
    work = Work(*tiles, start, tiles.position + tiles.queries)
    operands = Operands(rows.reshape(-1, dim), preparation, pool, page_table, work, None)

    def result(parts: int, columns: int, dtype: jax.typing.DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((parts, tokens * heads, columns), dtype)

    if reads_together(batch, kv_heads, tile_size, t) and scoring.window is None:
        groups, shared = group_by_prefix(batch, page_size, t.keys)
        together = plan_tiles(groups, len(shared) // 2, tile_size)  # A group has two members or more.
        common = Work(*together, 0 * together.row, shared[together.sequence])
        results = [result(1, dim, jnp.float32), result(1, 8, jnp.float32)]
        earlier = _launch(dataclasses.replace(kernel, writes=False), operands._replace(work=common), results)
        own = work._replace(start=shared[work.sequence])
        operands = operands._replace(work=own, earlier=[array[0] for array in earlier])

    if writes:
        operands = operands._replace(pool=[entries := jax.new_ref(pool[0])])
    if t.splits > 1 and not t.clustered:
        out = merge(*_launch(kernel, operands, [result(t.splits, dim, jnp.float32)] * 2))
    else:
        (out,) = _launch(kernel, operands, [result(1, dim, rows.dtype)])
    if writes:
        pages = KVPages(jax.freeze(entries).reshape(pages.entries.shape))
    return out.astype(rows.dtype).reshape(tokens, heads, dim), pages


def _launch(kernel: Kernel, operands: Operands, results: list[jax.ShapeDtypeStruct]) -> list[Array]:
    t = kernel.tiling
    grid = {"tile": len(operands.work.row), "head": kernel.kv_heads, "split": t.splits}
    run = launcher(
        kernel, "paged_attention", grid, t.clustered, t.warpgroups, kernel.shared_memory(), [results]
    )
    return run(operands)[0]
