"""The engine as its callers see it: requests in, updates out, and who may step or change the weights when."""

import contextlib
import random
import secrets
import threading
from collections.abc import Callable, Collection, Generator, Iterable, Iterator, Sequence

from jaxllm.engine.adapters import AdapterSlots
from jaxllm.engine.limits import EngineOptions, Limits, Speculate
from jaxllm.engine.loop import Loop, Stats
from jaxllm.engine.request import GenerationRequest, Request, Update
from jaxllm.engine.scheduling.inbox import Call, Inbox
from jaxllm.engine.speculation.draft_model import checked_draft
from jaxllm.engine.step_lock import StepLock
from jaxllm.engine.weights import Signature, donated, not_donated
from jaxllm.errors import attributed_to
from jaxllm.model.assembly import for_inference, placed
from jaxllm.model.devices import device_memory, from_every_device, out_of_memory
from jaxllm.model.heads import Classifier, NoHead, check_predicts_tokens
from jaxllm.model.hooks.steering import Steer
from jaxllm.model.replay import RoutesShape, routes_shape
from jaxllm.model.transformer import Model

_NO_ROOM_FOR_THE_POOL = "delete other arrays to make room for the KV cache, or lower cache_tokens"


class Engine:
    """Safe to call from several threads. It takes device memory when first used, not when made: a notebook
    cell that is run again makes its new engine while the old one is still alive.
    """

    def __init__(
        self,
        model: Model,
        options: EngineOptions,
        vocab: int,
        eos: tuple[int, ...],
        speculate: Speculate,
        adapter_sizes: tuple[int, int],
        steer: Steer,
    ) -> None:
        options.check_against(model)
        model = for_inference(placed(not_donated(model)))
        if speculate is not None:
            with attributed_to("speculate"):
                check_predicts_tokens(model.head)
        self._speculate = (
            checked_draft(speculate, model, vocab) if isinstance(speculate, Model) else speculate
        )
        self.vocab = vocab  # Ids from this one up are never drawn.
        self.eos = eos
        self._model: Model | None = model
        self.version = 0  # Of the weights: how many times they have been updated.
        self._admits = True  # Not while an update lets the prompts under way end.
        self._signature, self._options, self._steer = Signature(model), options, steer
        self.adapters = AdapterSlots(model, *adapter_sizes)
        self._inbox = Inbox(model.stretch)
        self._seeds = random.Random(from_every_device(model.mesh, secrets.randbits(64))[0][0])
        self._step_lock, self._updating = StepLock(), threading.Lock()
        self._pinned: list[int] = []  # See `same_weights`.
        self._loop: Loop | None = None
        self._routes_shape: RoutesShape | None = None

    @property
    def model(self) -> Model:
        return self.check_not_released()

    def check_not_released(self) -> Model:
        if self._model is None:
            raise RuntimeError("this LLM was released; call update(model) to use it again")
        return self._model

    def check_predicts_tokens(self) -> None:
        """At the call, since a step that fails ends every call under way."""
        check_predicts_tokens(self._signature.head)

    @property
    def limits(self) -> Limits:
        return self._started().limits

    @property
    def stats(self) -> Stats:
        loop = self._started()
        with self._step_lock.try_take(patient=False) as mine:
            if mine:
                self._inbox.read(loop.replicas)
            return loop.stats

    def routes_shape(self) -> RoutesShape:
        """Refuses a model whose routes cannot be returned, such as a dense one."""
        if self._routes_shape is None:
            self._routes_shape = routes_shape(self.model.layers, "return_routes")
        return self._routes_shape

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
        loop = self._started()
        call = Call(iter(batches), count, version)
        try:
            self.submit(call, replaced)
            while call.remaining:
                with self._step_lock.try_take(patient=not call.outbox) as mine:
                    if mine and not call.outbox:
                        self._step(loop)
                yield call.take(defer_error=True)
        finally:
            self.close(call)

    @contextlib.contextmanager
    def same_weights(self) -> Iterator[int]:
        """Gives a `version` for the `run`s that make up one call, so that an update waits for them all."""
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
            if self._loop:  # No further step may come to do this.
                self._loop.runner.compiler.forget_foreseen(waiting=False)

    def step(self) -> bool:
        """Takes one step for whoever has submitted, and says whether there is more to do."""
        loop = self._started()
        with self._step_lock.take():
            self._step(loop)
            return self._busy(loop) or self._inbox.holds_calls

    def cancel(self, requests: Collection[Request]) -> None:
        self._inbox.cancel(requests)

    def warmup(self, batches: Sequence[Sequence[GenerationRequest]] | None) -> None:
        """Compiles every program, or those that a call's `batches` would need. It uses the requests up."""
        loop = self._started()
        if isinstance(self.model.head, Classifier | NoHead):
            return loop.runner.compiler.compile(loop.runner.shapes.embedding())
        loop.compile(batches, self.model.stretch)
        if batches is None:
            with self._step_lock.take():
                loop.runner.borrow(self.model)
                loop.runner.allocate_history()

    def update(self, model: Model, wait: bool) -> None:
        """Changes the weights once the calls made so far have ended, or if not `wait`, between two steps."""
        with out_of_memory("release() before update(), or lower cache_tokens, to make room for the copy"):
            model = self._signature.conform(not_donated(model))
        if wait:
            self._swap_when(self._inbox.holding_new_calls(), self._finish_earlier_calls, model)
        else:
            self._swap_when(self._admitting_none(), self._finish_prompts, model)

    def release(self) -> None:
        """Finishes the calls made so far, then lets go of the weights and of the pool."""
        self._swap_when(self._inbox.holding_new_calls(), self._finish_earlier_calls, None)

    def add_adapter(self, name: str, adapted: Model) -> None:
        """Steps go on while it is copied to the device."""
        slots, factors = self.adapters, self.adapters.read(adapted)
        with self._updating:
            with self._step_lock.take():
                if self._loop and self._model is not None:
                    self._inbox.read(self._loop.replicas)
                in_use = {each.adapter for each in self._loop.replicas.requests} if self._loop else ()
                adapter = slots.place(name, factors, in_use)
            with out_of_memory("lower max_adapters, max_adapter_rank or cache_tokens"):
                stacked = slots.stack()
            with self._step_lock.take():
                if self._loop:
                    self._loop.runner.use_adapters(stacked, slots.count, self._model)
                slots.stacked, slots.named = stacked, slots.named | {name: adapter}

    def remove_adapter(self, name: str) -> None:
        with self._updating:
            removed = self.adapters.find(str(name))
            self.adapters.named = {
                key: each for key, each in self.adapters.named.items() if each is not removed
            }

    def _swap_when(
        self, holding: contextlib.AbstractContextManager, finish: Callable[[Loop], bool], model: Model | None
    ) -> None:
        """While `holding` new work back, it calls `finish`, which takes a step, until that has no more to do.

        A call made since a release has no weights to finish with.
        """
        with self._updating, holding:
            while True:
                with self._step_lock.take():
                    if self._loop is None or self._model is None or not finish(self._loop):
                        return self._swap(model)

    @contextlib.contextmanager
    def _admitting_none(self) -> Iterator[None]:
        self._admits = False
        try:
            yield
        finally:
            self._admits = True

    def _finish_earlier_calls(self, loop: Loop) -> bool:
        self._inbox.read(loop.replicas)
        if self._busy(loop):
            self._step(loop)
            return True
        if any(version < self._inbox.asked_version for version in tuple(self._pinned)):
            return True
        loop.clear()
        return False

    def _finish_prompts(self, loop: Loop) -> bool:
        """So that one version computes each. To start them again instead could starve a long one."""
        if loop.replicas.in_prompt and not donated(self.model):
            self._step(loop)
            return True
        try:
            with out_of_memory(loop.limits.out_of_memory_advice):
                loop.read()
        except Exception as error:
            self._fail(loop, error)
            raise
        return False

    def _swap(self, model: Model | None) -> None:
        version = self.version + (model is not None)
        if loop := self._loop:
            if model is None:
                loop.release()
            else:
                with out_of_memory(_NO_ROOM_FOR_THE_POOL):
                    loop.runner.borrow(model)
                loop.replicas.change_weights(version)
        self._model, self.version = model, version

    def _started(self) -> Loop:
        while self._loop is None:
            with self._step_lock.try_take(patient=True) as mine:
                if mine and self._loop is None:
                    self._loop = self._start(self.model)
        return self._loop

    @out_of_memory(_NO_ROOM_FOR_THE_POOL)
    def _start(self, model: Model) -> Loop:
        limits = Limits.choose(model, self._options, device_memory(model.mesh), self._speculate)
        loop = Loop(model, limits, self.vocab, self._speculate, self._steer)
        loop.replicas.change_weights(self.version)
        if self.adapters.stacked:
            loop.runner.use_adapters(self.adapters.stacked, self.adapters.count, model)
        return loop

    def _busy(self, loop: Loop) -> bool:
        return loop.busy or self._inbox.has_more

    def _step(self, loop: Loop) -> None:
        try:
            with out_of_memory(loop.limits.out_of_memory_advice):
                self._inbox.read(loop.replicas)
                if not loop.runner.ready:
                    loop.runner.borrow(self.model)
                loop.step(self._admits)
        except Exception as error:
            self._fail(loop, error)
            raise

    def _fail(self, loop: Loop, error: Exception) -> None:
        """The pages may be lost or half written. Every caller is told, and the next call starts afresh."""
        loop.release()
        loop.clear(RuntimeError(f"a step failed in another call: {error!r}"))
        if self._model is not None:
            not_donated(self._model)
