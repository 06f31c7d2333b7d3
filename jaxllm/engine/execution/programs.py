"""What the engine runs on the device.

The layers take seconds to compile and sampling does not, so they are separate programs: `forward` depends
only on the number of tokens. Weights come as a flat tuple, which is much quicker to pass than a tree.

Every other array has the replicas' parts one after another on its first axis; the shapes are of one part.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Bool, Float, Float32, Int16, Int32

from jaxllm.cache.groups import place_layers
from jaxllm.cache.pages import PagedCaches, copy_pages, pages_spec
from jaxllm.engine.execution.acceptance import accepted_rows, outcomes
from jaxllm.engine.execution.masks import apply_masks
from jaxllm.engine.execution.packing import DRAW, STOP_COLUMNS, ForwardShape
from jaxllm.engine.execution.penalties import History, adjust, record
from jaxllm.engine.execution.shapes import MultiStepShape, SampleShape
from jaxllm.engine.options import Features
from jaxllm.engine.scheduling.multi_step import MOST_STEPS
from jaxllm.model.replay import NOT_ROUTED, ROUTES_DTYPE, Replay, routes_shape
from jaxllm.model.sharding import Placement
from jaxllm.model.transformer import Model, final_states, on_shards, unembed
from jaxllm.sampling import best_tokens, draw, token_logprobs
from jaxllm.scoring.logits import in_slices
from jaxllm.steps import ragged_step
from pallas_kernels.attention import RaggedBatch, locate_rows
from pallas_kernels.delta_rule import Runs, States, copy_states
from pallas_kernels.padding import pad_to

Leaves = tuple[Array, ...]
Previous = Int32[
    Array, "max_batch 2"
]  # Of each sequence in a draw: its newest token, and its accepted drafts.

SCORED_AT_ONCE = 256  # Rows of logits.
COPIES_AT_ONCE = SLOTS_AT_ONCE = 16
ENTRIES_AT_ONCE = 4096


class Hidden(NamedTuple):
    """What the layers leave of each token for `sample`, `score` and `sum_states`."""

    states: Float[Array, "max_batch_tokens hidden"]
    positions: Int32[Array, " max_batch_tokens"]


class Routed(NamedTuple):
    """For the host, if a shape asks for `routes`. A row with no token has position -1."""

    positions: Int32[Array, "*steps replicas*tokens"]
    experts: Int16[Array, "*steps replicas*tokens layers top_k"]


class _Sequences(NamedTuple):
    rope_lengths: Int32[Array, " sequences"]
    adapters: Bool[Array, "sequences slots"] | None


class _Loop(NamedTuple):
    done: Int32[Array, ""]
    tokens: Int32[Array, " sequences"]
    pages: Leaves
    history: History | None
    results: Int32[Array, "steps replicas*rows columns"]
    routed: Routed | None


def without_layers(model: Model) -> Model:
    """All that the programs after `forward` need. Every array passed costs host time, used or not."""
    return model.replace(layers=(), layer_embedding=None)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(3, 4))
def forward(
    shape: ForwardShape,
    trees: tuple[Any, Any],
    weights: Leaves,
    pages: Leaves,
    hidden: Hidden,
    previous: Previous,
    packed: Int32[Array, "1 size"],
    resumes: Bool[Array, ""] | None = None,
) -> tuple[Leaves, Hidden, Routed | None]:
    """Writes the pages, and every token over the first rows of `hidden`.

    If it `resumes`, those rows are also its input, in place of the tokens' embeddings.
    It returns nothing new but the routes, if asked. XLA keeps the layers' intermediates in a new array too,
    and has to update its CUDA graph whenever that array's address changes.
    """

    def run(
        model: Model, pages: Leaves, hidden: Hidden, previous: Array, packed: Array, resumes: Array | None
    ) -> tuple[Leaves, Hidden, Routed | None]:
        def first_input(embedded: Array) -> Array:
            if resumes is None:
                return embedded
            return jnp.where(resumes, pad_to(hidden.states[: shape.tokens], *embedded.shape), embedded)

        tokens, batch, sequences = _inputs(shape, packed, previous)
        pages, rows, routed = _run_layers(
            shape, model, trees[1], pages, tokens, batch, sequences, first_input
        )
        write = functools.partial(lax.dynamic_update_slice_in_dim, start_index=0, axis=0)
        return pages, jax.tree.map(write, hidden, rows), routed

    model = trees[0].unflatten(weights)
    pool, own = _specs(model.placement)
    run = on_shards(run, model, (pool, own, own, own, PartitionSpec()), (pool, own, PartitionSpec()))
    return run(pages, hidden, previous, packed, resumes)


def _inputs(
    shape: ForwardShape, packed: Int32[Array, "1 size"], previous: Previous
) -> tuple[Int32[Array, " tokens"], RaggedBatch, _Sequences]:
    """The tokens, the batch and its sequences, with what the host did not yet know of the last draw."""
    tokens, (starts, cached, new, rope_lengths, *slots), table = shape.unpack(packed[0])
    newest, accepted = previous[jnp.maximum(-1 - tokens, 0)].T
    cached += jnp.where(tokens < 0, accepted, 0)[starts]
    batch = RaggedBatch(table, starts, cached, new, shape.max_new, shape.shares_pages)
    adapters = slots[0][:, None] == jnp.arange(shape.adapters) if slots else None
    return jnp.where(tokens < 0, newest, tokens), batch, _Sequences(rope_lengths, adapters)


def _run_layers(
    shape: ForwardShape,
    model: Model,
    pages_tree: Any,
    pages: Leaves,
    tokens: Int32[Array, " tokens"],
    batch: RaggedBatch,
    sequences: _Sequences,
    first_input: Callable[[Array], Array] = lambda embedded: embedded,
) -> tuple[Leaves, Hidden, Routed | None]:
    places = place_layers(model.cache_specs, shape.groups)
    caches = PagedCaches(pages_tree.unflatten(pages), _by_table(shape, batch), places, model.kernels)
    replay = Replay(record=shape.routes)
    states = ragged_step(
        model, caches, tokens, batch, sequences.rope_lengths, None, first_input, sequences.adapters, replay
    )
    rows, routed = locate_rows(batch, len(tokens)), None
    if (experts := replay.recorded(len(tokens))) is not None:
        own = jnp.where(rows.used, rows.position, -1), experts
        routed = Routed(*(_for_every_host(each, model.placement) for each in own))
    return tuple(jax.tree.leaves(caches.pools)), Hidden(states, rows.position), routed


def _by_table(shape: ForwardShape, batch: RaggedBatch) -> list[RaggedBatch | Runs]:
    """`batch`, whose rows hold all of a sequence's page tables, as the layers of each table see it.

    A window's positions count from its table's start: keys come rotated, so attention needs only distances.
    """
    rows = batch.page_table
    batches: list[RaggedBatch | Runs] = []
    for group, columns in zip(shape.groups, shape.columns, strict=True):
        own = batch
        if group.window:
            cached = batch.cached - rows[:, columns.start - 1]
            own = dataclasses.replace(batch, cached=cached, shares_pages=False)
        for first in columns[: group.tables]:
            table = rows[:, first : columns.stop : group.tables]
            batches.append(dataclasses.replace(own, page_table=table))
    if shape.recurrent:
        batches.append(Runs(rows[:, -1], batch.starts, batch.cached, batch.new, rows[:, -2], batch.max_new))
    return batches


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(3, 4, 6))
def forward_layer_group(
    shape: ForwardShape,
    trees: tuple[Any, Any],
    weights: Leaves,
    pages: Leaves,
    hidden: Hidden,
    previous: Previous,
    packed: Int32[Array, "1 size"],
) -> tuple[Leaves, Hidden, Int32[Array, "1 size"], Routed | None]:
    """`forward` for some of the layers. It sets the last word of `packed`, so that the next resumes."""
    pages, hidden, routed = forward(shape, trees, weights, pages, hidden, previous, packed, packed[0, -1] > 0)
    return pages, hidden, packed.at[0, -1].set(1), routed


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=3)
def sample(
    shape: SampleShape,
    tree: Any,
    weights: Leaves,
    history: History | None,
    hidden: Hidden,
    packed: Int32[Array, "rows fields"],
    masks: Int32[Array, "rows words"] | None,
) -> tuple[History | None, Previous, Int32[Array, "replicas*rows columns"]]:
    """Draws a token a row, for the next `forward` and for the host.

    The host's columns are the token, the top tokens, and then the bits of the logprob, the sampling logprob
    and the top logprobs.
    """
    model = tree.unflatten(weights)
    _, own = _specs(model.placement)
    run = on_shards(functools.partial(_draw, shape), model, (own, own, own, own), (own, own, PartitionSpec()))
    history, previous, results = run(history, hidden, packed, masks)
    return history, previous, _delivered(shape, results)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=(3, 4, 5))
def multi_step(
    shape: MultiStepShape,
    trees: tuple[Any, Any],
    weights: Leaves,
    pages: Leaves,
    history: History | None,
    previous: Previous,
    packed: Int32[Array, "1 size"],
    draws: Int32[Array, "rows fields"],
) -> tuple[Leaves, History | None, Previous, Int32[Array, "steps replicas*rows columns"], Routed | None]:
    """`forward` and `sample` in turn, until every sequence has taken its steps or drawn a stop token.

    A sequence that has stopped keeps that token in `previous`, so it stays stopped in the next launch.
    """

    def run(model: Model, pages: Leaves, history: Any, previous: Array, packed: Array, draws: Array) -> Any:
        tokens, first, sequences = _inputs(shape.forward, packed, previous)
        stops = draws[:, STOP_COLUMNS]

        def going(loop: _Loop) -> Bool[Array, " sequences"]:
            return (loop.done < first.new) & (loop.tokens[:, None] != stops).all(1)

        def step(loop: _Loop) -> _Loop:
            batch = dataclasses.replace(
                first,
                cached=first.cached + jnp.minimum(loop.done, first.new),
                new=going(loop).astype(jnp.int32),
            )
            pages, rows, routed = _run_layers(
                shape.forward, model, trees[1], loop.pages, loop.tokens, batch, sequences
            )
            # Between barriers, the draw is fused as in its own program, and so rounds and sums alike.
            inputs = lax.optimization_barrier((loop.history, rows, draws))
            history, drawn, results = lax.optimization_barrier(_draw(shape.sample, model, *inputs))
            newest = jnp.where(going(loop), drawn[: len(tokens), 0], loop.tokens)
            done = loop.done + 1
            kept = jax.tree.map(
                lambda steps, own: steps.at[loop.done].set(own),
                (loop.results, loop.routed),
                (results, routed),
            )
            return _Loop(done, newest, pages, history, *kept)

        size = MOST_STEPS, model.placement.replicas * shape.sample.rows, 3 + 2 * shape.sample.top
        start = _Loop(
            jnp.int32(0), tokens, pages, history, jnp.zeros(size, jnp.int32), _no_routes(shape, model)
        )
        end = lax.while_loop(lambda loop: _for_every_host(going(loop), model.placement).any(), step, start)
        return (
            end.pages,
            end.history,
            jnp.zeros_like(previous).at[: len(tokens), 0].set(end.tokens),
            end.results,
            end.routed,
        )

    model = trees[0].unflatten(weights)
    pool, own = _specs(model.placement)
    whole = PartitionSpec()
    sharded = on_shards(run, model, (pool, own, own, own, own), (pool, own, own, whole, whole))
    pages, history, previous, results, routed = sharded(pages, history, previous, packed, draws)
    return pages, history, previous, _delivered(shape.sample, results), routed


def _no_routes(shape: MultiStepShape, model: Model) -> Routed | None:
    if not shape.forward.routes:
        return None
    layers, top_k, _ = routes_shape(model.layers, "return_routes")
    rows = MOST_STEPS, model.placement.replicas * shape.forward.tokens
    return Routed(jnp.full(rows, -1, jnp.int32), jnp.full((*rows, layers, top_k), NOT_ROUTED, ROUTES_DTYPE))


def _delivered(shape: SampleShape, results: Array) -> Array:
    return jax.device_put(results, jax.memory.Space.Host) if shape.to_host else results


def _draw(
    shape: SampleShape,
    model: Model,
    history: History | None,
    hidden: Hidden,
    packed: Array,
    masks: Array | None = None,
) -> tuple[History | None, Array, Array]:
    draws = {
        name: lax.bitcast_convert_type(packed[:, column], DRAW[name])
        for column, name in enumerate(DRAW.names or ())
    }
    keys = jax.random.wrap_key_data(jnp.stack([draws["key_high"], draws["key_low"]], -1), impl="threefry2x32")
    draws["position"] = hidden.positions[draws["row"]] + 1
    logits = unembed(model, hidden.states[draws["row"]])
    allowed = logits[:, : shape.vocab]
    adjusted = logits if history is None else adjust(allowed, history, draws, shape.verifies)
    tokens, logprobs, sampling_logprobs = draw(
        adjusted if masks is None else apply_masks(adjusted[:, : shape.vocab], masks),
        jax.vmap(jax.random.fold_in)(keys, draws["position"]),
        draws["temperature"],
        draws["top_k"] if shape.features >= Features.ALL else None,
        draws["top_p"] if shape.features >= Features.TOP_P else None,
        draws["min_p"],
        shape.vocab,
    )
    accepted, previous = jnp.ones(len(tokens), bool), jnp.pad(tokens[:, None], ((0, 0), (0, 1)))
    if shape.verifies:
        previous = outcomes(draws["draft"], tokens, accepted := accepted_rows(draws["draft"], tokens))
    if history is not None or masks is not None:
        logprobs = token_logprobs(logits, tokens)
    if history is not None:
        history = record(history, draws["slot"], tokens, accepted)
    ids, floats = [tokens], [logprobs, sampling_logprobs]
    if shape.top:
        top_tokens, top_logits = best_tokens(allowed, shape.top)
        ids.append(top_tokens)
        floats.append(top_logits - jax.nn.logsumexp(logits, -1, keepdims=True))
    results = jnp.column_stack([*ids, lax.bitcast_convert_type(jnp.column_stack(floats), jnp.int32)])
    return (
        history,
        jnp.pad(previous, ((0, shape.max_batch), (0, 0)))[: shape.max_batch],
        _for_every_host(results, model.placement),
    )


@functools.partial(jax.jit, static_argnums=(0, 1))
def score(
    top: int, tree: Any, weights: Leaves, hidden: Hidden, packed: Int32[Array, "rows 2"]
) -> Float32[Array, "replicas*rows 1+2*top"]:
    """For each row of `hidden` and target in `packed`: its logprob, the `top` likeliest tokens, and theirs.

    It holds a slice of the logits at a time.
    """

    def run(model: Model, hidden: Array, packed: Array) -> Array:
        def score_slice(pairs: Array) -> Array:
            logits, targets = unembed(model, hidden[pairs[:, 0]]), pairs[:, 1]
            best, leading = best_tokens(logits, top)
            # From the likeliest token's, so that a target and the same token among the top agree exactly.
            greatest, its_logprob = leading[:, :1], token_logprobs(logits, best[:, 0])[:, None]
            behind = jnp.take_along_axis(logits, targets[:, None], axis=-1) - greatest
            return jnp.column_stack([behind + its_logprob, best, leading - greatest + its_logprob])

        scores = in_slices(score_slice, min(SCORED_AT_ONCE, len(packed)), packed)
        return _for_every_host(scores, model.placement)

    model = tree.unflatten(weights)
    _, own = _specs(model.placement)
    return on_shards(run, model, (own, own), PartitionSpec())(hidden.states, packed)


@functools.partial(jax.jit, static_argnums=(0, 1))
def sum_states(
    rows: int, tree: Any, weights: Leaves, hidden: Hidden, spans: Int32[Array, "sequences 2"]
) -> Float32[Array, "replicas*sequences hidden"]:
    """For each start and end among the first `rows` of `hidden`, their sum after the final norm.

    It is a matmul, since a GPU's scatter adds in no fixed order.
    """

    def run(model: Model, states: Array, spans: Array) -> Array:
        normed = final_states(model, states[:rows])
        own = (spans[:, :1] <= jnp.arange(rows)) & (jnp.arange(rows) < spans[:, 1:])
        finite = jnp.isfinite(normed).all(1)  # Zero times another sequence's NaN would be NaN.
        sums = jnp.dot(own.astype(jnp.float32), jnp.where(finite[:, None], normed, 0), precision="highest")
        return _for_every_host(jnp.where((own & ~finite).any(1)[:, None], jnp.nan, sums), model.placement)

    model = tree.unflatten(weights)
    _, own = _specs(model.placement)
    return on_shards(run, model, (own, own), PartitionSpec())(hidden.states, spans)


@functools.partial(jax.jit, static_argnums=(0, 1, 2), donate_argnums=3)
def copy(
    placement: Placement, tree: Any, first_slot: int, pages: Leaves, pairs: Int32[Array, "copies 2"]
) -> Leaves:
    """From a page to a page, or from a slot to a slot. A negative target is skipped."""

    def run(pages: Leaves, pairs: Array) -> Leaves:
        pools = tree.unflatten(pages)
        states = iter(copy_states([pool for pool in pools if isinstance(pool, States)], pairs - first_slot))
        pools = [next(states) if isinstance(pool, States) else copy_pages(pool, *pairs.T) for pool in pools]
        return tuple(jax.tree.leaves(pools))

    pool, own = _specs(placement)
    return placement.on_devices(run, (pool, own), pool)(pages, pairs)


@functools.partial(jax.jit, static_argnums=(0, 1), donate_argnums=2)
def change_history(
    change: Callable[[History, Array], History], placement: Placement, history: History, rows: Array
) -> History:
    _, own = _specs(placement)
    return placement.on_devices(change, (own, own), own)(history, rows)


def _specs(placement: Placement) -> tuple[PartitionSpec, PartitionSpec]:
    """Of the pages, and of any other array that each replica has its own part of."""
    return pages_spec(placement, placement.data_axes), PartitionSpec(placement.data_axes)


def _for_every_host(part: Array, placement: Placement) -> Array:
    """Every host schedules for all the replicas, so it needs the results of all."""
    return lax.all_gather(part, placement.data_axes, tiled=True) if placement.data_axes else part
