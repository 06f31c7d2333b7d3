"""The ragged step, and `prefill` and `decode` on top of it."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxllm.cache.pages import Pages, pages_spec
from jaxllm.cache.rings import PageTables
from jaxllm.cache.rows import Cache
from jaxllm.errors import ContextLengthError
from jaxllm.inputs import as_array, check_one_input, padded_inputs, padded_prompts
from jaxllm.model.context import Context
from jaxllm.model.devices import out_of_memory
from jaxllm.model.hooks import Hook, HookFunction, hook_spec, with_state
from jaxllm.model.replay import Replay
from jaxllm.model.transformer import (
    Caches,
    Model,
    PassHook,
    check_takes_embeds,
    embed,
    on_shards,
    transform,
    unembed,
)
from pallas_kernels.attention import RaggedBatch, locate_rows
from pallas_kernels.backend import TOKEN_MULTIPLE
from pallas_kernels.padding import pad_to, round_up

_RECOMPUTED_AT_ONCE = 512  # Tokens of a row.


def ragged_step(
    model: Model,
    caches: Caches,
    tokens: Int32[Array, " tokens"],
    batch: RaggedBatch,
    rope_lengths: Int32[Array, " sequences"],
    hook: PassHook | None = None,
    before_blocks: Callable[[Array], Array] = lambda embedded: embedded,
    adapters: Bool[Array, "sequences slots"] | None = None,
    replay: Replay | None = None,
) -> Float[Array, "tokens hidden"]:
    """Runs a flat run of tokens and appends them to `caches`, inside `shard_map`.

    `batch` gives only each token's sequence and position: every layer's cache has its own page table.
    `rope_lengths` are those of the sequences' prompts, which some kinds of RoPE need.
    """
    # Padded once here, and not before each of the kernel's calls.
    padded = pad_to(tokens, round_up(len(tokens), TOKEN_MULTIPLE[model.kernels]))
    rows = locate_rows(batch, len(padded))
    chosen = None if adapters is None else adapters[rows.sequence]
    context = Context(
        rows.position, rope_lengths[rows.sequence], model.placement, real=rows.used, adapters=chosen
    )
    x = before_blocks(embed(model, padded, rows.position))
    return transform(model, padded, x, caches, context, hook, replay=replay)[: len(tokens)]


def append_rows(
    model: Model,
    pages: Pages,
    tables: PageTables,
    tokens: Int32[Array, "batch length"],
    cached: Int32[Array, " batch"],
    new: Int32[Array, " batch"],
    rope_lengths: Int32[Array, " batch"],
    all_logits: bool = False,
    shares_pages: bool = False,
    hook: Hook | None = None,
    replay: Replay | None = None,
    embeds: Float[Array, "batch length hidden"] | None = None,
) -> tuple[Float32[Array, "batch *length vocab"], Pages]:
    """The step on right-padded rows, inside `shard_map`. Logits are 0 where there is no token."""
    rows, length = tokens.shape
    starts = jnp.arange(rows, dtype=jnp.int32) * length
    batch = RaggedBatch(tables.whole, starts, cached, new, length, shares_pages)
    real = jnp.arange(length) < new[:, None]
    hooked = hook.at(jnp.where(real, cached[:, None] + jnp.arange(length), -1)) if hook else None
    caches = tables.caches(pages, batch, model.kernels)

    def first_input(embedded: Array) -> Array:
        if embeds is None:
            return embedded
        given = lax.collapse(jnp.where(real[..., None], embeds, 0), 0, 2)
        return pad_to(given.astype(embedded.dtype), *embedded.shape)

    flat = tokens.reshape(-1)
    hidden = ragged_step(model, caches, flat, batch, rope_lengths, hooked, first_input, replay=replay)
    if all_logits:
        logits = unembed(model, hidden).reshape(rows, length, -1)
    else:
        logits, real = unembed(model, hidden[starts + jnp.maximum(new - 1, 0)]), new > 0
    return jnp.where(real[..., None], logits, 0), tuple(cache and cache.pages for cache in caches)


def recompute_rows(
    model: Model,
    pages: Pages,
    tables: PageTables,
    tokens: Int32[Array, "batch length"],
    lengths: Int32[Array, " batch"],
    rope_lengths: Int32[Array, " batch"],
) -> Pages:
    """Fills the pages anew with the first `lengths` tokens of each row in turn, for LongRoPE's other side."""
    size = min(_RECOMPUTED_AT_ONCE, tokens.shape[1])

    def advance(state: tuple[Pages, Array]) -> tuple[Pages, Array]:
        pages, done = state
        rows = jnp.argmax(done < lengths)[None]
        chunk = tokens.at[rows[:, None], done[rows, None] + jnp.arange(size)].get(mode="clip")
        new = jnp.minimum(lengths - done, size)[rows]
        _, pages = append_rows(model, pages, tables.take(rows), chunk, done[rows], new, rope_lengths[rows])
        return pages, done.at[rows].add(new)

    start = pages, jnp.zeros_like(lengths)
    return lax.while_loop(lambda state: (state[1] < lengths).any(), advance, start)[0]


def checked_prompts(
    model: Model,
    tokens: ArrayLike | None,
    lengths: ArrayLike | None,
    embeds: ArrayLike | None,
    shortest: int,
    batch: int | None = None,
) -> tuple[Any, Any, Any]:
    """`padded_inputs`, for prompts that are either tokens or embeds."""
    check_one_input(tokens, embeds)
    check_takes_embeds(model, embeds)
    config = model.config
    return padded_inputs(tokens, lengths, embeds, config.vocab_size, config.hidden_size, shortest, batch)


def prefill(
    model: Model,
    cache: Cache,
    tokens: ArrayLike | None,
    lengths: ArrayLike | None = None,
    *,
    embeds: ArrayLike | None = None,
    all_logits: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> tuple[Any, ...]:
    """Appends the first `lengths` of each row's tokens. Gives the float32 logits [batch, vocab] after the
    last, or with `all_logits` [batch, length, vocab]; the cache; and with `hook`, its last state.

    The cache is donated: use the one that is returned. A row of length 0 is left alone. A row that
    would pass `max_len` is left alone too, and its logits are NaN.
    `embeds` [batch, length, hidden] take the place of `embed(model, tokens)`.
    """
    ids, counts, vectors = checked_prompts(model, tokens, lengths, embeds, 0, cache.lengths.shape[0])
    if isinstance(counts, np.ndarray) and counts.max() > cache.max_len:
        raise ContextLengthError.of_prompt(
            int(counts.argmax()), f"has {counts.max()} tokens, but the cache's max_len is {cache.max_len}"
        )
    return _step(model, cache, ids, counts, all_logits, hook, hook_state, vectors)


def decode(
    model: Model,
    cache: Cache,
    tokens: ArrayLike,
    *,
    active: ArrayLike | None = None,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> tuple[Any, ...]:
    """Appends one token to each active row, and gives what `prefill` gives. The cache is donated."""
    ids = as_array("tokens", tokens, cache.lengths.shape, "iu")
    mask = as_array("active", True if active is None else active, ids.shape, "b", broadcast=True)
    if isinstance(ids, np.ndarray) and isinstance(mask, np.ndarray):
        padded_prompts(ids[:, None], mask.astype(np.int32), model.config.vocab_size, None, shortest=0)
    return _step(model, cache, ids, mask, False, hook, hook_state)


@out_of_memory("pass fewer tokens at a time, or make a smaller cache")
def _step(
    model: Model,
    cache: Cache,
    tokens: Array,
    counts: Array,
    all_logits: bool,
    hook: HookFunction | None,
    hook_state: Any,
    embeds: Float[Array, "batch length hidden"] | None = None,
) -> tuple[Any, ...]:
    on_host = isinstance(tokens, np.ndarray) and not isinstance(cache.lengths, jax.core.Tracer)
    if on_host and not model.mesh.is_multi_process:  # Placed like `sample`'s, or the step compiles twice.
        tokens = jax.device_put(tokens, cache.lengths.sharding)
    tap = Hook.of(hook, hook_state, model, (len(tokens), tokens.size // len(tokens)), cached=True)
    if tap or embeds is not None:
        cache.check_can_steer(model, counts)
    rest = cache.replace(pages=())
    return with_state(*_append(model, cache.pages, rest, tokens, counts, tap, all_logits, embeds))


@functools.partial(jax.jit, static_argnums=6, donate_argnums=1)
def _append(
    model: Model,
    pages: Pages,
    cache: Cache,
    tokens: Array,
    counts: Array,
    hook: Hook | None,
    all_logits: bool,
    embeds: Float[Array, "batch length hidden"] | None = None,
) -> tuple[tuple[Array, Cache], Hook | None]:
    """The pages come apart, and only they are donated: callers keep `cache.lengths` to rewind to."""
    cache.replace(pages=pages).check_made_for(model)

    def run(
        model: Model, pages: Pages, cache: Cache, tokens: Array, new: Array, hook: Hook | None, embeds: Any
    ) -> tuple[Array, Pages, Cache, Hook | None]:
        fits = (new >= 0) & (new <= tokens.shape[1]) & cache.can_append(model, new)
        cached, new, tables = cache.lengths, jnp.where(fits, new, 0), cache.page_tables()
        history, rope_lengths = cache.rope_history, cached + new
        if history and (stretch := model.stretch):
            steered = hook is not None or embeds is not None
            history, stale = history.appended(stretch, tokens, cached, new, steered)
            rope_lengths = history.rope_lengths
            if stretch.recomputes:
                pages = recompute_rows(model, pages, tables, history.tokens, stale, rope_lengths)
        logits, pages = append_rows(
            model, pages, tables, tokens, cached, new, rope_lengths, all_logits, hook=hook, embeds=embeds
        )
        logits = jnp.where(fits.reshape(-1, *[1] * (logits.ndim - 1)), logits, jnp.nan)
        return logits, pages, cache.appended(new).replace(rope_history=history), hook

    axis = model.placement.row_axis(tokens.shape[0])
    pool, rows = pages_spec(model.placement, axis), PartitionSpec(axis)
    state = hook_spec(hook, rows)
    sharded = on_shards(run, model, (pool, rows, rows, rows, state, rows), (rows, pool, rows, state))
    tokens = tokens.reshape(tokens.shape[0], -1).astype(jnp.int32)
    logits, pages, cache, hook = sharded(pages, cache, tokens, counts.astype(jnp.int32), hook, embeds)
    return (logits, cache.replace(pages=pages)), hook
