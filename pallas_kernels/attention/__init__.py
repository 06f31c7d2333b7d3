"""Ragged paged attention: decode, prefill and any mix of the two in one call."""

import functools

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from pallas_kernels.attention.batch import FEW_TOKENS, RaggedBatch, locate_rows
from pallas_kernels.attention.masks import for_kernels
from pallas_kernels.attention.pages import GPU_HEAD_SIZES, KVPages, empty_pages, write
from pallas_kernels.attention.preparation import Preparation
from pallas_kernels.attention.scoring import Scoring, Sinks
from pallas_kernels.attention.xla import causal, paged
from pallas_kernels.backend import GPU_BACKENDS, Backend
from pallas_kernels.padding import pad_to

__all__ = [
    "FEW_TOKENS",
    "KVPages",
    "Preparation",
    "RaggedBatch",
    "Scoring",
    "Sinks",
    "append_and_attend",
    "causal_attention",
    "empty_pages",
    "locate_rows",
    "paged_attention",
    "write",
]


def append_and_attend(
    q: Float[Array, "tokens heads dim"],
    k: Float[Array, "tokens kv_heads dim"],
    v: Float[Array, "tokens kv_heads dim"],
    preparation: Preparation,
    pages: KVPages,
    batch: RaggedBatch,
    scoring: Scoring,
    *,
    backend: Backend,
    sinks: Sinks | None = None,
) -> tuple[Float[Array, "tokens heads dim"], KVPages]:
    """`preparation.apply`, `write` and `paged_attention`; on a GPU, in one launch or two."""
    sinks = _checked(sinks, q)
    if backend in GPU_BACKENDS and (in_kernel := for_kernels(scoring)):
        from pallas_kernels.attention.gpu import launch, tiling  # Mosaic GPU is not importable everywhere.

        (tokens, heads, dim), width = q.shape, pages.entries.shape[-1]
        if tiling.suits_kernel(heads, pages, backend):
            full_rope = preparation.cos_sin is None or preparation.cos_sin.shape[1] == dim
            if dim < width or not full_rope or preparation.query_factors is not None:
                (q, k), preparation = preparation.apply(q, k), Preparation()
            # Joined flat, XLA sees that this is the projection's own result.
            rows = jnp.concatenate([pad_to(x, width).reshape(tokens, -1) for x in (q, k, v)], axis=1)
            rows = rows.reshape(tokens, -1, width)
            out, pages = launch.paged_attention(rows, preparation, pages, batch, sinks, in_kernel, backend)
            return out[..., :dim], pages
    q, k = preparation.apply(q, k)
    pages = write(pages, k, v, batch)
    return paged_attention(q, pages, batch, scoring, backend=backend, sinks=sinks), pages


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    batch: RaggedBatch,
    scoring: Scoring,
    *,
    backend: Backend,
    sinks: Sinks | None = None,
) -> Float[Array, "tokens heads dim"]:
    """Each new token attends to its sequence, whose new keys and values must be written already.

    Rows of `q` that belong to no sequence give undefined values.
    """
    sinks = _checked(sinks, q)
    if backend == "tpu" and (in_kernel := for_kernels(scoring)):
        from pallas_kernels.attention.tpu import (
            kernel,  # Other chips need not wait for Pallas to be imported.
        )

        return kernel.paged_attention(q, pages, batch, sinks, in_kernel)
    padded = pad_to(q, pages.head_size)
    if backend in GPU_BACKENDS and (in_kernel := for_kernels(scoring)):
        from pallas_kernels.attention.gpu import launch, tiling  # Mosaic GPU is not importable everywhere.

        if tiling.suits_kernel(q.shape[1], pages, backend):
            out, _ = launch.paged_attention(padded, None, pages, batch, sinks, in_kernel, backend)
            return out[..., : q.shape[-1]]
    return paged.paged_attention(padded, pages, batch, sinks, scoring)[..., : q.shape[-1]]


def causal_attention(
    q: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    scoring: Scoring,
    *,
    backend: Backend,
    sinks: Sinks | None = None,
    positions: Int32[Array, "batch length"] | None = None,
) -> Float[Array, "batch length heads dim"]:
    """Over whole sequences, with no cache. With `positions`, a new sequence starts wherever they are 0."""
    sinks = _checked(sinks, q)
    if positions is not None:
        return causal.attention(q, keys, values, sinks, scoring, positions)
    plain, (rows, length, kv_heads, dim) = functools.partial(causal.attention, scoring=scoring), keys.shape
    suits_kernel = backend in GPU_BACKENDS and q.dtype == jnp.bfloat16 and dim in GPU_HEAD_SIZES
    if not (suits_kernel and rows and length > causal.BLOCK and (in_kernel := for_kernels(scoring))):
        return plain(q, keys, values, sinks)
    from pallas_kernels.attention.gpu import derivatives  # Mosaic GPU is not importable everywhere.

    def through_pages(q: Array, keys: Array, values: Array, sinks: Sinks | None) -> Array:
        size, each = 64, jnp.ones(rows, jnp.int32)
        entries = jnp.pad(jnp.stack([keys, values], 3), [(0, 0), (0, -length % size), *[(0, 0)] * 3])
        pages = KVPages(jnp.moveaxis(entries.reshape(-1, size, kv_heads, 2, dim), 1, 3))
        table = jnp.arange(len(pages.entries), dtype=jnp.int32).reshape(rows, -1)
        batch = RaggedBatch(table, (each.cumsum() - 1) * length, 0 * each, length * each, length)
        flat = q.reshape(rows * length, -1, dim)
        return paged_attention(flat, pages, batch, in_kernel, backend=backend, sinks=sinks).reshape(q.shape)

    return derivatives.differentiable(through_pages, plain, in_kernel, backend)(q, keys, values, sinks)


def _checked(sinks: Sinks | None, q: Float[Array, "... heads dim"]) -> Sinks | None:
    if sinks is None:
        return None
    shape, heads = jnp.shape(sinks), q.shape[-2]
    if shape != (heads,):
        raise ValueError(f"sinks must have one logit for each of {heads} query heads, not the shape {shape}")
    return jnp.asarray(sinks, jnp.float32)
