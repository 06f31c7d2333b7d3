"""Checks that a user's block uses its cache in a way that gives what whole sequences would."""

from typing import Any

from flax import struct

from jaxllm.model.attention import Heads, PagedKV, WholeSequences
from jaxllm.model.delta_net import Inputs, Outputs, RecurrentState
from jaxllm.model.part import static
from pallas_kernels.attention import Preparation, Scoring, Sinks
from pallas_kernels.delta_rule import DeltaWeights


class _Calls:
    """Counted while the block is traced, whichever copy of the cache it uses."""

    count = 0


class GuardedCache(struct.PyTreeNode):
    cache: Any
    spec: Any = static()
    calls: _Calls = static()
    written: bool = static(False)

    def attend(
        self,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        preparation: Preparation,
        scoring: Scoring,
        sinks: Sinks | None = None,
    ) -> tuple[Heads, "GuardedCache"]:
        self._count("attends twice, but its cache holds one set of keys")
        if (kept := self.spec.window) and (scoring.mask or not scoring.window or scoring.window > kept):
            raise ValueError(
                f"a layer's cache_spec keeps a sliding window of {kept} keys, but it attends with a mask or "
                "a wider window; give it a cache_spec with no window"
            )
        out, cache = self.cache.attend(q, k, v, preparation, scoring, sinks)
        return out, self.replace(cache=cache, written=True)

    def recur(self, inputs: Inputs, weights: DeltaWeights) -> tuple[Outputs, "GuardedCache"]:
        self._count("recurs twice, but its cache holds one state")
        out, cache = self.cache.recur(inputs, weights)
        return out, self.replace(cache=cache, written=True)

    def _count(self, fault: str) -> None:
        self.calls.count += 1
        if self.calls.count > 1:
            raise ValueError(f"a layer {fault}; repeat the layer in model.layers")


def guarded(block: Any, cache: Any) -> Any:
    return (
        GuardedCache(cache, block.cache_spec, _Calls())
        if isinstance(cache, PagedKV | RecurrentState)
        else cache
    )


def unguarded(block: Any, given: Any, returned: Any) -> Any:
    if not isinstance(given, GuardedCache):
        return returned if isinstance(returned, WholeSequences) else given
    if not isinstance(returned, GuardedCache) or returned.written != bool(given.calls.count):
        raise ValueError(f"{type(block).__name__} must return the cache that its attention returned")
    return returned.cache
