"""Drafts from a smaller model, which draws with the keys of the large one and so agrees with it more often.

It has a cache of its own, since its windows may differ. It fills that only when it is asked to draft, and
costs nothing in between. A sequence for which it has no room goes without drafts.
"""

import itertools
from collections.abc import Generator, Iterator
from typing import cast
from weakref import WeakKeyDictionary

import jax

from jaxllm.engine.cache.groups import Copies
from jaxllm.engine.cache.manager import CacheManager
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.options import Sampling
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.plan import Drafts, Plan, Step
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.speculation.speculator import Counts
from jaxllm.errors import InputError, attributed_to
from jaxllm.model.assembly import for_inference, placed
from jaxllm.model.heads import check_predicts_tokens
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
    with attributed_to("speculate"):
        check_predicts_tokens(draft.head)
    draft, shared = for_inference(placed(draft)), set(map(id, jax.tree.leaves(model)))
    return jax.tree.map(lambda array: array.copy() if id(array) in shared else array, draft)


class Shadow(GenerationRequest):
    """A request as the draft model sees it: with the same tokens and key, and the cheaper options."""

    def __init__(self, request: GenerationRequest) -> None:
        options = request.sampling
        plain = Sampling(temperature=options.temperature, top_p=options.top_p, min_p=options.min_p)
        super().__init__(request.index, request.prompt, plain, request.max_length, key=request.key)
        self.tokens = request.tokens
        self.drafts: list[int] = []
        self._read = len(self.tokens)
        self._hits = self._trials = 0.0

    def follow(self, request: GenerationRequest, cache: CacheManager) -> None:
        """Takes on the request's length and RoPE frequencies. Pages made with other frequencies go."""
        if self.salt != request.salt:
            cache.release(self)
            self._digests = []
        self.salt, self.rope_length = request.salt, request.rope_length
        self.length = len(self.tokens)

    def give_up(self, cache: CacheManager) -> None:
        """For lack of pages. That counts as a long run of rejected drafts, so it is not soon tried again."""
        cache.release(self)
        self._trials += 1 / (1 - _KEPT_PER_TRIAL)

    def hit_rate(self) -> float:
        """Evidence fades as the completion grows, so a loser is tried again, ever more rarely."""
        then, now = (
            length - len(self.prompt) + _FIRST_HALF_LIFE for length in (self._read, len(self.tokens))
        )
        self._hits, self._trials = self._hits * then / now, self._trials * then / now
        for draft, token in zip(self.drafts, self.tokens[self._read :], strict=False):
            self._hits = self._hits * _KEPT_PER_TRIAL + (draft == token)
            self._trials = self._trials * _KEPT_PER_TRIAL + 1
            if draft != token:
                break
        self.drafts, self._read = [], len(self.tokens)
        return (self._hits + _FIRST_HITS) / (self._trials + _FIRST_TRIALS)


class DraftModel:
    """A `Drafter`."""

    def __init__(self, model: Model, replicas: Replicas, vocab: int) -> None:
        self._limits = limits = replicas.limits.for_model(model)
        self._model, self._schedulers = model, replicas.schedulers
        self._costs = Costs(model, limits)
        self.runners = (Runner(model, limits, vocab),)
        self.clear()

    def clear(self) -> None:
        self._shadows: WeakKeyDictionary[GenerationRequest, Shadow] = WeakKeyDictionary()
        self._caches = [CacheManager(self._limits) for _ in self._schedulers]
        self._holders: list[dict[Shadow, None]] = [
            {} for _ in self._schedulers
        ]  # Who may have pages in each.

    def chances(self, request: GenerationRequest) -> list[float]:
        if (shadow := self._shadows.get(request)) is None:
            shadow = self._shadows[request] = Shadow(request)
        rate, step = shadow.hit_rate(), self._costs.step
        # Catching up must be repaid, at about one of the draft's steps for each token to come.
        if step(request.length - shadow.cached, 0) > (1 + request.max_length - request.length) * step(1, 0):
            return []
        return [rate**depth for depth in range(1, MAX_DRAFTS + 1)]

    def prices(self, step: Step, tokens: int) -> dict[int, float]:
        costs, sequences = self._costs, max(len(plan.chunks) for plan in step)
        attention = costs.attention(step)
        first, later = costs.wait + costs.step(tokens, attention), costs.step(sequences, attention)
        return {depth: first + (depth - 1) * later for depth in range(1, MAX_DRAFTS + 1)}

    def draft(self, counts: Counts) -> list[Drafts]:
        (runner,) = self.runners
        if not runner.ready:
            runner.borrow(self._model)
        plans = []
        for replica, (cache, own) in enumerate(zip(self._caches, counts, strict=True)):
            self._release_ended(replica)
            for request in own:
                self._shadows[request].follow(request, cache)
                self._holders[replica][self._shadows[request]] = None
            plans.append(
                draft_plans(cache, {self._shadows[request]: count for request, count in own.items()})
            )
        # A replica that has less to do idles at the end: a draw must be in the step just before its use.
        steps = itertools.zip_longest(*plans, fillvalue=Plan())
        for launched in [runner.launch(list(step)) for step in steps]:
            for drawer, token in launched.tokens():
                cast(Shadow, drawer).drafts.append(token)
        return [
            {request: drafts for request in own if (drafts := self._shadows[request].drafts)}
            for own in counts
        ]

    def _release_ended(self, replica: int) -> None:
        running = {
            self._shadows.get(cast(GenerationRequest, each)) for each in self._schedulers[replica].running
        }
        for shadow in [shadow for shadow in self._holders[replica] if shadow not in running]:
            self._caches[replica].release(shadow)
            del self._holders[replica][shadow]


def draft_plans(cache: CacheManager, counts: dict[Shadow, int]) -> Iterator[Plan]:
    """The draft model's steps: those that bring its pages up to date, and then one for each further draft.

    Each must be launched before the next is asked for.
    """
    copies: Copies = []
    if sum(shadow.length - shadow.cached for shadow in counts) > cache.limits.max_batch_tokens:
        copies = yield from _catch_up(cache, counts)
        counts = {shadow: count for shadow, count in counts.items() if shadow.tables}
    for depth in itertools.count():
        plan = Plan([] if depth else copies, speculative=True)
        for shadow, count in counts.items():
            end = shadow.length + depth
            if depth < count and _admit(cache, shadow, plan) and _reserve(cache, shadow, end, plan):
                start = end - 1 if depth else shadow.cached
                plan.add(shadow, start, end - start)
                # Its drafts never count as cached: those accepted are computed again with the next tokens.
                plan.draws[shadow], shadow.cached = plan.tokens - 1, shadow.length
                cache.commit(shadow)
        if not plan.chunks:
            return
        yield plan
        counts = {shadow: count for shadow, count in counts.items() if shadow in plan.draws}


def _catch_up(cache: CacheManager, shadows: dict[Shadow, int]) -> Generator[Plan, None, Copies]:
    """Computes all but the last token of each, whose draws must be in one step. Returns any copies left."""
    plan, budget = Plan(), cache.limits.max_batch_tokens
    for shadow in shadows:
        if not _admit(cache, shadow, plan):
            continue
        while shadow.cached < shadow.length - 1 and _reserve(cache, shadow, shadow.length, plan):
            size = min(shadow.length - 1 - shadow.cached, budget - plan.tokens)
            plan.add(shadow, shadow.cached, size)
            shadow.cached += size
            cache.commit(shadow)
            if plan.tokens == budget:
                yield plan
                plan = Plan()
    if plan.chunks:
        yield plan
    return [] if plan.chunks else plan.copies


def _admit(cache: CacheManager, shadow: Shadow, plan: Plan) -> bool:
    if not shadow.tables:
        if not cache.admit(shadow, shadow.reusable, plan.copies):
            shadow.give_up(cache)
        plan.joins_prefix |= shadow.cached > 0
    return bool(shadow.tables)


def _reserve(cache: CacheManager, shadow: Shadow, end: int, plan: Plan) -> bool:
    if not cache.reserve(shadow, end, plan.copies):
        shadow.give_up(cache)
    return bool(shadow.tables)
