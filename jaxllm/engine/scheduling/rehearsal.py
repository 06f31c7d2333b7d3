"""The steps that are to come if every sample runs to its greatest length, worked out with no device."""

import copy
from collections.abc import Callable, Iterator, Sequence
from typing import cast

from jaxllm.engine.request import GenerationRequest, Request
from jaxllm.engine.scheduling.inbox import Call, Inbox
from jaxllm.engine.scheduling.plan import Step
from jaxllm.engine.scheduling.replicas import Replicas, count_sequences
from jaxllm.model.rope import Stretch


def rehearse_call(
    replicas: Replicas, stretch: Stretch | None, batches: Sequence[Sequence[Request]]
) -> Iterator[Step]:
    """On idle `replicas`. It uses the requests up."""
    inbox = Inbox(stretch)
    inbox.submit(Call(iter(batches), sum(map(count_sequences, batches))), ())
    inbox.read(replicas)
    return _steps(replicas, inbox.read)


def can_rehearse(replicas: Replicas) -> bool:
    return all(type(request) is GenerationRequest for request in replicas.requests)


def rehearse_rest(replicas: Replicas) -> Iterator[Step]:
    """On a copy of busy `replicas`."""
    return _steps(copy.deepcopy(replicas), lambda _: None)


def _steps(replicas: Replicas, admit: Callable[[Replicas], None]) -> Iterator[Step]:
    unread = [(cast(GenerationRequest, request), request.length) for request in replicas.requests]
    while replicas.busy:
        if step := replicas.schedule():
            yield step
        for request, length in unread:
            # Any token will do, if samples differ in it.
            request.tokens += [request.key % 2**31] * (length - len(request.tokens))
            if length == request.max_length:
                replicas.of(request).remove(request)
        unread = [(request, request.length) for plan in step or () for request in plan.draws]
        admit(replicas)
