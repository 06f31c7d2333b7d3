"""Which programs the requests under way will need, so that they compile while earlier ones run."""

import itertools
from collections.abc import Iterator

from jaxllm.engine.execution.shapes import Program, Shapes
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.plan import Step
from jaxllm.engine.scheduling.rehearsal import rehearse_rest
from jaxllm.engine.scheduling.replicas import Replicas

_MOST_REHEARSED = 400_000  # Sequences times steps: about half a second.


def foresee(step: Step, replicas: Replicas | None, shapes: Shapes) -> Iterator[Program]:
    """In the order of need, after `step`, which is the last that `replicas` planned."""
    if replicas is None or any(type(request) is not GenerationRequest for request in replicas.requests):
        return iter(shapes.needed_next(step))
    rehearsed = _needed_by(rehearse_rest(replicas), shapes)
    if all(plan.only_decodes for plan in step) and any(r.may_stop for plan in step for r in plan.draws):
        # A rehearsal from the prompts would have foreseen this step, had no sequence stopped early.
        return itertools.chain(shapes.smaller(step), rehearsed)
    return rehearsed


def _needed_by(steps: Iterator[Step], shapes: Shapes) -> Iterator[Program]:
    rehearsed = 0
    for step in steps:
        yield from shapes.needed(step)
        rehearsed += 16 + sum(len(plan.chunks) for plan in step)  # A step itself costs as much as 16.
        if rehearsed > _MOST_REHEARSED:
            return
