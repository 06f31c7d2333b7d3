"""The engine's loop: plan a step, launch it, and only then read the one before."""

import copy
import dataclasses
import functools
import random
import secrets
from collections import deque
from collections.abc import Generator, Sequence
from typing import Any

import jax

from jaxllm.engine.compiler import describe_arrays
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.engine.replicas import Replicas, rehearse
from jaxllm.engine.request import Beam, Generation, Request, Update
from jaxllm.engine.runner import Launched, Runner
from jaxllm.engine.scheduler import Counters
from jaxllm.engine.turns import Turns
from jaxllm.model.devices import device_memory, from_every_device
from jaxllm.model.parameters import Model


@dataclasses.dataclass(kw_only=True)
class Stats(Counters):
    """The engine's state now, and its counters since it was made, summed over the replicas."""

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

    def __init__(self, model: Model, options: EngineOptions, vocab: int, eos: tuple[int, ...]) -> None:
        options.check_against(model)
        self.vocab = vocab  # Ids from this one up are never drawn.
        self.eos = eos
        self._model: Model | None = model
        self._signature: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] = (
            jax.tree.structure(model),
            describe_arrays(model),
        )
        self._options = options
        config = model.config
        self._salt = functools.cache(lambda horizon: repr(config.frequency_sets(horizon)).encode())
        self._seeds = random.Random(from_every_device(model.mesh, secrets.randbits(64))[0][0])
        self._turns = Turns()
        self._parts: tuple[Replicas, Runner] | None = None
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
        replicas, runner = self._started()
        with self._turns.try_take(patient=False) as mine:
            if mine:
                self._read_inbox(replicas)
            schedulers = replicas.schedulers
            return Stats(
                **vars(replicas.counters),
                pages_total=sum(each.pool.total for each in schedulers),
                pages_in_use=sum(each.pool.total - each.pool.available for each in schedulers),
                pages_cached=sum(each.pool.idle for each in schedulers),
                running=sum(len(each.running) for each in schedulers),
                waiting=sum(len(each.waiting) for each in schedulers),
                programs_compiled=len(runner.compiler.compiled),
            )

    def random_seed(self) -> int:
        """The same on every host."""
        return self._seeds.getrandbits(64)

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
        replicas, runner = self._started()
        try:
            self._inbox.append((requests, replaced))
            while unfinished:
                with self._turns.try_take(patient=not outbox) as mine:
                    if mine and not outbox:
                        self._step(replicas, runner)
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
        replicas, runner = self._started()
        if requests is not None:
            steps = rehearse(replicas.limits, requests)
            runner.compiler.compile(program for step in steps for program in runner.shapes.needed(step))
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
                replicas, runner = self._parts
                self._read_inbox(replicas)
                while replicas.busy or self._launched:
                    self._step(replicas, runner)
                replicas.clear()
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

    def _started(self) -> tuple[Replicas, Runner]:
        while self._parts is None:
            with self._turns.try_take(patient=True) as mine:
                if mine and self._parts is None:
                    limits = Limits.choose(self.model, self._options, device_memory(self.model.mesh))
                    self._parts = Replicas(limits), Runner(self.model, limits, self.vocab)
        return self._parts

    def _read_inbox(self, replicas: Replicas) -> None:
        while self._inbox:
            added, removed = self._inbox.popleft()
            replicas.add(added)
            for request in removed:
                replicas.of(request).remove(request)

    def _step(self, replicas: Replicas, runner: Runner) -> None:
        try:
            self._read_inbox(replicas)
            if not runner.ready:
                runner.borrow(self.model)
            step = replicas.schedule()
            previous, self._launched = self._launched, runner.launch(step) if step else None
            for request in previous.deliver() if previous else ():
                if isinstance(request, Beam):
                    replicas.of(request).park(request)
                    continue
                replicas.counters.tokens_generated += isinstance(request, Generation)
                if request.finished:
                    replicas.of(request).remove(request)
        except Exception as error:
            # The pages may be lost or half written. Every caller is told, and the next call starts afresh.
            self._launched = None
            runner.release()
            replicas.clear(RuntimeError(f"a step failed in another call: {error!r}"))
            raise
