"""When several decoding steps share a launch. The host takes longer to launch a short step than it lasts."""

import itertools

from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.request import Beam
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.plan import Plan, Step
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.model.transformer import Model
from pallas_kernels.padding import cdiv

MOST_STEPS = MAX_DRAFTS + 1  # A window's page table has room for this many new tokens.
# Between these numbers of sequences, the step before hides a launch. With more, the host's work for each
# of them can outlast a small model's step.
_FEW_SEQUENCES, _MANY_SEQUENCES = 64, 256
# Of a launch, by `Costs`. Two are under way at a time, and whatever arrives waits for them.
_SECONDS, _SECONDS_FOR_MANY = 9e-3, 15e-3


def may_share_launch(sequences: int) -> bool:
    return not _FEW_SEQUENCES < sequences <= _MANY_SEQUENCES


def gains_from_multi_step(model: Model) -> bool:
    """`Costs` gives an H100's seconds, so a slower GPU's launches would keep new requests waiting."""
    return model.kernels == "hopper" and model.mesh.size == 1


def extend(step: Step, schedulers: list[Scheduler], costs: Costs) -> None:
    """Makes plans that only decode into a loop, of as many steps as fit before anything else is due."""
    sequences = max(step[0].fewest_rows, *(plan.tokens for plan in step))
    if not may_share_launch(sequences) or not all(map(_can_loop, step)):
        return
    seconds, most = (_SECONDS, MOST_STEPS) if sequences <= _FEW_SEQUENCES else (_SECONDS_FOR_MANY, 2)
    steps = max(1, min(int(seconds / costs.step(sequences, costs.attention(step))), most))
    for plan, scheduler in zip(step, schedulers, strict=True):
        # A snapshot is named by its tokens, so the last before it has a launch to itself. To stop so for
        # every sequence of a batch would leave no launch with several steps.
        for request in itertools.islice(plan.draws, 1):
            steps = max(1, min(steps, scheduler.cache.before_stop(request)))
    if not all(_can_go_on(plan, scheduler, steps) for plan, scheduler in zip(step, schedulers, strict=True)):
        steps = 1
    for plan, scheduler in zip(step, schedulers, strict=True):
        plan.steps = steps
        for request in plan.draws:
            more = min(steps - 1, request.max_length - request.length)
            if request.cached + more > request.settled_until:
                scheduler.cache.extend(request, request.cached + more, plan.copies)
            request.cached, request.length = request.cached + more, request.length + more
            plan.counts.append(1 + more)


def _can_loop(plan: Plan) -> bool:
    """A prompt's last page may be shared, and its last token may be a stop token that stops nothing.

    A constraint needs the host before each draw.
    """
    return (
        plan.only_decodes
        and [chunk.request for chunk in plan.chunks] == list(plan.draws)
        and all(
            not (isinstance(each, Beam) or each.constraint) and each.cached > len(each.prompt)
            for each in plan.draws
        )
    )


def _can_go_on(plan: Plan, scheduler: Scheduler, steps: int) -> bool:
    limits = scheduler.limits
    return (
        (not scheduler.waiting or len(scheduler.running) >= limits.max_batch)
        and scheduler.cache.available >= len(plan.draws) * cdiv(steps - 1, limits.page_size)
        # LongRoPE must pause where it changes its frequencies.
        and all(each.pause_length >= min(each.length + steps - 1, each.max_length) for each in plan.draws)
    )
