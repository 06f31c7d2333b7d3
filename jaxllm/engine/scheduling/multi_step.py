"""When several decoding steps share a launch. The host takes longer to launch a short step than it lasts."""

import bisect
from collections.abc import Iterable

from jaxllm.engine.limits import BUCKETS, MAX_DRAFTS
from jaxllm.engine.request import Beam, Request
from jaxllm.engine.scheduling.costs import Costs
from jaxllm.engine.scheduling.plan import Plan, Step
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.lora import adapters
from jaxllm.model.transformer import Model
from pallas_kernels.padding import cdiv

_MOST_STEPS = MAX_DRAFTS + 1  # A window's page table has room for this many new tokens.
_FEWEST_STEPS, _MOST_SEQUENCES = 3, 64  # Beyond these, the step before hides a launch.
# Two launches are under way at a time, and whatever arrives waits for them.
_SECONDS, _SECONDS_WITH_ATTENTION = 8.5e-3, 12e-3
_FEWEST_LAUNCHES = 8  # Of a completion, since its last one may have idle steps.


def gains_from_multi_step(model: Model) -> bool:
    """`Costs` gives an H100's seconds, so a slower GPU's launches would keep new requests waiting.

    Inside a loop, XLA rounds an adapter's weights in kernels of their own: nine more a layer.
    """
    return model.kernels == "hopper" and model.mesh.size == 1 and not adapters(model)


class MultiStep:
    def __init__(self, costs: Costs, max_batch: int) -> None:
        self._costs, self._max_batch = costs, max_batch

    def steps_for(self, sequences: int) -> int:
        """One number for each size of step, so that it needs one program."""
        size = min(BUCKETS[bisect.bisect_left(BUCKETS, sequences)], self._max_batch)
        steps = min(int(_SECONDS / self._costs.step(size, 0)), _MOST_STEPS)
        return steps if steps >= _FEWEST_STEPS and size <= _MOST_SEQUENCES else 1

    def steps_of(self, requests: Iterable[Request], sequences: int) -> int:
        """The same, unless all the completions are short."""
        steps = self.steps_for(sequences)
        longest = max((request.max_length - len(request.prompt) for request in requests), default=0)
        return steps if longest > _FEWEST_LAUNCHES * steps else 1

    def extend(self, step: Step, schedulers: list[Scheduler]) -> None:
        """Makes the plans go on for several tokens, if they only decode and nothing else is due meanwhile."""
        if (sequences := max(plan.tokens for plan in step)) > _MOST_SEQUENCES:
            return
        steps = self.steps_of((request for plan in step for request in plan.draws), sequences)
        if steps == 1 or not all(map(_can_go_on, step, schedulers, [steps] * len(step))):
            return
        if steps * self._costs.step(sequences, self._costs.attention(step)) > _SECONDS_WITH_ATTENTION:
            return
        for plan, scheduler in zip(step, schedulers, strict=True):
            plan.steps = steps
            for request in plan.draws:
                more = min(steps - 1, request.max_length - request.length)
                scheduler.cache.extend(request, request.cached + more, plan.copies)
                request.cached, request.length = request.cached + more, request.length + more
                plan.counts.append(1 + more)


def _can_go_on(plan: Plan, scheduler: Scheduler, steps: int) -> bool:
    limits = scheduler.limits
    return (
        plan.only_decodes
        and [chunk.request for chunk in plan.chunks] == list(plan.draws)
        and (not scheduler.waiting or len(scheduler.running) >= limits.max_batch)
        and scheduler.cache.available >= len(plan.draws) * cdiv(steps - 1, limits.page_size)
        and all(
            # A prompt's last page may be shared, and LongRoPE must pause where it changes its frequencies.
            not isinstance(request, Beam)
            and request.cached > len(request.prompt)
            and request.pause_length >= min(request.length + steps - 1, request.max_length)
            for request in plan.draws
        )
    )
