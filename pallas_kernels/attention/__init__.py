"""Ragged paged attention: decode, prefill and any mix of the two in one call."""

from jaxtyping import Array, Float

from pallas_kernels.attention import reference
from pallas_kernels.attention.batch import RaggedBatch, locate_rows
from pallas_kernels.attention.pages import KVPages, empty_pages, write
from pallas_kernels.attention.reference import causal_attention
from pallas_kernels.attention.scores import Scoring
from pallas_kernels.backend import GPU_BACKENDS, Backend
from pallas_kernels.padding import pad_to

__all__ = [
    "KVPages",
    "RaggedBatch",
    "Scoring",
    "causal_attention",
    "empty_pages",
    "locate_rows",
    "paged_attention",
    "write",
]


def paged_attention(
    q: Float[Array, "tokens heads dim"],
    pages: KVPages,
    batch: RaggedBatch,
    scoring: Scoring,
    *,
    backend: Backend,
) -> Float[Array, "tokens heads dim"]:
    """Each new token attends to its sequence, whose new keys and values must be written already.

    Rows of `q` that belong to no sequence give undefined values.
    """
    if backend == "tpu":
        from pallas_kernels.attention import tpu  # Other chips need not wait for Pallas to be imported.

        return tpu.paged_attention(q, pages, batch, scoring)
    padded = pad_to(q, pages.entries.shape[-1])
    if backend in GPU_BACKENDS:
        from pallas_kernels.attention import gpu, tiling  # Mosaic GPU is not importable everywhere.

        if tiling.suits_kernel(q.shape[1], pages, backend):
            return gpu.paged_attention(padded, pages, batch, scoring, backend)[..., : q.shape[-1]]
    return reference.paged_attention(padded, pages, batch, scoring)[..., : q.shape[-1]]
