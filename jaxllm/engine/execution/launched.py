"""Hands the results of a step to its requests."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Float32, Int32

from jaxllm.engine.execution.programs import Routed
from jaxllm.engine.request import GenerationRequest, PrefillRequest, Request
from jaxllm.engine.scheduling.plan import Plan, Step
from jaxllm.errors import InputError, NotFiniteError

_WHY_NOT_FINITE = "are not finite: its weights are damaged, or its activations overflow its dtype"
_NOT_FINITE = f"the model's logits {_WHY_NOT_FINITE}"


class Readout(NamedTuple):
    """What a program made of a step's hidden states."""

    name: str  # For an error.
    results: Float32[Array, "replicas*rows columns"]
    parts: Sequence[
        tuple[PrefillRequest, int, int, slice]
    ]  # A chunk's start and size, and its rows of those.

    def deliver(self) -> Iterator[Request]:
        results = np.asarray(self.results)
        for request, start, size, rows in self.parts:
            if not request.finished:
                if np.isnan(results[rows]).any():
                    reason = f"the model's {self.name} {_WHY_NOT_FINITE}"
                    request.finish(NotFiniteError.in_prompt(request.index, reason))
                else:
                    request.accept(start, size, results[rows])
                yield request


class Launched(NamedTuple):
    """A step that may still be running."""

    step: Step
    results: Int32[Array, "*steps replicas*rows columns"] | None
    readouts: Sequence[Readout] = ()
    routed: Sequence[Routed] = ()  # Of each layer group, if any request wants routes.
    draw_later: Callable[[], Int32[Array, "replicas*rows columns"]] | None = (
        None  # In the place of `results`.
    )

    def tokens(self) -> Iterator[tuple[GenerationRequest, int]]:
        """Waits for a step that has no drafts."""
        for plan, results in self._by_replica():
            yield from zip(plan.draws, results[:, 0].tolist(), strict=False)

    def deliver(self) -> Iterator[Request]:
        """Waits for the step and gives out its results. Yields a request each time that it takes one."""
        if self.routed:
            self._deliver_routes()
        for plan, results in self._by_replica():
            for request, drafts in plan.drafts.items():
                del request.unconfirmed[: len(drafts)]
            top = (results.shape[1] - 3) // 2
            ids, floats = results[:, : 1 + top], results[:, 1 + top :].view(np.float32)
            columns = zip(_drawers(plan), ids[:, 0].tolist(), *floats[:, :2].T.tolist(), strict=False)
            accepted = True
            for row, ((request, draft), token, logprob, sampling_logprob) in enumerate(columns):
                # It may have ended, or been cancelled, while this step ran.
                accepted = not request.finished if draft is None else accepted and request.confirm(draft)
                if not accepted:
                    continue
                if math.isnan(logprob):
                    request.finish(NotFiniteError.in_prompt(request.index, _NOT_FINITE))
                elif math.isnan(sampling_logprob):
                    request.finish(InputError.in_prompt(request.index, "the options leave no token to draw"))
                else:
                    if count := request.top_count:
                        pairs = zip(
                            ids[row, 1:][:count].tolist(), floats[row, 2:][:count].tolist(), strict=True
                        )
                        request.top_logprobs.append(dict(pairs))
                    request.accept(token, logprob, sampling_logprob)
                yield request
        for readout in self.readouts:
            yield from readout.deliver()

    def _deliver_routes(self) -> None:
        """Fills the spans, even of a request that has ended: others may have started on its pages."""
        experts = np.concatenate([np.asarray(each.experts) for each in self.routed], -2)
        positions, replicas = np.asarray(self.routed[0].positions), len(self.step)
        positions = positions.reshape(-1, replicas, positions.shape[-1] // replicas)  # By step, replica, row.
        experts = experts.reshape(*positions.shape, *experts.shape[-2:])
        for replica, plan in enumerate(self.step):
            for request, _, size, row in plan.chunks:
                if span := plan.spans.get(request):
                    own = np.s_[:, replica, row : row + size]
                    span.fill(positions[own], experts[own])

    def _by_replica(self) -> Iterator[tuple[Plan, Int32[np.ndarray, "rows columns"]]]:
        if self.results is not None:
            results = np.asarray(self.results)
            for each in results[: self.step[0].steps] if results.ndim == 3 else [results]:
                yield from zip(self.step, each.reshape(len(self.step), -1, each.shape[1]), strict=True)


def _drawers(plan: Plan) -> Iterable[tuple[GenerationRequest, int | None]]:
    """Whose each row of the results is, and the draft that it follows."""
    if not plan.drafts:
        return zip(plan.draws, itertools.repeat(None))
    return [(request, draft) for request in plan.draws for draft in (None, *plan.drafts.get(request, ()))]
