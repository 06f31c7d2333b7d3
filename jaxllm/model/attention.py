"""Attention, and the two things that it can attend to: pages of a cache, or whole sequences."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
from flax import struct
from jax import lax
from jaxtyping import Array, Bool, Float, Float32, Int32

from jaxllm.model.context import Context
from jaxllm.model.delta_net import Inputs, Outputs
from jaxllm.model.linear import Linear, disagreeing_axes, project
from jaxllm.model.norm import RMSNorm
from jaxllm.model.part import Fold, Part, parameter, register, static
from jaxllm.model.rope import Rope, Stretch
from jaxllm.model.sharding import Axis, Placement
from pallas_kernels.attention import (
    KVPages,
    Preparation,
    RaggedBatch,
    Scoring,
    Sinks,
    append_and_attend,
    causal_attention,
    paged_attention,
)
from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule import DeltaWeights, delta_rule

Columns = Float[Array, "tokens _"]  # A device's heads, side by side.
Heads = Float[Array, "tokens _ head_dim"]


@dataclasses.dataclass(frozen=True)
class KVSpec:
    """The cache that a layer needs. With a `window`, no key further back than that is read again."""

    kv_heads: int
    head_dim: int
    window: int | None = None
    stretch: Stretch | None = None  # How its keys depend on the sequence's length.

    def local_heads(self, placement: Placement) -> int:
        """Devices that outnumber the KV heads keep one each."""
        return max(self.kv_heads // placement.shards("heads"), 1)


class PagedKV(struct.PyTreeNode):
    """A layer's cache during a step: a pool of pages, and where the step's sequences are in it.

    Given no keys and values, it or any other cache attends to those that an earlier layer gave it.
    """

    pages: KVPages
    batch: RaggedBatch
    kernels: Backend = static()

    def attend(
        self,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        preparation: Preparation,
        scoring: Scoring,
        sinks: Sinks | None = None,
    ) -> tuple[Heads, "PagedKV"]:
        if k is None or v is None:
            q, _ = preparation.apply(q, q)
            return paged_attention(
                q, self.pages, self.batch, scoring, backend=self.kernels, sinks=sinks
            ), self
        out, pages = append_and_attend(
            q, k, v, preparation, self.pages, self.batch, scoring, backend=self.kernels, sinks=sinks
        )
        return out, self.replace(pages=pages)


class WholeSequences(struct.PyTreeNode):
    """In the place of a cache, where the step has all of each sequence, in rows of `width`."""

    width: int = static()
    kernels: Backend = static()
    positions: Int32[Array, "batch width"] | None = None  # In their sequences, if a row may have several.
    shared: bool = static(False)  # Later layers read its keys and values,
    kept: tuple[Heads, Heads] | None = None  # which are these.

    def attend(
        self,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        preparation: Preparation,
        scoring: Scoring,
        sinks: Sinks | None = None,
    ) -> tuple[Heads, "WholeSequences"]:
        heads, cache = self.prepared(q, k, v, preparation)
        q, k, v = (x.reshape(-1, self.width, *x.shape[1:]) for x in heads)
        out = causal_attention(q, k, v, scoring, backend=self.kernels, sinks=sinks, positions=self.positions)
        return out.reshape(-1, *q.shape[2:]), cache

    def prepared(
        self, q: Heads, k: Heads | None, v: Heads | None, preparation: Preparation
    ) -> tuple[tuple[Heads, Heads, Heads], "WholeSequences"]:
        if k is None or v is None:
            assert self.kept
            return (preparation.apply(q, q)[0], *self.kept), self
        q, k = preparation.apply(q, k)
        return (q, k, v), self.replace(kept=(k, v)) if self.shared else self

    def recur(self, inputs: Inputs, weights: DeltaWeights) -> tuple[Outputs, "WholeSequences"]:
        out = delta_rule(inputs.reshape(-1, self.width, inputs.shape[1]), weights, self.positions)
        return lax.collapse(out, 0, 2), self


LayerCache = PagedKV | WholeSequences


@register("jaxllm.Attention")
class Attention(Part):
    """Causal attention with grouped queries. To change it, subclass it: fusion/ takes only this exact type.

    A query sees the last `window` keys, its own included. Of the earlier ones, it sees those for which
    `mask(query_positions, key_positions)` is true. `sinks` has a logit for each query head, which joins the
    softmax's denominator and has no value.
    """

    q: Linear
    k: Linear
    v: Linear
    o: Linear
    heads: int = static()
    kv_heads: int = static()
    head_dim: int = static()
    q_norm: Any = None  # Of each head.
    k_norm: Any = None
    rope: Rope | None = static(None)
    scale: float | None = static(None)  # By default head_dim ** -0.5.
    soft_cap: float | None = static(None)
    window: int | None = static(None)
    mask: Callable[[Int32[Array, "..."], Int32[Array, "..."]], Bool[Array, "..."]] | None = static(None)
    query_scale: Callable[[Int32[Array, " tokens"]], Float32[Array, " tokens"]] | None = static(None)
    sinks: Float32[Array, " heads"] | None = parameter("heads", default=None)

    def __call__(
        self, x: Float[Array, "tokens hidden"], cache: LayerCache, context: Context
    ) -> tuple[Float[Array, "tokens hidden"], LayerCache]:
        q, k, v = project(x, [self.q, self.k, self.v], context)
        attended, cache = self.attend(q, k, v, cache, context)
        return self.o(attended, context), cache

    def attend(
        self, q: Columns, k: Any, v: Any, cache: LayerCache, context: Context
    ) -> tuple[Columns, LayerCache]:
        """All that lies between the projections. `k` and `v` are Columns, or None to read a shared cache."""
        q, k, v = self._own_heads(q, k, v, context.placement)
        preparation = Preparation(
            cos_sin=self.rope.cos_sin(context.positions, context.rope_lengths) if self.rope else None,
            query_factors=self.query_scale and self.query_scale(context.positions),
        )
        if type(self.q_norm) is type(self.k_norm) is RMSNorm and self.q_norm.eps == self.k_norm.eps:
            norms = self.q_norm.scale, self.k_norm.scale
            preparation = dataclasses.replace(preparation, norms=norms, eps=self.q_norm.eps)
        else:  # The kernel has no other norm.
            q, k = (
                norm(y).astype(y.dtype) if norm else y for norm, y in ((self.q_norm, q), (self.k_norm, k))
            )
        scale = self.head_dim**-0.5 if self.scale is None else self.scale
        scoring = Scoring(scale, self.window, self.soft_cap, self.mask)
        out, cache = cache.attend(q, k, v, preparation, scoring, self.sinks)
        return self._own_columns(out, context.placement), cache

    @property
    def cache_spec(self) -> KVSpec:
        # A mask goes by positions from the sequence's start, which a cache that slides does not keep.
        window = None if self.mask else self.window
        return KVSpec(self.kv_heads, self.head_dim, window, self.rope.stretch if self.rope else None)

    def whole_axes(self, shards: int) -> set[Axis]:
        if self.kv_heads % shards == 0:
            return disagreeing_axes(self.q, self.o)
        return (
            disagreeing_axes(self.q, self.o) | {"kv_heads"}
            if shards % self.kv_heads == 0
            else {"heads", "kv_heads"}
        )

    def folds(self) -> list[Fold]:
        return [Fold(None, ("q", "k", "v")), Fold("v", ("o",), self.head_dim)]

    def _own_heads(self, q: Columns, k: Columns, v: Columns, placement: Placement) -> tuple[Heads, ...]:
        """Where shards cut through query heads, each device takes all those of its KV head."""
        shards = placement.shards("heads")
        kv_head = placement.shard_index("heads") * self.kv_heads // shards
        if q.shape[1] * shards != self.heads * self.head_dim:
            raise ValueError(
                f"q gives each of {shards} device(s) {q.shape[1]} columns, for {self.heads} heads of "
                f'{self.head_dim}; its outputs need that size, and the axis "heads"'
            )
        if self.heads % shards:
            q = placement.all_gather(q, "heads").reshape(len(q), self.kv_heads, -1)[:, kv_head]
        q, k, v = jax.tree.map(
            lambda y: y.reshape(len(y), -1, self.head_dim).astype(placement.dtype), (q, k, v)
        )
        own = KVSpec(self.kv_heads, self.head_dim).local_heads(placement)
        k, v = jax.tree.map(
            lambda y: lax.dynamic_slice_in_dim(y, kv_head, own, axis=1) if y.shape[1] > own else y, (k, v)
        )
        return q, k, v

    def _own_columns(self, out: Heads, placement: Placement) -> Columns:
        """The part of attention's output that this device's shard of `o` takes."""
        if self.heads % (shards := placement.shards("heads")) == 0:
            return out.reshape(len(out), -1)
        sharers = shards // self.kv_heads
        return out.reshape(len(out), sharers, -1)[:, placement.shard_index("heads") % sharers]
