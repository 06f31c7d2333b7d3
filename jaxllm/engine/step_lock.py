"""The step lock. No background thread steps: whichever caller holds the lock steps for all."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator

# Waking a thread costs as much as ten tokens of its stream, and takes the GIL from the one that steps.
_WAKES_A_SECOND, _ALWAYS_WOKEN, _SHORTEST_TIMEOUT = 2500, 8, 0.03


class StepLock:
    """Its waiters also wake when it is released, since its holder may have done their work for them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = False
        self._queue: list[object] = []  # Those in `take`, who go first and in order.
        self._waiting, self._released = 0, time.monotonic()

    @contextlib.contextmanager
    def try_take(self, *, patient: bool, ticket: object = None) -> Iterator[bool]:
        """Yields whether this thread has the lock. If not, and `patient`, it has waited for the holder."""
        with _interrupts_held():
            with self._changed:
                mine = not self._taken and next(iter(self._queue), None) is ticket
                self._taken |= mine
                if patient and not mine:
                    self._wait()
            try:
                yield mine
            finally:
                if mine:
                    with self._changed:
                        self._taken = False
                        self._wake()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        self._queue.append(ticket := object())
        try:
            while True:
                with self.try_take(patient=True, ticket=ticket) as mine:
                    if mine:
                        yield
                        return
        finally:
            with self._changed:
                self._queue.remove(ticket)
                self._changed.notify_all()

    def _wait(self) -> None:
        """One that `_wake` may pass over wakes by itself, for those before it may never step again."""
        self._waiting += 1
        try:
            timeout = max(_SHORTEST_TIMEOUT, 1.2 * self._waiting / _WAKES_A_SECOND)
            self._changed.wait(timeout if self._waiting > _ALWAYS_WOKEN else None)
        finally:
            self._waiting -= 1

    def _wake(self) -> None:
        """Those that have waited longest, so that many streams take turns when steps are short."""
        before, self._released = self._released, time.monotonic()
        affordable = max(_ALWAYS_WOKEN, int((self._released - before) * _WAKES_A_SECOND))
        self._changed.notify(self._waiting if self._queue else affordable)


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Delays Ctrl-C, which in the middle of a step would lose the donated cache or some of its pages."""
    handler = (
        signal.getsignal(signal.SIGINT) if threading.current_thread() is threading.main_thread() else None
    )
    if not callable(handler):
        yield
        return
    held = []
    signal.signal(signal.SIGINT, lambda *arguments: held.append(arguments))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
        if held:
            handler(*held[0])
