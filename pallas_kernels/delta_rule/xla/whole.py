"""The delta rule over whole sequences, a chunk at a time. It is differentiable."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int32

from pallas_kernels.delta_rule.operands import DeltaWeights
from pallas_kernels.delta_rule.xla.chunk import CHUNK, advance


def delta_rule(
    inputs: Float[Array, "batch length columns"],
    weights: DeltaWeights,
    positions: Int32[Array, "batch length"] | None = None,
) -> Float[Array, "batch length value_heads value_dim"]:
    """With `positions`, a new sequence starts wherever they are 0."""
    (batch, length, _), sizes = inputs.shape, weights.sizes
    size = min(CHUNK, length)
    if positions is None:
        positions = jnp.broadcast_to(jnp.arange(length), (batch, length))

    def in_chunks(x: Array) -> Array:
        x = jnp.pad(x, [(0, 0), (0, -length % size), *[(0, 0)] * (x.ndim - 2)])
        return x.reshape(batch, x.shape[1] // size, size, *x.shape[2:]).swapaxes(0, 1)

    @jax.checkpoint  # A gradient then keeps only each chunk's first matrices.
    def step(before: tuple[Array, Array], chunk: tuple[Array, Array]) -> tuple[tuple[Array, Array], Array]:
        window = jnp.concatenate([before[1], chunk[0]], axis=1)
        matrices, out = jax.vmap(functools.partial(advance, weights, taken=size))(before[0], window, chunk[1])
        return (matrices, window[:, size:]), out.astype(inputs.dtype)

    nothing = (
        jnp.zeros((batch, sizes.value_heads, sizes.key_dim * sizes.value_dim), jnp.float32),
        jnp.zeros((batch, sizes.taps - 1, sizes.columns), inputs.dtype),
    )
    _, out = lax.scan(step, nothing, (in_chunks(inputs), in_chunks(positions)))
    return lax.collapse(out.swapaxes(0, 1), 1, 3)[:, :length]
