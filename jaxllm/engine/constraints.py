"""Which tokens a constrained sample may draw next: a row of bits, one for each id."""

import copy
import enum
import functools
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from jaxtyping import Int32

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Mask = Int32[np.ndarray, " words"]  # Id i is bit i % 32 of word i // 32.


def mask_of(ids: Iterable[int], words: int) -> Mask:
    bits = np.zeros(32 * words, bool)
    bits[list(ids)] = True
    return np.packbits(bits, bitorder="little").view(np.int32)


def allows(mask: Mask, token: int) -> bool:
    return bool(mask[token // 32] >> token % 32 & 1)


class Thinking(NamedTuple):
    """The tokens around a reasoning model's thoughts, and the line breaks that it writes after them."""

    start: int
    end: int
    breaks: tuple[int, ...]


class Phase(enum.Enum):
    MAY_THINK = enum.auto()
    THINKING = enum.auto()
    AFTER_THINKING = enum.auto()
    ANSWERING = enum.auto()


class Constraint:
    """One sample's way through a grammar's `matcher`, or through a fixed set of `allowed` ids."""

    def __init__(
        self, field: str, matcher: "LLMatcher | None", allowed: Mask | None, thinking: Thinking | None
    ) -> None:
        self.field = field  # The option that it came from.
        self.matcher, self._allowed, self._thinking = matcher, allowed, thinking
        self._phase, self._stops = Phase.ANSWERING, tuple[int, ...]()
        self._passes: tuple[int, ...] = ()  # Allowed by the last mask, but no part of the answer.

    def after(self, prompt: Sequence[int], stops: tuple[int, ...]) -> "Constraint":
        """A new one for a sample. A chat template opens or closes the thinking in its last few tokens."""
        own = self.copy()
        if self._thinking:
            start, end, _ = self._thinking
            phases, own._stops = {start: Phase.THINKING, end: Phase.ANSWERING}, stops
            own._phase = next((phases[each] for each in prompt[:-5:-1] if each in phases), Phase.MAY_THINK)
        return own

    def copy(self) -> "Constraint":
        own = copy.copy(self)
        own.matcher = self.matcher and self.matcher.deep_copy()
        return own

    @property
    def error(self) -> str | None:
        return self.matcher.get_error() if self.matcher and self.matcher.is_error() else None

    @property
    def complete(self) -> bool:
        """Whether nothing can follow."""
        return self._phase is Phase.ANSWERING and bool(self.matcher and self.matcher.is_stopped())

    @property
    def asks_matcher(self) -> bool:
        return self.matcher is not None and self._phase is not Phase.THINKING

    def advance(self, token: int) -> None:
        """By a token that the last mask allowed."""
        if self._thinking and self._phase is Phase.THINKING:
            self._phase = Phase.AFTER_THINKING if token == self._thinking.end else Phase.THINKING
        elif token in self._passes:
            self._phase = Phase.THINKING if self._phase is Phase.MAY_THINK else Phase.ANSWERING
        else:
            self._phase = Phase.ANSWERING
            if self.matcher:
                self.matcher.consume_token(token)

    def finish_mask(self, mask: Mask) -> None:
        """It has the matcher's bits already, if that was asked."""
        self._passes = ()
        if self._phase is Phase.THINKING:  # A sample that stopped now would have no answer.
            mask[:] = ~mask_of(self._stops, len(mask))
        elif self.error:  # Whatever it draws, the sample ends with that error.
            mask[:] = -1
        elif self._allowed is not None:
            mask[:] = self._allowed
        if self._thinking and self._phase in (Phase.MAY_THINK, Phase.AFTER_THINKING):
            extra = (self._thinking.start,) if self._phase is Phase.MAY_THINK else self._thinking.breaks
            self._passes = tuple(token for token in extra if not allows(mask, token))
            mask |= mask_of(extra, len(mask))


def fill_masks(masks: Int32[np.ndarray, "rows words"], rows: Sequence[tuple[Constraint, int]]) -> None:
    """Grammars are asked in parallel, without the GIL."""
    if matchers := [(each.matcher, row) for each, row in rows if each.matcher and each.asks_matcher]:
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(_executor(), matchers, masks)
    for constraint, row in rows:
        constraint.finish_mask(masks[row])


@functools.cache
def _executor() -> "LLExecutor":
    from llguidance import LLExecutor

    return LLExecutor()
