"""When a step should also verify drafts of the tokens to come, and how many for each sequence.

The step draws a token after each draft, with the key that its position always has, and keeps the draws for
as long as they equal the drafts. So drafts decide how many tokens a step gives, and never which.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.execution.shapes import Shapes
from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.plan import Drafts, Plan, Step
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.scheduling.scheduler import Scheduler
from pallas_kernels.padding import cdiv

Counts = list[dict[GenerationRequest, int]]  # For each replica, how many tokens to draft for each request.

_LEAST_SPEEDUP = 1.05  # The costs are rough, and the first step with drafts waits twice.
_LEAST_CHANCE = 0.05
_MOST_WAIT = 0.12  # Of a step. It is about what drafting from older tokens loses.
_WEIGHED_A_STEP = 4  # Sequences, on average, while nothing is being drafted.


class Drafter(Protocol):
    @property
    def runners(self) -> Sequence[Runner]:
        """Its own, if it uses the device."""
        ...

    def chances(self, request: GenerationRequest) -> list[float]:
        """For each token that it could draft, the chance that it and those before it are accepted."""
        ...

    def prices(self, step: Step, tokens: int) -> dict[int, float]:
        """Seconds, by the most drafts for one sequence, ahead of `step` once it has this many tokens."""
        ...

    def draft(self, counts: Counts) -> list[Drafts]:
        """Up to that many tokens for each request. It may leave some out."""
        ...

    def clear(self) -> None:
        """Forgets every sequence."""
        ...


class _Offer(NamedTuple):
    """A request's `depth`th draft. It adds `gain` to the logarithm of the tokens expected for the request."""

    gain: float
    depth: int
    request: GenerationRequest


class Speculator:
    """It learns only about each request, so that a call's steps do not depend on earlier calls."""

    def __init__(self, drafter: Drafter, replicas: Replicas, shapes: Shapes, costs: Costs) -> None:
        self.drafter = drafter
        self._schedulers, self._shapes, self._costs = replicas.schedulers, shapes, costs
        # A draft model needs the newest tokens. N-grams gain from them, and waste less on rejected drafts.
        self.waits = bool(drafter.runners) or costs.wait < _MOST_WAIT * costs.step(1, 0)

    def looks_at(self, step: Step) -> bool:
        chunks = max([plan.chunks for plan in step], key=len)
        return chunks[0].start % cdiv(len(chunks), _WEIGHED_A_STEP) == 0

    def would_draft(self, step: Step) -> bool:
        return bool(self._choose(step))

    def extend(self, step: Step) -> None:
        """Adds the drafts that are likely to pay, if any. If it `waits`, the host must know every token."""
        if counts := self._choose(step):
            for plan, scheduler, drafts in zip(
                step, self._schedulers, self.drafter.draft(counts), strict=True
            ):
                for request, tokens in drafts.items():
                    # Pages of rejected drafts stay with the request, which will soon need them.
                    scheduler.cache.extend(request, request.occupied + len(tokens), plan.copies)
                    scheduler.counters.tokens_drafted += len(tokens)
                plan.add_drafts(drafts)

    def _choose(self, step: Step) -> Counts:
        """The drafts with the best geometric mean of the sequences' speeds, if it beats a plain step.

        By the arithmetic mean, one lucky sequence could slow all the others, and so the call.
        """
        sizes = [len(plan.chunks) for plan in step]
        shapes = [shape for shape in self._shapes.verifying if shape.holds(max(sizes), max(sizes) + 1)]
        if not shapes or not all(plan.can_take_drafts for plan in step):
            return []
        offers = [
            sorted(self._offers(plan, scheduler), key=lambda offer: -offer.gain)
            for plan, scheduler in zip(step, self._schedulers, strict=True)
        ]
        if not any(offers):
            return []
        costs, most = self._costs, max(sizes)
        attention, plain = costs.attention(step), self._shapes.forward(step)
        plain_seconds = costs.step(plain.tokens, 0 if plain.shares_pages else attention, most)
        best, chosen = _LEAST_SPEEDUP, []
        for shape in shapes:
            seconds = costs.step(shape.tokens, attention, most) + self.waits * costs.wait
            # A shape's rows cost the same whether or not they are used, but a draft brings its own experts.
            each_draft = (costs.experts(shape.tokens) - costs.experts(most)) / (shape.tokens - most)
            worthwhile = [
                [each for each in own if each.gain >= most * each_draft / seconds] for own in offers
            ]
            for depth, price in self.drafter.prices(step, shape.tokens).items():
                taken = [
                    [offer for offer in own if offer.depth <= depth][: shape.tokens - size]
                    for own, size in zip(worthwhile, sizes, strict=True)
                ]
                rows = max(size + len(own) for own, size in zip(taken, sizes, strict=True))
                price += costs.experts(rows) - costs.experts(most)
                tokens = math.exp(sum(offer.gain for own in taken for offer in own) / sum(sizes))
                if (speedup := tokens * plain_seconds / (seconds + price)) > best:
                    best, chosen = speedup, taken
            if all(size + len(own) <= shape.tokens for own, size in zip(offers, sizes, strict=True)):
                break
        return [{offer.request: offer.depth for offer in own} for own in chosen]

    def _offers(self, plan: Plan, scheduler: Scheduler) -> Iterator[_Offer]:
        """A request's gains fall with depth, so sorting keeps them in order."""
        cache = scheduler.cache
        # Drafts never cost another request its pages.
        plenty = cache.available >= len(scheduler.running) * cdiv(MAX_DRAFTS, cache.limits.page_size)
        for request in plan.draws:
            # A prompt's last page may be shared.
            if request.finished or request.cached <= len(request.prompt):
                continue
            end = (
                request.pause_length - 1 if plenty else min(request.pause_length - 1, cache.capacity(request))
            )
            end = min(end, request.occupied + cache.before_stop(request))
            if (room := min(end - request.occupied, MAX_DRAFTS)) > 0:
                expected = 1.0
                for depth, chance in enumerate(self.drafter.chances(request)[:room], 1):
                    if chance < _LEAST_CHANCE:
                        break
                    yield _Offer(math.log1p(chance / expected), depth, request)
                    expected += chance
