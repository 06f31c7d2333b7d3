"""Attention over an earlier layer's keys and values, by a layer that stores none."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from jaxtyping import Array, Float

from jaxllm.model.attention import Attention, KVSpec, LayerCache
from jaxllm.model.context import Context
from jaxllm.model.linear import project
from jaxllm.model.part import Fold, register


@dataclasses.dataclass(frozen=True)
class SharedSpec:
    """The layer reads the cache of the last one before it whose spec is `source`."""

    source: KVSpec

    @property
    def window(self) -> int | None:
        return self.source.window


def cache_owners(specs: Sequence[Any]) -> list[int]:
    """For each layer, the one whose cache it is given: itself, unless it shares."""
    owners: list[int] = []
    for layer, spec in enumerate(specs):
        if not isinstance(spec, SharedSpec):
            owners.append(layer)
        elif sources := [index for index in range(layer) if specs[index] == spec.source]:
            owners.append(sources[-1])
        else:
            raise ValueError(
                f"layer {layer} shares keys and values, but no earlier one has its heads and window"
            )
    return owners


def shared_layers(specs: Sequence[Any]) -> set[int]:
    """Those whose caches later layers read."""
    return {owner for layer, owner in enumerate(cache_owners(specs)) if owner != layer}


@register("jaxllm.SharedAttention")
class SharedAttention(Attention):
    """Its `k`, `v` and `k_norm` are None."""

    def __call__(
        self, x: Float[Array, "tokens hidden"], cache: LayerCache, context: Context
    ) -> tuple[Float[Array, "tokens hidden"], LayerCache]:
        (q,) = project(x, [self.q], context)
        attended, cache = self.attend(q, None, None, cache, context)
        return self.o(attended, context), cache

    @property
    def cache_spec(self) -> Any:
        return SharedSpec(super().cache_spec)

    def folds(self) -> list[Fold]:
        return [Fold(None, ("q",))]
