"""The engine's loop: plan a step, launch it, and only then read the one before.

Only a speculator that `waits` reads first: for the newest tokens, and how many drafts were accepted.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence

from jaxllm.engine.execution.launched import Launched
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.limits import Limits, Speculate
from jaxllm.engine.options import Features
from jaxllm.engine.request import Beam, GenerationRequest, Request
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.multi_step import gains_from_multi_step
from jaxllm.engine.scheduling.plan import Step
from jaxllm.engine.scheduling.rehearsal import rehearse_call
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.scheduling.scheduler import Counters
from jaxllm.engine.speculation.draft_model import DraftModel
from jaxllm.engine.speculation.ngrams import Ngrams
from jaxllm.engine.speculation.speculator import Drafter, Speculator
from jaxllm.model.hooks.steering import Steer
from jaxllm.model.rope import Stretch
from jaxllm.model.transformer import Model


@dataclasses.dataclass(kw_only=True)
class Stats(Counters):
    """The engine's state now, and its counters since it was made, summed over the replicas."""

    pages_total: int
    pages_in_use: int
    pages_cached: int  # Not in use, but kept for their prefix.
    running: int
    waiting: int
    programs_compiled: int


class Loop:
    """The schedulers, the device's programs and memory, and the step under way. It takes no locks."""

    def __init__(self, model: Model, limits: Limits, vocab: int, speculate: Speculate, steer: Steer) -> None:
        self.limits = limits
        costs = Costs(model, limits)
        shares_launches = speculate is None and gains_from_multi_step(model)
        self.replicas = Replicas(limits, costs if shares_launches else None)
        # Drafts depend on the tokens, and several hosts must all compile the same programs.
        foreseeable = speculate is None and not model.mesh.is_multi_process
        self.runner = Runner(
            model, limits, vocab, shares_launches, self.replicas if foreseeable else None, steer
        )
        self.speculator: Speculator | None = None
        self._draft_runners: Sequence[Runner] = ()
        self._unread: Launched | None = None
        if speculate is not None:
            drafter: Drafter = (
                DraftModel(speculate, self.replicas, vocab) if isinstance(speculate, Model) else Ngrams()
            )
            self.speculator = Speculator(drafter, self.replicas, self.runner.shapes, costs)
            self._draft_runners = drafter.runners

    @property
    def busy(self) -> bool:
        return self.replicas.busy or self._unread is not None

    @property
    def stats(self) -> Stats:
        schedulers = self.replicas.schedulers
        return Stats(
            **vars(self.replicas.counters),
            pages_total=len(schedulers) * self.limits.pages,
            pages_in_use=sum(each.cache.in_use for each in schedulers),
            pages_cached=sum(each.cache.idle for each in schedulers),
            running=sum(len(each.running) for each in schedulers),
            waiting=sum(len(each.waiting) for each in schedulers),
            programs_compiled=sum(len(each.compiler) for each in (self.runner, *self._draft_runners)),
        )

    def step(self, admits: bool = True) -> None:
        self._unread = advance(self.replicas, self.speculator, self.runner.launch, self._unread, admits)
        if not self.busy:  # What was foreseen and never needed must not delay the next call.
            self.runner.compiler.forget_foreseen()

    def read(self) -> None:
        """Waits for the step under way, and launches no other."""
        if unread := self._unread:
            self._unread = None
            _settle(self.replicas, _read(self.replicas, unread))

    def compile(self, batches: Sequence[Sequence[GenerationRequest]] | None, stretch: Stretch | None) -> None:
        """Every program, or those that a call's `batches` would need. It uses the requests up."""
        shapes, compiler = self.runner.shapes, self.runner.compiler
        requests = [request for batch in batches or () for request in batch]
        lengths = [sample.max_length for request in requests for sample in (request, *request.forks)]
        sizes = () if batches is None else (len(lengths), sum(lengths))
        for own in self._draft_runners:
            own.compiler.compile(own.shapes.generating([Features.PLAIN, Features.TOP_P], *sizes))
        if batches is None:
            compiler.compile(shapes.all())
        elif self.speculator:  # Its steps depend on the tokens, so they cannot be rehearsed.
            masked = any(each.constraint for each in requests)
            kinds, routes = {each.features for each in requests}, {bool(each.routes) for each in requests}
            compiler.compile(shapes.generating(kinds, *sizes, masked=masked, routes=routes))
        else:
            steps = rehearse_call(Replicas(self.limits, self.replicas.costs), stretch, batches)
            compiler.compile(program for step in steps for program in shapes.needed(step))

    def clear(self, error: Exception | None = None) -> None:
        """Empties the queues and the prefix caches. Unfinished requests end with `error`."""
        self._unread = None
        self.runner.compiler.forget_foreseen()
        self.replicas.clear(error)
        if self.speculator:
            self.speculator.drafter.clear()

    def release(self) -> None:
        """Frees the device's memory, and lets go of the weights."""
        for each in (self.runner, *self._draft_runners):
            each.release()


def advance(
    replicas: Replicas,
    speculator: Speculator | None,
    launch: Callable[[Step], Launched],
    unread: Launched | None,
    admits: bool = True,
) -> Launched | None:
    """Reads the `unread` step, and returns the next."""
    drafting = bool(unread and any(plan.drafts for plan in unread.step))
    waits = bool(speculator and speculator.waits)
    if unread and drafting and waits:
        _settle(replicas, _read(replicas, unread))
        unread = None
    step, delivered = replicas.schedule(admits), []
    if step and speculator and (drafting or not unread or speculator.looks_at(step)):
        if not (unread and waits):
            speculator.extend(step)
        elif speculator.would_draft(step):
            # Those that finish are in `step` already, and keep their pages until it is launched.
            delivered, unread = _read(replicas, unread), None
            speculator.extend(step)
    launched = launch(step) if step else None
    delivered = _read(replicas, unread) if unread else delivered
    if launched and launched.draw_later:  # Its masks need those tokens, and are made while its layers run.
        launched = launched._replace(results=launched.draw_later(), draw_later=None)
    _settle(replicas, delivered)
    return launched


def _read(replicas: Replicas, launched: Launched) -> list[Request]:
    drafted = [request for plan in launched.step for request in plan.drafts]
    before = sum(request.length for request in drafted)
    delivered = list(launched.deliver())
    replicas.counters.drafts_accepted += sum(request.length for request in drafted) - before
    return delivered


def _settle(replicas: Replicas, delivered: Iterable[Request]) -> None:
    for request in delivered:
        if isinstance(request, Beam):
            replicas.of(request).park(request)
            continue
        replicas.counters.tokens_generated += isinstance(request, GenerationRequest)
        if request.finished:
            replicas.of(request).remove(request)
