"""A few consecutive tokens of one sequence: their convolution and gates, and both forms of the rule."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float, Float32, Int32

from pallas_kernels.delta_rule.operands import DeltaWeights

CHUNK = 64
_FORGET = -1e30  # A log decay that leaves nothing.
_einsum = functools.partial(jnp.einsum, precision="highest")

# Value heads are [key_heads, group] here, so that queries and keys need not be repeated.
Matrices = Float32[Array, "key_heads group key_dim value_dim"]
Values = Float32[Array, "key_heads group tokens value_dim"]


class _Tokens(NamedTuple):
    q: Float32[Array, "key_heads tokens key_dim"]
    k: Float32[Array, "key_heads tokens key_dim"]
    v: Values
    log_decay: Float32[Array, "key_heads group tokens"]
    beta: Float32[Array, "key_heads group tokens"]


def advance(
    weights: DeltaWeights,
    matrices: Float32[Array, "value_heads key_dim*value_dim"],
    window: Float[Array, "taps-1+tokens columns"],
    positions: Int32[Array, " tokens"],
    taken: Int32[Array, ""] | int,
) -> tuple[Float32[Array, "value_heads key_dim*value_dim"], Float32[Array, "tokens value_heads value_dim"]]:
    """The matrices after the first `taken` tokens, and every token's output.

    `window` has the tokens' inputs, after those that the first one's convolution reads. A sequence starts
    wherever a position is 0. A single token is always taken.
    """
    tokens = _prepare(weights, window.astype(jnp.float32), positions)
    sizes = weights.sizes
    grouped = matrices.reshape(sizes.key_heads, -1, sizes.key_dim, sizes.value_dim)
    grouped, out = _recurrent(grouped, tokens) if len(positions) == 1 else _chunked(grouped, tokens, taken)
    grouped = lax.optimization_barrier(grouped)  # Fused with the flattening, a CPU is five times slower.
    return grouped.reshape(matrices.shape), lax.collapse(out, 0, 2).swapaxes(0, 1)


def _prepare(
    weights: DeltaWeights, window: Float32[Array, "taps-1+tokens columns"], positions: Int32[Array, " tokens"]
) -> _Tokens:
    sizes, count, history = weights.sizes, len(positions), weights.sizes.taps - 1
    convolved = sum(
        jnp.where((positions >= history - tap)[:, None], window[tap : tap + count, : sizes.channels], 0)
        * weights.convolution[:, tap]
        for tap in range(sizes.taps)
    )
    keys = sizes.key_heads * sizes.key_dim
    q, k, v = jnp.split(jax.nn.silu(convolved), [keys, 2 * keys], axis=1)
    decay, beta = jnp.split(window[history:, sizes.channels :], 2, axis=1)
    log_decay = -jnp.exp(weights.log_rate) * jax.nn.softplus(decay + weights.decay_bias)

    def unit(x: Array) -> Array:
        x = x.reshape(count, sizes.key_heads, -1).swapaxes(0, 1)
        return x * lax.rsqrt(jnp.square(x).sum(-1, keepdims=True) + 1e-6)

    def by_head(x: Array, *dim: int) -> Array:
        return jnp.moveaxis(x.reshape(count, sizes.key_heads, -1, *dim), 0, 2)

    return _Tokens(
        unit(q) * sizes.key_dim**-0.5,
        unit(k),
        by_head(v, sizes.value_dim),
        by_head(jnp.where((positions == 0)[:, None], _FORGET, log_decay)),
        by_head(jax.nn.sigmoid(beta)),
    )


def _recurrent(matrices: Matrices, token: _Tokens) -> tuple[Matrices, Values]:
    """Both products use the old matrices, so that these are read twice and written once."""
    q, k, decay = token.q[:, None], token.k[:, None], jnp.exp(token.log_decay)[..., None]
    products = _einsum("htk,hgkv->hgtv", jnp.concatenate([token.q, token.k], 1), matrices) * decay
    correction = token.beta[..., None] * (token.v - products[:, :, 1:])
    out = products[:, :, :1] + (q * k).sum(-1, keepdims=True) * correction
    return decay * matrices + k.swapaxes(-1, -2) * correction, out


def _chunked(matrices: Matrices, tokens: _Tokens, taken: Int32[Array, ""] | int) -> tuple[Matrices, Values]:
    """Each token's correction depends linearly on those before it, so all solve one triangular system."""
    q, k, v, log_decay, beta = tokens
    index = np.arange(q.shape[1])
    earlier = index[:, None] > index
    # From token j to token i. Differences of one running sum would lose the small decays after a large one.
    between = jnp.exp(jnp.where(earlier, log_decay[..., None], 0).cumsum(-2)) * ~earlier.T
    from_start = jnp.exp(log_decay.cumsum(-1))[..., None]

    def overlaps(x: Array) -> Array:
        return _einsum("hik,hjk->hij", x, k)[:, None] * between

    def read(x: Array) -> Array:
        return _einsum("hik,hgkv->hgiv", x, matrices) * from_start

    inverse = _invert(beta[..., None] * overlaps(k) * earlier)
    corrections = _einsum("hgij,hgjv->hgiv", inverse, beta[..., None] * (v - read(k)))
    out = read(q) + _einsum("hgij,hgjv->hgiv", overlaps(q), corrections)
    last = taken - 1
    added = _einsum("hjk,hgjv->hgkv", k, between[:, :, last, :, None] * corrections)
    return jnp.where(taken > 0, from_start[:, :, last, None] * matrices + added, matrices), out


def _invert(lower: Float32[Array, "... size size"]) -> Float32[Array, "... size size"]:
    """Of the identity plus a strictly `lower` triangle, by joining diagonal blocks in pairs."""
    index = np.arange(lower.shape[-1])
    differing = index[:, None] ^ index  # Its highest bit says which round joins the two.
    inverse = jnp.eye(len(index), dtype=lower.dtype) - lower * (differing == 1)
    for bit in range(1, (len(index) - 1).bit_length()):
        inverse -= _einsum("...ij,...jk,...kl->...il", inverse, lower * (differing >> bit == 1), inverse)
    return inverse
