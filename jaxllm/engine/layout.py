"""How a step's inputs are packed into two arrays, since each transfer to the device has a fixed cost."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxllm.engine.request import Generation
from jaxllm.engine.scheduler import Plan


class Body(NamedTuple):
    """The shape of a pass through the layers. In a `decode` pass each sequence has one new token."""

    tokens: int
    decode: bool
    max_batch: int
    table_width: int

    @property
    def sequences(self) -> int:
        return min(self.tokens, self.max_batch)

    @property
    def size(self) -> int:
        return self.tokens + self.max_batch + self.sequences * (4 + self.table_width)

    def unpack(self, packed: Any) -> tuple[Any, ...]:
        """Tokens, the rows to draw from, each sequence's (start, cached, new, horizon), the page table."""
        rows = self.tokens + self.max_batch
        spans = rows + 4 * self.sequences
        table = packed[spans:].reshape(self.sequences, self.table_width)
        return packed[: self.tokens], packed[self.tokens : rows], packed[rows:spans].reshape(4, -1), table

    def pack(self, plan: Plan, previous_rows: Mapping[Any, int]) -> Int32[np.ndarray, " size"]:
        """A token that is still on the device is written as -1 minus its row in the previous draw."""
        packed = np.zeros(self.size, np.int32)
        tokens, rows, spans, table = self.unpack(packed)
        flat: list[int] = []
        for sequence, (request, start, size, _) in enumerate(plan.chunks):
            flat += request.tokens[start : start + size]
            if start + size > len(request.tokens):
                flat.append(-1 - previous_rows[request])
            table[sequence, : len(request.pages)] = request.pages
        tokens[: len(flat)] = flat
        rows[: len(plan.draws)] = list(plan.draws.values())
        requests, cached, new, starts = zip(*plan.chunks, strict=True)
        spans[:, : len(plan.chunks)] = starts, cached, new, [request.horizon for request in requests]
        return packed


DRAW = np.dtype(
    [(name, np.uint32) for name in ("key_high", "key_low")]
    + [(name, np.int32) for name in ("position", "slot", "min_length", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")]
)
"""One row's sampling options. Every field has four bytes, so that the rows travel as one int32 array."""


class Draw(NamedTuple):
    """What stays the same in all the draws of a request."""

    packed: bytes
    slot: int  # Its row of the History; out of range if it needs none.

    @staticmethod
    def of(request: Generation, slot: int) -> "Draw":
        options = request.sampling
        fields = (
            *divmod(request.key, 2**32),
            *(0, slot, min(len(request.prompt) + options.min_tokens, request.max_length), options.top_k or 0),
            *(options.temperature, options.top_p or 1.0, options.min_p or 0.0),
            *(options.repetition_penalty, options.presence_penalty, options.frequency_penalty),
        )
        return Draw(np.array(fields, DRAW).tobytes(), slot)


def pack_draws(draws: Mapping[Generation, Draw], rows: int, no_slot: int) -> Int32[np.ndarray, "rows fields"]:
    records = bytearray().join([draw.packed for draw in draws.values()]).ljust(rows * DRAW.itemsize, b"\0")
    table = np.frombuffer(records, DRAW)
    table["position"][: len(draws)] = [request.length - 1 for request in draws]
    table["slot"][len(draws) :] = no_slot
    return table.view(np.int32).reshape(rows, -1)
