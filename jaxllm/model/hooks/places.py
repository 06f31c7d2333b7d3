"""Where a hook can be, and which of those places a model has."""

from collections.abc import Collection
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllm.errors import InputError
from jaxllm.model.attention import Attention
from jaxllm.model.experts import Experts, Router
from jaxllm.model.linear import Linear
from jaxllm.model.mlp import MLP
from jaxllm.model.sharding import Placement
from jaxllm.model.transformer import BEFORE_BLOCKS, Model

# What a layer needs for each place inside it, in the order in which a token passes them.
INSIDE = {
    "probabilities": "a mixer with one Attention",
    "mixer": "a part named mixer",
    "router": "an ffn whose router is a plain Router",
    "activations": "an ffn that is an MLP or plain Experts",
    "ffn": "a part named ffn",
}
PLACES = ("embedding", *INSIDE, "block")


class Site(NamedTuple):
    """A place in one layer, and what the hook gets there."""

    place: str
    layer: int
    width: int  # For probabilities, the number of heads.
    dtype: np.dtype

    def like(self, rows: int, length: int) -> jax.ShapeDtypeStruct:
        shape = (self.width, length, length) if self.place == "probabilities" else (length, self.width)
        return jax.ShapeDtypeStruct((rows, *shape), self.dtype)


def find_sites(model: Model, places: Collection[str], cached: bool) -> tuple[Site, ...]:
    """In the order of a pass. A place that no layer has is refused."""
    if cached and "probabilities" in places:
        raise InputError.of_option(
            "hook", "at 'probabilities' needs whole sequences, so only forward, score and hidden take it"
        )
    stream = model.config.hidden_size, model.placement.stream_dtype
    sites = [Site("embedding", BEFORE_BLOCKS, *stream)] if "embedding" in places else []
    for index, layer in enumerate(model.layers):
        for place in (*INSIDE, "block"):
            if place in places and (found := _array_at(place, layer, stream, model.placement)):
                sites.append(Site(place, index, *found))
    for place in INSIDE:
        if place in places and all(site.place != place for site in sites):
            raise InputError.of_option(
                "hook", f"at {place!r} needs {INSIDE[place]}, but no layer of this model has one"
            )
    return tuple(sites)


def _array_at(
    place: str, layer: Any, stream: tuple[int, np.dtype], placement: Placement
) -> tuple[int, np.dtype] | None:
    """Its width and dtype, if the layer has that place."""
    mixer, ffn, float32 = getattr(layer, "mixer", None), getattr(layer, "ffn", None), np.dtype(np.float32)
    if place == "probabilities":
        leaves = jax.tree.leaves(mixer, is_leaf=lambda node: isinstance(node, Attention))
        heads = [leaf.heads for leaf in leaves if isinstance(leaf, Attention)]
        return (heads[0], float32) if len(heads) == 1 else None
    if place == "router":
        router: Any = getattr(ffn, "router", None)
        return (router.weight.shape[0], float32) if type(router) is Router else None
    if place == "activations":
        if (isinstance(ffn, MLP) or type(ffn) is Experts) and isinstance(ffn.down, Linear):
            return (ffn.down.experts or 1) * ffn.down.spec(placement).shape[1], placement.dtype
        return None
    return stream if place == "block" or getattr(layer, place, None) is not None else None
