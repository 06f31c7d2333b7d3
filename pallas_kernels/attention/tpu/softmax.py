"""The arithmetic of the TPU's attention kernel: an online softmax over blocks of pages in VMEM."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
from jaxtyping import Array, BFloat16, Bool, Float32, Int32

from pallas_kernels.attention.pages import KVPages
from pallas_kernels.attention.scoring import MASKED, Scoring
from pallas_kernels.backend import LANES
from pallas_kernels.tpu import Ref, dot


class Span(NamedTuple):
    """The keys that some query of a tile sees. A slot's other places may hold anything, even NaN."""

    first: Int32[Array, ""]
    end: Int32[Array, ""]

    def holds(self, key: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return (key >= self.first) & (key < self.end)


class Softmax(NamedTuple):
    """The state of every head's rows. A row's maximum and sum are repeated across the lanes."""

    out: Ref
    row_max: Ref
    row_sum: Ref

    @classmethod
    def allocate(cls, kv_heads: int, rows: int, width: int) -> "Softmax":
        return cls(*(pltpu.VMEM((kv_heads, rows, size), jnp.float32) for size in (width, LANES, LANES)))

    def reset(self) -> None:
        for ref, value in zip(self, (0, MASKED, 0), strict=True):
            ref[...] = jnp.full(ref.shape, value, jnp.float32)

    def start_with_sinks(self, sinks: Ref, group: int) -> None:
        """Each row has seen only its head's sink. `sinks` is in SMEM."""
        kv_heads, *shape = self.row_max.shape
        member = lax.rem(lax.broadcasted_iota(jnp.int32, shape, 0), group)
        self.row_sum[...] = jnp.ones(self.row_sum.shape, jnp.float32)

        @pl.loop(0, kv_heads)
        def _(head: Int32[Array, ""]) -> None:
            logits = self.row_max[head]
            for each in range(group):
                logits = jnp.where(member == each, sinks[head * group + each], logits)
            self.row_max[head] = logits

    def add(
        self,
        head: Int32[Array, ""],
        q: BFloat16[Array, "rows width"],
        positions: Int32[Array, "rows keys"],
        block: KVPages,
        first_key: Int32[Array, ""],
        span: Span,
        scoring: Scoring,
    ) -> None:
        """Takes in one KV head of a block of pages."""
        rows, width = q.shape
        entries = block.entries[:, head, 0]
        if block.scales is not None:
            entries = entries.astype(jnp.float32)
        entries = entries.reshape(-1, entries.shape[-1])
        # In a small head these are the same lanes, and the query has zeros where the value lies.
        keys, values = entries[:, :width], entries[:, -width:]
        key = first_key + lax.broadcasted_iota(jnp.int32, positions.shape, 1)

        products = dot(q, keys, transposed=True)
        if block.scales is not None:
            products *= _scales(block, head, 0, rows)
        logits = jnp.where(scoring.sees(positions, key), scoring.logits(products), MASKED)
        row_max = self.row_max[head]
        new_max = jnp.maximum(row_max, logits.max(1, keepdims=True))
        weights, decay = jnp.exp(logits - _repeat(new_max, key.shape[1])), jnp.exp(row_max - new_max)
        self.row_max[head] = new_max
        self.row_sum[head] = self.row_sum[head] * decay + weights.sum(1, keepdims=True)

        # A weight of zero does not hide a NaN, so what lies outside the span is selected away.
        if block.scales is not None:
            weights = jnp.where(span.holds(key), weights * _scales(block, head, 1, rows), 0)
        else:
            held = span.holds(first_key + lax.broadcasted_iota(jnp.int32, values.shape, 0))
            values = jnp.where(held, values.astype(jnp.float32), 0)
        self.out[head] = self.out[head] * _repeat(decay, width) + dot(weights, values)

    def finish(self, out_ref: Ref) -> None:
        @pl.loop(0, out_ref.shape[0])
        def _(head: Int32[Array, ""]) -> None:
            out = self.out[head] * _repeat(1 / self.row_sum[head], out_ref.shape[-1])
            out_ref[head] = out.astype(out_ref.dtype)


def _repeat(per_row: Float32[Array, "rows lanes"], columns: int) -> Float32[Array, "rows columns"]:
    return jnp.concatenate([per_row] * (columns // LANES), axis=1)


def _scales(block: KVPages, head: Int32[Array, ""], half: int, rows: int) -> Float32[Array, "rows keys"]:
    """The scales of a block's keys (half 0) or values (half 1), the same in every row."""
    scales: Ref = block.scales
    pages, page_size, lanes = block.entries.shape[0], block.entries.shape[3], scales.shape[-1]
    lane = lax.broadcasted_iota(jnp.int32, (1, lanes), 1)
    runs: list[Array] = []
    for page in range(pages):
        own = scales[page, head, half : half + 1, :]
        # A small page keeps its scales in the lanes where they are needed, so none has to move.
        offset = page * page_size % lanes
        runs.append(jnp.where(lane >= offset, own, runs.pop()) if offset else own)
    return jnp.concatenate([jnp.broadcast_to(run, (rows, lanes)) for run in runs], axis=1)
