"""Drafts what followed when a sequence's last few tokens last occurred."""

import itertools
import operator
import sys
from weakref import WeakKeyDictionary

from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.plan import Drafts, Step
from jaxllm.engine.speculation.speculator import Counts

# How often a match of 0, 1, 2... tokens predicts the next, until a sequence shows otherwise.
_FIRST_RATES = (0.0, 0.15, 0.35, 0.5, 0.6, 0.7, 0.75, 0.8, 0.9)
_LONGEST = len(_FIRST_RATES) - 1
_LEARNING_RATE = 1 / 8


class _Match:
    """The `length` newest tokens of a sequence are also those before `source`."""

    def __init__(self) -> None:
        self.source = self.length = 0
        self.rates = list(_FIRST_RATES)
        self._text = ""  # A character for each token: `rfind` is quick enough to need no index.

    def read(self, tokens: list[int]) -> None:
        """Learns from the new tokens whether or not they were drafted, and then seeks a longer match."""
        new = tokens[len(self._text) :]
        for token in new if self.length else ():
            right = tokens[self.source] == token
            self.rates[self.length] += _LEARNING_RATE * (right - self.rates[self.length])
            if not right:
                self.length = 0
                break
            self.source, self.length = self.source + 1, min(self.length + 1, _LONGEST)
        self._text += "".join([chr(token % sys.maxunicode) for token in new])
        for length in range(self.length + 1, _LONGEST + 1):
            start = self._text.rfind(self._text[-length:], 0, -1)
            if start < 0:
                break
            self.source, self.length = start + length, length


class Ngrams:
    """A `Drafter` that costs nothing."""

    runners = ()

    def __init__(self) -> None:
        self._matches: WeakKeyDictionary[GenerationRequest, _Match] = WeakKeyDictionary()

    def chances(self, request: GenerationRequest) -> list[float]:
        if (match := self._matches.get(request)) is None:
            match = self._matches[request] = _Match()
        match.read(request.tokens)
        rates = match.rates[match.length :] + match.rates[-1:] * (2 * MAX_DRAFTS + 1)
        return list(itertools.accumulate(rates, operator.mul))[self._unread(request) :]

    def prices(self, step: Step, tokens: int) -> dict[int, float]:
        return {MAX_DRAFTS: 0.0}

    def draft(self, counts: Counts) -> list[Drafts]:
        return [{request: self._draft(request, count) for request, count in own.items()} for own in counts]

    def clear(self) -> None:
        self._matches.clear()

    def _draft(self, request: GenerationRequest, count: int) -> list[int]:
        unread = self._unread(request)
        return self._following(request, unread + count)[unread:]

    def _unread(self, request: GenerationRequest) -> int:
        """The tokens that are still on the device, if they fit the match too."""
        pairs = zip(request.unconfirmed, self._following(request, len(request.unconfirmed)), strict=True)
        right = sum(itertools.takewhile(bool, itertools.starmap(operator.eq, pairs)))
        return request.cached - len(request.tokens) + right

    def _following(self, request: GenerationRequest, count: int) -> list[int]:
        """A match near the end is a cycle, which is taken to go on."""
        source = self._matches[request].source
        return (request.tokens[source : source + count] * count)[:count]
