"""The two things that tokens can attend to: pages of a cache, or the rest of their own sequence."""

import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Int32

from pallas_kernels.attention import (
    KVPages,
    Preparation,
    RaggedBatch,
    Scoring,
    append_and_attend,
    causal_attention,
)
from pallas_kernels.backend import Backend


class Paged(struct.PyTreeNode):
    positions: Int32[Array, " tokens"]
    batch: RaggedBatch
    kernels: Backend = struct.field(pytree_node=False)
    rope_lengths: Int32[Array, " tokens"]

    def attend(
        self, q: Array, k: Array, v: Array, preparation: Preparation, state: KVPages, scoring: Scoring
    ) -> tuple[Array, KVPages]:
        return append_and_attend(q, k, v, preparation, state, self.batch, scoring, backend=self.kernels)


class WholeSequences(struct.PyTreeNode):
    lengths: Int32[Array, " rows"]
    width: int = struct.field(pytree_node=False)  # Of a row with its padding.
    kernels: Backend = struct.field(pytree_node=False)

    @property
    def positions(self) -> Int32[Array, " tokens"]:
        return jnp.tile(jnp.arange(self.width, dtype=jnp.int32), len(self.lengths))

    @property
    def rope_lengths(self) -> Int32[Array, " tokens"]:
        return self.lengths.repeat(self.width)

    def attend(
        self, q: Array, k: Array, v: Array, preparation: Preparation, state: None, scoring: Scoring
    ) -> tuple[Array, None]:
        q, k, v = (x.reshape(-1, self.width, *x.shape[1:]) for x in (*preparation.apply(q, k), v))
        return causal_attention(q, k, v, scoring, backend=self.kernels).reshape(-1, *q.shape[2:]), state
