"""Running a prompt through the layers in a few launches, so that the GPU starts sooner.

The host takes about 60 µs a layer to launch a program, and the GPU can start only when that is over. Steps
that follow one another hide this, but a first token waits for it. Groups are alike, so one is compiled.
"""

import itertools
import operator

import jax
from jaxtyping import ArrayLike

from jaxllm.cache.pages import Pages
from jaxllm.engine.execution.programs import Hidden, Leaves, Previous
from jaxllm.model.transformer import Model
from pallas_kernels.backend import GPU_BACKENDS

_MOST_SECTIONS = 6
_FEWEST_BYTES = 512e6  # Of a section's weights. The GPU would be done with less before the next launch.


def on_one_gpu(model: Model) -> bool:
    return model.kernels in GPU_BACKENDS and model.mesh.size == 1


def count_layer_groups(model: Model) -> int:
    if not on_one_gpu(model):
        return 1
    size = sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(model.layers))
    return most_alike(model, min(_MOST_SECTIONS, int(size // _FEWEST_BYTES)))


def most_alike(model: Model, most: int) -> int:
    """The most sections that one program can serve."""
    layers = jax.tree.map(lambda array: jax.ShapeDtypeStruct(array.shape, array.dtype), model.layers)
    return max((n for n in range(2, most + 1) if layers[: len(layers) // n] * n == layers), default=1)


def layer_group(model: Model, pages: Pages, index: int, count: int) -> tuple[Model, Pages]:
    own = slice(index * len(pages) // count, (index + 1) * len(pages) // count)
    return model.replace(layers=model.layers[own]), pages[own]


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
    ) -> tuple[Leaves, Hidden]:
        size = len(pages) // len(self._weights_of)
        for weights_of in self._weights_of:
            written, hidden, packed = self._program(
                weights_of(weights), pages[:size], hidden, previous, packed
            )
            pages = pages[size:] + written  # After the last section they are in order again.
        return pages, hidden
