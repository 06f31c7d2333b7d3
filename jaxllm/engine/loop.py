"""One turn of the engine's loop: plan a step, launch it, and only then read the one before.

Only guessing makes it wait: for the newest tokens to guess from, and to learn how many guesses were right.
"""

from collections.abc import Callable, Iterable

from jaxllm.engine.launched import Launched
from jaxllm.engine.replicas import Replicas, Step
from jaxllm.engine.request import Beam, Generation, Request
from jaxllm.engine.speculation import Speculator


def advance(
    replicas: Replicas,
    speculator: Speculator | None,
    launch: Callable[[Step], Launched],
    unread: Launched | None,
) -> Launched | None:
    """Reads the `unread` step, and returns the next."""
    if unread and (checked := [request for plan in unread.step for request in plan.drafts]):
        before = sum(request.length for request in checked)
        _settle(replicas, unread.deliver())
        replicas.counters.drafts_accepted += sum(request.length for request in checked) - before
        unread = None
    step, delivered = replicas.schedule(), []
    if step and speculator:
        if unread and speculator.worth_waiting(step):
            # Those that finish are in `step` already, and keep their pages until it is launched.
            delivered, unread = list(unread.deliver()), None
        if not unread:
            speculator.extend(step)
    launched = launch(step) if step else None
    _settle(replicas, unread.deliver() if unread else delivered)
    return launched


def _settle(replicas: Replicas, delivered: Iterable[Request]) -> None:
    for request in delivered:
        if isinstance(request, Beam):
            replicas.of(request).park(request)
            continue
        replicas.counters.tokens_generated += isinstance(request, Generation)
        if request.finished:
            replicas.of(request).remove(request)
