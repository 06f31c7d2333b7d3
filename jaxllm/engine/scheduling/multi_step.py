"""When several decoding steps share a launch. The host takes longer to launch a short step than it lasts."""

from jaxllm.engine.limits import MAX_DRAFTS
from jaxllm.engine.request import Beam
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.plan import Plan, Step
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.model.transformer import Model
from pallas_kernels.padding import cdiv

MOST_STEPS = MAX_DRAFTS + 1  # A window's page table has room for this many new tokens.
MOST_SEQUENCES = 64  # Beyond this, the step before hides a launch.
_SECONDS = 9e-3  # Two launches are under way at a time, and whatever arrives waits for them.


def gains_from_multi_step(model: Model) -> bool:
    """`Costs` gives an H100's seconds, so a slower GPU's launches would keep new requests waiting."""
    return model.kernels == "hopper" and model.mesh.size == 1


def extend(step: Step, schedulers: list[Scheduler], costs: Costs) -> None:
    """Makes plans that only decode into a loop, of as many steps as fit before anything else is due."""
    sequences = max(step[0].fewest_rows, *(plan.tokens for plan in step))
    if sequences > MOST_SEQUENCES or not all(map(_can_loop, step)):
        return
    steps = max(1, min(int(_SECONDS / costs.step(sequences, costs.attention(step))), MOST_STEPS))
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
