"""How requests reach the scheduler, and leave it early."""

import contextlib
import copy
from collections import deque
from collections.abc import Collection, Iterator, Sequence

from jaxllm.engine.request import Request, Update
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.errors import InputError
from jaxllm.model.rope import Stretch


class Call:
    """`count` requests, forks included. Each batch is made only when the queue is short, by whoever steps:
    the device need not wait for a huge call to be set up, nor other callers for it to end.
    """

    def __init__(self, batches: Iterator[Sequence[Request]], count: int, version: int | None = None) -> None:
        self.batches, self.unmade, self.closed = batches, count, False
        self.version = version  # Of the weights that it waits for; by default, the newest asked for.
        self.remaining = count  # Those whose last update has not been taken.
        self.unfinished: dict[Request, None] = {}
        self.outbox: deque[Update] = deque()

    def take(self, defer_error: bool = False) -> list[Update]:
        """The updates since the last time, or the error that one of the requests ended with.

        A deferred error waits for the next time, so that the updates before it are not lost.
        """
        updates: list[Update] = []
        for _ in range(len(self.outbox)):
            request, _, characters = self.outbox[0]
            if characters is None:
                if request.error and defer_error and updates:
                    break
                if request.error:
                    raise copy.copy(request.error)  # Its own traceback would tie the engine into a cycle.
                self.remaining -= 1
                del self.unfinished[request]
            updates.append(self.outbox.popleft())
        return updates


class Inbox:
    """Callers may `submit` and `cancel` without the step lock, even from a finaliser during a step."""

    def __init__(self, stretch: Stretch | None) -> None:
        self._stretch = stretch
        self._changes: deque[tuple[Call | None, Collection[Request]]] = deque()  # To start, and to remove.
        self._unmade: deque[Call] = deque()
        self._overtaken = 0  # New calls' requests since one of `_unmade` last added a batch.
        self.asked_version = self._version = 0  # Of the weights. They differ while an update waits.
        self._held: list[tuple[Call, Collection[Request]]] = []

    @property
    def has_more(self) -> bool:
        return bool(self._unmade)

    @property
    def holds_calls(self) -> bool:
        return bool(self._held)

    @contextlib.contextmanager
    def holding_new_calls(self) -> Iterator[None]:
        self.asked_version += 1
        try:
            yield
        finally:
            self._version = self.asked_version

    def submit(self, call: Call, replaced: Sequence[Request]) -> None:
        call.version = self.asked_version if call.version is None else call.version
        self._changes.append((call, replaced))

    def cancel(self, requests: Collection[Request]) -> None:
        self._changes.append((None, requests))

    def read(self, replicas: Replicas) -> None:
        self._changes.extendleft(reversed(self._held))
        self._held.clear()
        while self._changes:
            call, removed = self._changes.popleft()
            if call and (call.version or 0) > self._version:
                self._held.append((call, removed))
                continue
            if call:
                self._overtaken += call.unmade if self._unmade else 0
                self._add_batch(call, replicas)
            for request in list(removed):
                replicas.of(request).remove(request)
        while self._unmade and (
            self._overtaken >= replicas.limits.prompts_at_once
            or min(len(each.waiting) for each in replicas.schedulers) < replicas.limits.max_batch
        ):
            self._overtaken = 0
            self._add_batch(self._unmade.popleft(), replicas)

    def _add_batch(self, call: Call, replicas: Replicas) -> None:
        if call.closed:
            return
        batch = next(call.batches)
        for request in [each for leader in batch for each in (leader, *leader.forks)]:
            request.outbox = call.outbox
            request.choose_frequencies(self._stretch)
            call.unfinished[request] = None
            call.unmade -= 1
            if request.adapter and request.adapter.replaced:
                reason = f"the adapter {request.adapter.name!r} was removed, and another has its place"
                request.finish(InputError.in_prompt(request.index, reason, "adapter"))
        replicas.add([leader for leader in batch if not leader.finished])
        if call.unmade:
            self._unmade.append(call)
