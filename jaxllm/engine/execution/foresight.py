"""Which programs the requests under way will need, so that they compile while earlier ones run."""

import itertools
from collections import deque
from collections.abc import Iterator

from jaxllm.engine.execution.shapes import Program, SampleShape, Shapes
from jaxllm.engine.scheduling.plan import Step
from jaxllm.engine.scheduling.rehearsal import rehearse_rest
from jaxllm.engine.scheduling.replicas import Replicas

_MOST_REHEARSED = 400_000  # Sequences times steps: about half a second.
_SAMPLE_DELAY = 24  # Steps. Sampling compiles much sooner than the layers, so it can start later.


def foresee(step: Step, replicas: Replicas, shapes: Shapes) -> Iterator[Program]:
    """For the steps after `step`, which is the last that `replicas` planned."""
    rehearsed = _needed_by(rehearse_rest(replicas), shapes)
    if all(plan.only_decodes for plan in step) and any(r.may_stop for plan in step for r in plan.draws):
        # A rehearsal from the prompts would have foreseen this step, had no sequence stopped early.
        return itertools.chain(shapes.smaller(step), rehearsed)
    return rehearsed


def _needed_by(steps: Iterator[Step], shapes: Shapes) -> Iterator[Program]:
    samples: deque[SampleShape] = deque()
    rehearsed = 0
    for step in steps:
        for program in shapes.needed(step):
            if isinstance(program, SampleShape):
                samples.append(program)
            else:
                yield program
        if len(samples) > _SAMPLE_DELAY:
            yield samples.popleft()
        rehearsed += 16 + sum(len(plan.chunks) for plan in step)  # A step itself costs as much as 16.
        if rehearsed > _MOST_REHEARSED:
            break
    yield from samples
