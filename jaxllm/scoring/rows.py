"""Right-padded rows of whole sequences, several to a row if they are packed, and the pass over them."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, Int32

from jaxllm.checks import check_count
from jaxllm.errors import InputError
from jaxllm.inputs import are_routes, as_array, padded_inputs, padded_routes
from jaxllm.model.attention import WholeSequences
from jaxllm.model.context import Context
from jaxllm.model.fsdp import gathered
from jaxllm.model.hooks import Hook, hook_spec
from jaxllm.model.replay import NOT_ROUTED, Replay, routes_shape
from jaxllm.model.transformer import Model, check_takes_embeds, embed, on_shards, transform, without_caches


class Layout(NamedTuple):
    """Where each token is in its sequence."""

    real: Bool[Array, "batch length"]  # It is not padding.
    positions: Int32[Array, "batch length"]
    sequence_lengths: Int32[Array, "batch length"]


class Rows(NamedTuple):
    tokens: Int32[Array, "batch length"]
    lengths: Int32[Array, " batch"]
    embeds: Float[Array, "batch length hidden"] | None = (
        None  # The first block reads these, if there are any.
    )
    segment_ids: Int[Array, "batch length"] | None = None
    routes: Int[Array, "batch length layers top_k"] | None = None

    @staticmethod
    def checked(
        model: Model,
        tokens: ArrayLike | None,
        lengths: ArrayLike | None = None,
        embeds: ArrayLike | None = None,
        segment_ids: ArrayLike | None = None,
        routes: ArrayLike | None = None,
    ) -> "Rows":
        check_takes_embeds(model, embeds)
        config = model.config
        rows = Rows(
            *padded_inputs(tokens, lengths, embeds, config.vocab_size, config.hidden_size, shortest=0)
        )
        shape = rows.tokens.shape
        if segment_ids is None:
            check_count("the length of tokens", shape[1], config.max_len)
        else:
            rows = rows._replace(segment_ids=as_array("segment_ids", segment_ids, shape, "iu"))
            rows._check_segments(config.max_len)
        if routes is None:
            return rows
        layers, top_k, experts = routes_shape(model.layers, "routes")
        return rows._replace(routes=padded_routes(routes, rows.lengths, (*shape, layers, top_k), experts))

    def _check_segments(self, max_len: int) -> None:
        if not (isinstance(self.segment_ids, np.ndarray) and isinstance(self.lengths, np.ndarray)):
            return
        for row, (ids, length) in enumerate(zip(self.segment_ids, self.lengths, strict=True)):
            bounds = np.flatnonzero(np.r_[True, np.diff(ids[:length]) != 0, True])
            if (longest := np.diff(bounds).max()) > max_len:
                raise InputError(
                    f"row {row} has a segment of {longest} tokens, more than the model's limit of {max_len}",
                    "segment_ids",
                )

    @property
    def layout(self) -> Layout:
        """A sequence is a run of equal `segment_ids`. In packed rows, padding is a sequence of its own."""
        width, lengths = self.tokens.shape[1], self.lengths[:, None]
        columns = jnp.broadcast_to(jnp.arange(width, dtype=jnp.int32), self.tokens.shape)
        real = columns < lengths
        if self.segment_ids is None:
            return Layout(real, columns, jnp.broadcast_to(lengths, columns.shape))
        first = (self.segment_ids != jnp.roll(self.segment_ids, 1, 1)) | (columns == 0) | ~real
        starts = lax.cummax(jnp.where(first, columns, 0), 1)
        ends = lax.cummin(jnp.where(jnp.roll(first, -1, 1), columns + 1, width), 1, reverse=True)
        return Layout(real, columns - starts, ends - starts)

    def stream(self, model: Model) -> Float[Array, "batch length hidden"]:
        """What the first block reads, inside `shard_map`. A row with a fault that no check saw is NaN."""
        real, positions, _ = self.layout
        if self.embeds is None:
            x = embed(model, jnp.where(real, self.tokens, 0).reshape(-1), positions.reshape(-1))
        else:
            x = jnp.where(real[..., None], self.embeds, 0).astype(model.placement.stream_dtype)
        right = (positions < model.config.max_len) | ~real
        return jnp.where(right.all(1)[:, None, None], x.reshape(*real.shape, -1), jnp.nan)


# From a model without its layers, the stream after them, the rows and any `per_row` arguments.
Finish = Callable[..., Array]


@functools.partial(jax.jit, static_argnums=(3, 4, 5))
def through_layers(
    model: Model,
    rows: Rows,
    hook: Hook | None,
    finish: Finish,
    remat: bool,
    return_routes: bool,
    *per_row: Any,
) -> tuple[Array, Hook | None, Array | None]:
    """The result of `finish`, the hook with its last state, and the routes that were taken."""
    experts = None if rows.routes is None else routes_shape(model.layers, "routes").experts

    def run(model: Model, rows: Rows, hook: Hook | None, *per_row: Any) -> tuple[Array, Hook | None, Any]:
        ends, (real, positions, lengths) = gathered(model.replace(layers=())), rows.layout
        hooked = hook.at(jnp.where(real, positions, -1)) if hook else None
        context = Context(positions.reshape(-1), lengths.reshape(-1), model.placement, real=real.reshape(-1))
        whole = WholeSequences(real.shape[1], model.kernels, None if rows.segment_ids is None else positions)
        x, given = rows.stream(ends), None
        if rows.routes is not None and experts:
            right = are_routes(rows.routes, experts)
            given = lax.collapse(jnp.where(right[..., None], rows.routes.astype(jnp.int32), NOT_ROUTED), 0, 2)
            x = jnp.where((right.all(2) | ~real).all(1)[:, None, None], x, jnp.nan)
        replay, caches = Replay(given, return_routes), without_caches(model, whole)
        tokens = jnp.where(real, rows.tokens, 0).reshape(-1)
        x = transform(model, tokens, lax.collapse(x, 0, 2), caches, context, hooked, remat, replay)
        return finish(ends, x, rows, *per_row), hook, replay.recorded(*real.shape)

    own = PartitionSpec(model.placement.row_axis(len(rows.tokens)))
    state = hook_spec(hook, own)
    sharded = on_shards(run, model, (own, state, *[own] * len(per_row)), (own, state, own), gather=False)
    return sharded(rows, hook, *per_row)
