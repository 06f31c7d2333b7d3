"""Which tokens of which requests each step computes."""

import bisect
import dataclasses
import itertools
from collections import OrderedDict

from jaxllm.engine.cache.manager import CacheManager
from jaxllm.engine.limits import BUCKETS, Limits
from jaxllm.engine.request import Beam, Request
from jaxllm.engine.routes import Span
from jaxllm.engine.scheduling.plan import Plan

_STEP_IN_TOKENS = 80  # Reading the weights, which every step does, takes about as long as this many tokens.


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
        self.cache = CacheManager(limits)
        self.counters = counters or Counters()
        self.waiting: OrderedDict[Request, None] = OrderedDict()
        self.running: dict[Request, None] = {}  # Oldest first.
        self.parked: dict[Request, None] = {}  # Finished beams, whose pages stay while nobody needs them.
        self._version = 0  # Of the weights.

    def schedule(self, admits: bool = True) -> Plan:
        """Unless it `admits`, those that wait go on waiting."""
        plan, budget, preemptions = Plan(), self.limits.max_batch_tokens, self.counters.preemptions
        for request in list(self.running):
            if len(request.tokens) == request.pause_length and request in self.running:
                self._requeue(request)
            end = request.length + len(request.unconfirmed)
            due = request.cached < request.length and end < request.pause_length
            if due and plan.tokens < budget and request in self.running and self._reserve(request, end, plan):
                self._place(request, plan)
        worthwhile = self._worthwhile_tokens(plan.tokens) if admits else 0
        while self.waiting and plan.tokens < worthwhile and self.counters.preemptions == preemptions:
            request = next(iter(self.waiting))
            if not self._admit(request, plan):
                break
            plan.joins_prefix |= request.cached > 0
            self._place(request, plan)
        return plan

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
        """Takes back whatever a request holds, in any state and any number of times."""
        request.finished = True
        for queue in (self.waiting, self.running, self.parked):
            queue.pop(request, None)
        self.cache.release(request)
        while request.forks:
            self._wait_first(request.forks.pop())

    def clear(self, error: Exception | None = None) -> None:
        """Empties the queues and the prefix cache. Unfinished requests end with `error`."""
        while requests := [*self.waiting, *self.running, *self.parked]:
            for request in requests:
                if not request.finished:
                    request.finish(error)
                self.remove(request)
        self.cache.forget()

    def change_weights(self, version: int) -> None:
        """Once every step has been read. Sequences keep their pages, but a prompt half done starts again."""
        for request in reversed(list(self.running)):
            if request.in_prompt:
                self._requeue(request)
            else:
                request.use_weights(version)
        self.cache.forget([*self.running, *self.parked])
        self._version = version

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

    def _admit(self, request: Request, plan: Plan) -> bool:
        batch = len(self.running) + len(request.forks)
        if self.running and batch >= self.limits.max_batch:
            return False
        if request.length == request.pause_length:
            request.choose_frequencies(request.stretch)
        if self.cache.should_wait(request, self.running):
            return False
        # A spare page for each of the others, or this request would soon be preempted for them.
        while not self.cache.admit(
            request, request.reusable, plan.copies, spare=batch if self.running else 0
        ):
            if not self.parked:
                return False
            self.remove(next(iter(self.parked)))
        if request.reused is None:
            request.reused = request.cached
            self.counters.tokens_reused += request.cached
        del self.waiting[request]
        self._start(request)
        return True

    def _reserve(self, request: Request, end: int, plan: Plan) -> bool:
        """Takes pages from parked beams, then from the newest requests. False if it was itself preempted."""
        while not self.cache.reserve(request, end, plan.copies):
            if self.parked:
                self.remove(next(iter(self.parked)))
                continue
            self._requeue(victim := next(reversed(self.running)))
            self.counters.preemptions += 1
            if victim is request:
                return False
        return True

    def _place(self, request: Request, plan: Plan) -> None:
        size = min(request.length - request.cached, self.limits.max_batch_tokens - plan.tokens)
        if size > 1:
            size = min(size, self.cache.next_stop(request) - request.cached)
        plan.add(request, request.cached, size)
        if request.routes:
            plan.spans[request] = Span(request.routes.last)
            request.routes = request.routes._replace(last=plan.spans[request])
        request.cached += size
        self.cache.commit(request)
        complete = request.cached == request.length
        self.counters.tokens_prefilled += size - (complete and request.length > len(request.prompt))
        if complete:
            plan.draw(request)
            if request.forks:
                self._start_forks(request, plan)

    def _start_forks(self, parent: Request, plan: Plan) -> None:
        """Other samples draw from their parent's last row. Continuations go on from it in the next step."""
        forks, parent.forks = parent.forks, []
        for fork in forks:
            if not fork.finished and self._fork(parent, fork):
                plan.draw(fork)
            else:
                self._wait_first(fork)

    def _fork(self, parent: Request, child: Request) -> bool:
        if len(self.running) >= self.limits.max_batch or child.salt != parent.salt:
            return False
        self.cache.fork(parent, child)
        child.reused = parent.reused
        self._start(child)
        return True

    def _start(self, request: Request) -> None:
        request.use_weights(self._version)
        self.running[request] = None

    def _requeue(self, request: Request) -> None:
        del self.running[request]
        self.cache.release(request)
        self._wait_first(request)

    def _wait_first(self, request: Request) -> None:
        if not request.finished:
            self.waiting[request] = None
            self.waiting.move_to_end(request, last=False)
