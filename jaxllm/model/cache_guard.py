"""Checks that a user's block uses its cache in a way that gives what whole sequences would."""

from typing import Any

from flax import struct

from jaxllm.model.attention import Heads, KVSpec, PagedKV
from jaxllm.model.part import static
from pallas_kernels.attention import Preparation, Scoring, Sinks


class _Calls:
    """Counted while the block is traced, whichever copy of the cache it uses."""

    count = 0


class GuardedKV(struct.PyTreeNode):
    cache: PagedKV
    spec: KVSpec = static()
    calls: _Calls = static()
    written: bool = static(False)

    def attend(
        self,
        q: Heads,
        k: Heads,
        v: Heads,
        preparation: Preparation,
        scoring: Scoring,
        sinks: Sinks | None = None,
    ) -> tuple[Heads, "GuardedKV"]:
        self.calls.count += 1
        if self.calls.count > 1:
            raise ValueError(
                "a layer attends twice, but its cache holds one set of keys; repeat the layer in model.layers"
            )
        if (kept := self.spec.window) and (scoring.mask or not scoring.window or scoring.window > kept):
            raise ValueError(
                f"a layer's cache_spec keeps a sliding window of {kept} keys, but it attends with a mask or "
                "a wider window; give it a cache_spec with no window"
            )
        out, cache = self.cache.attend(q, k, v, preparation, scoring, sinks)
        return out, self.replace(cache=cache, written=True)


def guarded(block: Any, cache: Any) -> Any:
    return GuardedKV(cache, block.cache_spec, _Calls()) if isinstance(cache, PagedKV) else cache


def unguarded(block: Any, given: Any, returned: Any) -> Any:
    if not isinstance(given, GuardedKV):
        return given
    if not isinstance(returned, GuardedKV) or returned.written != bool(given.calls.count):
        raise ValueError(f"{type(block).__name__} must return the cache that its attention returned")
    return returned.cache
