"""The last stage of routing: copying each token into the groups of its experts.

It gives what `sort_choices` and `gather_tokens` do. Each block notes in shared memory a bit for each token
of each expert. A choice's row then follows from counting bits.

Warp roles: the warps of a block take the tokens in turn, to read their choices or, for a few, to make them.
Then each warp of the stage places one choice, whose token it has normalised while it waited.
"""

import dataclasses
import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from pallas_kernels.experts.gpu.choose import Choices, Choose
from pallas_kernels.experts.gpu.grouped import Table
from pallas_kernels.experts.gpu.tiling import WARPS
from pallas_kernels.experts.groups import most_groups
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.simt import WARP, Word
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.mosaic.threads import block_barrier
from pallas_kernels.padding import cdiv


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

    def offset(self) -> Index:
        return 0 if self.first_expert is None else self.first_expert[0]


@dataclasses.dataclass(frozen=True)
class Dispatch:
    choose: Choose
    stack: int  # The experts on this device.
    rows: int  # Of a group.
    eps: float

    @property
    def tokens(self) -> int:
        return self.choose.tokens

    @property
    def top_k(self) -> int:
        return self.choose.top_k

    @property
    def blocks(self) -> int:
        return cdiv(self.tokens * self.top_k, WARPS)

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
        chosen_before: Choices | None,
        own: Own,
        out: Dispatched,
        await_inputs: Wait,
        await_logits: Wait,
    ) -> None:
        (warp, lane), takers = simt.warp_and_lane(), shared["takers"]
        choice = block * WARPS + warp
        token, place = lax.min(lax.div(choice, self.top_k), self.tokens - 1), lax.rem(choice, self.top_k)
        first_expert = own.offset()

        @pl.loop(simt.thread_in_block(), takers.size, step=WARPS * WARP)
        def _(word: Index) -> None:
            takers[lax.div(word, self.stack), lax.rem(word, self.stack)] = jnp.int32(0)

        columns = [first + 8 * lane for first in range(0, x.shape[1], 8 * WARP)]
        await_inputs()
        row = self._normalized(x, scale, token, columns)
        await_logits()
        tokens = [first + warp for first in range(0, self.tokens, WARPS)]
        inside = [lax.min(each, self.tokens - 1) for each in tokens]
        if chosen_before is None:
            choices = [self.choose.for_token(logits, own.real, each) for each in inside]
        else:
            at = lax.min(lane, self.top_k - 1)
            choices = [Choices(*(ref[each, at] for ref in chosen_before)) for each in inside]

        def note(token: Index, choices: Choices) -> None:
            shared["chosen"][token, lane], shared["weights"][token, lane] = choices
            expert, bit = choices.experts - first_expert, lax.shift_left(1, token & 31)
            take = functools.partial(simt.atomic_or, bit, takers, lax.div(token, 32), expert)
            pl.when((expert >= 0) & (expert < self.stack))(take)

        for each, its in zip(tokens, choices, strict=True):
            pl.when((each < self.tokens) & (lane < self.top_k))(functools.partial(note, each, its))
        block_barrier()
        chosen = shared["chosen"][token, place]
        expert = chosen - first_expert
        in_stack = (expert >= 0) & (expert < self.stack)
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

    def _normalized(self, x: Ref, scale: Ref, token: Index, columns: list[Word]) -> list[list[Word]]:
        hidden = x.shape[1]
        inside = [lax.min(column, hidden - 8) for column in columns]
        row = [simt.load_words(x, token, column) for column in inside]
        if scale is None:
            return row
        squares = (
            jnp.where(column < hidden, simt.total(value * value for value in simt.unpacked(words)), 0.0)
            for column, words in zip(columns, row, strict=True)
        )
        factor = lax.rsqrt(simt.warp_sum(simt.total(squares)) * (1 / hidden) + self.eps)

        def scaled(words: list[Word], column: Index) -> list[Word]:
            pairs = zip(simt.unpacked(words), simt.load_eight(scale, column), strict=True)
            return simt.packed([value * factor * own for value, own in pairs])

        return list(map(scaled, row, inside))

    def _count(self, takers: Ref, expert: Index, token: Index) -> tuple[Word, Word, Word]:
        """The groups of earlier experts, those of all, and the earlier tokens that took this expert."""
        lane, words = simt.warp_and_lane()[1], takers.shape[0]
        before, used = [], []
        for number in (first + lane for first in range(0, self.stack, WARP)):
            taken = simt.total(
                simt.count_ones(takers[word, lax.min(number, self.stack - 1)]) for word in range(words)
            )
            groups = lax.div(taken + self.rows - 1, self.rows)
            before.append(jnp.where(number < expert, groups, 0))
            used.append(jnp.where(number < self.stack, groups, 0))
        earlier = jnp.where(lane < lax.div(token, 32), -1, lax.shift_left(1, token & 31) - 1)
        bits = jnp.where(lane <= lax.div(token, 32), takers[lax.min(lane, words - 1), expert] & earlier, 0)
        counts = simt.total(before), simt.total(used), simt.count_ones(bits)
        return tuple(simt.warp_reduce("add", count) for count in counts)  # type: ignore[return-value]
