"""How a step's inputs are packed into two arrays, since each transfer to the device has a fixed cost."""

import functools
import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Int32

from jaxllm.cache.groups import CacheGroup
from jaxllm.engine.limits import MAX_DRAFTS, Limits
from jaxllm.engine.request import GenerationRequest, Request
from jaxllm.engine.scheduling.plan import Plan, Step


class ForwardShape(NamedTuple):
    """The shape of a pass through the layers. In a `decode` pass each sequence has one new token, and in
    a `short` one also some drafts. In both, no sequence may read what another writes.
    """

    tokens: int
    decode: bool
    max_batch: int
    groups: tuple[CacheGroup, ...]
    widths: tuple[int, ...]  # Of each group's page tables.
    page_size: int
    shares_pages: bool = False  # Attention reads a common prefix once for all its sequences.
    short: bool = False
    adapters: int = 0  # The slots that its sequences choose among; with none, it runs the base model.
    routes: bool = False  # It returns the experts that its tokens took.
    recurrent: bool = False  # Its sequences have states too.

    @staticmethod
    def of(limits: Limits, tokens: int, decode: bool = False, short_batch: int = 0) -> "ForwardShape":
        """With `short_batch`, a short pass of that many sequences."""
        batch, short = short_batch or limits.max_batch, short_batch > 0
        shape = ForwardShape(tokens, decode, batch, limits.groups, (), limits.page_size, short=short)
        widths = tuple(limits.table_width(group.window, shape.max_new) for group in limits.groups)
        return shape._replace(widths=widths, recurrent=limits.recurrent)

    @property
    def max_new(self) -> int:
        """The most new tokens that a sequence may have. Up to MAX_DRAFTS + 1, attention takes a shortcut
        that is wrong if one sequence reads what another writes, so a pass with prompts states more.
        """
        return 1 if self.decode else MAX_DRAFTS + 1 if self.short else max(self.tokens, MAX_DRAFTS + 2)

    @property
    def sequences(self) -> int:
        return min(self.tokens, self.max_batch)

    @property
    def _spans(self) -> int:
        return 5 if self.adapters else 4

    @property
    def size(self) -> int:
        """The last word is for `programs.forward_layer_group`."""
        return self.tokens + self.sequences * (self._spans + self.columns[-1].stop + 2 * self.recurrent) + 1

    @property
    def columns(self) -> tuple[range, ...]:
        """Each group's pages in a sequence's row. Before a window's comes the position that they start at."""
        return _columns(self.groups, self.widths)

    def holds(self, sequences: int, tokens: int) -> bool:
        return sequences <= self.sequences and tokens <= self.tokens

    def unpack(self, packed: Any) -> tuple[Any, ...]:
        """Tokens, each sequence's (start, cached, new, rope_length, any adapter's slot), and its pages.

        Where several steps share the launch, `new` is the number of them that the sequence takes.
        In a recurrent model, its pages are followed by its number of drafts and its slot.
        """
        end = self.tokens + self._spans * self.sequences
        table = packed[end:-1].reshape(self.sequences, -1)
        return packed[: self.tokens], packed[self.tokens : end].reshape(self._spans, -1), table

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
        for request, start, size, _ in plan.chunks:
            flat += request.tokens[start : start + size]
            if start >= len(request.tokens):
                flat.append(-1 - previous_rows[request])
            flat += drafts.get(request, ())
        tokens[: len(flat)] = flat
        requests, cached, new, starts = zip(*plan.chunks, strict=True)
        spans[:4, : len(plan.chunks)] = (
            starts,
            cached,
            plan.counts or new,
            [request.rope_length for request in requests],
        )
        if self.adapters:
            spans[4, : len(requests)] = [each.adapter.slot if each.adapter else -1 for each in requests]
        self._fill_tables(table, requests)
        if self.recurrent:
            table[: len(requests), -2:] = [
                (max(start + size - request.cached, 0), request.state and request.state.slot)
                for request, start, size, _ in plan.chunks
            ]

    def _fill_tables(
        self, table: Int32[np.ndarray, "sequences columns"], requests: Sequence[Request]
    ) -> None:
        words = table.reshape(-1).data  # Several times quicker than NumPy for short runs.
        for number, (group, columns) in enumerate(zip(self.groups, self.columns, strict=True)):
            for request, start in zip(requests, itertools.count(columns.start, table.shape[1])):
                pages = request.tables[number].pages
                if group.window:
                    words[start - 1] = request.tables[number].first * self.page_size
                    pages = pages[: len(columns)]  # A prompt may already have those of its next chunk.
                words[start : start + len(pages)] = pages


@functools.cache
def _columns(groups: tuple[CacheGroup, ...], widths: tuple[int, ...]) -> tuple[range, ...]:
    columns, end = [], 0
    for group, width in zip(groups, widths, strict=True):
        start = end + bool(group.window)
        columns.append(range(start, end := start + width * group.tables))
    return tuple(columns)


_STOPS = 4  # Stop tokens that the device looks for. The host finds any others, a launch or two later.
DRAW = np.dtype(
    [(name, np.uint32) for name in ("key_high", "key_low")]
    + [(name, np.int32) for name in ("row", "draft", "slot", "min_length", "top_k")]
    + [(name, np.float32) for name in ("temperature", "top_p", "min_p")]
    + [(f"{name}_penalty", np.float32) for name in ("repetition", "presence", "frequency")]
    + [(f"stop_{number}", np.int32) for number in range(_STOPS)]
)
"""One row's sampling options. Every field has four bytes, so that the rows travel as one int32 array.

`draft` is the row's input token, which the row before it must draw to accept it; or -1 for a known token.
"""

_ROW, _DRAFT = map((DRAW.names or ()).index, ("row", "draft"))
STOP_COLUMNS = slice(-_STOPS, None)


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
            *((-1,) * _STOPS + request.stop_ids)[-_STOPS:],
        )
        return Draw(np.array(fields, DRAW).tobytes(), slot)


def pack_draws(
    step: Step, draws: Sequence[Mapping[GenerationRequest, Draw]], rows: int, no_slot: int
) -> Int32[np.ndarray, "replicas*rows fields"]:
    unused = _unused_draw(no_slot)
    records: list[bytes] = []
    sources: list[int] = []
    drafts: list[int] = []
    for plan, replica in zip(step, draws, strict=True):
        if plan.drafts:
            for request, row in plan.draws.items():
                run = [-1, *plan.drafts.get(request, ())]
                records += [replica[request].packed] * len(run)
                sources += range(row, row + len(run))
                drafts += run
        else:
            records += [draw.packed for draw in replica.values()]
            sources += plan.draws.values()
        spare = -len(records) % rows if replica else rows
        records += [unused] * spare
        sources += [0] * spare
        drafts += [-1] * (len(records) - len(drafts))
    table = np.frombuffer(bytearray().join(records), np.int32).reshape(len(records), -1)
    table[:, _ROW], table[:, _DRAFT] = sources, drafts
    return table


@functools.cache
def _unused_draw(no_slot: int) -> bytes:
    record = np.zeros((), DRAW)
    record["slot"] = no_slot
    return record.tobytes()
