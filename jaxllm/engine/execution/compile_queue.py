"""The threads that compile programs, several at a time and while others run."""

import abc
import contextlib
import gc
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, ThreadPoolExecutor, wait
from typing import Any

import jax

from jaxllm.engine.execution.shapes import Program

_BACKGROUND = ThreadPoolExecutor(1, "jaxllm-lower")  # For all engines, since lowering holds the GIL.


class CompileQueue(abc.ABC):
    """Lowering is Python, so one thread does it at a time. XLA then finishes programs without the GIL."""

    def __init__(self) -> None:
        self.compiled: dict[Program, Callable[..., Any]] = {}
        self._jobs: dict[Program, Future] = {}
        self._foreseen: Iterator[Program] = iter(())
        self._lowering, self._next_in_line = threading.Lock(), threading.Lock()
        self._cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        # Foreseen programs take a thread for each core at most, so a needed one never queues behind them.
        self._threads = ThreadPoolExecutor(self._cores + 2, "jaxllm-compile")

    @abc.abstractmethod
    def _lower(self, program: Program) -> jax.stages.Lowered: ...

    @abc.abstractmethod
    def _finish(self, program: Program, lowered: jax.stages.Lowered) -> Callable[..., Any]: ...

    def __len__(self) -> int:
        return len(self._jobs)

    def __contains__(self, program: Program) -> bool:
        """Whether it is compiled or under way. One that was cancelled or failed is started anew."""
        if program in self.compiled:
            return True
        job = self._jobs.get(program)
        return job is not None and not (job.done() and (job.cancelled() or job.exception()))

    def __getitem__(self, program: Program) -> Callable[..., Any]:
        while program not in self.compiled:
            with contextlib.suppress(CancelledError):  # By another thread's interrupted `compile`.
                self.compiled[program] = self._job(program).result()
        return self.compiled[program]

    def start(self, wanted: Iterable[Program]) -> None:
        """Lowers in this thread, whose JAX settings count."""
        for program in wanted:
            self._job(program)

    def compile(self, wanted: Iterable[Program]) -> None:
        wanted = list(dict.fromkeys(wanted))
        try:
            self.start(wanted)
            for program in wanted:
                self[program]
        finally:  # After Ctrl-C, the interpreter would wait for them all.
            for job in filter(None, map(self._jobs.get, wanted)):
                job.cancel()

    def start_in_background(self, foreseen: Iterator[Program]) -> None:
        """In the place of those foreseen earlier. A program that fails there is lowered again when needed."""
        self._foreseen = foreseen
        _BACKGROUND.submit(self._start_foreseen)

    def forget_foreseen(self, waiting: bool = True) -> None:
        """After `waiting`, only XLA may still be at work."""
        self._foreseen = iter(())
        if waiting:
            with self._turn():
                pass

    def _job(self, program: Program) -> Future:
        if program in self:
            return self._jobs[program]
        with self._turn():
            return self._jobs[program] if program in self else self._submit(program)

    def _submit(self, program: Program) -> Future:
        with _without_garbage_collection():
            lowered = self._lower(program)
        job = self._jobs[program] = self._threads.submit(self._finish, program, lowered)
        return job

    def _start_foreseen(self) -> None:
        with _short_turns():
            while True:
                while (
                    len(running := [job for job in [*self._jobs.values()] if not job.done()]) >= self._cores
                ):
                    wait(running, return_when=FIRST_COMPLETED)
                with self._turn():
                    if (program := next((each for each in self._foreseen if each not in self), None)) is None:
                        return
                    self._submit(program)

    @contextlib.contextmanager
    def _turn(self) -> Iterator[None]:
        """Python's locks are not fair: the background thread would take this one straight back."""
        with contextlib.ExitStack() as held:
            with self._next_in_line:
                held.enter_context(self._lowering)
            yield


def background_has_these_settings() -> bool:
    """Not if the caller is in a `with` block of JAX's settings, which no other thread sees."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(lambda: jax.config.values).result() == jax.config.values


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Lowering makes so many objects that Python's collector would take a fifth of its time."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


@contextlib.contextmanager
def _short_turns() -> Iterator[None]:
    """A step needs the GIL back several times, and by default would wait 5 ms for it each time."""
    interval = sys.getswitchinterval()
    sys.setswitchinterval(min(interval, 2e-4))
    try:
        yield
    finally:
        sys.setswitchinterval(interval)
