"""The engine's loop: plan a step, launch it, and only then read the one before."""

import copy
import dataclasses
import functools
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

import jax

from jaxllm.engine.compiler import describe_arrays
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.engine.request import Beam, Generation, Request, Update
from jaxllm.engine.runner import Launched, Runner, device_memory
from jaxllm.engine.scheduler import Counters, Scheduler, rehearse
from jaxllm.engine.turns import Turns
from jaxllm.model.parameters import Model


@dataclasses.dataclass(kw_only=True)
class Stats(Counters):
    """The engine's state now, and its counters since it was made."""

    pages_total: int
    pages_in_use: int
    pages_cached: int  # Not in use, but kept for their prefix.
    running: int
    waiting: int
    programs_compiled: int


class Engine:
    """Safe to call from several threads. It takes device memory when first used, not when made: a notebook
    cell that is run again makes its new engine while the old one is still alive.
    """

    def __init__(self, model: Model, options: EngineOptions, vocab: int) -> None:
        options.check_against(model)
        self.vocab = vocab  # Ids from this one up are never drawn.
        self._model: Model | None = model
        self._signature: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] = (
            jax.tree.structure(model),
            describe_arrays(model),
        )
        self._options = options
        config = model.config
        self._salt = functools.cache(lambda horizon: repr(config.frequency_sets(horizon)).encode())
        self._turns = Turns()
        self._parts: tuple[Scheduler, Runner] | None = None
        self._launched: Launched | None = None
        # Requests to add and to remove. Callers append without a turn, even from a finaliser during a step.
        self._inbox: deque[tuple[Sequence[Request], Sequence[Request]]] = deque()

    @property
    def model(self) -> Model:
        if self._model is None:
            raise RuntimeError("this LLM was released; call update(model) to use it again")
        return self._model

    @property
    def limits(self) -> Limits:
        return self._started()[0].limits

    @property
    def stats(self) -> Stats:
        scheduler, runner = self._started()
        with self._turns.try_take(patient=False) as mine:
            if mine:
                self._read_inbox(scheduler)
            pool = scheduler.pool
            return Stats(
                **vars(scheduler.counters),
                pages_total=pool.total,
                pages_in_use=pool.total - pool.available,
                pages_cached=pool.idle,
                running=len(scheduler.running),
                waiting=len(scheduler.waiting),
                programs_compiled=len(runner.compiler.compiled),
            )

    def run(
        self, requests: Sequence[Request], replaced: Sequence[Request] = ()
    ) -> Generator[list[Update], None, None]:
        """Yields the updates of these requests and their forks after each step, until all have finished.

        Closing it cancels them. The `replaced` beams give up their pages once the new ones have shared them.
        """
        everyone = [each for request in requests for each in (request, *request.forks)]
        outbox: deque[Update] = deque()
        for request in everyone:
            request.outbox, request.salt = outbox, self._salt(request.horizon)
        unfinished = len(everyone)
        scheduler, runner = self._started()
        try:
            self._inbox.append((requests, replaced))
            while unfinished:
                with self._turns.try_take(patient=not outbox) as mine:
                    if mine and not outbox:
                        self._step(scheduler, runner)
                updates = [outbox.popleft() for _ in range(len(outbox))]
                for request, _, characters in updates:
                    if request.error:
                        raise copy.copy(request.error)  # Its own traceback would tie the engine into a cycle.
                    unfinished -= characters is None
                yield updates
        finally:
            if unfinished:
                self.cancel(everyone)

    def cancel(self, requests: Sequence[Request]) -> None:
        self._inbox.append(((), requests))

    def warmup(self, requests: Sequence[Request] | None) -> None:
        """Compiles every program, or those that `requests` would need. It uses the requests up."""
        scheduler, runner = self._started()
        if requests is not None:
            plans = rehearse(scheduler.limits, requests)
            runner.compiler.compile(program for plan in plans for program in runner.shapes.needed(plan))
            return
        runner.compiler.compile(runner.shapes.all())
        with self._turns.take():
            runner.borrow(self.model)
            runner.allocate_history()

    def update(self, model: Model | None) -> None:
        """Finishes the requests under way, then changes the weights; None lets go of them and of the pool."""
        if model is not None:
            self._check_like_the_first(model)
        with self._turns.take():
            if self._parts:
                scheduler, runner = self._parts
                self._read_inbox(scheduler)
                while scheduler.running or scheduler.waiting or self._launched:
                    self._step(scheduler, runner)
                scheduler.clear()
                if model is None:
                    runner.release()
                else:
                    runner.borrow(model)
            self._model = model

    def _check_like_the_first(self, model: Model) -> None:
        tree, arrays = self._signature
        if jax.tree.structure(model) != tree:
            raise ValueError(
                "update() needs a model with the same configuration, mesh, dtype and quantisation"
            )
        for (path, new), old in zip(jax.tree.leaves_with_path(model), arrays, strict=True):
            name = f"model{jax.tree_util.keystr(path)}"
            if not isinstance(new, jax.Array) or (new.shape, new.dtype) != (old.shape, old.dtype):
                raise ValueError(f"{name} must be a JAX array of {old.dtype}{list(old.shape)}, as before")
            if not new.sharding.is_equivalent_to(old.sharding, new.ndim):
                raise ValueError(f"{name} has the sharding {new.sharding}, but had {old.sharding}")

    def _started(self) -> tuple[Scheduler, Runner]:
        while self._parts is None:
            with self._turns.try_take(patient=True) as mine:
                if mine and self._parts is None:
                    limits = Limits.choose(self.model, self._options, device_memory(self.model))
                    self._parts = Scheduler(limits), Runner(self.model, limits, self.vocab)
        return self._parts

    def _read_inbox(self, scheduler: Scheduler) -> None:
        while self._inbox:
            added, removed = self._inbox.popleft()
            for request in added:
                scheduler.add(request)
            for request in removed:
                scheduler.remove(request)

    def _step(self, scheduler: Scheduler, runner: Runner) -> None:
        try:
            self._read_inbox(scheduler)
            if not runner.ready:
                runner.borrow(self.model)
            plan = scheduler.schedule()
            previous, self._launched = self._launched, runner.launch(plan) if plan.chunks else None
            for request in previous.deliver() if previous else ():
                if isinstance(request, Beam):
                    scheduler.park(request)
                    continue
                scheduler.counters.tokens_generated += isinstance(request, Generation)
                if request.finished:
                    scheduler.remove(request)
        except Exception as error:
            # The pages may be lost or half written. Every caller is told, and the next call starts afresh.
            self._launched = None
            runner.release()
            scheduler.clear(RuntimeError(f"a step failed in another call: {error!r}"))
            raise
