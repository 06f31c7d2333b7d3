"""Rotary position embeddings.

Some kinds choose their frequencies by a sequence's length. Cached keys cannot be turned again, so the choice
is made once, from the sequence's horizon: the length that it may reach.
"""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32


@dataclasses.dataclass(frozen=True)
class Stretch:
    """The frequencies of a sequence whose horizon is beyond `trained_len`."""

    kind: Literal["longrope", "ntk", "stepped_ntk"]
    trained_len: int
    factor: float = 1.0
    long_frequencies: tuple[float, ...] = dataclasses.field(default=(), repr=False)

    def frequencies(
        self, plain: Float32[np.ndarray, " pairs"], horizons: Int32[Array, "tokens 1"]
    ) -> Float32[Array, "tokens pairs"]:
        if self.kind == "longrope":
            return jnp.where(horizons > self.trained_len, np.float32(self.long_frequencies), plain)
        if self.kind == "ntk":
            alpha = 1 + self.factor * jnp.maximum(horizons - self.trained_len, 0) / self.trained_len
        else:  # 1, then 3, 7, 15... with each doubling of the length.
            alpha = (2 << (32 - lax.clz(jnp.maximum(horizons - 1, 0) // self.trained_len))) - 1.0
        return plain * alpha ** -np.linspace(0, 1, len(plain), dtype=np.float32)


@dataclasses.dataclass(frozen=True)
class Rope:
    """Dimension i turns with dimension i + len(frequencies), by position * frequencies[i].

    The turned dimensions are multiplied by `amplitude`. Any after them are left alone.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0
    stretch: Stretch | None = None

    def frequency_set(self, horizon: int) -> int:
        if self.stretch is None or horizon <= self.stretch.trained_len:
            return 0
        return 1 if self.stretch.kind == "longrope" else horizon


def turns(
    positions: Int32[Array, " tokens"], horizons: Int32[Array, " tokens"], rope: Rope
) -> Float32[Array, "tokens 2*pairs"]:
    """The cosines, then the sines, by which each token's queries and keys turn."""
    frequencies: Any = np.array(rope.frequencies, np.float32)
    if rope.stretch is not None:
        frequencies = rope.stretch.frequencies(frequencies, horizons[:, None])
    angles = positions[:, None].astype(jnp.float32) * frequencies
    return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1) * rope.amplitude
