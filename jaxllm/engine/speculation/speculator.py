"""When a step should also check guesses at the tokens to come, and how many for each sequence.

The step draws a token after each guess, with the key that its position always has, and keeps the draws for
as long as they equal the guesses. So guesses decide how many tokens a step gives, and never which.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, Protocol

from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.execution.shapes import Shapes
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.replicas import Replicas, Step
from jaxllm.engine.scheduling.scheduler import Drafts, Plan, Scheduler
from jaxllm.engine.speculation.costs import Costs

Counts = list[dict[GenerationRequest, int]]  # For each replica, how many tokens to guess for each request.

_LEAST_SPEEDUP = 1.05  # The costs are rough, and the first check of a run waits twice.
_LEAST_CHANCE = 0.05
_MOST_WAIT = 0.12  # Of a step. It is about what guessing from older tokens loses.
_WEIGHED_A_STEP = 4  # Sequences, on average, while nothing is being guessed.


class Drafter(Protocol):
    @property
    def runners(self) -> Sequence[Runner]:
        """Its own, if it uses the device."""
        ...

    def chances(self, request: GenerationRequest) -> list[float]:
        """For each token that it could guess, the chance that it and those before it are right."""
        ...

    def prices(self, sequences: int, tokens: int, pages: int) -> dict[int, float]:
        """Seconds, by the most guesses for one sequence, ahead of a step of these sizes."""
        ...

    def draft(self, counts: Counts) -> list[Drafts]: ...


class _Offer(NamedTuple):
    """A request's `depth`th guess. It adds `gain` to the logarithm of the tokens expected for the request."""

    gain: float
    depth: int
    request: GenerationRequest


class Speculator:
    """It learns only about each request, so that a call's steps do not depend on earlier calls."""

    def __init__(self, drafter: Drafter, replicas: Replicas, shapes: Shapes, costs: Costs) -> None:
        self.drafter = drafter
        self._schedulers, self._shapes, self._costs = replicas.schedulers, shapes, costs
        # A draft model needs the newest tokens. N-grams gain from them, and waste less on wrong guesses.
        self.waits = bool(drafter.runners) or costs.wait < _MOST_WAIT * costs.step(1, 0)

    def looks_at(self, step: Step) -> bool:
        chunks = max([plan.chunks for plan in step], key=len)
        return chunks[0].start % -(-len(chunks) // _WEIGHED_A_STEP) == 0

    def would_guess(self, step: Step) -> bool:
        return bool(self._choose(step))

    def extend(self, step: Step) -> None:
        """Adds the guesses that are likely to pay, if any. If it `waits`, the host must know every token."""
        if counts := self._choose(step):
            for scheduler, wanted in zip(self._schedulers, counts, strict=True):
                scheduler.reserve(wanted)
            for plan, drafts in zip(step, self.drafter.draft(counts), strict=True):
                plan.add_drafts(drafts)

    def _choose(self, step: Step) -> Counts:
        """The guesses with the best geometric mean of the sequences' speeds, if it beats a plain step.

        By the arithmetic mean, one lucky sequence could slow all the others, and so the call.
        """
        sizes = [len(plan.chunks) for plan in step]
        bodies = [body for body in self._shapes.checks if body.holds(max(sizes), max(sizes) + 1)]
        if not bodies or not all(plan.can_take_drafts for plan in step):
            return []
        offers = [
            sorted(self._offers(plan, scheduler), key=lambda offer: -offer.gain)
            for plan, scheduler in zip(step, self._schedulers, strict=True)
        ]
        if not any(offers):
            return []
        pages = max(sum(len(chunk.request.pages) for chunk in plan.chunks) for plan in step)
        plain = self._shapes.body(step)
        plain_seconds = self._costs.step(plain.tokens, 0 if plain.shares_pages else pages)
        best, chosen = _LEAST_SPEEDUP, []
        for body in bodies:
            seconds = self._costs.step(body.tokens, pages) + self.waits * self._costs.wait
            for depth, price in self.drafter.prices(max(sizes), body.tokens, pages).items():
                taken = [
                    [offer for offer in own if offer.depth <= depth][: body.tokens - size]
                    for own, size in zip(offers, sizes, strict=True)
                ]
                tokens = math.exp(sum(offer.gain for own in taken for offer in own) / sum(sizes))
                if (speedup := tokens * plain_seconds / (seconds + price)) > best:
                    best, chosen = speedup, taken
            if all(size + len(own) <= body.tokens for own, size in zip(offers, sizes, strict=True)):
                break
        return [{offer.request: offer.depth for offer in own} for own in chosen]

    def _offers(self, plan: Plan, scheduler: Scheduler) -> Iterator[_Offer]:
        """A request's gains fall with depth, so sorting keeps them in order."""
        for request in plan.draws:
            if room := scheduler.room_for_drafts(request):
                expected = 1.0
                for depth, chance in enumerate(self.drafter.chances(request)[:room], 1):
                    if chance < _LEAST_CHANCE:
                        break
                    yield _Offer(math.log1p(chance / expected), depth, request)
                    expected += chance
