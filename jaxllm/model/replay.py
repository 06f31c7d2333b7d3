"""Routing replay: recording the experts that each token took in each layer, and making it take them again."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Int32

from jaxllm.model.context import Context
from jaxllm.model.experts import Router

NOT_ROUTED = -1


class RoutesShape(NamedTuple):
    """Of one token's routes."""

    layers: int  # Those that have experts.
    top_k: int


def routers(part: Any) -> list[Router]:
    leaves = jax.tree.leaves(part, is_leaf=lambda node: isinstance(node, Router))
    return [leaf for leaf in leaves if isinstance(leaf, Router)]


def routes_shape(layers: Sequence[Any], option: str) -> RoutesShape:
    """Refuses, in the name of the `option` that asks for them, layers whose routes are not one array."""
    found = [own for layer in layers if (own := routers(layer))]
    if not found:
        raise ValueError(f"{option} needs a mixture of experts, but no layer of this model has a Router")
    if any(len(own) > 1 or own[0].top_k != found[0][0].top_k for own in found):
        raise ValueError(f"{option} needs at most one Router in a layer, and the same top_k in all")
    return RoutesShape(len(found), found[0][0].top_k)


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

    def recorded(self) -> Int32[Array, "tokens layers top_k"]:
        for block, reported in self._reports:
            if len(reported) != 1:
                raise ValueError(
                    f"{type(block).__name__} has a Router, which must call context.report_routes once, "
                    f"but called it {len(reported)} times"
                )
        return jnp.stack([reported[0] for _, reported in self._reports], 1)
