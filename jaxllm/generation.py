"""The pure `generate`: a prefill and a decoding loop that stay on the device."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Float32, Int16, Int32, Key

from jaxllm.cache.pages import PAGE_SIZE, Pages, copy_pages, local_pages
from jaxllm.cache.rings import OneState, PageTables, Ring, choose_rings, pages_kept, slot
from jaxllm.checks import check_count, check_flag
from jaxllm.errors import ContextLengthError
from jaxllm.inputs import check_key, integers
from jaxllm.model.assembly import for_inference, with_rounded_adapters
from jaxllm.model.devices import check_room
from jaxllm.model.hooks import Hook, HookFunction, anywhere, hook_spec, with_state
from jaxllm.model.replay import NOT_ROUTED, Replay, routes_shape
from jaxllm.model.transformer import Model, on_shards
from jaxllm.sampling import PerRow, draw, traced_options
from jaxllm.steps import append_rows, checked_prompts, recompute_rows
from pallas_kernels.padding import cdiv

PAD_ID = 0


class Generation(NamedTuple):
    """A row for each sample, those of one prompt adjacent. Padding is id 0 with logprob 0."""

    tokens: Int32[Array, "rows max_tokens"]
    logprobs: Float32[Array, "rows max_tokens"]
    sampling_logprobs: Float32[Array, "rows max_tokens"]
    lengths: Int32[Array, " rows"]
    stopped: Bool[Array, " rows"]
    failed: Bool[Array, " rows"]
    sequences: Int32[Array, "rows prompt_and_max_tokens"]
    # The experts that each token of `sequences` took, and -1 on padding and for a row's last token.
    routes: Int16[Array, "rows prompt_and_max_tokens layers top_k"] | None = None


Loop = tuple[Int32[Array, ""], Pages, Generation, Hook | None]  # The step, and what it changes.


def generate(
    model: Model,
    tokens: ArrayLike | None,
    lengths: ArrayLike | None,
    key: Key[Array, ""],
    *,
    embeds: ArrayLike | None = None,
    max_tokens: int = 256,
    n: int = 1,
    temperature: PerRow = 1.0,
    top_k: PerRow | None = None,
    top_p: PerRow | None = None,
    min_p: PerRow | None = None,
    stop_token_ids: Sequence[int] | None = None,
    ignore_eos: bool = False,
    kv_dtype: str | None = None,
    return_routes: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> Any:
    """Draws `n` completions of each right-padded prompt. Sampling options are one value or one per prompt.

    A row stops after the checkpoint's EOS or one of `stop_token_ids`. It fails, and keeps the tokens it
    had, when its logits are not finite or it would pass the model's length limit.
    `embeds` [batch, length, hidden] take the place of `embed(model, tokens)`; `sequences` has id 0 for them.
    `return_routes` keeps the experts that each token took, for `score`.
    The result is a `Generation`; with `hook`, that and the hook's last state.
    """
    config = model.config
    check_count("max_tokens", max_tokens, config.max_len)
    check_count("n", n)
    check_key(key)
    check_flag("return_routes", return_routes)
    if return_routes:
        routes_shape(model.layers, "return_routes")
    ids, counts, vectors = checked_prompts(model, tokens, lengths, embeds, shortest=1)
    if not isinstance(counts, jax.Array) and counts.max() + max_tokens > config.max_len:
        raise ContextLengthError.of_prompt(
            int(counts.argmax()),
            f"has {counts.max()} tokens; with max_tokens={max_tokens} "
            f"that is more than the model's limit of {config.max_len}",
        )
    options = traced_options(ids.shape[0], temperature, top_k, top_p, min_p)
    stops = None
    if stop_token_ids is not None and np.shape(stop_token_ids) != (0,):
        stops = integers("stop_token_ids", stop_token_ids, (None,), 0, config.vocab_size - 1)
    eos = () if ignore_eos else config.eos_token_ids
    tap = Hook.of(hook, hook_state, model, ids.shape, (len(ids) * n, 1), cached=True)
    static = eos, max_tokens, n, kv_dtype, bool(return_routes)
    return with_state(*_generate(model, ids, counts, key, options, stops, tap, *static, vectors))


@functools.partial(jax.jit, static_argnums=(7, 8, 9, 10, 11))
def _generate(
    model: Model,
    prompts: Int32[Array, "batch length"],
    lengths: Int32[Array, " batch"],
    key: Key[Array, ""],
    options: tuple[PerRow | None, ...],
    stops: Int32[Array, " stops"] | None,
    hook: Hook | None,
    eos: tuple[int, ...],
    max_tokens: int,
    n: int,
    kv_dtype: str | None,
    return_routes: bool,
    embeds: Float[Array, "batch length hidden"] | None = None,
) -> tuple[Generation, Hook | None]:
    batch = prompts.shape[0]
    per_row = [None if o is None else jnp.broadcast_to(jnp.asarray(o, jnp.float32), batch) for o in options]
    keys = jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(batch * n))
    # No token is -1. It keeps the array from being empty, which crashes XLA's partitioner.
    stop_ids = jnp.concatenate([jnp.array((-1, *eos), jnp.int32), *([] if stops is None else [stops])])
    model, per_row, hook, embeds = lax.stop_gradient(
        (with_rounded_adapters(for_inference(model)), per_row, hook and hook.without_gradient(), embeds)
    )

    def run(
        model: Model,
        prompts: Array,
        lengths: Array,
        keys: Array,
        per_row: list,
        stop_ids: Array,
        hook: Hook | None,
        embeds: Array | None,
    ) -> tuple[Generation, Hook | None]:
        fits = (lengths >= 1) & (lengths <= min(prompts.shape[1], model.config.max_len))
        lengths = jnp.where(fits, lengths, 0)
        prefill = functools.partial(
            _prefill_and_fork, model, prompts, embeds, lengths, max_tokens, n, kv_dtype
        )
        first_hook = hook and dataclasses.replace(hook)
        logits, pages, tables = prefill(lengths, hook, replay := Replay(record=return_routes))
        logits = jnp.where(fits[:, None], logits, jnp.nan).repeat(n, axis=0)
        prompts, lengths, per_row, routes = jax.tree.map(
            lambda x: x.repeat(n, axis=0), (prompts, lengths, per_row, replay.recorded(*prompts.shape))
        )
        again = prefill if hook or embeds is not None else None
        refresh = functools.partial(_refresh, model, tables, prompts, lengths, n, again, first_hook)
        out, hook = _decode_loop(
            model,
            pages,
            tables,
            logits,
            routes,
            refresh,
            lengths,
            keys,
            per_row,
            stop_ids,
            hook,
            max_tokens,
            n,
        )
        return out._replace(sequences=_join(prompts, lengths, out.tokens)), hook

    rows, whole = PartitionSpec(model.placement.row_axis(batch)), PartitionSpec()
    state = hook_spec(hook, rows)
    sharded = on_shards(run, model, (rows, rows, rows, rows, whole, state, rows), (rows, state))
    out, hook = sharded(prompts, lengths, keys, per_row, stop_ids, hook, embeds)
    if model.mesh.is_multi_process:  # So that every host can read all the rows.
        out = model.placement.on_devices(lambda out: out, (whole,), whole)(out)
    return out, hook


def _prefill_and_fork(
    model: Model,
    prompts: Int32[Array, "batch length"],
    embeds: Float[Array, "batch length hidden"] | None,
    lengths: Int32[Array, " batch"],
    max_tokens: int,
    n: int,
    kv_dtype: str | None,
    rope_lengths: Int32[Array, " batch"],
    hook: Hook | None,
    replay: Replay | None = None,
) -> tuple[Float32[Array, "batch vocab"], Pages, PageTables]:
    """Each sample reads its prompt's full pages, and continues in its own from a copy of the last.

    In a sliding layer the prompt's pages are a ring, and each sample's are another. A prompt's recurrent
    state is in a slot that one of the samples then takes.
    """
    batch, length = prompts.shape
    shared, own = cdiv(length, PAGE_SIZE), cdiv(max_tokens, PAGE_SIZE) + 1
    rings = choose_rings(model, max(shared, own) * PAGE_SIZE, slack=0)

    def prompt_pages(ring: Ring | None) -> int:
        return 0 if ring == OneState() else batch * pages_kept(ring, shared)

    counts = tuple(prompt_pages(ring) + batch * n * pages_kept(ring, own) for ring in rings)
    pages = local_pages(model, counts, PAGE_SIZE, kv_dtype)
    check_room(model.mesh, (model, pages), "pass fewer prompts, lower n or max_tokens, or set kv_dtype")
    prompt_tables = PageTables.consecutive(rings, batch, shared)
    cached = jnp.zeros_like(lengths)
    logits, pages = append_rows(
        model,
        pages,
        prompt_tables,
        prompts,
        cached,
        lengths,
        rope_lengths,
        hook=hook,
        replay=replay,
        embeds=embeds,
    )
    if hook:
        hook.repeat_rows(n)

    sample, column = (
        jnp.arange(batch * n, dtype=jnp.int32)[:, None],
        jnp.arange(shared + own, dtype=jnp.int32),
    )
    full = lengths.repeat(n)[:, None] // PAGE_SIZE

    def shared_page(ring: Ring | None, column: Array) -> Array:
        return prompt_tables.tables[ring][:, :1].repeat(n, axis=0) + slot(ring, column, shared)

    def first_own(ring: Ring | None) -> Array:
        return prompt_pages(ring) + pages_kept(ring, own) * sample

    def table(ring: Ring | None) -> Array:
        own_page = first_own(ring) + slot(ring, jnp.minimum(column - full, own - 1), own)
        return jnp.where(column < full, shared_page(ring, column), own_page)

    pages = tuple(
        copy_pages(pool, shared_page(ring, full)[:, 0], first_own(ring)[:, 0])
        for pool, ring in zip(pages, rings, strict=True)
    )
    return logits, pages, PageTables.of(rings, table)


def _decode_loop(
    model: Model,
    pages: Pages,
    tables: PageTables,
    logits: Float32[Array, "rows vocab"],
    prompt_routes: Int16[Array, "rows length layers top_k"] | None,
    refresh: Callable[[Pages, Generation, Array], Pages],
    prompt_lengths: Int32[Array, " rows"],
    keys: Key[Array, " rows"],
    options: list,
    stop_ids: Int32[Array, " stops"],
    hook: Hook | None,
    max_tokens: int,
    n: int,
) -> tuple[Generation, Hook | None]:
    def record(step: Array, logits: Array, out: Generation) -> Generation:
        step_keys = jax.vmap(jax.random.fold_in, (0, None))(keys, step)
        token, logprob, sampling_logprob = draw(logits, step_keys, *options)
        running = ~(out.stopped | out.failed)
        failed = running & (jnp.isnan(logprob) | (prompt_lengths + step >= model.config.max_len))
        keep = running & ~failed
        return out._replace(
            tokens=out.tokens.at[:, step].set(jnp.where(keep, token, PAD_ID)),
            logprobs=out.logprobs.at[:, step].set(jnp.where(keep, logprob, 0)),
            sampling_logprobs=out.sampling_logprobs.at[:, step].set(jnp.where(keep, sampling_logprob, 0)),
            lengths=out.lengths + keep,
            stopped=out.stopped | keep & (token[:, None] == stop_ids).any(1),
            failed=out.failed | failed,
        )

    def unfinished(state: Loop) -> Array:
        step, _, out, hook = state
        return (step < max_tokens) & anywhere(~(out.stopped | out.failed).all(), hook)

    def advance(state: Loop) -> Loop:
        step, pages, out, hook = state
        last = lax.dynamic_slice_in_dim(out.tokens, step - 1, 1, axis=1)
        new = (~(out.stopped | out.failed)).astype(jnp.int32)
        cached, pages = prompt_lengths + step - 1, refresh(pages, out, step)
        replay = Replay(record=out.routes is not None)
        logits, pages = append_rows(
            model,
            pages,
            tables,
            last,
            cached,
            new,
            prompt_lengths,
            shares_pages=n > 1,
            hook=hook,
            replay=replay,
        )
        if out.routes is not None:
            rows = jnp.arange(len(keys))
            out = out._replace(routes=out.routes.at[rows, cached].set(replay.recorded(len(keys))))
        return step + 1, pages, record(step, logits, out), hook

    ids, floats = (jnp.zeros((len(keys), max_tokens), dtype) for dtype in (jnp.int32, jnp.float32))
    no = jnp.zeros(len(keys), bool)
    empty = Generation(ids, floats, floats, jnp.zeros(len(keys), jnp.int32), no, no, ids)
    if prompt_routes is not None:
        room = (0, 0), (0, max_tokens), (0, 0), (0, 0)
        empty = empty._replace(routes=jnp.pad(prompt_routes, room, constant_values=NOT_ROUTED))
    return lax.while_loop(
        unfinished, advance, (jnp.int32(1), pages, record(jnp.int32(0), logits, empty), hook)
    )[2:]


def _refresh(
    model: Model,
    tables: PageTables,
    prompts: Int32[Array, "rows length"],
    prompt_lengths: Int32[Array, " rows"],
    n: int,
    prefill: Callable[[Array, Hook | None], tuple[Array, Pages, PageTables]] | None,
    first_hook: Hook | None,
    pages: Pages,
    out: Generation,
    step: Int32[Array, ""],
) -> Pages:
    """The pages for a step, computed again for the rows that it takes past LongRoPE's trained length.

    With a hook or embeds the tokens are not enough for that, so it starts again from `prefill`.
    """
    stretch, lengths = model.stretch, prompt_lengths + step
    if not (
        stretch and stretch.recomputes and prompts.shape[1] + out.tokens.shape[1] - 1 > stretch.trained_len
    ):
        return pages
    stale = ~(out.stopped | out.failed) & (lengths == stretch.trained_len + 1)
    if prefill is None:
        sequences = _join(prompts, prompt_lengths, out.tokens)
        return recompute_rows(model, pages, tables, sequences, stale * (lengths - 1), lengths)

    def decode_again(index: Array, state: tuple[Pages, Hook | None]) -> tuple[Pages, Hook | None]:
        (pages, hook), token = state, lax.dynamic_slice_in_dim(out.tokens, index, 1, axis=1)
        new = (index < out.lengths - out.stopped).astype(jnp.int32)
        return append_rows(model, pages, tables, token, prompt_lengths + index, new, lengths, hook=hook)[
            1
        ], hook

    def repeat_every_call(*_: Any) -> Pages:
        """A hook may go by its input's shape or its state, so it gets the same calls from the same start."""
        hook = first_hook and dataclasses.replace(first_hook)
        pages = prefill(lengths[::n], hook)[1]
        return lax.fori_loop(0, step - 1, decode_again, (pages, hook))[0]

    # A loop of one turn or none, since a `cond` would copy the pages at every step.
    return lax.fori_loop(0, anywhere(stale.any(), first_hook).astype(jnp.int32), repeat_every_call, pages)


def _join(
    prompts: Int32[Array, "rows length"],
    lengths: Int32[Array, " rows"],
    completions: Int32[Array, "rows new"],
) -> Int32[Array, "rows length+new"]:
    prompts = jnp.where(jnp.arange(prompts.shape[1]) < lengths[:, None], prompts, PAD_ID)
    padded = jnp.pad(prompts, ((0, 0), (0, completions.shape[1])), constant_values=PAD_ID)
    return jax.vmap(lambda row, new, at: lax.dynamic_update_slice(row, new, (at,)))(
        padded, completions, lengths
    )
