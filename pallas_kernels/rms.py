"""The RMS norm in plain XLA, which both operations can fuse."""

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Float32


def rms_norm(
    x: Float[Array, "... size"], scale: Float32[Array, " size"], eps: float
) -> Float32[Array, "... size"]:
    x = x.astype(jnp.float32)
    return x * lax.rsqrt(jnp.square(x).mean(-1, keepdims=True) + eps) * scale
