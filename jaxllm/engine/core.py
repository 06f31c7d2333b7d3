"""The engine as its callers see it: requests in, updates out, and the weights and memory that it holds."""

import contextlib
import dataclasses
import random
import secrets
import threading
from collections.abc import Collection, Generator, Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxllm.engine.execution.compiler import describe_arrays
from jaxllm.engine.execution.launched import Launched
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.limits import EngineOptions, Limits, Speculate
from jaxllm.engine.loop import advance
from jaxllm.engine.options import Features
from jaxllm.engine.request import GenerationRequest, Request, Update
from jaxllm.engine.scheduling.inbox import Call, Inbox, rehearse
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.scheduling.scheduler import Counters
from jaxllm.engine.speculation.costs import Costs
from jaxllm.engine.speculation.draft_model import DraftModel, checked_draft
from jaxllm.engine.speculation.ngrams import Ngrams
from jaxllm.engine.speculation.speculator import Drafter, Speculator
from jaxllm.engine.step_lock import StepLock
from jaxllm.model.assembly import for_inference, placed
from jaxllm.model.devices import device_memory, from_every_device, out_of_memory
from jaxllm.model.transformer import Model

_NO_ROOM_FOR_THE_POOL = "delete other arrays to make room for the KV cache, or lower cache_tokens"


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

    def __init__(
        self, model: Model, options: EngineOptions, vocab: int, eos: tuple[int, ...], speculate: Speculate
    ) -> None:
        options.check_against(model)
        model = for_inference(placed(_not_donated(model)))
        self._speculate = (
            checked_draft(speculate, model, vocab) if isinstance(speculate, Model) else speculate
        )
        self._speculator: Speculator | None = None
        self.vocab = vocab  # Ids from this one up are never drawn.
        self.eos = eos
        self._model: Model | None = model
        self._signature: tuple[Any, tuple[jax.ShapeDtypeStruct, ...]] = (
            jax.tree.structure(model),
            describe_arrays(model),
        )
        self._options, self._config = options, model.config
        self._inbox = Inbox(model.stretch)
        self._seeds = random.Random(from_every_device(model.mesh, secrets.randbits(64))[0][0])
        self._step_lock, self._updating = StepLock(), threading.Lock()
        self._pinned: list[int] = []  # See `same_weights`.
        self._parts: tuple[Replicas, Runner] | None = None
        self._launched: Launched | None = None

    @property
    def model(self) -> Model:
        return self.check_not_released()

    def check_not_released(self) -> Model:
        if self._model is None:
            raise RuntimeError("this LLM was released; call update(model) to use it again")
        return self._model

    @property
    def limits(self) -> Limits:
        return self._started()[0].limits

    @property
    def stats(self) -> Stats:
        replicas, runner = self._started()
        with self._step_lock.try_take(patient=False) as mine:
            if mine:
                self._inbox.read(replicas)
            schedulers = replicas.schedulers
            return Stats(
                **vars(replicas.counters),
                pages_total=sum(each.pool.total for each in schedulers),
                pages_in_use=sum(each.pool.total - each.pool.available for each in schedulers),
                pages_cached=sum(each.pool.idle for each in schedulers),
                running=sum(len(each.running) for each in schedulers),
                waiting=sum(len(each.waiting) for each in schedulers),
                programs_compiled=sum(len(each.compiler.compiled) for each in self._runners(runner)),
            )

    def random_seed(self) -> int:
        """The same on every host."""
        return self._seeds.getrandbits(64)

    def run(
        self,
        batches: Iterable[Sequence[Request]],
        count: int,
        replaced: Sequence[Request] = (),
        version: int | None = None,
    ) -> Generator[list[Update], None, None]:
        """Yields the updates of `count` requests, forks included, after each step until all have finished.

        Closing it cancels them. The `replaced` beams give up their pages once the first batch shares them.
        """
        replicas, runner = self._started()
        call = Call(iter(batches), count, version)
        try:
            self.submit(call, replaced)
            while call.remaining:
                with self._step_lock.try_take(patient=not call.outbox) as mine:
                    if mine and not call.outbox:
                        self._step(replicas, runner)
                yield call.take()
        finally:
            self.close(call)

    @contextlib.contextmanager
    def same_weights(self) -> Iterator[int]:
        """Gives a `version` for the `run`s that make up one call, so that no update comes between them."""
        with self._step_lock.take():
            self._pinned.append(version := self._inbox.asked_version)
        try:
            yield version
        finally:
            self._pinned.remove(version)

    def submit(self, call: Call, replaced: Sequence[Request] = ()) -> None:
        """Never waits: the call starts with the next step that anyone takes."""
        if call.remaining:
            self._inbox.submit(call, replaced)

    def close(self, call: Call) -> None:
        if call.remaining:
            call.closed = True
            self.cancel(call.unfinished)

    def step(self) -> bool:
        """Takes one step for whoever has submitted, and says whether there is more to do."""
        replicas, runner = self._started()
        with self._step_lock.take():
            self._step(replicas, runner)
            return self._busy(replicas) or self._inbox.holds_calls

    def cancel(self, requests: Collection[Request]) -> None:
        self._inbox.cancel(requests)

    def warmup(self, batches: Sequence[Sequence[GenerationRequest]] | None) -> None:
        """Compiles every program, or those that a call's `batches` would need. It uses the requests up."""
        replicas, runner = self._started()
        requests = [request for batch in batches or () for request in batch]
        lengths = [sample.max_length for request in requests for sample in (request, *request.forks)]
        sizes = () if batches is None else (len(lengths), sum(lengths))
        for own in self._runners(runner)[1:]:
            own.compiler.compile(own.shapes.generating([Features.PLAIN, Features.TOP_P], *sizes))
        if batches is None:
            runner.compiler.compile(runner.shapes.all())
            with self._step_lock.take():
                runner.borrow(self.model)
                runner.allocate_history()
        elif self._speculator:  # Its steps depend on the tokens, so they cannot be rehearsed.
            runner.compiler.compile(runner.shapes.generating({each.features for each in requests}, *sizes))
        else:
            steps = rehearse(replicas.limits, self.model.stretch, batches)
            runner.compiler.compile(program for step in steps for program in runner.shapes.needed(step))

    def update(self, model: Model | None) -> None:
        """Finishes the calls made so far, then changes the weights; None lets go of them and of the pool."""
        if model is not None:
            model = self._like_the_first(for_inference(_not_donated(model)))
        with self._updating, self._inbox.holding_new_calls():
            while True:
                with self._step_lock.take():
                    if not self._finish_earlier_calls():
                        return self._swap(model)

    def _finish_earlier_calls(self) -> bool:
        """Takes a step towards that, if there are any. A call made since a release has no weights to use."""
        if self._parts is None or self._model is None:
            return False
        replicas, runner = self._parts
        self._inbox.read(replicas)
        if busy := self._busy(replicas):
            self._step(replicas, runner)
        return busy or any(version < self._inbox.asked_version for version in tuple(self._pinned))

    def _swap(self, model: Model | None) -> None:
        if self._parts:
            replicas, runner = self._parts
            if self._model is not None:
                replicas.clear()
            if model is None:
                self._release(runner)
            else:
                with out_of_memory(_NO_ROOM_FOR_THE_POOL):
                    runner.borrow(model)
        self._model = model

    def _like_the_first(self, model: Model) -> Model:
        """A training step's results are sharded as XLA saw fit, so some arrays may have to move."""
        tree, arrays = self._signature
        if model.config != self._config and model.config.agrees_with(self._config):
            model = model.replace(config=self._config)  # The engine keeps its tokenizer.
        if jax.tree.structure(model) != tree:
            raise ValueError(
                "update() needs a model with the same configuration, mesh, dtype, quantisation and adapters"
            )
        in_place = True
        for (path, new), old in zip(jax.tree.leaves_with_path(model), arrays, strict=True):
            if not isinstance(new, jax.Array | np.ndarray) or (new.shape, new.dtype) != (
                old.shape,
                old.dtype,
            ):
                name = f"model{jax.tree_util.keystr(path)}"
                raise ValueError(f"{name} must be an array of {old.dtype}{list(old.shape)}, as before")
            in_place &= isinstance(new, jax.Array) and new.sharding.is_equivalent_to(old.sharding, new.ndim)
        return model if in_place else jax.device_put(model, tree.unflatten(old.sharding for old in arrays))

    def _started(self) -> tuple[Replicas, Runner]:
        while self._parts is None:
            with self._step_lock.try_take(patient=True) as mine:
                if mine and self._parts is None:
                    self._parts = self._start(self.model, self._speculate)
        return self._parts

    @out_of_memory(_NO_ROOM_FOR_THE_POOL)
    def _start(self, model: Model, speculate: Speculate) -> tuple[Replicas, Runner]:
        limits = Limits.choose(model, self._options, device_memory(model.mesh), speculate)
        replicas, runner = Replicas(limits), Runner(model, limits, self.vocab)
        if speculate is not None:
            drafter: Drafter = (
                DraftModel(speculate, replicas, self.vocab) if isinstance(speculate, Model) else Ngrams()
            )
            self._speculator = Speculator(drafter, replicas, runner.shapes, Costs(model, limits))
        return replicas, runner

    def _runners(self, runner: Runner) -> list[Runner]:
        return [runner, *(self._speculator.drafter.runners if self._speculator else ())]

    def _release(self, runner: Runner) -> None:
        for each in self._runners(runner):
            each.release()

    def _busy(self, replicas: Replicas) -> bool:
        return replicas.busy or self._launched is not None or self._inbox.has_more

    def _step(self, replicas: Replicas, runner: Runner) -> None:
        try:
            with out_of_memory(replicas.limits.out_of_memory_advice):
                self._inbox.read(replicas)
                if not runner.ready:
                    runner.borrow(self.model)
                self._launched = advance(replicas, self._speculator, runner.launch, self._launched)
        except Exception as error:
            # The pages may be lost or half written. Every caller is told, and the next call starts afresh.
            self._launched = None
            self._release(runner)
            replicas.clear(RuntimeError(f"a step failed in another call: {error!r}"))
            if self._model is not None:
                _not_donated(self._model)
            raise


def _not_donated(model: Model) -> Model:
    for path, array in jax.tree.leaves_with_path(model):
        if isinstance(array, jax.Array) and array.is_deleted():
            raise ValueError(
                f"model{jax.tree_util.keystr(path)} was donated or deleted; "
                "give LLM() or update() the model that replaced it"
            )
    return model
