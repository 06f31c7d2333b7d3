"""Ragged paged attention: decode, prefill and any mix of the two in one call."""

from jaxtyping import Array, Float

from pallas_kernels.attention import reference
from pallas_kernels.attention.batch import RaggedBatch, locate_rows
from pallas_kernels.attention.pages import KVPages, empty_pages, write
from pallas_kernels.attention.reference import causal_attention
from pallas_kernels.attention.scores import Scoring
from pallas_kernels.backend import Backend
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
    padded = pad_to(q, pages.entries.shape[-1])
    run = reference.paged_attention
    if backend == "hopper":
        from pallas_kernels.attention import hopper, tiling  # Mosaic GPU is not importable everywhere.

        run = hopper.paged_attention if tiling.suits_kernel(q.shape[1], pages) else run
    return run(padded, pages, batch, scoring)[..., : q.shape[-1]]
