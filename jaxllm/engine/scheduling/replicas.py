"""A scheduler for each copy of the model along the mesh's data axes, and which of them a request goes to."""

from collections.abc import Sequence

from jaxllm.engine.limits import Limits
from jaxllm.engine.request import Beam, Request
from jaxllm.engine.scheduling import multi_step
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.plan import Step
from jaxllm.engine.scheduling.scheduler import Counters, Scheduler

_SMALLEST_SHARE = 8  # A step of this many sequences takes hardly longer than a step of one.
_LONG_RUN, _END_SHARE = 128, 16  # Steps; and a run's end is at most a sixteenth of it.


class Replicas:
    """A request stays on its replica for life, with its forks and the beams that extend it."""

    def __init__(self, limits: Limits, costs: Costs | None = None) -> None:
        """With a model's `costs`, its decoding steps share launches."""
        self.limits, self.costs = limits, costs
        self.counters = Counters()
        self.schedulers = [Scheduler(limits, self.counters) for _ in range(limits.replicas)]
        self._decoded = self._rows = 0  # Steps since the last prompt, and the rows of the newest.

    @property
    def busy(self) -> bool:
        return any(scheduler.running or scheduler.waiting for scheduler in self.schedulers)

    @property
    def in_prompt(self) -> bool:
        """Whether any prompt is half done."""
        return any(request.in_prompt for each in self.schedulers for request in each.running)

    @property
    def requests(self) -> list[Request]:
        """Without the forks that have yet to start."""
        return [
            request for each in self.schedulers for request in (*each.running, *each.waiting, *each.parked)
        ]

    def of(self, request: Request) -> Scheduler:
        return self.schedulers[request.replica]

    def add(self, requests: Sequence[Request]) -> None:
        self._decoded = 0  # A prompt of one token would pass for one more step of the last call.
        if len(self.schedulers) > 1:
            self._assign(requests)
        for request in requests:
            self.of(request).add(request)

    def schedule(self, admits: bool = True) -> Step | None:
        step = [scheduler.schedule(admits) for scheduler in self.schedulers]
        for plan in step:
            if plan.chunks:
                self._keep_size_at_the_end(step)
                if self.costs:
                    multi_step.extend(step, self.schedulers, self.costs)
                self.counters.steps += plan.steps
                self._decoded += plan.steps
                return step
        return None

    def clear(self, error: Exception | None = None) -> None:
        for scheduler in self.schedulers:
            scheduler.clear(error)

    def change_weights(self, version: int) -> None:
        for scheduler in self.schedulers:
            scheduler.change_weights(version)

    def _keep_size_at_the_end(self, step: Step) -> None:
        """The last few steps of a long run would compile several smaller sizes, to save milliseconds."""
        if not all(plan.only_decodes for plan in step):
            self._decoded = 0
        left = max((r.max_length - r.length for plan in step for r in plan.draws), default=0)
        if self._decoded > max(_LONG_RUN, _END_SHARE * left):
            step[0].fewest_rows = self._rows
        else:
            self._rows = max(plan.tokens for plan in step)

    def _assign(self, requests: Sequence[Request]) -> None:
        """A prompt goes to the replica that has most of it, or else to the one with the fewest sequences.

        It follows a prefix only until that replica has its even share: a common system prompt must not
        leave the others idle.
        """
        loads = [count_sequences([*each.running, *each.waiting]) for each in self.schedulers]
        share = max((sum(loads) + count_sequences(requests)) / len(loads), _SMALLEST_SHARE)
        promised: list[set[bytes]] = [set() for _ in loads]  # Pages that earlier `requests` will compute.
        size = self.limits.page_size
        for request in requests:
            if isinstance(request, Beam) and request.parent:
                request.replica = request.parent.replica
            else:
                pages = len(request.prompt) // size if self.limits.prefix_cache else 0
                digests = [request.digest(page, size) for page in range(pages)]
                merits = []
                for load, scheduler, coming in zip(loads, self.schedulers, promised, strict=True):
                    held = sum(digest in coming or scheduler.cache.has(digest) for digest in digests)
                    merits.append((held if 2 * held >= pages and load < share else 0, -load, held))
                request.replica = merits.index(max(merits))
                promised[request.replica].update(digests)
            for fork in request.forks:
                fork.replica = request.replica
            loads[request.replica] += count_sequences([request])


def count_sequences(requests: Sequence[Request]) -> int:
    return sum(1 + len(request.forks) for request in requests)
