"""The functions of whole sequences with no cache, which are differentiable at any length."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.checks import check_flag, check_positive
from jaxllm.errors import InputError
from jaxllm.inputs import as_array, check_one_input
from jaxllm.model.devices import out_of_memory
from jaxllm.model.hooks import Hook, HookFunction, with_state
from jaxllm.model.replay import routes_shape
from jaxllm.model.transformer import Model, final_states, head_outputs, on_shards
from jaxllm.scoring.logits import map_logits, over_logits, unembed
from jaxllm.scoring.rows import Finish, Rows, through_layers

__all__ = ["embed", "forward", "hidden", "map_logits", "score", "unembed"]

Stream = Float[Array, "tokens hidden"]


def embed(
    model: Model, tokens: ArrayLike, *, segment_ids: ArrayLike | None = None
) -> Float[Array, "batch length hidden"]:
    """What the first block reads: with the family's scale and learned positions, if it has them."""
    return _embed(model, Rows.checked(model, tokens, segment_ids=segment_ids))


def hidden(
    model: Model,
    tokens: ArrayLike | None,
    lengths: ArrayLike | None = None,
    *,
    embeds: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    remat: bool = True,
    routes: ArrayLike | None = None,
    return_routes: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> Any:
    """The float32 states [batch, length, hidden] after the final norm, and 0 on padding.

    The options are `forward`'s.
    """
    check_one_input(tokens, embeds)
    rows = Rows.checked(model, tokens, lengths, embeds, segment_ids, routes)
    return _run(model, rows, _hidden, remat, return_routes, hook, hook_state)


def forward(
    model: Model,
    tokens: ArrayLike | None,
    *,
    embeds: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    remat: bool = True,
    routes: ArrayLike | None = None,
    return_routes: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> Any:
    """The float32 logits [batch, length, vocab] after every token; with `hook`, they and its last state.

    `embeds` [batch, length, hidden] take the place of `embed(model, tokens)`.
    Each run of equal `segment_ids` [batch, length] is a sequence of its own.
    With `remat`, a gradient keeps only each block's input, and computes the block again.
    In a mixture of experts, each token takes its `routes` [batch, length, layers, top_k], unless they are -1.
    With `return_routes`, those that it took come second in the result.
    """
    check_one_input(tokens, embeds)
    rows = Rows.checked(model, tokens, None, embeds, segment_ids, routes)
    return _run(model, rows, _logits, remat, return_routes, hook, hook_state)


def score(
    model: Model,
    tokens: ArrayLike,
    lengths: ArrayLike | None = None,
    *,
    temperature: ArrayLike = 1.0,
    embeds: ArrayLike | None = None,
    segment_ids: ArrayLike | None = None,
    remat: bool = True,
    routes: ArrayLike | None = None,
    return_routes: bool = False,
    hook: HookFunction | None = None,
    hook_state: Any = None,
) -> Any:
    """The float32 logprob [batch, length - 1] of every token but the first; 0 on padding and where a token
    starts a segment.

    `temperature`, one or one for each row, divides the logits. Only a slice of them exists at a time, under
    a gradient too. With `embeds`, the tokens are only the targets. The other options are `forward`'s.
    """
    if tokens is None:
        raise InputError.of_option("tokens", "are needed with embeds too, since they are what is scored")
    rows = Rows.checked(model, tokens, lengths, embeds, segment_ids, routes)
    temperatures = as_array("temperature", temperature, rows.lengths.shape, "fiu", broadcast=True)
    if isinstance(temperatures, np.ndarray):
        for each in temperatures.min(), temperatures.max():
            check_positive("temperature", each.item())
    arguments = remat, return_routes, hook, hook_state, temperatures.astype(np.float32)
    return _run(model, rows, _logprobs, *arguments)


@out_of_memory("pass fewer rows or shorter ones, and under a gradient keep remat=True")
def _run(
    model: Model,
    rows: Rows,
    finish: Finish,
    remat: bool,
    return_routes: bool,
    hook: HookFunction | None,
    hook_state: Any,
    *per_row: Any,
) -> Any:
    tap = Hook.of(hook, hook_state, model, rows.tokens.shape)
    check_flag("return_routes", return_routes)
    if return_routes:
        routes_shape(model.layers, "return_routes")
    result, tap, taken = through_layers(model, rows, tap, finish, bool(remat), bool(return_routes), *per_row)
    return with_state((result, taken) if return_routes else result, tap)


@jax.jit
def _embed(model: Model, rows: Rows) -> Float[Array, "batch length hidden"]:
    own = PartitionSpec(model.placement.row_axis(len(rows.tokens)))
    return on_shards(lambda model, rows: rows.stream(model), model, (own,), own)(rows)


def _hidden(model: Model, x: Stream, rows: Rows) -> Float32[Array, "batch length hidden"]:
    return _without_padding(final_states(model, x).reshape(*rows.tokens.shape, -1), rows)


def _logits(model: Model, x: Stream, rows: Rows) -> Float32[Array, "batch length vocab"]:
    return head_outputs(model, final_states(model, x)).reshape(*rows.tokens.shape, -1)


def _logprobs(
    model: Model, x: Stream, rows: Rows, temperatures: Float32[Array, " batch"]
) -> Float32[Array, "batch length-1"]:
    (real, positions, _), shape = rows.layout, rows.tokens.shape
    tokens = jnp.where(real, rows.tokens, 0)
    per_token = jnp.roll(tokens, -1, 1).reshape(-1), temperatures.repeat(shape[1])
    logprobs = over_logits(model, final_states(model, x), _logprob, *per_token).reshape(shape)
    scores = _without_padding(jnp.where(positions > 0, jnp.roll(logprobs, 1, 1), 0), rows)[:, 1:]
    # An unknown id makes NaN only from its own block of attention on, and the last is only a target.
    known = ((tokens >= 0) & (tokens < model.config.vocab_size)).all(1)
    return jnp.where((known & (temperatures > 0))[:, None], scores, jnp.nan)


def _logprob(
    logits: Float32[Array, "rows vocab"],
    targets: Int32[Array, " rows"],
    temperatures: Float32[Array, " rows"],
) -> Float32[Array, " rows"]:
    logits /= temperatures[:, None]
    # A comparison, since a gather's gradient is a scatter into one more array of the logits' size.
    chosen = jnp.where(jnp.arange(logits.shape[1]) == targets[:, None], logits, 0).sum(-1)
    return chosen - jax.nn.logsumexp(logits, -1)


def _without_padding(values: Float32[Array, "batch length ..."], rows: Rows) -> Array:
    """A row whose length is impossible is NaN."""
    possible = (rows.lengths >= 0) & (rows.lengths <= values.shape[1])
    real, possible = (jnp.expand_dims(x, range(x.ndim, values.ndim)) for x in (rows.layout.real, possible))
    return jnp.where(possible, jnp.where(real, values, 0), jnp.nan)
