"""How a step's inputs are packed into two arrays, since each transfer to the device has a fixed cost."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.replicas import Step
from jaxllm.engine.scheduling.scheduler import Plan


class ForwardShape(NamedTuple):
    """The shape of a pass through the layers. In a `decode` pass each sequence has one new token, and in
    a `short` one also some guesses. In both, no sequence may read what another writes.
    """

    tokens: int
    decode: bool
    max_batch: int
    table_width: int
    shares_pages: bool = False  # Attention reads a common prefix once for all its sequences.
    short: bool = False

    @property
    def max_new(self) -> int:
        """Any other pass claims more than a short one, however small it is, to promise attention nothing."""
        return 1 if self.decode else MAX_DRAFTS + 1 if self.short else max(self.tokens, MAX_DRAFTS + 2)

    @property
    def sequences(self) -> int:
        return min(self.tokens, self.max_batch)

    @property
    def size(self) -> int:
        """The last word is for `programs.section`."""
        return self.tokens + self.sequences * (4 + self.table_width) + 1

    def holds(self, sequences: int, tokens: int) -> bool:
        return sequences <= self.sequences and tokens <= self.tokens

    def unpack(self, packed: Any) -> tuple[Any, ...]:
        """Tokens, each sequence's (start, cached, new, rope_length), and the page table."""
        end = self.tokens + 4 * self.sequences
        table = packed[end:-1].reshape(self.sequences, self.table_width)
        return packed[: self.tokens], packed[self.tokens : end].reshape(4, -1), table

    def pack(
        self, step: Step, previous: Sequence[Iterable[GenerationRequest]]
    ) -> Int32[np.ndarray, "replicas size"]:
        """`previous` has the requests of each replica's last draw."""
        packed = np.zeros((len(step), self.size), np.int32)
        for replica, plan in enumerate(step):
            if plan.chunks:
                self._fill(packed[replica], plan, dict(zip(previous[replica], itertools.count())))
        return packed

    def _fill(self, packed: Int32[np.ndarray, " size"], plan: Plan, previous_rows: Mapping[Any, int]) -> None:
        """A token that is still on the device is written as -1 minus its place in the previous draw."""
        tokens, spans, table = self.unpack(packed)
        flat: list[int] = []
        drafts: Mapping[Any, list[int]] = plan.drafts
        for sequence, (request, start, size, _) in enumerate(plan.chunks):
            flat += request.tokens[start : start + size]
            if start >= len(request.tokens):
                flat.append(-1 - previous_rows[request])
            flat += drafts.get(request, ())
            table[sequence, : len(request.pages)] = request.pages
        tokens[: len(flat)] = flat
        requests, cached, new, starts = zip(*plan.chunks, strict=True)
        spans[:, : len(plan.chunks)] = starts, cached, new, [request.rope_length for request in requests]


DRAW = np.dtype(
    [(name, np.uint32) for name in ("key_high", "key_low")]
    + [(name, np.int32) for name in ("row", "guess", "slot", "min_length", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")]
)
"""One row's sampling options. Every field has four bytes, so that the rows travel as one int32 array.

`guess` is what the row takes the draw of the row before it to be, or -1 if it follows a known token.
"""

_ROW, _GUESS = map((DRAW.names or ()).index, ("row", "guess"))


class Draw(NamedTuple):
    """What stays the same in all the draws of a request."""

    packed: bytes
    slot: int  # Its row of the History; out of range if it needs none.

    @staticmethod
    def of(request: GenerationRequest, slot: int) -> "Draw":
        options = request.sampling
        fields = (
            *divmod(request.key, 2**32),
            *(0, 0, slot),
            *(min(len(request.prompt) + options.min_tokens, request.max_length), options.top_k or 0),
            *(options.temperature, options.top_p or 1.0, options.min_p or 0.0),
            *(options.repetition_penalty, options.presence_penalty, options.frequency_penalty),
        )
        return Draw(np.array(fields, DRAW).tobytes(), slot)


def pack_draws(
    step: Step, draws: Sequence[Mapping[GenerationRequest, Draw]], rows: int, no_slot: int
) -> Int32[np.ndarray, "replicas*rows fields"]:
    unused = _unused_draw(no_slot)
    records: list[bytes] = []
    sources: list[int] = []
    guesses: list[int] = []
    for plan, replica in zip(step, draws, strict=True):
        if plan.drafts:
            for request, row in plan.draws.items():
                run = [-1, *plan.drafts.get(request, ())]
                records += [replica[request].packed] * len(run)
                sources += range(row, row + len(run))
                guesses += run
        else:
            records += [draw.packed for draw in replica.values()]
            sources += plan.draws.values()
        spare = -len(records) % rows if replica else rows
        records += [unused] * spare
        sources += [0] * spare
        guesses += [-1] * (len(records) - len(guesses))
    table = np.frombuffer(bytearray().join(records), np.int32).reshape(len(records), -1)
    table[:, _ROW], table[:, _GUESS] = sources, guesses
    return table


@functools.cache
def _unused_draw(no_slot: int) -> bytes:
    record = np.zeros((), DRAW)
    record["slot"] = no_slot
    return record.tobytes()
