"""Routing replay: recording the experts that each token took in each layer, and making it take them again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Int16, Int32

from jaxllm.errors import InputError
from jaxllm.model.context import Context
from jaxllm.model.experts import Router

NOT_ROUTED = -1
ROUTES_DTYPE = np.int16  # A token has hundreds of them.


class RoutesShape(NamedTuple):
    """A token's routes are [layers, top_k] numbers below `experts`."""

    layers: int  # Those that have a router.
    top_k: int
    experts: int


def routers(part: Any) -> list[Router]:
    leaves = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Router))
    return [leaf for leaf in leaves if isinstance(leaf, Router)]


def routes_shape(layers: Sequence[Any], option: str) -> RoutesShape:
    """Refuses, in the name of the `option` that asks for them, layers whose routes are not one array."""
    found = [own for layer in layers if (own := routers(layer))]
    if not found:
        raise InputError.of_option(
            option, "needs a mixture of experts, but no layer of this model has a Router"
        )
    sizes = {(router.top_k, router.weight.shape[0]) for own in found for router in own}
    if len(sizes) > 1 or max(map(len, found)) > 1:
        raise InputError.of_option(
            option, "needs at most one Router in a layer, and the same top_k and number of experts in all"
        )
    return RoutesShape(len(found), *sizes.pop())


class Replay:
    """One pass through the layers, whose routers take the experts `given`, or `record` their own, or both."""

    def __init__(
        self, given: Int32[Array, "tokens layers top_k"] | None = None, record: bool = False
    ) -> None:
        self._given, self._record = given, record
        self._reports: list[tuple[Any, list[Array]]] = []

    def for_block(self, block: Any, context: Context) -> Context:
        """Called for each block in turn."""
        if not routers(block):
            return context
        given = None if self._given is None else self._given[:, len(self._reports)]
        reported: list[Array] = []
        self._reports.append((block, reported))
        return context.replace(given_routes=given, report_routes=reported.append if self._record else None)

    def recorded(self, *shape: int) -> Int16[Array, "*shape layers top_k"] | None:
        """Of the first tokens of the run, if it records. Any others are padding."""
        if not self._record:
            return None
        for block, reported in self._reports:
            if len(reported) != 1:
                raise ValueError(
                    f"{type(block).__name__} has a Router, which must call context.report_routes once, "
                    f"but called it {len(reported)} times"
                )
        routes = jnp.stack([reported[0] for _, reported in self._reports], 1).astype(ROUTES_DTYPE)
        return routes[: math.prod(shape)].reshape(*shape, *routes.shape[1:])
