"""Steps that succeed or fail on all hosts alike, so that none waits for another that has given up."""

import builtins
import json
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils


def on_first_host(action: Callable[[], str | None]) -> Any:
    """Every host gets the result."""
    on_every_host(lambda: None)  # The others may still be writing.
    return on_every_host(action if jax.process_index() == 0 else lambda: None)


def on_every_host(action: Callable[[], str | None]) -> Any:
    """The first host's result. If any host fails, all raise its error."""
    if jax.process_count() == 1:
        return action()
    try:
        result = action()
    except Exception as error:
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == "builtins")
        _gather({"kind": kind.__name__, "error": str(error)})
        raise
    outcomes = _gather({"result": result})
    for host, outcome in enumerate(outcomes):
        if "error" in outcome:
            raise getattr(builtins, outcome["kind"])(f"on host {host}: {outcome['error']}")
    return outcomes[0]["result"]


def _gather(outcome: dict[str, Any]) -> list[dict[str, Any]]:
    text = json.dumps(outcome).encode()
    longest = int(multihost_utils.process_allgather(np.int32(len(text))).max())
    rows = multihost_utils.process_allgather(np.frombuffer(text.ljust(longest), np.uint8))
    return [json.loads(row.tobytes()) for row in rows]
