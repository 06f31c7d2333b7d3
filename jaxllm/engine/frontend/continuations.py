"""Scores continuations of contexts. Those of one context start from one pass over it."""

from collections import defaultdict
from collections.abc import Generator, Sequence
from contextlib import closing
from typing import NamedTuple, TypeVar

from jaxllm.engine.adapters import LoadedAdapter
from jaxllm.engine.core import Engine
from jaxllm.engine.request import Request, ScoreRequest

Item = TypeVar("Item")
Pair = tuple[list[int], list[int]]  # A context and its continuation. Neither is empty.


class Likelihood(NamedTuple):
    logprob: float
    is_greedy: bool


class _Continuation(ScoreRequest):
    def __init__(self, index: int, context: list[int], continuation: list[int]) -> None:
        super().__init__(index, context + continuation[:-1], len(context) - 1, continuation[-1])


def likelihoods(
    engine: Engine, pairs: Sequence[Pair], adapter: LoadedAdapter | None = None
) -> Generator[tuple[int, Likelihood], None, None]:
    """Yields each pair's index and result as it finishes. Its last token does not count against `max_len`."""
    engine.check_predicts_tokens()
    limits = engine.limits
    by_context = defaultdict(list)
    for index, (context, continuation) in enumerate(pairs):
        limits.check_prompt(index, len(context) + len(continuation) - 1, 0)
        by_context[tuple(context)].append(index)
    # Sorted, so that contexts which start alike find each other's pages in the prefix cache.
    groups = [
        group
        for context in sorted(by_context)
        for group in _cut(by_context[context], max(limits.max_batch - 1, 1) if len(context) > 1 else 1)
    ]
    batches = (
        [_leader(pairs, group, adapter) for group in batch] for batch in _cut(groups, limits.prompts_at_once)
    )
    with closing(engine.run(batches, len(pairs) + sum(len(group) > 1 for group in groups))) as steps:
        for updates in steps:
            for request, _, _ in updates:
                if isinstance(request, _Continuation):
                    is_greedy = request.top_tokens[:, 0].tolist() == list(pairs[request.index][1])
                    yield request.index, Likelihood(sum(request.logprobs.tolist()), is_greedy)


def _leader(pairs: Sequence[Pair], group: list[int], adapter: LoadedAdapter | None) -> Request:
    """Several continuations fork from their context short of its last token, whose logits each needs."""
    continuations: list[Request] = [_Continuation(index, *pairs[index]) for index in group]
    for continuation in continuations:
        continuation.adapter = adapter
    if len(group) == 1:
        return continuations[0]
    shared = pairs[group[0]][0][:-1]
    leader = ScoreRequest(group[0], shared, first=len(shared) - 1)
    leader.forks, leader.rope_length = continuations, continuations[0].rope_length
    leader.adapter = adapter
    return leader


def _cut(items: list[Item], size: int) -> list[list[Item]]:
    return [items[first : first + size] for first in range(0, len(items), size)]
