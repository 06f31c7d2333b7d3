"""The step lock. There is no background thread: whichever caller holds the lock steps for all."""

import contextlib
import signal
import threading
from collections.abc import Iterator


class StepLock:
    """Its waiters also wake whenever it is released, since its holder may have done their work for them."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._taken = False
        self._queue: list[object] = []  # Those in `take`, who go first and in order.

    @contextlib.contextmanager
    def try_take(self, *, patient: bool, ticket: object = None) -> Iterator[bool]:
        """Yields whether this thread has the lock. If not, and `patient`, another has just released it."""
        with _interrupts_held():
            with self._changed:
                mine = not self._taken and next(iter(self._queue), None) is ticket
                self._taken |= mine
                if patient and not mine:
                    self._changed.wait()
            try:
                yield mine
            finally:
                if mine:
                    with self._changed:
                        self._taken = False
                        self._changed.notify_all()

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


@contextlib.contextmanager
def _interrupts_held() -> Iterator[None]:
    """Delays Ctrl-C, which in the middle of a step would lose the donated cache or some of its pages."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(handler):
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
