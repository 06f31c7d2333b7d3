"""Finds stop strings in a text that arrives in pieces."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Match(NamedTuple):
    """`start` and `end` are offsets in the text, which has no skipped tokens."""

    end: int
    start: int
    stop: str


class StopStrings:
    """Keeps only as much of the text's end as a stop string could begin in.

    A special token that the text skips counts for the stop strings that hold its whole spelling. So "<|end|>"
    stops at that token, and "end" does not.
    """

    def __init__(self, stops: Sequence[str]) -> None:
        self.overlap = max(map(len, stops)) - 1
        self._stops = stops
        self._length = 0
        self._tail = ""
        # A second view of the text's end, with skipped tokens spelled out. It starts at the first of them.
        self._spelled_stops: set[str] = set()
        self._spelled = ""
        self._offsets: list[int] = []  # Where in the text each of its characters lies.

    def add(self, text: str) -> Match | None:
        """The first stop string that `text` completes."""
        old, tail = len(self._tail), self._tail + text
        origin = self._length - old
        matches = [
            Match(origin + end, origin + start, stop) for end, start, stop in _find(self._stops, tail, old)
        ]
        self._length += len(text)
        self._tail = tail[max(0, len(tail) - self.overlap) :]
        if self._spelled_stops:
            matches += self._add_spelled(text, range(self._length - len(text), self._length))
        return min(matches) if matches else None

    def skip(self, spelling: str) -> Match | None:
        """The same for a special token that is left out of the text."""
        if not (holders := [stop for stop in self._stops if spelling in stop]):
            return None
        if not self._spelled_stops:
            self._spelled, self._offsets = (
                self._tail,
                list(range(self._length - len(self._tail), self._length)),
            )
        self._spelled_stops.update(holders)
        return min(self._add_spelled(spelling, [self._length] * len(spelling)), default=None)

    def _add_spelled(self, text: str, offsets: Iterable[int]) -> list[Match]:
        old, spelled = len(self._spelled), self._spelled + text
        places = [*self._offsets, *offsets, self._length]
        kept = max(0, len(spelled) - self.overlap)
        self._spelled, self._offsets = spelled[kept:], places[kept:-1]
        found = _find(self._spelled_stops, spelled, old)
        return [Match(places[end], places[start], stop) for end, start, stop in found]


def _find(stops: Iterable[str], text: str, old: int) -> list[Match]:
    """Each stop string's first match that ends after the `old` characters."""
    return [
        Match(start + len(stop), start, stop)
        for stop in stops
        if stop in text and (start := text.find(stop, max(0, old - len(stop) + 1))) >= 0
    ]
