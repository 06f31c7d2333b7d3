"""Guesses from a smaller model, which draws with the keys of the large one and so agrees with it more often.

It has a pool of its own under the same page ids, so it needs no scheduler and shares prefixes alike. It fills
its pages only when it is asked to guess, and costs nothing in between.
"""

import itertools
from typing import cast
from weakref import WeakKeyDictionary

import jax

from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.options import Sampling
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.scheduling.scheduler import Drafts, Plan, Scheduler
from jaxllm.engine.speculation.costs import Costs
from jaxllm.engine.speculation.speculator import Counts
from jaxllm.errors import InputError
from jaxllm.model.assembly import placed
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.transformer import Model

# A sequence starts as if it had seen these, so that any draft that could win is tried.
_FIRST_HITS, _FIRST_TRIALS = 3.6, 4.0
_KEPT_PER_TRIAL = 0.95
_FIRST_HALF_LIFE = 16  # In tokens.


@no_context_mesh()
def checked_draft(draft: Model, model: Model, vocab: int) -> Model:
    """`draft`, with copies of any arrays that it shares with `model`, which a trainer may donate."""
    if draft.mesh != model.mesh:
        raise InputError("the draft model in speculate must be on the model's mesh", "speculate")
    if draft.config.vocab_size < vocab:
        raise InputError(
            f"the draft model in speculate has {draft.config.vocab_size} token ids, and needs {vocab}",
            "speculate",
        )
    shared = set(map(id, jax.tree.leaves(model)))
    return jax.tree.map(lambda array: array.copy() if id(array) in shared else array, placed(draft))


class Shadow(GenerationRequest):
    """A request as the draft model sees it: with the same tokens, pages and key, and the cheaper options."""

    def __init__(self, request: GenerationRequest) -> None:
        options = request.sampling
        plain = Sampling(temperature=options.temperature, top_p=options.top_p, min_p=options.min_p)
        super().__init__(request.index, request.prompt, plain, request.max_length, key=request.key)
        self.tokens = request.tokens
        self.guesses: list[int] = []
        self.length = 0  # The request's, when it was last guessed for.
        self._read = len(self.tokens)
        self._hits = self._trials = 0.0

    def hit_rate(self) -> float:
        """Evidence fades as the completion grows, so a draft that lost is tried again, ever more rarely."""
        then, now = (
            length - len(self.prompt) + _FIRST_HALF_LIFE for length in (self._read, len(self.tokens))
        )
        self._hits, self._trials = self._hits * then / now, self._trials * then / now
        for guess, token in zip(self.guesses, self.tokens[self._read :], strict=False):
            self._hits = self._hits * _KEPT_PER_TRIAL + (guess == token)
            self._trials = self._trials * _KEPT_PER_TRIAL + 1
            if guess != token:
                break
        self.guesses, self._read = [], len(self.tokens)
        return (self._hits + _FIRST_HITS) / (self._trials + _FIRST_TRIALS)


class DraftModel:
    """A `Drafter`."""

    def __init__(self, model: Model, replicas: Replicas, vocab: int) -> None:
        self._model, self._schedulers = model, replicas.schedulers
        self._costs = Costs(model, replicas.limits)
        self._shadows: WeakKeyDictionary[GenerationRequest, Shadow] = WeakKeyDictionary()
        self.runners = (Runner(model, replicas.limits, vocab),)

    def chances(self, request: GenerationRequest) -> list[float]:
        if (shadow := self._shadows.get(request)) is None:
            shadow = self._shadows[request] = Shadow(request)
        rate, step = shadow.hit_rate(), self._costs.step
        # Catching up must be repaid, at about one of the draft's steps for each token to come.
        if step(request.length - shadow.length, 0) > (1 + request.max_length - request.length) * step(1, 0):
            return []
        return [rate**depth for depth in range(1, MAX_DRAFTS + 1)]

    def prices(self, sequences: int, tokens: int, pages: int) -> dict[int, float]:
        first, later = self._costs.wait + self._costs.step(tokens, pages), self._costs.step(sequences, pages)
        return {depth: first + (depth - 1) * later for depth in range(1, MAX_DRAFTS + 1)}

    def draft(self, counts: Counts) -> list[Drafts]:
        (runner,) = self.runners
        if not runner.ready:
            runner.borrow(self._model)
        plans = []
        for scheduler, own in zip(self._schedulers, counts, strict=True):
            shadows = {self._shadows[request]: count for request, count in own.items()}
            for shadow, request in zip(shadows, own, strict=True):
                shadow.pages, shadow.length = request.pages, request.length
                shadow.rope_length = request.rope_length
            plans.append(draft_plans(scheduler, shadows))
        # A replica that has less to do idles at the end: a draw must be in the step just before its use.
        steps = itertools.zip_longest(*plans, fillvalue=Plan())
        for launched in [runner.launch(list(step)) for step in steps]:
            for drawer, token in launched.tokens():
                cast(Shadow, drawer).guesses.append(token)
        return [{request: self._shadows[request].guesses for request in own} for own in counts]


def draft_plans(scheduler: Scheduler, counts: dict[Shadow, int]) -> list[Plan]:
    """The draft model's steps: those that bring its pages up to date, and then one for each further guess."""
    pool, size, budget = scheduler.pool, scheduler.limits.page_size, scheduler.limits.max_batch_tokens
    starts = {shadow: pool.fill_draft(shadow.pages, len(shadow.tokens), size) for shadow in counts}
    shared = any(pool.references[page] > 1 for s in counts for page in s.pages[starts[s] // size :])
    plans: list[Plan] = []
    if sum(len(shadow.tokens) - start for shadow, start in starts.items()) > budget:
        for shadow in counts:  # All but the last tokens, whose draws must be in one step.
            while missing := len(shadow.tokens) - 1 - starts[shadow]:
                if not plans or plans[-1].tokens == budget:
                    plans.append(Plan(joins_prefix=shared))
                chunk = min(missing, budget - plans[-1].tokens)
                plans[-1].add(shadow, starts[shadow], chunk)
                starts[shadow] += chunk
    for depth in range(max(counts.values(), default=0)):
        plans.append(plan := Plan(joins_prefix=shared and not depth, speculative=True))
        for shadow in (shadow for shadow, count in counts.items() if depth < count):
            end = len(shadow.tokens) + depth
            plan.add(shadow, starts[shadow], end - starts[shadow])
            plan.draws[shadow], starts[shadow] = plan.tokens - 1, end
    return plans
