"""The ragged step, and `forward`, `prefill` and `decode` on top of it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.cache import Cache, Pages, RaggedBatch, pages_spec
from jaxllm.inputs import as_array, check_count, padded_prompts
from jaxllm.model.contexts import Paged, WholeSequences
from jaxllm.model.parameters import Model
from jaxllm.model.transformer import on_shards, transform, unembed
from pallas_kernels.attention import locate_rows
from pallas_kernels.backend import TOKEN_MULTIPLE
from pallas_kernels.padding import pad_to, round_up


def ragged_step(
    model: Model,
    pages: Pages,
    tokens: Int32[Array, " tokens"],
    batch: RaggedBatch,
    horizons: Int32[Array, " sequences"] | None,
) -> tuple[Float[Array, "tokens hidden"], Pages]:
    """Runs a flat run of tokens and appends them to their sequences' pages, inside `shard_map`.

    `horizons` are the lengths that the sequences may reach, which some kinds of RoPE need.
    """
    # Padded once here, and not before each of the kernel's calls.
    padded = pad_to(tokens, round_up(len(tokens), TOKEN_MULTIPLE[model.kernels]))
    rows = locate_rows(batch, len(padded))
    context = Paged(
        rows.position, batch, model.kernels, None if horizons is None else horizons[rows.sequence]
    )
    hidden, pages = transform(model, padded, context, pages)
    return hidden[: len(tokens)], pages


def append_rows(
    model: Model,
    pages: Pages,
    page_table: Int32[Array, "batch pages"],
    tokens: Int32[Array, "batch length"],
    cached: Int32[Array, " batch"],
    new: Int32[Array, " batch"],
    horizons: Int32[Array, " batch"],
    all_logits: bool = False,
    shares_pages: bool = False,
) -> tuple[Float32[Array, "batch *length vocab"], Pages]:
    """The step on right-padded rows, inside `shard_map`. Logits are 0 where there is no token."""
    rows, length = tokens.shape
    starts = jnp.arange(rows, dtype=jnp.int32) * length
    batch = RaggedBatch(page_table, starts, cached, new, length, shares_pages)
    hidden, pages = ragged_step(model, pages, tokens.reshape(-1), batch, horizons)
    if all_logits:
        logits, real = unembed(model, hidden).reshape(rows, length, -1), jnp.arange(length) < new[:, None]
    else:
        logits, real = unembed(model, hidden[starts + jnp.maximum(new - 1, 0)]), new > 0
    return jnp.where(real[..., None], logits, 0), pages


def forward(model: Model, tokens: ArrayLike) -> Float32[Array, "batch length vocab"]:
    """The logits after every token, with no cache. Differentiable."""
    ids, _ = padded_prompts(tokens, None, model.config.vocab_size, None, shortest=1)
    check_count("the length of tokens", ids.shape[1], model.config.max_len)
    return _forward(model, ids)


@jax.jit
def _forward(model: Model, tokens: Int32[Array, "batch length"]) -> Float32[Array, "batch length vocab"]:
    def run(model: Model, tokens: Array) -> Array:
        no_states = [None] * len(model.layers)
        hidden, _ = transform(model, tokens.reshape(-1), WholeSequences(*tokens.shape), no_states)
        return unembed(model, hidden).reshape(*tokens.shape, -1)

    rows = PartitionSpec(model.placement.row_axis(tokens.shape[0]))
    return on_shards(run, model, (rows,), rows)(tokens)


def prefill(
    model: Model,
    cache: Cache,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    all_logits: bool = False,
) -> tuple[Float32[Array, "batch *length vocab"], Cache]:
    """Appends the first `lengths` of each row's tokens, and gives the logits after the last.

    The cache is donated: use the one that is returned. A row of length 0 is left alone. A row that
    would pass `max_len` is left alone too, and its logits are NaN.
    """
    ids, counts = padded_prompts(tokens, lengths, model.config.vocab_size, cache.lengths.shape[0], shortest=0)
    if isinstance(counts, np.ndarray) and counts.max() > cache.max_len:
        raise ValueError(
            f"prompt {counts.argmax()} has {counts.max()} tokens, but the cache's max_len is {cache.max_len}"
        )
    return _append(model, cache.pages, cache.replace(pages=()), ids, counts, all_logits)


def decode(
    model: Model, cache: Cache, tokens: ArrayLike, *, active: ArrayLike | None = None
) -> tuple[Float32[Array, "batch vocab"], Cache]:
    """Appends one token to each active row, and gives the logits after it. The cache is donated."""
    ids = as_array("tokens", tokens, cache.lengths.shape, "iu")
    mask = as_array("active", True if active is None else active, ids.shape, "b", broadcast=True)
    if isinstance(ids, np.ndarray) and isinstance(mask, np.ndarray):
        padded_prompts(ids[:, None], mask.astype(np.int32), model.config.vocab_size, None, shortest=0)
    return _append(model, cache.pages, cache.replace(pages=()), ids, mask, False)


@functools.partial(jax.jit, static_argnums=5, donate_argnums=1)
def _append(
    model: Model, pages: Pages, cache: Cache, tokens: Array, counts: Array, all_logits: bool
) -> tuple[Array, Cache]:
    """The pages come apart, and only they are donated: callers keep `cache.lengths` to rewind to."""
    if cache.placement != model.placement or len(pages) != len(model.layers):
        raise ValueError("the cache was made for another model, mesh or dtype")

    def run(
        model: Model, pages: Pages, cached: Array, tokens: Array, new: Array
    ) -> tuple[Array, Pages, Array]:
        rows, length = tokens.shape
        fits = (new >= 0) & (new <= length) & (cached + new <= cache.max_len)
        new = jnp.where(fits, new, 0)
        page_table = jnp.arange(pages[0].entries.shape[0], dtype=jnp.int32).reshape(rows, -1)
        horizons = jnp.full(rows, cache.max_len, jnp.int32)
        logits, pages = append_rows(model, pages, page_table, tokens, cached, new, horizons, all_logits)
        return jnp.where(fits.reshape(-1, *[1] * (logits.ndim - 1)), logits, jnp.nan), pages, cached + new

    axis = model.placement.row_axis(tokens.shape[0])
    pool, rows = pages_spec(model.placement, axis), PartitionSpec(axis)
    logits, pages, lengths = on_shards(run, model, (pool, rows, rows, rows), (rows, pool, rows))(
        pages,
        cache.lengths,
        tokens.reshape(tokens.shape[0], -1).astype(jnp.int32),
        counts.astype(jnp.int32),
    )
    return logits, cache.replace(pages=pages, lengths=lengths)
