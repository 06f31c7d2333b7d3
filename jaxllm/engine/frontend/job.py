"""A call that never waits, for an event loop. Some other thread takes the steps."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, TypeVar

from jaxllm.engine.core import Engine
from jaxllm.engine.request import Request, Update
from jaxllm.engine.scheduling.inbox import Call

Result = TypeVar("Result")


class Job(Generic[Result]):
    """It is queued when made, and must be read until `done` or else closed."""

    def __init__(
        self,
        engine: Engine,
        batches: Iterable[Sequence[Request]],
        count: int,
        read: Callable[[Update], Result],
    ) -> None:
        self._engine, self._read = engine, read
        self._call = Call(iter(batches), count)
        engine.submit(self._call)

    @property
    def has_news(self) -> bool:
        return bool(self._call.outbox)

    @property
    def has_ending(self) -> bool:
        """Whether the latest news is that a sequence has ended."""
        return self.has_news and self._call.outbox[-1].characters is None

    @property
    def done(self) -> bool:
        return not self._call.remaining

    @property
    def tokens_held(self) -> int:
        """How many have been drawn for the sequences whose ending has not been taken."""
        return sum(len(request.tokens) - len(request.prompt) for request in list(self._call.unfinished))

    def take(self) -> list[Result]:
        """One result for each sequence that has advanced since the last time, however far."""
        latest = {update.request: update for update in self._call.take()}
        return [self._read(update) for update in latest.values()]

    def close(self) -> None:
        """Cancels what is unfinished. Its pages are freed by the next step."""
        self._engine.close(self._call)
        # An unread update and its request refer to each other, and would last until a full collection.
        for request in list(self._call.unfinished):
            request.outbox = deque(maxlen=0)
        self._call.outbox.clear()
