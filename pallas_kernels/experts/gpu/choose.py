"""The second stage of routing: each token's experts and their weights, as `route` gives them.

Warp roles: a warp has one token. Its lanes share the experts out, and lane i ends with the ith choice.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.experts.gpu.tiling import WARPS
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.simt import WARP, Float, Word
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.padding import cdiv

_LEAST = -(2**31)  # The key of an expert that is taken already, or does not exist.


class Choices(NamedTuple):
    """Arrays of [tokens, top_k], or one lane's values."""

    experts: Ref  # -1 where there is no token.
    weights: Ref


@dataclasses.dataclass(frozen=True)
class Choose:
    tokens: int
    top_k: int
    normalize: bool

    @property
    def blocks(self) -> int:
        return cdiv(self.tokens, WARPS)

    @property
    def result(self) -> Choices:
        return Choices(*(jax.ShapeDtypeStruct((self.tokens, self.top_k), t) for t in ("int32", "float32")))

    def shared_memory(self) -> dict[str, Ref]:
        return {}

    def run(
        self, block: Index, shared: Ref, logits: Ref, real: Ref, out: Choices, await_logits: Wait
    ) -> None:
        warp, lane = simt.warp_and_lane()
        token = block * WARPS + warp
        await_logits()
        choices = self.for_token(logits, real, lax.min(token, self.tokens - 1))

        @pl.when((token < self.tokens) & (lane < self.top_k))
        def _() -> None:
            out.experts[token, lane], out.weights[token, lane] = choices

    def for_token(self, logits: Ref, real: Ref, token: Index) -> Choices:
        lane, experts = simt.warp_and_lane()[1], logits.shape[1]
        numbers = [first + lane for first in range(0, experts, WARP)]
        values = [logits[token, lax.min(number, experts - 1)] for number in numbers]
        is_real = True if real is None else real[token] != 0
        chosen, weight = self._best(values, numbers, experts)
        return Choices(jnp.where(is_real, chosen, -1), weight)

    def _best(self, values: list[Float], numbers: list[Word], experts: int) -> tuple[Word, Float]:
        """From the logits of the experts `numbers`, the choice whose place is this lane's, and its weight."""
        lane = simt.warp_and_lane()[1]
        keys = [
            jnp.where(
                number < experts,
                lax.max(_ordered(lax.bitcast_convert_type(value, jnp.int32)), _LEAST + 1),
                _LEAST,
            )
            for value, number in zip(values, numbers, strict=True)
        ]
        chosen, chosen_key, bests = jnp.int32(0), jnp.int32(0), []
        for place in range(self.top_k):
            bests.append(best := simt.warp_reduce("max", functools.reduce(lax.max, keys)))
            equal = (
                jnp.where(key == best, number, experts) for key, number in zip(keys, numbers, strict=True)
            )
            winner = simt.warp_reduce("min", functools.reduce(lax.min, equal))
            keys = [jnp.where(n == winner, _LEAST, key) for key, n in zip(keys, numbers, strict=True)]
            chosen, chosen_key = (
                jnp.where(lane == place, *pair) for pair in ((winner, chosen), (best, chosen_key))
            )

        top, logit = (lax.bitcast_convert_type(_ordered(key), jnp.float32) for key in (bests[0], chosen_key))
        terms = [(lane < self.top_k, logit)]
        if not self.normalize:
            terms = [(number < experts, value) for number, value in zip(numbers, values, strict=True)]
        total = simt.warp_sum(
            simt.total(jnp.where(counts, jnp.exp(value - top), 0.0) for counts, value in terms)
        )
        return chosen, jnp.exp(logit - top) / total


def _ordered(bits: Word) -> Word:
    """A float's bits as an integer that compares as the float does, and back."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)
