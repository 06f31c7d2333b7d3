"""Attention over whole sequences with no cache, in plain XLA, and its gradient.

Beyond BLOCK tokens, both passes visit only the pairs of blocks that causality and the window leave, one
pair at a time, so memory follows the length and not its square. In packed rows they skip a pair that holds no
sequence's queries and keys.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree_util import Partial
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.attention.scoring import MASKED, Scoring, Sinks
from pallas_kernels.attention.xla.paged import before_any_key, contract
from pallas_kernels.padding import cdiv, pad_to, round_up

BLOCK = 512

Queries = Float[Array, "*blocks batch kv_heads group size dim"]
Keys = Float[Array, "*blocks batch kv_heads size dim"]
PerQuery = Float32[Array, "*blocks batch kv_heads group size 1"]
PerHead = Float32[Array, "kv_heads group 1 1"]
Pair = Int32[Array, " 2"]  # A block of queries, and a block of keys.


class Visibility(NamedTuple):
    """Which keys the queries see. A custom gradient can use traced arrays only as arguments, like these."""

    mask_of: Partial  # From a pair to its mask. It holds the arrays that `Scoring.mask` closes over.
    first_keys: Int32[Array, " blocks"] | None  # The earliest that any query of a block sees, if it varies.


def attention(
    q: Float[Array, "batch length heads dim"],
    keys: Float[Array, "batch length kv_heads dim"],
    values: Float[Array, "batch length kv_heads dim"],
    sinks: Sinks | None,
    scoring: Scoring,
    positions: Int32[Array, "batch length"] | None = None,
) -> Float[Array, "batch length heads dim"]:
    batch, length, kv_heads, dim = keys.shape
    blocks = cdiv(length, BLOCK)
    size = length if blocks == 1 else round_up(cdiv(length, blocks), 64)

    def in_blocks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, blocks * size - length), *[(0, 0)] * (x.ndim - 2)])
        return jnp.moveaxis(x.reshape(batch, blocks, size, *x.shape[2:]), (1, 2), (0, -2))

    queries, keys, values = map(in_blocks, (q.reshape(batch, length, kv_heads, -1, dim), keys, values))
    sinks = None if sinks is None else sinks.reshape(kv_heads, -1, 1, 1)
    sees = _visibility(scoring, blocks, size, positions)
    if blocks == 1:  # JAX differentiates this itself, in either mode.
        weights = _softmax(_logits(queries[0], keys[0], jnp.zeros(2, jnp.int32), sees, scoring), sinks)
        out = _weighted(weights, values[0]).astype(q.dtype)[None]
    else:
        out = _by_blocks(queries, keys, values, sinks, sees, scoring)
    return jnp.moveaxis(out, (0, -2), (1, 2)).reshape(batch, -1, *q.shape[2:])[:, :length]


def _visibility(
    scoring: Scoring, blocks: int, size: int, positions: Int32[Array, "batch length"] | None
) -> Visibility:
    starts = None  # Of each token's sequence.
    if positions is not None:
        padded = pad_to(positions, blocks * size)
        starts = (jnp.arange(blocks * size, dtype=jnp.int32) - padded).reshape(-1, blocks, size)

    def sees(pair: Pair) -> Bool[Array, "... size size"]:
        rows, columns = pair[:, None] * size + jnp.arange(size, dtype=jnp.int32)
        if starts is None:
            return scoring.sees(rows[:, None], columns)
        own = starts[:, pair[0], None, None, :, None]
        return (columns >= own) & scoring.sees(rows[:, None] - own, jnp.maximum(columns - own, 0))

    traced = jax.make_jaxpr(sees)(jax.ShapeDtypeStruct((2,), jnp.int32))
    closed = Partial(lambda *arguments: jax.core.eval_jaxpr(traced.jaxpr, *arguments)[0], traced.consts)
    return Visibility(closed, None if starts is None else starts.min((0, 2)))


def _if_visible(pair: Pair, size: int, sees: Visibility, visit: Callable[[], Any], otherwise: Any) -> Any:
    if sees.first_keys is None:
        return visit()
    return lax.cond(sees.first_keys[pair[0]] < (pair[1] + 1) * size, visit, lambda: otherwise)


def _logits(
    q: Queries, keys: Keys, pair: Pair, sees: Visibility, scoring: Scoring
) -> Float32[Array, "... size size"]:
    logits = scoring.logits(contract("bhgqd,bhkd->bhgqk", q, keys))
    return jnp.where(sees.mask_of(pair), logits, MASKED)


def _softmax(
    logits: Float32[Array, "... size size"], sinks: PerHead | None
) -> Float32[Array, "... size size"]:
    if sinks is None:
        return jax.nn.softmax(logits)
    return jnp.exp(logits - jnp.logaddexp(jax.nn.logsumexp(logits, -1, keepdims=True), sinks))


def _weighted(weights: Float32[Array, "... size size"], values: Keys) -> Float32[Array, "... size dim"]:
    return contract("bhgqk,bhkd->bhgqd", weights.astype(values.dtype), values)


def _visible_pairs(keys: Keys, scoring: Scoring) -> Int32[Array, "pairs 2"]:
    blocks, size = keys.shape[0], keys.shape[-2]
    reach = scoring.reach(size, blocks)
    return jnp.array([(i, j) for i in range(blocks) for j in range(max(i - reach, 0), i + 1)], jnp.int32)


@functools.partial(jax.custom_vjp, nondiff_argnums=(5,))
def _by_blocks(
    q: Queries, keys: Keys, values: Keys, sinks: PerHead | None, sees: Visibility, scoring: Scoring
) -> Queries:
    return _forward(q, keys, values, sinks, sees, scoring)[0]


def _forward(
    q: Queries, keys: Keys, values: Keys, sinks: PerHead | None, sees: Visibility, scoring: Scoring
) -> tuple[Queries, tuple]:
    def visit(state: tuple[Array, PerQuery, PerQuery], pair: Pair) -> tuple[Any, None]:
        i, j = pair
        out, row_max, row_sum = (x[i] for x in state)

        def with_these_keys() -> tuple[Array, PerQuery, PerQuery]:
            logits = _logits(q[i], keys[j], pair, sees, scoring)
            new_max = jnp.maximum(row_max, logits.max(-1, keepdims=True))
            weights, decay = jnp.exp(logits - new_max), jnp.exp(row_max - new_max)
            new_sum = row_sum * decay + weights.sum(-1, keepdims=True)
            return out * decay + _weighted(weights, values[j]), new_max, new_sum

        block = _if_visible(pair, keys.shape[-2], sees, with_these_keys, (out, row_max, row_sum))
        return jax.tree.map(lambda whole, part: whole.at[i].set(part), state, block), None

    zeros = _zeros_after(q)
    start = zeros, *before_any_key(zeros[..., :1], sinks)
    (out, row_max, row_sum), _ = lax.scan(visit, start, _visible_pairs(keys, scoring))
    out /= row_sum
    return out.astype(q.dtype), (q, keys, values, sinks, sees, out, row_max + jnp.log(row_sum))


def _backward(
    scoring: Scoring, saved: tuple, d_out: Queries
) -> tuple[Queries, Keys, Keys, PerHead | None, None]:
    q, keys, values, sinks, sees, out, lse = saved
    d_row_sum = -(d_out * out).sum(-1, keepdims=True)

    def visit(gradients: tuple[Array, ...], pair: Pair) -> tuple[Any, None]:
        i, j = pair

        def share(q: Queries, keys: Keys, values: Keys) -> tuple[Array, PerQuery]:
            """What the pair adds to the softmax's numerator and denominator, when the latter is 1."""
            weights = jnp.exp(_logits(q, keys, pair, sees, scoring) - lse[i])
            return _weighted(weights, values), weights.sum(-1, keepdims=True)

        def differentiate() -> tuple[Array, ...]:
            return jax.vjp(share, *own)[1]((d_out[i].astype(jnp.float32), d_row_sum[i]))

        own = q[i], keys[j], values[j]
        parts = _if_visible(pair, keys.shape[-2], sees, differentiate, tuple(map(jnp.zeros_like, own)))
        return jax.tree.map(lambda whole, at, part: whole.at[at].add(part), gradients, (i, j, j), parts), None

    start = tuple(map(_zeros_after, (q, keys, values)))
    d_q, d_keys, d_values = lax.scan(visit, start, _visible_pairs(keys, scoring))[0]
    d_sinks = None if sinks is None else (jnp.exp(sinks - lse) * d_row_sum).sum((0, 1, -2))[..., None]
    return d_q.astype(q.dtype), d_keys.astype(keys.dtype), d_values.astype(values.dtype), d_sinks, None


_by_blocks.defvjp(_forward, _backward)


def _zeros_after(x: Float[Array, "*shape"]) -> Float32[Array, "*shape"]:
    """Zeros that depend on x. XLA would allocate plain ones for all the layers before it ran the first."""
    return x.astype(jnp.float32) * 0
