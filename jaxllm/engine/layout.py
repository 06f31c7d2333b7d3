"""How a step's inputs are packed into two arrays, since each transfer to the device has a fixed cost."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxllm.engine.replicas import Step
from jaxllm.engine.request import Generation
from jaxllm.engine.scheduler import Plan


class Body(NamedTuple):
    """The shape of a pass through the layers. In a `decode` pass each sequence has one new token."""

    tokens: int
    decode: bool
    max_batch: int
    table_width: int
    shares_pages: bool = False  # Attention reads a common prefix once for all its sequences.

    @property
    def sequences(self) -> int:
        return min(self.tokens, self.max_batch)

    @property
    def size(self) -> int:
        return self.tokens + self.sequences * (4 + self.table_width)

    def unpack(self, packed: Any) -> tuple[Any, ...]:
        """Tokens, each sequence's (start, cached, new, horizon), and the page table."""
        end = self.tokens + 4 * self.sequences
        table = packed[end:].reshape(self.sequences, self.table_width)
        return packed[: self.tokens], packed[self.tokens : end].reshape(4, -1), table

    def pack(
        self, step: Step, previous: Sequence[Iterable[Generation]]
    ) -> Int32[np.ndarray, "replicas size"]:
        """`previous` has the requests of each replica's last draw."""
        packed = np.zeros((len(step), self.size), np.int32)
        for replica, plan in enumerate(step):
            if plan.chunks:
                self._fill(packed[replica], plan, dict(zip(previous[replica], itertools.count())))
        return packed

    def _fill(self, packed: Int32[np.ndarray, " size"], plan: Plan, previous_rows: Mapping[Any, int]) -> None:
        """A token that is still on the device is written as -1 minus its row in the previous draw."""
        tokens, spans, table = self.unpack(packed)
        flat: list[int] = []
        for sequence, (request, start, size, _) in enumerate(plan.chunks):
            flat += request.tokens[start : start + size]
            if start + size > len(request.tokens):
                flat.append(-1 - previous_rows[request])
            table[sequence, : len(request.pages)] = request.pages
        tokens[: len(flat)] = flat
        requests, cached, new, starts = zip(*plan.chunks, strict=True)
        spans[:, : len(plan.chunks)] = starts, cached, new, [request.horizon for request in requests]


DRAW = np.dtype(
    [(name, np.uint32) for name in ("key_high", "key_low")]
    + [(name, np.int32) for name in ("row", "position", "slot", "min_length", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")]
)
"""One row's sampling options. Every field has four bytes, so that the rows travel as one int32 array."""

_ROW, _POSITION = map((DRAW.names or ()).index, ("row", "position"))


class Draw(NamedTuple):
    """What stays the same in all the draws of a request."""

    packed: bytes
    slot: int  # Its row of the History; out of range if it needs none.

    @staticmethod
    def of(request: Generation, slot: int) -> "Draw":
        options = request.sampling
        fields = (
            *divmod(request.key, 2**32),
            *(
                0,
                0,
                slot,
                min(len(request.prompt) + options.min_tokens, request.max_length),
                options.top_k or 0,
            ),
            *(options.temperature, options.top_p or 1.0, options.min_p or 0.0),
            *(options.repetition_penalty, options.presence_penalty, options.frequency_penalty),
        )
        return Draw(np.array(fields, DRAW).tobytes(), slot)


def pack_draws(
    step: Step, draws: Sequence[Mapping[Generation, Draw]], rows: int, no_slot: int
) -> Int32[np.ndarray, "replicas*rows fields"]:
    unused = _unused_draw(no_slot)
    records: list[bytes] = []
    positions: list[int] = []
    sources: list[int] = []
    for plan, replica in zip(step, draws, strict=True):
        sources += [*plan.draws.values()] + [0] * (rows - len(replica))
        records += [draw.packed for draw in replica.values()] + [unused * (rows - len(replica))]
        positions += [request.length - 1 for request in replica] + [0] * (rows - len(replica))
    table = np.frombuffer(bytearray().join(records), np.int32).reshape(len(positions), -1)
    table[:, _ROW], table[:, _POSITION] = sources, positions
    return table


@functools.cache
def _unused_draw(no_slot: int) -> bytes:
    record = np.zeros((), DRAW)
    record["slot"] = no_slot
    return record.tobytes()
