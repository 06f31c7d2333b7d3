"""One layer's pool of key and value pages, and writing into it."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int8, Int32, Shaped

from pallas_kernels.attention.batch import RaggedBatch, locate_rows
from pallas_kernels.backend import LANES, Backend
from pallas_kernels.padding import pad_to, round_up

GPU_HEAD_SIZES = (64, 128, 256)


class KVPages(NamedTuple):
    """Keys, then values, of each page and head. An int8 pool has a scale for each of them.

    A TPU copies only whole rows of 128 lanes. There a key and its value lie side by side in one plane,
    and a small page's scales lie in a full row, each at its token's position modulo the row's length.
    """

    entries: Shaped[Array, "pages kv_heads planes page_size width"]
    scales: Float32[Array, "pages kv_heads 2 slots"] | None = None

    @property
    def head_size(self) -> int:
        """As stored, with its padding."""
        _, _, planes, _, width = self.entries.shape
        return planes * width // 2


def empty_pages(
    pages: int, kv_heads: int, page_size: int, dim: int, dtype: DTypeLike, backend: Backend
) -> KVPages:
    quantized = dtype == jnp.int8
    if backend != "xla":
        smallest = 32 if quantized else 16  # Copies move multiples of 128 bytes, scales too.
        if page_size < smallest or page_size & (page_size - 1):
            raise ValueError(
                f"the {backend} kernels need a power of two from {smallest} as page_size, not {page_size}"
            )
    planes, slots = 2, page_size
    if backend == "tpu":
        planes, slots = 1, max(page_size, LANES)
        dim = LANES if 2 * dim <= LANES else 2 * round_up(dim, LANES)
    elif backend != "xla":
        dim = next((size for size in GPU_HEAD_SIZES if size >= dim), dim)
    scales = jnp.zeros((pages, kv_heads, 2, slots), jnp.float32) if quantized else None
    return KVPages(jnp.zeros((pages, kv_heads, planes, page_size, dim), dtype), scales)


def write(
    pages: KVPages,
    keys: Float[Array, "tokens kv_heads dim"],
    values: Float[Array, "tokens kv_heads dim"],
    batch: RaggedBatch,
) -> KVPages:
    """Stores the batch's new tokens; in place when `pages` is donated."""
    kv_heads = pages.entries.shape[1]
    page, position = destinations(pages, batch, keys.shape[0])

    def scatter(pool: Array, update: Array) -> Array:
        # Every leading axis gets an index: with a slice among them, XLA would transpose the whole pool.
        _, head, plane = jnp.indices((1, kv_heads, pool.shape[2]), sparse=True)
        slots = pool.at[page[:, None, None], head, plane, (position % pool.shape[3])[:, None, None]]
        update = update.astype(pool.dtype).reshape(len(page), *pool.shape[1:3], *pool.shape[4:])
        return slots.set(update, mode="drop", unique_indices=True, wrap_negative_indices=False)

    entries = pad_to(jnp.stack([keys, values], axis=2), pages.head_size)
    if pages.scales is None:
        return KVPages(scatter(pages.entries, entries))
    entries = entries.astype(jnp.float32)
    # A scale that bfloat16 holds exactly lets a kernel multiply by it two values at a time.
    scales = lax.reduce_precision(jnp.abs(entries).max(-1) / 127, exponent_bits=8, mantissa_bits=7)
    return KVPages(
        scatter(pages.entries, quantize(entries, scales[..., None])), scatter(pages.scales, scales)
    )


def destinations(
    pages: KVPages, batch: RaggedBatch, tokens: int
) -> tuple[Int32[Array, " tokens"], Int32[Array, " tokens"]]:
    """Each row's page, which is beyond the pool if the row is unused, and its position."""
    count, _, _, page_size, _ = pages.entries.shape
    rows = locate_rows(batch, tokens)
    page = batch.page_table[rows.sequence, rows.position // page_size]
    return jnp.where(rows.used, page, count), rows.position


def quantize(entries: Float32[Array, "*shape"], scales: Float32[Array, "*#shape"]) -> Int8[Array, "*shape"]:
    """The nudge sends halves away from zero, however a chip rounds its division."""
    steps = entries * ((1 + 2**-19) / jnp.where(scales > 0, scales, 1))
    return jnp.clip(jnp.round(steps), -127, 127).astype(jnp.int8)
