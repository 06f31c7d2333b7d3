"""Ragged paged attention in Pallas Mosaic GPU: the launches that a batch needs.

A few new tokens a sequence are stored by the blocks that attend to them, and more by a launch before.
Decoding sequences with pages in common first read those together, as the rows of one tile, and then
each goes on with its own (cascade attention). When several blocks split a tile's keys, they merge their
results within a cluster if they can; otherwise XLA does.
"""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels.attention.batch import RaggedBatch, Tiles, most_tiles, plan_tiles
from pallas_kernels.attention.gpu.block import Kernel, Operands, Work
from pallas_kernels.attention.gpu.cascade import group_by_prefix
from pallas_kernels.attention.gpu.kernel import attend
from pallas_kernels.attention.gpu.registers import row_numbers, warp_rows
from pallas_kernels.attention.gpu.softmax import PartialAttention, merge
from pallas_kernels.attention.gpu.tiling import cascade_tiling, choose_tiling, use_cascade
from pallas_kernels.attention.gpu.tokens import Tokens
from pallas_kernels.attention.pages import KVPages, destinations
from pallas_kernels.attention.preparation import Preparation
from pallas_kernels.attention.scoring import Scoring, Sinks
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import Ref, launcher
from pallas_kernels.padding import cdiv

STORED_AT_ONCE = 16  # Tokens, by a block of the launch that only stores.


@functools.partial(jax.jit, static_argnames=("scoring", "backend"))
def paged_attention(
    rows: BFloat16[Array, "tokens rows dim"],
    preparation: Preparation | None,
    pages: KVPages,
    batch: RaggedBatch,
    sinks: Sinks | None,
    scoring: Scoring,
    backend: Backend,
) -> tuple[BFloat16[Array, "tokens heads dim"], KVPages]:
    """`rows` are queries. With `preparation` they are raw queries, keys and values, and pages are written."""
    tokens, _, dim = rows.shape
    count, kv_heads, _, page_size, _ = pages.entries.shape
    writes, quantized = preparation is not None, pages.scales is not None
    heads = rows.shape[1] - 2 * kv_heads * writes
    t = choose_tiling(tokens, heads, pages, batch, backend)
    kernel = Kernel(heads, kv_heads, dim, page_size, quantized, scoring, backend, t, writes and t.short)

    new = Tokens(rows, preparation or Preparation(), _places(pages, batch, tokens) if writes else None)
    pool = [array.reshape(-1, *array.shape[3:]) for array in jax.tree.leaves(pages)]
    if writes:
        pool = [jax.new_ref(array) for array in pool]
    if writes and not t.short:
        _store(new, pool, kv_heads)

    if t.short:
        tiles = Tiles(jnp.arange(len(batch.new)), batch.starts, batch.cached, batch.new)
    else:
        tiles = _last_first(plan_tiles(batch, most_tiles(batch, tokens, t.tokens), t.tokens))
    start = jnp.broadcast_to(scoring.first_key(tiles.position), tiles.position.shape)
    work = Work(*tiles, start, tiles.position + tiles.queries)
    # Clipping also makes a new array: XLA passes a slice in place, at an alignment that Mosaic refuses.
    table = jnp.clip(batch.page_table, 0, count - 1)
    operands = Operands(new, pool, table, work, None, None if sinks is None else sinks[:, None])

    def result(parts: int, columns: int, dtype: jax.typing.DTypeLike) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((parts, tokens * heads, columns), dtype)

    # The shared pass does not know its queries' positions, so each must see every shared key.
    if use_cascade(batch, kv_heads, kernel.group, t) and scoring.window is None and scoring.mask is None:
        first = dataclasses.replace(kernel, tiling=cascade_tiling(kernel.group, dim, backend), writes=False)
        groups, shared = group_by_prefix(batch, page_size, t.keys)
        together = plan_tiles(
            groups, len(shared) // 2, first.tiling.tokens
        )  # A group has two members or more.
        common = Work(*together, 0 * together.row, shared[together.sequence])
        results = [result(1, dim, jnp.float32), result(1, 8, jnp.float32)]
        prefix = _launch(
            first, operands._replace(work=common, sinks=None), results
        )  # The second counts them.
        operands = operands._replace(work=work._replace(start=shared), prefix=[array[0] for array in prefix])

    if t.splits > 1 and not t.clustered:
        parts = _launch(kernel, operands, [result(t.splits, dim, jnp.float32)] * 2)
        out = merge(list(map(PartialAttention, *parts))).mean
    else:
        (out,) = _launch(kernel, operands, [result(1, dim, rows.dtype)])
    if writes:
        pages = jax.tree.map(lambda old, ref: jax.freeze(ref).reshape(old.shape), pages, KVPages(*pool))
    return out.astype(rows.dtype).reshape(tokens, heads, dim), pages


def _places(pages: KVPages, batch: RaggedBatch, tokens: int) -> Int32[Array, "tokens 1"]:
    count, kv_heads, _, page_size, _ = pages.entries.shape
    page, position = destinations(pages, batch, tokens)
    return jnp.where(page < count, page * kv_heads * 2 * page_size + position % page_size, -1)[:, None]


def _last_first(tiles: Tiles) -> Tiles:
    """The last tiles of a prompt see the most keys, so they start first. Spare tiles stay at the end."""
    count = len(tiles.row)
    order = ((tiles.queries > 0).sum() - 1 - jnp.arange(count)) % count
    return Tiles(*(field[order] for field in tiles))


def _store(new: Tokens, pool: list[Ref], kv_heads: int) -> None:
    """Warp roles: a block has one warpgroup, whose warps each prepare and store a token's head at a time."""
    tokens, _, dim = new.heads.shape

    def store(new: Tokens, pool: list[Ref]) -> None:
        token = lax.axis_index("tile") * STORED_AT_ONCE + row_numbers(STORED_AT_ONCE, warp_rows(dim))
        token, head = jnp.minimum(token, tokens - 1), lax.axis_index("head")
        new.store(pool, new.keys_and_values(token, head, kv_heads, len(pool) > 1), token, head)

    grid = {"tile": cdiv(tokens, STORED_AT_ONCE), "head": kv_heads}
    launcher(store, "store_tokens", grid, False, 1, {}, [])(new, pool)


def _launch(kernel: Kernel, operands: Operands, results: list[jax.ShapeDtypeStruct]) -> list[Array]:
    t, work = kernel.tiling, jnp.stack(operands.work, axis=1)
    grid = {"tile": len(work), "head": kernel.kv_heads, "split": t.splits}
    body, shared = functools.partial(attend, kernel), kernel.shared_memory()
    run = launcher(body, "paged_attention", grid, t.clustered, t.warpgroups, shared, [results])
    return run(operands._replace(work=work))[0]
