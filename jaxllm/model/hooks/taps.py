"""Wrappers that show a hook what passes between a block's parts, so that the parts need not know of hooks."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.attention import Heads, WholeSequences
from jaxllm.model.block import Stream
from jaxllm.model.context import Context
from jaxllm.model.experts import Experts
from jaxllm.model.part import Part, static
from jaxllm.model.sharding import Placement
from pallas_kernels.attention import Preparation, Scoring, Sinks
from pallas_kernels.attention.scoring import MASKED
from pallas_kernels.attention.xla.paged import contract
from pallas_kernels.experts.groups import sort_choices, take_rows
from pallas_kernels.experts.routing import Routes, choose, router_logits
from pallas_kernels.experts.weights import ExpertWeights

# It gets the whole array, whichever devices split the model, and gives what takes its place.
Tap = Callable[[Float[Array, "tokens ..."]], Float[Array, "tokens ..."]]


def tapped(block: Any, taps: Mapping[str, Tap], heads: int) -> Any:
    """`block` with `taps` at their places. `heads` are its attention's, for the probabilities."""
    if tap := taps.get("probabilities"):
        block = block.replace(mixer=_Probabilities(block.mixer, tap, heads))
    if tap := taps.get("mixer"):
        block = block.replace(mixer=_MixerOutput(block.mixer, tap))
    if tap := taps.get("router"):
        block = block.replace(ffn=block.ffn.replace(router=_RouterLogits(block.ffn.router, tap)))
    if tap := taps.get("activations"):
        if isinstance(ffn := block.ffn, Experts):
            block = block.replace(ffn=_ExpertActivations(**vars(ffn), tap=tap))
        else:
            block = block.replace(ffn=ffn.replace(down=_LinearInput(ffn.down, tap)))
    if tap := taps.get("ffn"):
        block = block.replace(ffn=_FfnOutput(block.ffn, tap))
    return block


class _Wrapper(Part):
    part: Any
    tap: Tap = static()

    def __getattr__(self, name: str) -> Any:
        """A user's block may read its parts' fields."""
        return getattr(object.__getattribute__(self, "part"), name)


class _MixerOutput(_Wrapper):
    def __call__(self, *arguments: Any, **options: Any) -> tuple[Stream, Any]:
        y, cache = self.part(*arguments, **options)
        return self.tap(y), cache


class _FfnOutput(_Wrapper):
    def __call__(self, *arguments: Any, **options: Any) -> Stream:
        return self.tap(self.part(*arguments, **options))


class _LinearInput(_Wrapper):
    def __call__(self, x: Float[Array, "tokens inputs"], context: Context) -> Stream:
        placement, axis = context.placement, self.part.axes[1]
        whole = self.tap(placement.all_gather(x.astype(placement.dtype), axis))
        return self.part(placement.own_columns(whole, axis), context)


class _ExpertActivations(Experts):
    """The tap gets all the experts' side by side, with zeros for those that a token does not take."""

    tap: Tap = static()
    chosen: Int32[Array, "tokens top_k"] | None = None

    def routed(self, x: Stream, routes: Routes, context: Context) -> Float32[Array, "tokens hidden"]:
        by_xla = dataclasses.replace(context.placement, kernels="xla")  # A kernel cannot call the tap.
        return Experts.routed(
            self.replace(chosen=routes.experts), x, routes, context.replace(placement=by_xla)
        )

    def operands(self, placement: Placement) -> ExpertWeights:
        assert self.chosen is not None
        weights, axis, tokens = Experts.operands(self, placement), self.down.axes[1], len(self.chosen)
        chosen = self.chosen - placement.shard_index("experts") * weights.count

        def glu(gate: Float32[Array, "groups rows width"], up: Array) -> Float[Array, "groups rows width"]:
            groups, places = sort_choices(chosen, weights.count, gate.shape[1])
            by_choice = take_rows(lax.collapse(weights.glu(gate, up), 0, 2), places).astype(placement.dtype)
            takes = chosen[..., None] == jnp.arange(weights.count)
            by_expert = placement.all_gather(
                jnp.where(takes[..., None], by_choice[:, :, None], 0).sum(1), axis
            )
            whole = self.tap(placement.all_gather(by_expert.reshape(tokens, -1), "experts"))
            own = placement.own_columns(
                placement.own_columns(whole, "experts").reshape(by_expert.shape), axis
            )
            by_choice = jnp.take_along_axis(own, chosen[..., None], 1, mode="clip")
            return take_rows(lax.collapse(by_choice, 0, 2), groups.choices)

        return dataclasses.replace(weights, glu=glu)  # type: ignore[arg-type]


class _RouterLogits(_Wrapper):
    def __call__(self, x: Stream, context: Context) -> Routes:
        logits = self.tap(router_logits(x, self.part.operands, context.real))
        routes = choose(logits, self.part.operands, context.real, context.given_routes)
        context.report(routes.experts)
        return routes


class _Probabilities(_Wrapper):
    all_heads: int = static()

    def __call__(self, x: Stream, cache: WholeSequences, context: Context) -> tuple[Stream, WholeSequences]:
        y, returned = self.part(x, _AtOnce(cache, self.tap, self.all_heads, context.placement), context)
        return y, returned.sequences


class _AtOnce(struct.PyTreeNode):
    """Attends like its `sequences`, but with every probability in one array."""

    sequences: WholeSequences
    tap: Tap = static()
    heads: int = static()
    placement: Placement = static()

    def attend(
        self,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        preparation: Preparation,
        scoring: Scoring,
        sinks: Sinks | None = None,
    ) -> tuple[Heads, "_AtOnce"]:
        (q, k, v), sequences = self.sequences.prepared(q, k, v, preparation)
        width, (kv_heads, dim) = sequences.width, v.shape[1:]
        k, v = (x.reshape(-1, width, kv_heads, dim) for x in (k, v))
        products = contract("bqhgd,bkhd->bqhgk", q.reshape(len(k), width, kv_heads, -1, dim), k)
        logits = jnp.where(self._visible(scoring)[:, :, None, None], scoring.logits(products), MASKED)
        logits = logits.reshape(len(q), -1, width)
        total = jax.nn.logsumexp(logits, -1, keepdims=True)
        own = jnp.exp(logits - (total if sinks is None else jnp.logaddexp(total, sinks[:, None])))
        weights = self._tap_all_heads(own).reshape(products.shape).astype(v.dtype)
        out = contract("bqhgk,bkhd->bqhgd", weights, v).astype(q.dtype)
        return out.reshape(q.shape), self.replace(sequences=sequences)

    def _visible(self, scoring: Scoring) -> Array:
        """[batch, queries, keys]. A window and a mask go by the positions in a token's own sequence."""
        columns = jnp.arange(self.sequences.width, dtype=jnp.int32)
        positions = columns[None] if self.sequences.positions is None else self.sequences.positions
        starts = columns - positions
        return (starts[..., None] == starts[:, None]) & scoring.sees(positions[..., None], positions[:, None])

    def _tap_all_heads(self, own: Float32[Array, "tokens _ keys"]) -> Float32[Array, "tokens _ keys"]:
        """Where shards cut through query heads, several devices in a row have the same ones."""
        placement, (tokens, count, keys) = self.placement, own.shape
        copies = placement.shards("heads") * count // self.heads
        every = placement.all_gather(own.reshape(tokens, -1), "heads").reshape(
            tokens, -1, copies, count, keys
        )
        whole = self.tap(every[:, :, 0].reshape(tokens, self.heads, keys))
        return whole.reshape(tokens, -1, count, keys)[:, placement.shard_index("heads") // copies]
