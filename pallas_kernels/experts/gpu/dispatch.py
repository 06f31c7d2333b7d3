"""The second stage of routing: choosing each token's experts, and copying it into their groups of rows.

It gives what `route`, `sort_choices` and `gather_tokens` do. Every block chooses for all the tokens, which
takes less time than another stage would, and notes in shared memory a bit for each token of each expert.
A choice's row then follows from counting bits.

Warp roles: the warps of a block take the tokens in turn to choose for them. Then each warp of the stage
places one choice, whose token it has normalised while it waited for the logits.
"""

import dataclasses
import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.experts.gpu.grouped import Table
from pallas_kernels.experts.gpu.tiling import WARPGROUPS
from pallas_kernels.experts.groups import most_groups
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.simt import WARP, Float, Scalar, Word
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.mosaic.threads import block_barrier
from pallas_kernels.padding import cdiv

_WARPS = 4 * WARPGROUPS
_TOKENS_AT_ONCE = 4  # Of a warp, so that their reductions overlap.
_LEAST = -(2**31)


class Dispatched(NamedTuple):
    rows: Ref  # [groups * rows, hidden]. An empty row is never written.
    table: Table
    chosen: Ref  # [tokens, top_k], as are the rest. The router's experts, or -1 where there is no token.
    places: Ref  # Among `rows`.
    weights: Ref  # 0 for a choice that has no place.


class Own(NamedTuple):
    """Which tokens and experts count, unless all do."""

    real: Ref  # Nonzero for each row that holds a token.
    first_expert: Ref  # The router's number for the first of the stack.


@dataclasses.dataclass(frozen=True)
class Dispatch:
    tokens: int
    top_k: int
    normalize: bool
    stack: int  # The experts on this device.
    rows: int  # Of a group.
    eps: float

    @property
    def blocks(self) -> int:
        return cdiv(self.tokens * self.top_k, _WARPS)

    @property
    def groups(self) -> int:
        return most_groups(self.tokens * self.top_k, self.stack, self.rows)

    def result(self, hidden: int) -> Dispatched:
        like, choices = jax.ShapeDtypeStruct, (self.tokens, self.top_k)
        table = Table(like((1,), jnp.int32), like((self.groups,), jnp.int32))
        rows = like((self.groups * self.rows, hidden), jnp.bfloat16)
        return Dispatched(rows, table, *(like(choices, dtype) for dtype in ("int32", "int32", "float32")))

    def shared_memory(self) -> dict[str, Ref]:
        return {
            "takers": plgpu.SMEM((cdiv(self.tokens, 32), self.stack), jnp.int32),
            "chosen": plgpu.SMEM((self.tokens, self.top_k), jnp.int32),
            "weights": plgpu.SMEM((self.tokens, self.top_k), jnp.float32),
        }

    def run(
        self,
        block: Index,
        shared: Ref,
        x: Ref,
        scale: Ref,
        logits: Ref,
        own: Own,
        out: Dispatched,
        await_inputs: Wait,
        await_logits: Wait,
    ) -> None:
        (warp, lane), takers = simt.warp_and_lane(), shared["takers"]
        choice = block * _WARPS + warp
        token, place = lax.min(lax.div(choice, self.top_k), self.tokens - 1), lax.rem(choice, self.top_k)
        first_expert = 0 if own.first_expert is None else own.first_expert[0]

        @pl.loop(simt.thread_in_block(), takers.size, step=_WARPS * WARP)
        def _(word: Index) -> None:
            takers[lax.div(word, self.stack), lax.rem(word, self.stack)] = jnp.int32(0)

        columns = [first + 8 * lane for first in range(0, x.shape[1], 8 * WARP)]
        await_inputs()
        row = self._normalized(x, scale, token, columns)
        await_logits()
        at_once = min(_TOKENS_AT_ONCE, cdiv(self.tokens, _WARPS))

        @pl.loop(warp, self.tokens, step=_WARPS * at_once)
        def _(first: Index) -> None:
            tokens = [first + each * _WARPS for each in range(at_once)]
            self._choose(tokens, logits, own.real, first_expert, shared)

        block_barrier()
        chosen = shared["chosen"][token, place]
        expert = chosen - first_expert
        in_stack = (chosen >= 0) & (expert >= 0) & (expert < self.stack)
        before, used, rank = self._count(takers, jnp.clip(expert, 0, self.stack - 1), token)
        target, mine = before * self.rows + rank, choice < self.tokens * self.top_k
        for column, words in zip(columns, row, strict=True):
            store = functools.partial(simt.store_words, words, out.rows, target, column)
            pl.when(mine & in_stack & (column < x.shape[1]))(store)

        @pl.when(mine & (lane == 0))
        def _() -> None:
            out.chosen[token, place] = chosen
            out.places[token, place] = jnp.where(in_stack, target, 0)
            out.weights[token, place] = jnp.where(in_stack, shared["weights"][token, place], 0.0)
            opens_group = in_stack & (lax.rem(rank, self.rows) == 0)
            pl.when(opens_group)(lambda: out.table.experts.__setitem__(lax.div(target, self.rows), expert))
            pl.when(choice == 0)(lambda: out.table.used.__setitem__(0, used))

    def _normalized(self, x: Ref, scale: Ref, token: Index, columns: list[Index]) -> list[list[Word]]:
        hidden = x.shape[1]
        inside = [lax.min(column, hidden - 8) for column in columns]
        row = [simt.load_words(x, token, column) for column in inside]
        if scale is None:
            return row
        squares = (
            jnp.where(column < hidden, _sum(value * value for value in simt.unpacked(words)), 0.0)
            for column, words in zip(columns, row, strict=True)
        )
        factor = lax.rsqrt(simt.warp_sum(_sum(squares)) * (1 / hidden) + self.eps)

        def scaled(words: list[Word], column: Index) -> list[Word]:
            pairs = zip(simt.unpacked(words), simt.load_eight(scale, column), strict=True)
            return simt.packed([value * factor * own for value, own in pairs])

        return list(map(scaled, row, inside))

    def _choose(self, tokens: list[Index], logits: Ref, real: Ref, first_expert: Index, shared: Ref) -> None:
        lane, experts = simt.warp_and_lane()[1], logits.shape[1]
        numbers = [first + lane for first in range(0, experts, WARP)]
        inside = [lax.min(token, self.tokens - 1) for token in tokens]
        loaded = [[logits[token, lax.min(number, experts - 1)] for number in numbers] for token in inside]
        reals = [True if real is None else real[token] != 0 for token in inside]
        choices = [self._best(values, numbers, experts) for values in loaded]

        def note(token: Index, is_real: Scalar | bool, chosen: Word, weight: Float) -> None:
            shared["chosen"][token, lane] = jnp.where(is_real, chosen, -1)
            shared["weights"][token, lane] = weight
            expert, bit = chosen - first_expert, lax.shift_left(1, token & 31)
            take = functools.partial(simt.atomic_or, bit, shared["takers"], lax.div(token, 32), expert)
            pl.when(is_real & (expert >= 0) & (expert < self.stack))(take)

        for token, is_real, own in zip(tokens, reals, choices, strict=True):
            pl.when((token < self.tokens) & (lane < self.top_k))(
                functools.partial(note, token, is_real, *own)
            )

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
        total = simt.warp_sum(_sum(jnp.where(counts, jnp.exp(value - top), 0.0) for counts, value in terms))
        return chosen, jnp.exp(logit - top) / total

    def _count(self, takers: Ref, expert: Index, token: Index) -> tuple[Word, Word, Word]:
        """The groups of earlier experts, those of all, and the earlier tokens that took this expert."""
        lane, words = simt.warp_and_lane()[1], takers.shape[0]
        before, used = [], []
        for number in (first + lane for first in range(0, self.stack, WARP)):
            taken = _sum(
                simt.count_ones(takers[word, lax.min(number, self.stack - 1)]) for word in range(words)
            )
            groups = lax.div(taken + self.rows - 1, self.rows)
            before.append(jnp.where(number < expert, groups, 0))
            used.append(jnp.where(number < self.stack, groups, 0))
        earlier = jnp.where(lane < lax.div(token, 32), -1, lax.shift_left(1, token & 31) - 1)
        bits = jnp.where(lane <= lax.div(token, 32), takers[lax.min(lane, words - 1), expert] & earlier, 0)
        counts = _sum(before), _sum(used), simt.count_ones(bits)
        return tuple(simt.warp_reduce("add", count) for count in counts)  # type: ignore[return-value]


def _ordered(bits: Word) -> Word:
    """A float's bits as an integer that compares as the float does, and back."""
    return jnp.where(bits < 0, bits ^ 0x7FFFFFFF, bits)


def _sum(values: Iterable[Scalar]) -> Scalar:
    return functools.reduce(jnp.add, values)
