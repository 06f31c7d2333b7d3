"""From hidden states to logits: all at once, or a slice at a time for a function that makes them small."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Float32

from jaxllm.checks import must_be
from jaxllm.errors import InputError
from jaxllm.inputs import as_array
from jaxllm.model.devices import out_of_memory
from jaxllm.model.fingerprint import Fingerprinted, fingerprint
from jaxllm.model.transformer import Model, check_whole, head_logits, head_outputs, on_shards
from pallas_kernels.padding import cdiv

LOGITS_AT_ONCE = 2**26  # Each slice reads the head, and adds to its gradient, once more.

ByRow = Any  # A tree of arrays of [rows, ...].


@out_of_memory("pass fewer rows, or use map_logits, which never holds all the logits")
def unembed(model: Model, hidden: ArrayLike) -> Float32[Array, "*rows vocab"]:
    """The logits of hidden states [..., hidden] that have been through the final norm."""
    check_whole(model)
    leading = (None,) * (max(jnp.ndim(jnp.asarray(hidden)), 1) - 1)
    return _unembed(model, as_array("hidden", hidden, (*leading, model.config.hidden_size), "f"))


@jax.jit
def _unembed(model: Model, hidden: Float[Array, "*rows hidden"]) -> Float32[Array, "*rows vocab"]:
    def run(model: Model, hidden: Array) -> Array:
        return head_outputs(model, hidden.reshape(-1, hidden.shape[-1])).reshape(*hidden.shape[:-1], -1)

    rows = PartitionSpec(model.placement.row_axis(len(hidden))) if hidden.ndim > 1 else PartitionSpec()
    return on_shards(run, model, (rows,), rows)(hidden)


@out_of_memory("pass fewer rows, or make the function's results smaller")
def map_logits(model: Model, hidden: ArrayLike, function: Callable[..., Any], *per_token: Any) -> Any:
    """`function(logits [rows, vocab], *slices)` for some tokens at a time, as a tree of [batch, length, ...].

    `per_token` are trees of arrays [batch, length, ...], of which it gets those tokens' rows. It must work
    row by row. Only a slice of the logits exists at a time, under a gradient too.
    """
    check_whole(model)
    states = as_array("hidden", hidden, (None, None, model.config.hidden_size), "f")
    if not callable(function):
        raise must_be("function", "a function of (logits, *slices)", function)
    for path, array in jax.tree.leaves_with_path(per_token):
        if jnp.shape(array)[:2] != states.shape[:2]:
            raise InputError(
                f"per_token{jax.tree_util.keystr(path)} must be an array whose shape starts with "
                f"{list(states.shape[:2])}, like hidden's, not {list(jnp.shape(array))}",
                "per_token",
            )
    rows = 3  # Any number will do to see what the function computes now.
    slices = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct((rows, *a.shape[2:]), jax.typeof(a).dtype), per_token
    )
    key = fingerprint(function, jax.ShapeDtypeStruct((rows, model.config.vocab_size), jnp.float32), *slices)
    return _map_logits(model, states, Fingerprinted(function, key), per_token)


@functools.partial(jax.jit, static_argnums=2)
def _map_logits(
    model: Model, hidden: Float[Array, "batch length hidden"], function: Callable, per_token: tuple
) -> Any:
    def run(model: Model, hidden: Array, per_token: tuple) -> Any:
        flat, slices = jax.tree.map(lambda array: lax.collapse(array, 0, 2), (hidden, per_token))
        results = over_logits(model, flat, function, *slices)
        return jax.tree.map(lambda array: array.reshape(*hidden.shape[:2], *array.shape[1:]), results)

    rows = PartitionSpec(model.placement.row_axis(len(hidden)))
    return on_shards(run, model, (rows, rows), rows)(hidden, per_token)


def over_logits(
    model: Model, hidden: Float[Array, "rows hidden"], function: Callable[..., ByRow], *per_row: ByRow
) -> ByRow:
    """`map_logits` on a flat run of tokens, inside `shard_map`."""

    def of_slice(hidden: Array, *own: ByRow) -> ByRow:
        results = function(head_logits(model, hidden), *own)
        for result in jax.tree.leaves(results):
            if jnp.shape(result)[:1] != hidden.shape[:1]:
                raise ValueError(
                    f"function must return a row for each row of logits, but gave {list(jnp.shape(result))} "
                    f"for {len(hidden)}; sum over tokens outside it"
                )
        return results

    slices = cdiv(len(hidden) * model.config.vocab_size, LOGITS_AT_ONCE)
    if slices == 1:
        return of_slice(hidden, *per_row)
    return in_slices(jax.checkpoint(of_slice, prevent_cse=False), cdiv(len(hidden), slices), hidden, *per_row)


def in_slices(function: Callable[..., ByRow], size: int, *arguments: ByRow) -> ByRow:
    """`function(*arguments)`, computed for `size` rows at a time."""
    rows = len(jax.tree.leaves(arguments)[0])

    def sliced(array: Array) -> Array:
        # The last row fills the last slice: of zeros, `function` might have a gradient of NaN.
        filling = array[-1:].repeat(-rows % size, 0)
        return jnp.concatenate([array, filling]).reshape(-1, size, *array.shape[1:])

    results = lax.map(lambda slices: function(*slices), jax.tree.map(sliced, arguments))
    return jax.tree.map(lambda array: lax.collapse(array, 0, 2)[:rows], results)
