"""`forward` and `score`: whole sequences with no cache, differentiable at any length."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32, Int, Int32, Shaped

from jaxllm.checks import check_count, check_flag
from jaxllm.inputs import are_routes, padded_prompts, padded_routes
from jaxllm.model.attention import WholeSequences
from jaxllm.model.context import Context
from jaxllm.model.devices import out_of_memory
from jaxllm.model.hooks import Hook, HookFunction, with_state
from jaxllm.model.replay import NOT_ROUTED, Replay, routes_shape
from jaxllm.model.transformer import Model, embed, on_shards, transform, unembed
from pallas_kernels.padding import cdiv

LOGITS_AT_ONCE = 2**26  # Each slice reads the head, and adds to its gradient, once more.


def forward(
    model: Model,
    tokens: ArrayLike,
    *,
    remat: bool = True,
    routes: ArrayLike | None = None,
    return_routes: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> Any:
    """The float32 logits [batch, length, vocab] after every token; with `hook`, they and its last state.

    With `remat`, a gradient keeps only each block's input, and computes the block again.
    In a mixture of experts, each token takes its `routes` [batch, length, layers, top_k], unless they are -1.
    With `return_routes`, those that it took come second in the result.
    """
    return _checked(model, tokens, None, False, remat, routes, return_routes, hook, hook_state)


def score(
    model: Model,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    remat: bool = True,
    routes: ArrayLike | None = None,
    return_routes: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> Any:
    """The float32 logprob [batch, length - 1] of every token but the first, and 0 on padding.

    Only a slice of the logits exists at a time, under a gradient too. The options are `forward`'s.
    """
    return _checked(model, tokens, lengths, True, remat, routes, return_routes, hook, hook_state)


@out_of_memory("pass fewer rows or shorter ones, and under a gradient keep remat=True")
def _checked(
    model: Model,
    tokens: ArrayLike,
    lengths: ArrayLike | None,
    scores: bool,
    remat: bool,
    routes: ArrayLike | None,
    return_routes: bool,
    hook: HookFunction | None,
    hook_state: Any,
) -> Any:
    ids, counts = padded_prompts(tokens, lengths, model.config.vocab_size, None, shortest=0)
    check_count("the length of tokens", ids.shape[1], model.config.max_len)
    tap = Hook.of(hook, hook_state, model, ids.shape)
    check_flag("return_routes", return_routes)
    if routes is not None or return_routes:
        layers, top_k, experts = routes_shape(model.layers, "return_routes" if routes is None else "routes")
        if routes is not None:
            routes = padded_routes(routes, counts, (*ids.shape, layers, top_k), experts)
    result, tap, taken = _run(model, ids, counts, tap, routes, scores, bool(remat), bool(return_routes))
    return with_state((result, taken) if return_routes else result, tap)


@functools.partial(jax.jit, static_argnums=(5, 6, 7))
def _run(
    model: Model,
    tokens: Int32[Array, "batch length"],
    lengths: Int32[Array, " batch"],
    hook: Hook | None,
    routes: Int[Array, "batch length layers top_k"] | None,
    scores: bool,
    remat: bool,
    return_routes: bool,
) -> tuple[Array, Hook | None, Array | None]:
    def run(
        model: Model, tokens: Array, lengths: Array, hook: Hook | None, routes: Array | None
    ) -> tuple[Array, Hook | None, Array | None]:
        batch, length = tokens.shape
        real = jnp.arange(length) < lengths[:, None]
        tokens = jnp.where(real, tokens, 0)
        after_block = hook.at(jnp.where(real, jnp.arange(length), -1)) if hook else None
        positions = jnp.tile(jnp.arange(length, dtype=jnp.int32), batch)
        context = Context(positions, lengths.repeat(length), model.placement, real=real.reshape(-1))
        caches = [spec and WholeSequences(length, model.kernels) for spec in model.cache_specs]
        x, given = embed(model, tokens.reshape(-1), positions), None
        if routes is not None:
            right = are_routes(routes, routes_shape(model.layers, "routes").experts)
            given = lax.collapse(jnp.where(right[..., None], routes.astype(jnp.int32), NOT_ROUTED), 0, 2)
            x = jnp.where((right.all(2) | ~real).all(1).repeat(length)[:, None], x, jnp.nan)
        replay = Replay(given, return_routes)
        hidden = transform(model, x, caches, context, after_block, remat, replay)
        taken = replay.recorded(batch, length)
        if not scores:
            return unembed(model, hidden).reshape(batch, length, -1), hook, taken
        logprobs = _logprobs(model, hidden, jnp.roll(tokens, -1, 1).reshape(-1)).reshape(batch, length)
        # An unknown id makes NaN only from its own block of attention on, and the last is only a target.
        known = ((tokens >= 0) & (tokens < model.config.vocab_size)).all(1)
        fits = known & (lengths >= 0) & (lengths <= length)
        return jnp.where(fits[:, None], jnp.where(real[:, 1:], logprobs[:, :-1], 0), jnp.nan), hook, taken

    rows, whole = PartitionSpec(model.placement.row_axis(len(tokens))), PartitionSpec()
    sharded = on_shards(run, model, (rows, rows, whole, rows), (rows, whole, rows))
    return sharded(tokens, lengths, hook, routes)


def _logprobs(
    model: Model, hidden: Float[Array, "tokens hidden"], targets: Int32[Array, " tokens"]
) -> Float32[Array, " tokens"]:
    def of_slice(hidden: Array, targets: Array) -> Array:
        logits = unembed(model, hidden)
        # A comparison, since a gather's gradient is a scatter into one more array of the logits' size.
        chosen = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(-1)
        return chosen - jax.nn.logsumexp(logits, -1)

    slices = cdiv(len(targets) * model.config.vocab_size, LOGITS_AT_ONCE)
    if slices == 1:
        return of_slice(hidden, targets)
    return in_slices(jax.checkpoint(of_slice, prevent_cse=False), cdiv(len(targets), slices), hidden, targets)


def in_slices(
    function: Callable[..., Array], size: int, *arrays: Shaped[Array, "rows ..."]
) -> Shaped[Array, "rows ..."]:
    """`function(*arrays)`, computed for `size` rows at a time. The last slice is filled with zeros."""

    def sliced(array: Array) -> Array:
        padding = [(0, -len(array) % size)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, padding).reshape(-1, size, *array.shape[1:])

    results = lax.map(lambda slices: function(*slices), [sliced(array) for array in arrays])
    return lax.collapse(results, 0, 2)[: len(arrays[0])]
