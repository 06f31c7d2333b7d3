"""Ragged paged attention in plain XLA."""

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.attention.batch import RaggedBatch, Tiles, most_tiles, plan_tiles
from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.scoring import MASKED, Scoring, Sinks
from pallas_kernels.backend import precision_for
from pallas_kernels.padding import cdiv, round_up

TILE_QUERIES = 64
BLOCK_KEYS = 128
QUERIES_AT_ONCE = 256


def contract(subscripts: str, a: Array, b: Array) -> Array:
    return jnp.einsum(subscripts, a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)


def before_any_key(zeros: Array, sinks: Array | None) -> tuple[Array, Array]:
    """An online softmax's maximum and sum. A sink is its first logit, whose weight is then 1."""
    return (zeros + MASKED, zeros) if sinks is None else (zeros + sinks, zeros + 1)


def _read(
    pages: KVPages, ids: Int32[Array, " ids"], columns: Int32[Array, " ids"], half: int
) -> Float[Array, "kv_heads keys dim"]:
    """The keys or values of the pages in these `columns` of a table, in the order of the products."""
    (_, kv_heads, planes, page_size, _), dim = pages.entries.shape, pages.head_size
    index = ids, jnp.arange(kv_heads)[:, None]
    entries = pages.entries.at[*index, half % planes].get(mode="clip")
    if planes == 1:  # A TPU's layout, as are scales with more slots than a page has tokens.
        entries = entries[..., half * dim : (half + 1) * dim]
    if pages.scales is not None:
        scales = pages.scales.at[*index, half].get(mode="clip")
        if (slots := scales.shape[-1]) > page_size:
            positions = columns[:, None] * page_size + jnp.arange(page_size)
            scales = jnp.take_along_axis(scales, positions[None] % slots, axis=-1)
        entries = entries * scales[..., None]
    return entries.reshape(kv_heads, -1, dim)


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    batch: RaggedBatch,
    sinks: Sinks | None,
    scoring: Scoring,
) -> Float[Array, "tokens heads dim"]:
    """An online softmax over blocks of pages, so that the work follows the context's length."""
    tokens, heads, dim = q.shape
    _, kv_heads, _, page_size, _ = pages.entries.shape
    tile_size = min(TILE_QUERIES, batch.max_new, tokens)
    block_pages = min(cdiv(BLOCK_KEYS, page_size), batch.page_table.shape[1])
    block_keys = block_pages * page_size
    sinks = None if sinks is None else sinks.reshape(kv_heads, 1, -1, 1)

    def attend_tile(tile: Tiles) -> Array:
        offsets = jnp.arange(tile_size)
        queries = q.at[tile.row + offsets].get(mode="clip").reshape(tile_size, kv_heads, -1, dim)
        end = tile.position + tile.queries

        def visit(block: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
            out, row_max, row_sum = state
            columns = block * block_pages + jnp.arange(block_pages)
            ids = batch.page_table.at[tile.sequence, columns].get(mode="clip")
            keys, values = (_read(pages, ids, columns, half).astype(q.dtype) for half in range(2))
            positions = block * block_keys + jnp.arange(block_keys)
            # A weight of zero does not hide a NaN left in an unused slot.
            values = jnp.where((positions < end)[:, None], values, 0)
            visible = scoring.sees((tile.position + offsets)[:, None, None], positions)
            logits = jnp.where(visible, scoring.logits(contract("qhgd,hkd->hqgk", queries, keys)), MASKED)
            new_max = jnp.maximum(row_max, logits.max(-1, keepdims=True))
            weights, decay = jnp.exp(logits - new_max), jnp.exp(row_max - new_max)
            out = out * decay + contract("hqgk,hkd->hqgd", weights.astype(q.dtype), values)
            return out, new_max, row_sum * decay + weights.sum(-1, keepdims=True)

        shape = (kv_heads, tile_size, heads // kv_heads)
        zeros = jnp.zeros((*shape, 1), jnp.float32)
        start = jnp.zeros((*shape, dim), jnp.float32), *before_any_key(zeros, sinks)
        first, last = scoring.first_key(tile.position) // block_keys, cdiv(end, block_keys)
        out, _, row_sum = lax.fori_loop(first, last, visit, start)
        return (out / row_sum).astype(q.dtype).swapaxes(0, 1).reshape(tile_size, heads, dim)

    def attend_tiles(out: Array, tiles: Tiles) -> tuple[Array, None]:
        offsets = jnp.arange(tile_size)
        rows = jnp.where(offsets < tiles.queries[:, None], tiles.row[:, None] + offsets, tokens)
        return out.at[rows].set(jax.vmap(attend_tile)(tiles), mode="drop"), None

    count = most_tiles(batch, tokens, tile_size)
    at_once = min(count, QUERIES_AT_ONCE // max(tile_size, 8))
    tiles = plan_tiles(batch, round_up(count, at_once), tile_size)
    # Written over a copy of q, since XLA would allocate zeros for all the layers before it ran the first.
    return lax.scan(attend_tiles, q, jax.tree.map(lambda field: field.reshape(-1, at_once), tiles))[0]
