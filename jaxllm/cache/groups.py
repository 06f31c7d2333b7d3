"""How layers with different windows share pools of pages, so that memory goes to whichever needs it.

The layers are dealt out evenly over some page tables, and the layers of one table have a pool each. All
tables draw on the same pools. Gemma-3-12B's 48 layers have 8 pools and 6 tables: one table for the full
layers, and five that keep only a window. A model with no window has one table, and a pool for each layer.
A recurrent layer has a pool of its own, and its slots come after the tables.
"""

import math
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from jaxllm.model.attention import KVSpec
from jaxllm.model.delta_net import StateSpec
from jaxllm.model.transformer import CacheSpec, Model

Specs = Sequence[CacheSpec]

# Each table is work for the host and makes the pools fewer and larger, so it must save this much memory.
_COST_OF_A_TABLE = 0.02


class CacheGroup(NamedTuple):
    """The page tables that keep the same tokens: the last `window`, or with None all."""

    window: int | None = None
    tables: int = 1


class Place(NamedTuple):
    pool: int
    table: int  # Counted through all the groups.


def choose_groups(specs: Specs, max_len: int) -> tuple[CacheGroup, ...]:
    """The groups in which a sequence of `max_len` takes least memory, longest window first.

    Every table has as many layers of each shape, so no part of a page goes unused. Where the counts do not
    divide, some layers are in a table that keeps more than they need.
    """
    needs = [
        [min(_window(specs[layer]), max_len) for layer in layers] for layers in _layers_by_shape(specs)
    ] or [[max_len]]
    most = math.gcd(*map(len, needs))
    choices = [
        [int(max(own[table * len(own) // count] for own in needs)) for table in range(count)]
        for count in range(1, most + 1)
        if most % count == 0
    ]
    kept = min(choices, key=lambda kept: statistics.fmean(kept) * (1 + _COST_OF_A_TABLE * len(kept)))
    return tuple(
        CacheGroup(size if size < max_len else None, kept.count(size)) for size in dict.fromkeys(kept)
    )


def place_layers(specs: Specs, groups: Sequence[CacheGroup]) -> tuple[Place | None, ...]:
    """Neighbouring layers share a pool where they can, and pools are numbered as they are first used."""
    tables, found = sum(group.tables for group in groups), {}
    for shape, layers in enumerate(_layers_by_shape(specs)):
        pools, first = len(layers) // tables, 0
        for _, count in groups:
            for index, layer in enumerate(sorted(layers[first * pools : (first + count) * pools])):
                found[layer] = (shape, index // count), first + index % count
            first += count
    found |= {layer: ((-1, layer), tables) for layer, spec in enumerate(specs) if isinstance(spec, StateSpec)}
    numbers: dict[tuple[int, int], int] = {}
    places: list[Place | None] = [None] * len(specs)
    for layer, (pool, table) in sorted(found.items()):
        places[layer] = Place(numbers.setdefault(pool, len(numbers)), table)
    return tuple(places)


def one_layer_a_pool(model: Model, groups: Sequence[CacheGroup]) -> Model:
    """A model to allocate the shared pools for."""
    places = place_layers(model.cache_specs, groups)
    layers = {place.pool: layer for place, layer in zip(places, model.layers, strict=True) if place}
    return model.replace(layers=tuple(layers.values()), layer_embedding=None)


def _layers_by_shape(specs: Specs) -> list[list[int]]:
    """The layers that could share a pool, longest window first."""
    layers = defaultdict(list)
    for layer, spec in sorted(enumerate(specs), key=lambda pair: -_window(pair[1])):
        if isinstance(spec, KVSpec):
            layers[spec.kv_heads, spec.head_dim].append(layer)
    return list(layers.values())


def _window(spec: CacheSpec) -> float:
    return spec.window if isinstance(spec, KVSpec) and spec.window else math.inf
