"""One turn of the engine's loop: plan a step, launch it, and only then read the one before.

Only a speculator that `waits` reads first: for the newest tokens, and how many guesses were right.
"""

from collections.abc import Callable, Iterable

from jaxllm.engine.execution.launched import Launched
from jaxllm.engine.request import Beam, GenerationRequest, Request
from jaxllm.engine.scheduling.replicas import Replicas, Step
from jaxllm.engine.speculation.speculator import Speculator


def advance(
    replicas: Replicas,
    speculator: Speculator | None,
    launch: Callable[[Step], Launched],
    unread: Launched | None,
) -> Launched | None:
    """Reads the `unread` step, and returns the next."""
    guessing = bool(unread and any(plan.drafts for plan in unread.step))
    waits = bool(speculator and speculator.waits)
    if unread and guessing and waits:
        _settle(replicas, _read(replicas, unread))
        unread = None
    step, delivered = replicas.schedule(), []
    if step and speculator and (guessing or not unread or speculator.looks_at(step)):
        if not (unread and waits):
            speculator.extend(step)
        elif speculator.would_guess(step):
            # Those that finish are in `step` already, and keep their pages until it is launched.
            delivered, unread = _read(replicas, unread), None
            speculator.extend(step)
    launched = launch(step) if step else None
    _settle(replicas, _read(replicas, unread) if unread else delivered)
    return launched


def _read(replicas: Replicas, launched: Launched) -> list[Request]:
    checked = [request for plan in launched.step for request in plan.drafts]
    before = sum(request.length for request in checked)
    delivered = list(launched.deliver())
    replicas.counters.drafts_accepted += sum(request.length for request in checked) - before
    return delivered


def _settle(replicas: Replicas, delivered: Iterable[Request]) -> None:
    for request in delivered:
        if isinstance(request, Beam):
            replicas.of(request).park(request)
            continue
        replicas.counters.tokens_generated += isinstance(request, GenerationRequest)
        if request.finished:
            replicas.of(request).remove(request)
