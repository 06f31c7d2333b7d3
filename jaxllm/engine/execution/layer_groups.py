"""Running a prompt through the layers in a few launches, so that the GPU starts sooner.

The host takes about 60 µs a layer to launch a program, and the GPU can start only when that is over. Steps
that follow one another hide this, but a first token waits for it. Groups are alike, so one is compiled.
"""

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import jax
from jaxtyping import ArrayLike

from jaxllm.cache.groups import CacheGroup, place_layers
from jaxllm.cache.pages import Pages
from jaxllm.engine.execution.programs import Hidden, Leaves, Previous, Routed
from jaxllm.model.transformer import Model
from pallas_kernels.backend import GPU_BACKENDS

_MOST_GROUPS = 6
_FEWEST_BYTES = 512e6  # Of a group's weights. The GPU would be done with less before the next launch.


def on_one_gpu(model: Model) -> bool:
    return model.kernels in GPU_BACKENDS and model.mesh.size == 1


def count_layer_groups(model: Model, cache_groups: Sequence[CacheGroup]) -> int:
    if not on_one_gpu(model) or model.layer_embedding:  # That one goes by a layer's place in the whole.
        return 1
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(model.layers))
    return most_alike(model, cache_groups, min(_MOST_GROUPS, int(size // _FEWEST_BYTES)))


def most_alike(model: Model, cache_groups: Sequence[CacheGroup], most: int) -> int:
    """The most layer groups that one program can serve: each must also use its own pools in the same way."""
    layers = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), model.layers)
    specs = model.cache_specs

    def alike(count: int) -> bool:
        first = place_layers(specs[: len(specs) // count], cache_groups)
        pools = len({place.pool for place in first if place})
        repeated = [place and (place.pool + n * pools, place.table) for n in range(count) for place in first]
        same_places = tuple(repeated) == place_layers(specs, cache_groups)
        return same_places and layers[: len(layers) // count] * count == layers

    return max(filter(alike, range(2, most + 1)), default=1)


def layer_group(model: Model, pages: Pages, index: int, count: int) -> tuple[Model, Pages]:
    def own(items: tuple) -> tuple:
        return items[index * len(items) // count : (index + 1) * len(items) // count]

    return model.replace(layers=own(model.layers)), own(pages)


class GroupedLayers:
    """Called like the program for all layers."""

    def __init__(self, program: jax.stages.Compiled, model: Model, pages: Pages, count: int) -> None:
        self._program = program
        numbers = itertools.count()
        places = jax.tree.map(lambda _: next(numbers), model)
        self._weights_of = [
            operator.itemgetter(*jax.tree.leaves(layer_group(places, pages, index, count)[0]))
            for index in range(count)
        ]

    def __call__(
        self, weights: Leaves, pages: Leaves, hidden: Hidden, previous: Previous, packed: ArrayLike
    ) -> tuple[Any, ...]:
        """The pages, the hidden states, and each group's routes."""
        size = len(pages) // len(self._weights_of)
        routed: list[Routed | None] = []
        for weights_of in self._weights_of:
            written, hidden, packed, own = self._program(
                weights_of(weights), pages[:size], hidden, previous, packed
            )
            pages = pages[size:] + written  # After the last group they are in order again.
            routed.append(own)
        return pages, hidden, *routed
