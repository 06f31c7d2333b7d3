"""Which tokens of which requests each step computes, and in which pages."""

import bisect
import dataclasses
import itertools
from array import array
from collections import OrderedDict
from typing import Any, NamedTuple

from jaxllm.engine.cache.pool import PagePool
from jaxllm.engine.limits import BUCKETS, MAX_DRAFTS, Limits
from jaxllm.engine.request import Beam, GenerationRequest, Request, ScoreRequest

Drafts = dict[GenerationRequest, list[int]]  # Guesses at the tokens that follow those known.

_STEP_IN_TOKENS = 80  # Reading the weights, which every step does, takes about as long as this many tokens.


class Chunk(NamedTuple):
    """`size` tokens of a request from position `start`, at `row` of the step's flat run of tokens.

    If the step before has guesses that the host has not read, the device adds the right ones to `start`.
    """

    request: Request
    start: int
    size: int
    row: int


@dataclasses.dataclass
class Plan:
    """One step. First copy pages, then compute the chunks, then draw a token from each row in `draws`.

    A request's `drafts` are in the rows after that one, and a token is drawn from each of them too.
    """

    copies: list[tuple[int, int]] = dataclasses.field(default_factory=list)
    chunks: list[Chunk] = dataclasses.field(default_factory=list)
    draws: dict[GenerationRequest, int] = dataclasses.field(default_factory=dict)
    drafts: Drafts = dataclasses.field(default_factory=dict)
    tokens: int = 0
    joins_prefix: bool = False  # A request starts on cached pages, which this very step may be writing.
    speculative: bool = False  # It makes or checks guesses, and may use the shapes kept for that.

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

    def add_drafts(self, drafts: Drafts) -> None:
        """Lengthens each request's one token by its guesses, for which it must have pages."""
        guessed: dict[Any, list[int]] = drafts
        chunks, self.chunks, self.tokens = self.chunks, [], 0
        for request, start, _, _ in chunks:
            self.add(request, start, 1 + len(guessed.get(request, ())))
        self.draws = {request: self.chunks[row].row for request, row in self.draws.items()}
        self.drafts, self.speculative = drafts, True
        for request, guesses in drafts.items():
            request.unconfirmed += guesses

    def scored(self) -> list[Chunk]:
        """The parts of the chunks whose next tokens are scored."""
        return [
            Chunk(request, start + skipped, size - skipped, row + skipped)
            for request, start, size, row in self.chunks
            if isinstance(request, ScoreRequest) and (skipped := max(request.first - start, 0)) < size
        ]

    def shares_page(self, place: int) -> bool:
        """Whether neighbouring sequences often have the same page in this place, by a sample."""
        seconds = range(1, len(self.chunks), len(self.chunks) // 9 | 1)
        pairs = [[self.chunks[i].request.pages[place : place + 1] for i in (j - 1, j)] for j in seconds]
        return 3 * sum(len(a) == 1 and a == b for a, b in pairs) > len(pairs)


@dataclasses.dataclass
class Counters:
    steps: int = 0
    tokens_prefilled: int = 0
    tokens_reused: int = 0
    tokens_generated: int = 0
    tokens_drafted: int = 0
    drafts_accepted: int = 0
    preemptions: int = 0


class Scheduler:
    """First come, first served. When pages run out, the newest request gives up its own and waits again.

    A plan counts as done once it is made: steps run in order on the device, so the next one can be planned,
    and a page given to someone else, before this one has finished.
    """

    def __init__(self, limits: Limits, counters: Counters | None = None) -> None:
        self.limits = limits
        self.pool = PagePool(limits.pages)
        self.counters = counters or Counters()
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}  # Oldest first.
        self.parked: dict[Request, None] = {}  # Finished beams, whose pages stay while nobody needs them.

    def add(self, request: Request) -> None:
        parent = None
        if isinstance(request, Beam):
            parent, request.parent = request.parent, None
        if parent is None or parent not in self.parked or not self._fork(parent, request):
            self.waiting[request] = None

    def park(self, beam: Beam) -> None:
        if beam in self.running:
            del self.running[beam]
            self.parked[beam] = None
        else:
            self.remove(beam)

    def remove(self, request: Request) -> None:
        """Take back whatever a request holds, in any state and any number of times."""
        request.finished = True
        for queue in (self.waiting, self.running, self.parked):
            queue.pop(request, None)
        self._release(request)
        while request.forks:
            self._wait_first(request.forks.pop())

    def clear(self, error: Exception | None = None) -> None:
        """Empty the queues and the prefix cache. Unfinished requests end with `error`."""
        while requests := [*self.waiting, *self.running, *self.parked]:
            for request in requests:
                if not request.finished:
                    request.finish(error)
                self.remove(request)
        self.pool.forget()

    def schedule(self) -> Plan:
        plan = Plan()
        budget = self.limits.max_batch_tokens
        preemptions = self.counters.preemptions
        for request in list(self.running):
            if len(request.tokens) == request.pause_length and request in self.running:
                self._requeue(request)
            due = request.cached < request.length < request.pause_length - len(request.unconfirmed)
            if due and plan.tokens < budget and request in self.running and self._grow(request, plan):
                self._place(request, plan)
        worthwhile = self._worthwhile_tokens(plan.tokens)
        while self.waiting and plan.tokens < worthwhile and self.counters.preemptions == preemptions:
            request = next(iter(self.waiting))
            if not self._admit(request):
                break
            plan.joins_prefix |= request.cached > 0
            self._place(request, plan)
        return plan

    def _worthwhile_tokens(self, planned: int) -> int:
        """Behind a full batch, prompts that would leave a larger shape mostly empty wait for company."""
        free, budget = self.limits.max_batch - len(self.running), self.limits.max_batch_tokens
        if len(self.waiting) <= free:
            return budget
        totals = [planned]
        for request in itertools.islice(self.waiting, free):
            if totals[-1] < budget:
                totals.append(min(totals[-1] + request.length, budget))

        def speed(tokens: int) -> float:
            return tokens / (min(BUCKETS[bisect.bisect_left(BUCKETS, tokens)], budget) + _STEP_IN_TOKENS)

        return max(totals, key=speed)

    def room_for_drafts(self, request: GenerationRequest) -> int:
        """How many guesses may follow the token just planned. They never cost another request its pages."""
        if request.finished or request.cached <= len(request.prompt):  # A prompt's last page may be shared.
            return 0
        size = self.limits.page_size
        plenty = self.pool.available >= len(self.running) * -(-MAX_DRAFTS // size)
        slots = MAX_DRAFTS if plenty else len(request.pages) * size - request.occupied
        return min(slots, MAX_DRAFTS, request.pause_length - 1 - request.occupied)

    def reserve(self, counts: dict[GenerationRequest, int]) -> None:
        """Pages for guesses. Those of wrong ones stay with the request, which will soon need them."""
        for request, count in counts.items():
            while len(request.pages) * self.limits.page_size < request.occupied + count:
                request.pages.append(self.pool.allocate())
            self.counters.tokens_drafted += count

    def _admit(self, request: Request) -> bool:
        """Give a waiting request the pages for all its tokens, if there is room."""
        size, pool = self.limits.page_size, self.pool
        batch = len(self.running) + len(request.forks)
        if self.running and batch >= self.limits.max_batch:
            return False
        if request.length == request.pause_length:
            request.choose_frequencies(request.stretch)
        # The last token is always computed, for its logits; a scored prompt needs those of earlier ones too.
        reusable = (request.first if isinstance(request, ScoreRequest) else request.length - 1) // size
        found = pool.match(request.digest(page, size) for page in range(reusable))
        missing = -(-request.length // size) - len(found)
        # A spare page for each of the others, or this request would soon be preempted for them.
        spare = batch if self.running else 0
        while missing + spare + sum(pool.references[page] == 0 for page in found) > pool.available:
            if not self.parked:
                return False
            self.remove(next(iter(self.parked)))
        pool.share(found)
        request.pages = array("i", found + [pool.allocate() for _ in range(missing)])
        request.cached, request.published = len(found) * size, len(found)
        if request.reused is None:
            request.reused = request.cached
            self.counters.tokens_reused += request.cached
        del self.waiting[request]
        self.running[request] = None
        return True

    def _grow(self, request: Request, plan: Plan) -> bool:
        """See that the request's next token falls in a page of its own. False if it was preempted instead."""
        pages, pool = request.pages, self.pool
        place = request.occupied // self.limits.page_size
        while place == len(pages) or pool.references[pages[place]] > 1:
            if not pool.available:
                if self._reclaim() is request:
                    return False
            elif place == len(pages):
                pages.append(pool.allocate())
            else:
                shared, pages[place] = pages[place], pool.allocate()
                plan.copies.append((shared, pages[place]))
                pool.release([shared])
        return True

    def _reclaim(self) -> Request:
        """Take the pages of a parked beam, or else of the newest request."""
        if self.parked:
            self.remove(victim := next(iter(self.parked)))
            return victim
        self._requeue(victim := next(reversed(self.running)))
        self.counters.preemptions += 1
        return victim

    def _requeue(self, request: Request) -> None:
        del self.running[request]
        self._release(request)
        self._wait_first(request)

    def _place(self, request: Request, plan: Plan) -> None:
        start = request.cached
        size = min(request.length - start, self.limits.max_batch_tokens - plan.tokens)
        plan.add(request, start, size)
        request.cached += size
        if (request.published + 1) * self.limits.page_size <= request.cached:
            self._publish(request)
        complete = request.cached == request.length
        self.counters.tokens_prefilled += size - (complete and request.length > len(request.prompt))
        if complete and isinstance(request, GenerationRequest):
            self._draw(request, plan)
            if request.forks:
                self._start_forks(request, plan)
        elif complete:
            self._start_continuations(request)

    def _start_forks(self, request: GenerationRequest, plan: Plan) -> None:
        forks, request.forks = request.forks, []
        for fork in forks:
            if isinstance(fork, GenerationRequest) and not fork.finished and self._fork(request, fork):
                self._draw(fork, plan)
            else:
                self._wait_first(fork)

    def _start_continuations(self, context: Request) -> None:
        """Its forks go on from its last token in the next step, or else wait and start like any request."""
        forks, context.forks = context.forks, []
        for fork in forks:
            missing = -(-fork.length // self.limits.page_size) - len(context.pages)
            possible = not fork.finished and missing <= self.pool.available
            if possible and self._fork(context, fork):
                fork.pages.extend(self.pool.allocate() for _ in range(missing))
            else:
                self._wait_first(fork)

    def _draw(self, request: GenerationRequest, plan: Plan) -> None:
        plan.draws[request] = plan.tokens - 1
        request.length += 1

    def _fork(self, parent: Request, child: Request) -> bool:
        """Start `child` on its parent's pages. Whoever writes to a shared one first copies it."""
        if len(self.running) >= self.limits.max_batch or child.salt != parent.salt:
            return False
        self.pool.share(parent.pages)
        child.pages = parent.pages[:]
        child.cached, child.published, child.reused = parent.cached, parent.published, parent.reused
        self.running[child] = None
        return True

    def _publish(self, request: Request) -> None:
        """Offer the full pages whose tokens the host knows.

        A later request in the same step may already use them: unless a step only decodes, each layer
        writes all new keys before any are read.
        """
        size = self.limits.page_size
        full = min(request.cached, len(request.tokens)) // size
        while request.published < full and self.limits.prefix_cache:
            self.pool.publish(request.pages[request.published], request.digest(request.published, size))
            request.published += 1

    def _release(self, request: Request) -> None:
        self._publish(request)
        self.pool.release(request.pages)
        request.pages = array("i")
        request.cached = request.published = 0

    def _wait_first(self, request: Request) -> None:
        if not request.finished:
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)
