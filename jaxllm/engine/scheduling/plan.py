"""What one step computes on one replica."""

import dataclasses
from typing import Any, NamedTuple

from jaxllm.engine.cache.groups import Copies
from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.request import GenerationRequest, PrefillRequest, Request
from jaxllm.engine.routes import Span

Drafts = dict[GenerationRequest, list[int]]  # Proposals for the tokens that follow those known.


class Chunk(NamedTuple):
    """`size` tokens of a request from position `start`, at `row` of the step's flat run of tokens.

    If the step before has drafts that the host has not read, the device adds the accepted ones to `start`.
    """

    request: Request
    start: int
    size: int
    row: int


@dataclasses.dataclass
class Plan:
    """First copy pages, then compute the chunks, then draw a token from each row in `draws`.

    A request's `drafts` are in the rows after that one, and a token is drawn from each of them too.
    A plan reads its requests' page tables, so it must be launched before the next is made.
    """

    copies: Copies = dataclasses.field(default_factory=list)
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    draws: dict[GenerationRequest, int] = dataclasses.field(default_factory=dict)
    drafts: Drafts = dataclasses.field(default_factory=dict)
    spans: dict[Request, Span] = dataclasses.field(default_factory=dict)  # For the routes that are wanted.
    tokens: int = 0
    fewest_rows: int = 0  # In a decoding step's first plan: its shapes must hold this many sequences.
    steps: int = 1  # With more, each chunk's one token is followed by those that it draws.
    counts: list[int] = dataclasses.field(default_factory=list)  # In a loop: each chunk's number of steps.
    joins_prefix: bool = False  # A request starts on cached pages, which this very step may be writing.
    speculative: bool = False  # It makes or verifies drafts, and may use the shapes kept for that.

    @property
    def only_decodes(self) -> bool:
        return self.tokens == len(self.chunks) and not self.joins_prefix

    @property
    def only_short_runs(self) -> bool:
        return not self.joins_prefix and all(chunk.size <= MAX_DRAFTS + 1 for chunk in self.chunks)

    @property
    def can_take_drafts(self) -> bool:
        """Forks that start here would need more draws than the step has rows."""
        return self.only_decodes and len(self.draws) <= len(self.chunks)

    def add(self, request: Request, start: int, size: int) -> None:
        self.chunks.append(Chunk(request, start, size, self.tokens))
        self.tokens += size

    def draw(self, request: Request) -> None:
        """Draws its next token from the last row so far, if it generates."""
        if isinstance(request, GenerationRequest):
            self.draws[request] = self.tokens - 1
            request.length += 1

    def add_drafts(self, drafts: Drafts) -> None:
        """Lengthens each request's one token by its drafts, for which it must have pages."""
        of_any: dict[Any, list[int]] = drafts
        chunks, self.chunks, self.tokens = self.chunks, [], 0
        for request, start, _, _ in chunks:
            self.add(request, start, 1 + len(of_any.get(request, ())))
        self.draws = {request: self.chunks[row].row for request, row in self.draws.items()}
        self.drafts, self.speculative = drafts, True
        for request, tokens in drafts.items():
            request.unconfirmed += tokens

    def read_out(self) -> list[Chunk]:
        """The parts of the chunks whose hidden states are scored or pooled."""
        return [
            Chunk(request, start + skipped, size - skipped, row + skipped)
            for request, start, size, row in self.chunks
            if isinstance(request, PrefillRequest) and (skipped := max(request.first - start, 0)) < size
        ]

    def shares_page(self, column: int) -> bool:
        """Whether neighbours often have the same page in this column of the first group, by a sample."""
        seconds = range(1, len(self.chunks), len(self.chunks) // 9 | 1)
        pairs = [
            [self.chunks[i].request.tables[0].pages[column : column + 1] for i in (j - 1, j)] for j in seconds
        ]
        return 3 * sum(len(a) == 1 and a == b for a, b in pairs) > len(pairs)


Step = list[Plan]  # One for each replica. They all run the same programs, at the same time.
