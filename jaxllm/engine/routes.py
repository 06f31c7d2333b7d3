"""The experts that a request's tokens took, gathered from the steps that computed them."""

import dataclasses
from typing import NamedTuple

import numpy as np
from jaxtyping import Int16, Int32

from jaxllm.model.replay import NOT_ROUTED, ROUTES_DTYPE, RoutesShape

Routes = Int16[np.ndarray, "tokens layers top_k"]


@dataclasses.dataclass(slots=True, eq=False, repr=False)
class Span:
    """The routes of one chunk, and a link to the chunk before. So samples and cached pages share a prefix's.

    It is made when its step is planned, since they may share it from then on, and filled when that is read.
    """

    previous: "Span | None"
    filled: tuple[int, Routes] | None = None  # With their first position. Another thread may be reading.

    def fill(
        self, positions: Int32[np.ndarray, "*rows"], routes: Int16[np.ndarray, "*rows layers top_k"]
    ) -> None:
        """A position is -1 where a sequence had stopped."""
        self.filled = max(int(positions.flat[0]), 0), routes[positions >= 0]


class RouteLog(NamedTuple):
    """Where spans overlap, the later one counts: the earlier held rejected drafts, or another's tokens."""

    shape: RoutesShape
    last: Span | None = None
    sampled: Routes | None = None  # From before a preemption. These gave the logprobs, so they stay.

    def restarted(self, prefix: Span | None, tokens: int) -> "RouteLog":
        """On a cached `prefix`. The routes behind a sequence of this many `tokens` are kept."""
        return RouteLog(self.shape, prefix, self.gather(tokens)[:-1] if tokens else None)

    def gather(self, tokens: int) -> Routes:
        """For a sequence of this many, whose last has not passed through the layers."""
        parts, span = [] if self.sampled is None else [(0, self.sampled)], self.last
        while span:
            parts += [span.filled] if span.filled else []
            span = span.previous
        routes = np.full((tokens, self.shape.layers, self.shape.top_k), NOT_ROUTED, ROUTES_DTYPE)
        for start, part in reversed(parts):
            place = routes[:-1][start : start + len(part)]
            place[:] = part[: len(place)]
        return routes
