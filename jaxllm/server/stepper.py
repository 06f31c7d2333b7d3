"""The one thread that steps the engine, and how the event loop hears from it."""

import asyncio
import contextlib
import dataclasses
import logging
import threading
from collections.abc import AsyncGenerator, Iterator
from typing import Any

from jaxllm.engine.frontend.job import Job, Result
from jaxllm.llm import LLM

# A write costs as much as dozens of tokens in it, and takes the GIL from the engine. Beyond this rate, over
# all streams, tokens share a write.
_WRITES_A_SECOND = 2000

_log = logging.getLogger(__name__)


@dataclasses.dataclass(slots=True)
class _Reader:
    woken: asyncio.Event = dataclasses.field(default_factory=asyncio.Event)
    has_read: bool = False
    failure: Exception | None = None


class Stepper:
    """The thread only steps. All else happens on the event loop, which it wakes once a step at most."""

    def __init__(self, llm: LLM) -> None:
        self._llm = llm
        self._readers: dict[Job[Any], _Reader] = {}
        self._has_work = threading.Event()
        self._stopping = self._wake_is_queued = False
        self._next_round = 0.0

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        self._loop = asyncio.get_running_loop()
        thread = threading.Thread(target=self._step_until_stopped, name="jaxllm-steps", daemon=True)
        thread.start()
        try:
            yield
        finally:
            self._stopping = True
            self._has_work.set()
            thread.join()

    async def follow(self, job: Job[Result]) -> AsyncGenerator[list[Result], None]:
        """The job's results as they come. Closing this cancels the rest."""
        reader = self._readers[job] = _Reader()
        self._has_work.set()
        try:
            while not job.done:
                await reader.woken.wait()
                reader.woken.clear()
                reader.has_read = True
                if reader.failure:
                    raise RuntimeError(f"a step failed: {reader.failure}")
                yield job.take()
        finally:
            del self._readers[job]
            if not job.done:
                job.close()
                self._has_work.set()

    def _step_until_stopped(self) -> None:
        busy = False
        while not self._stopping:
            if not busy:
                self._has_work.wait()
                self._has_work.clear()
            try:
                busy = self._llm.step()
            except Exception as error:
                _log.exception("a step failed, and with it the requests under way")
                self._loop.call_soon_threadsafe(self._fail_all, error)
                busy = False
            if not self._wake_is_queued:
                self._wake_is_queued = True
                self._loop.call_soon_threadsafe(self._wake_readers)

    def _wake_readers(self) -> None:
        """A first token and an ending never wait for the next round."""
        self._wake_is_queued = False
        now, woken = self._loop.time(), 0
        everyone = now >= self._next_round
        for job, reader in self._readers.items():
            if job.has_news and (everyone or not reader.has_read or job.has_ending):
                reader.woken.set()
                woken += 1
        if everyone:
            self._next_round = now + woken / _WRITES_A_SECOND

    def _fail_all(self, error: Exception) -> None:
        for reader in self._readers.values():
            reader.failure = error
            reader.woken.set()
