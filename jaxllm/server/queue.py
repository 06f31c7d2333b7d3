"""Bounds the sequences that have been accepted and not yet answered."""

import contextlib
from collections.abc import Iterator

from jaxllm.server.errors import ApiError


class Queue:
    def __init__(self, size: int) -> None:
        self._size, self.taken = size, 0

    @contextlib.contextmanager
    def places(self, count: int) -> Iterator[None]:
        if self.taken + count > self._size:
            message = f"the queue of {self._size:,} completions is full; try again later"
            raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"})
        self.taken += count
        try:
            yield
        finally:
            self.taken -= count
