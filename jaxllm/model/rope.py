"""Rotary position embeddings.

Some kinds choose their frequencies by a sequence's length. As in transformers, a prompt's tokens all go by
the prompt's length, here its `rope_length`, and a later token by the length that the sequence has reached.
"""

import dataclasses
from typing import Any, Literal

import jax.numpy as jnp
import numpy as np
from jax import lax
from jaxtyping import Array, Float32, Int32

from jaxllm.model.part import register


@register("jaxllm.Stretch")
@dataclasses.dataclass(frozen=True)
class Stretch:
    """The frequencies of a sequence that is longer than `trained_len`.

    "ntk" changes them a little with every token, and leaves earlier keys as they are. "stepped_ntk" keeps the
    prompt's. "longrope" has two sets that do not mix, so a sequence that changes sides is computed again.
    """

    kind: Literal["longrope", "ntk", "stepped_ntk"]
    trained_len: int
    factor: float = 1.0
    long_frequencies: tuple[float, ...] = dataclasses.field(default=(), repr=False)

    @property
    def recomputes(self) -> bool:
        return self.kind == "longrope"

    @property
    def keeps_the_prompts(self) -> bool:
        return self.kind == "stepped_ntk"

    def frequency_set(self, rope_length: int) -> int:
        """Equal for two sequences only if they rotate their keys alike, and so may share pages."""
        if rope_length <= self.trained_len:
            return 0
        return 1 if self.kind == "longrope" else rope_length

    def frequencies(
        self, plain: Float32[np.ndarray, " pairs"], lengths: Int32[Array, "tokens 1"]
    ) -> Float32[Array, "tokens pairs"]:
        if self.kind == "longrope":
            return jnp.where(lengths > self.trained_len, np.float32(self.long_frequencies), plain)
        if self.kind == "ntk":
            alpha = 1 + self.factor * jnp.maximum(lengths - self.trained_len, 0) / self.trained_len
        else:  # 1, then 3, 7, 15... with each doubling of the length.
            alpha = (2 << (32 - lax.clz(jnp.maximum(lengths - 1, 0) // self.trained_len))) - 1.0
        return plain * alpha ** -np.linspace(0, 1, len(plain), dtype=np.float32)


@register("jaxllm.Rope")
@dataclasses.dataclass(frozen=True)
class Rope:
    """Dimension i turns with dimension i + len(frequencies), by position * frequencies[i].

    The turned dimensions are multiplied by `amplitude`. Any after them are left alone.
    """

    frequencies: tuple[float, ...] = dataclasses.field(repr=False)
    amplitude: float = 1.0
    stretch: Stretch | None = None

    def cos_sin(
        self, positions: Int32[Array, " tokens"], rope_lengths: Int32[Array, " tokens"]
    ) -> Float32[Array, "tokens 2*pairs"]:
        """The cosines, then the sines, by which each token's queries and keys turn."""
        frequencies: Any = np.array(self.frequencies, np.float32)
        if stretch := self.stretch:
            lengths = rope_lengths if stretch.keeps_the_prompts else jnp.maximum(rope_lengths, positions + 1)
            frequencies = stretch.frequencies(frequencies, lengths[:, None])
        angles = positions[:, None].astype(jnp.float32) * frequencies
        return jnp.concatenate([jnp.cos(angles), jnp.sin(angles)], axis=-1) * self.amplitude
