"""Calls that only read their prompts: for scores, or for embeddings."""

from collections.abc import Callable, Sequence
from contextlib import closing
from typing import Generic, Literal, TypeVar, cast, get_args

from jaxllm.checks import check_choice, check_integer
from jaxllm.engine.core import Engine
from jaxllm.engine.frontend.job import Job, Result
from jaxllm.engine.outputs import Scores
from jaxllm.engine.request import EmbedRequest, PrefillRequest, ScoreRequest
from jaxllm.progress import sequence_bar

Pooling = Literal["last", "mean"]
Kind = TypeVar("Kind", bound=PrefillRequest)

_MOST_RANKED = 1024


class Prefills(Generic[Kind]):
    """The requests of one call, checked and ready to run."""

    def __init__(self, engine: Engine, requests: list[Kind], adapter: str | None) -> None:
        engine.check_not_released()
        limits, loaded = engine.limits, engine.adapters.find(adapter)
        for request in requests:
            limits.check_prompt(request.index, len(request.prompt), 0)
            request.adapter = loaded
        self._engine, self._requests, size = engine, requests, limits.prompts_at_once
        self._batches = [requests[first : first + size] for first in range(0, len(requests), size)]

    def run(self, progress: bool) -> list[Kind]:
        """The requests, finished."""
        count = len(self._requests)
        with (
            closing(self._engine.run(self._batches, count)) as steps,
            sequence_bar(count, progress) as advance,
        ):
            for finished in steps:
                advance(len(finished))
        return self._requests

    def submit(self, read: Callable[[Kind], Result]) -> Job[Result]:
        return Job(
            self._engine, self._batches, len(self._requests), lambda last: read(cast(Kind, last.request))
        )


def scorings(
    engine: Engine, prompts: Sequence[list[int]], top: int, adapter: str | None
) -> Prefills[ScoreRequest]:
    engine.check_predicts_tokens()
    check_integer("top_logprobs", top, 0, min(_MOST_RANKED, engine.vocab))
    return Prefills(
        engine, [ScoreRequest(index, ids, top=int(top)) for index, ids in enumerate(prompts)], adapter
    )


def embeddings(
    engine: Engine, prompts: Sequence[list[int]], pooling: Pooling, adapter: str | None
) -> Prefills[EmbedRequest]:
    check_choice("pooling", pooling, get_args(Pooling))
    requests = [
        EmbedRequest(index, ids, first=len(ids) - 1 if pooling == "last" else 0)
        for index, ids in enumerate(prompts)
    ]
    return Prefills(engine, requests, adapter)


def as_scores(request: ScoreRequest) -> Scores:
    tops = map(dict, map(zip, request.top_tokens.tolist(), request.top_logprobs.tolist()))
    return Scores(request.index, request.logprobs.tolist(), list(tops))
