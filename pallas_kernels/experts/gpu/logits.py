"""The first stage of routing: the router's logits, from the residual stream before its norm.

A block has EXPERTS experts and TOKENS tokens. It holds its share of the router in registers while it waits.
The tensor cores multiply each float32 weight as the sum of three bfloat16s, which loses nothing.

Warp roles: all warps take chunks of the inputs in turn. The first threads then add up what they found.
"""

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.matmul.gpu.adapters import CHUNK
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.simt import Float, Word
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.mosaic.threads import block_barrier
from pallas_kernels.padding import cdiv

TOKENS, EXPERTS = 16, 8  # The sides of mma's result.


class RouterOperands(NamedTuple):
    weight: Ref
    bias: Ref
    scale: Ref  # Of the norm before, if there is one.


@dataclasses.dataclass(frozen=True)
class Logits:
    tokens: int
    experts: int
    eps: float

    @property
    def blocks(self) -> int:
        return cdiv(self.tokens, TOKENS) * cdiv(self.experts, EXPERTS)

    @property
    def result(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct((self.tokens, self.experts), jnp.float32)

    def shared_memory(self) -> dict[str, Ref]:
        """After a token's logits comes its sum of squares."""
        return {"parts": plgpu.SMEM((simt.block_warps(), TOKENS, EXPERTS + 1), jnp.float32)}

    def run(
        self,
        block: Index,
        shared: Ref,
        x: Ref,
        router: RouterOperands,
        out: Ref,
        await_inputs: Wait,
    ) -> None:
        parts, tiles = shared["parts"], cdiv(self.experts, EXPERTS)
        first_token, first_expert = lax.div(block, tiles) * TOKENS, lax.rem(block, tiles) * EXPERTS
        thread = simt.thread_in_block()
        own_token, own_expert = lax.div(thread, EXPERTS), lax.rem(thread, EXPERTS)
        bias = (
            0.0 if router.bias is None else router.bias[lax.min(first_expert + own_expert, self.experts - 1)]
        )

        self._multiply(x, router, first_token, first_expert, parts, await_inputs)
        block_barrier()

        token, expert = first_token + own_token, first_expert + own_expert

        @pl.when((own_token < TOKENS) & (token < self.tokens) & (expert < self.experts))
        def _() -> None:
            def total(column: Index) -> Float:
                return simt.total(parts[i, own_token, column] for i in range(parts.shape[0]))

            logit = total(own_expert)
            if router.scale is not None:
                logit *= lax.rsqrt(total(EXPERTS) * (1 / x.shape[1]) + self.eps)
            out[token, expert] = logit + bias

    def _multiply(
        self, x: Ref, router: RouterOperands, token: Index, expert: Index, parts: Ref, await_inputs: Wait
    ) -> None:
        """A thread holds eight consecutive inputs of both factors. It is not mma's order, but both agree."""
        (warp, lane), hidden = simt.warp_and_lane(), x.shape[1]
        row, quarter = lax.div(lane, 4), lax.rem(lane, 4)
        own_expert = lax.min(expert + row, self.experts - 1)
        chunks = []
        for first in range(0, hidden, simt.block_warps() * CHUNK):
            wanted = first + warp * CHUNK + quarter * 8
            column = lax.min(wanted, hidden - 8)
            weights = simt.load_eight(router.weight, own_expert, column)
            if router.scale is not None:
                weights = list(map(jnp.multiply, weights, simt.load_eight(router.scale, column)))
            chunks.append((column, wanted < hidden, weights))
        await_inputs()

        halves = [
            lax.min(token + row + first, self.tokens - 1) for first in range(0, min(self.tokens, TOKENS), 8)
        ]
        loaded = [[simt.load_words(x, own, column) for own in halves] for column, _, _ in chunks]
        sums, squares = [jnp.float32(0)] * 4, [jnp.float32(0)] * len(halves)
        for (_, inside, weights), words in zip(chunks, loaded, strict=True):
            words = [[jnp.where(inside, word, 0) for word in half] for half in words]
            for half, own in enumerate(words if router.scale is not None else ()):
                squares[half] += simt.total(value * value for value in simt.unpacked(own))
            upper, lower = words[0], words[-1]
            for term in _bfloat16_terms(weights):
                for i in (0, 2):
                    sums = simt.warp_mma(
                        sums, (upper[i], lower[i], upper[i + 1], lower[i + 1]), term[i : i + 2]
                    )
        for half, own in enumerate(squares):
            target = parts.at[warp, row + 8 * half]
            target[2 * quarter], target[2 * quarter + 1] = sums[2 * half : 2 * half + 2]
            pl.when(quarter == 0)(functools.partial(target.__setitem__, EXPERTS, simt.warp_sum(own, 4)))


def _bfloat16_terms(values: list[Float]) -> Iterator[list[Word]]:
    for _ in range(2):
        yield (words := simt.packed(values))
        values = list(map(jnp.subtract, values, simt.unpacked(words)))
    yield simt.packed(values)
