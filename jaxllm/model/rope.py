"""Rotary position embeddings."""

import dataclasses

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Float32, Int32


@dataclasses.dataclass(frozen=True)
class Rope:
    """Dimension i turns with dimension i + len(frequencies), by position * frequencies[i]."""

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)


def rotate(
    x: Float[Array, "tokens heads dim"], positions: Int32[Array, " tokens"], rope: Rope
) -> Float32[Array, "tokens heads dim"]:
    angles = positions[:, None, None].astype(jnp.float32) * np.float32(rope.frequencies)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    first, second = jnp.split(x.astype(jnp.float32), 2, axis=-1)
    return jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
