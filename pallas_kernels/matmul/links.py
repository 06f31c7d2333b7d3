"""What a chain of matmuls is made of, and what it gives."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import jax
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.epilogue import Activation, check_shapes
from pallas_kernels.matmul.norm import Normed
from pallas_kernels.matmul.weight import STATIC, Weight

# A chain's launch counts its finished blocks in one of these, which must start at zero. It also clears
# another for the next chain, which saves XLA a launch to do so.
CompletionCounter = Int32[Array, "1"]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Link:
    """A `matmul` of the result before it; with the `scale` of a norm, an `add_and_normalize`.

    With `branch_scale` too, the product has an RMS norm of its own before it is added, as in Gemma.
    """

    weights: tuple[Weight, ...]
    gate: Activation | None = dataclasses.field(default=None, metadata=STATIC)
    scale: Float32[Array, " outputs"] | None = None
    eps: float = dataclasses.field(default=0.0, metadata=STATIC)
    biases: tuple[Float32[Array, " _"], ...] = ()  # For each weight, where there is no gate.
    adapters: tuple[Adapter | None, ...] = ()  # For each weight, if any has one.
    branch_scale: Float32[Array, " outputs"] | None = None
    branch_eps: float = dataclasses.field(default=0.0, metadata=STATIC)
    chosen: Bool[Array, "tokens slots"] | None = None  # Each token's slot, if the adapters are stacks.


class Chained(NamedTuple):
    stream: Normed | None  # After the last link that adds to it.
    products: tuple[Float[Array, "tokens _"], ...]  # Of the last link that does not.
    zero: CompletionCounter  # Cleared, for the next chain's `zero=`.


def with_upcoming(
    links: Sequence[Link], upcoming: tuple[Weight, ...]
) -> Iterator[tuple[Link, tuple[Weight, ...]]]:
    """Each link, and the weights that are multiplied after it."""
    return zip(links, [*(link.weights for link in links[1:]), upcoming], strict=True)


def check_links(x: tuple[int, ...], links: Sequence[Link], residual: Array | None) -> None:
    if not links:
        raise ValueError("a chain needs at least one link")
    if any(len(link.weights) > 1 and not link.gate for link in links[:-1]):
        raise ValueError("only the last link may have several results")
    for link in links:
        if link.scale is not None and residual is None:
            raise ValueError("a link with a norm needs a residual")
        if link.biases and link.gate:
            raise ValueError("a link with a gate takes no biases")
        if link.biases and [bias.shape for bias in link.biases] != [w.shape[:1] for w in link.weights]:
            raise ValueError("each weight needs a bias with the size of its outputs")
        if link.branch_scale is not None and link.scale is None:
            raise ValueError("a link with a branch_scale needs a scale too")
        if link.adapters and (
            len(link.adapters) != len(link.weights) or not all(map(_fits, link.adapters, link.weights))
        ):
            raise ValueError("each weight needs None, or an adapter of [rank, inputs] and [outputs, rank]")
        if link.chosen is not None and (
            len(link.chosen) != x[0]
            or any(len(each.a) % link.chosen.shape[1] for each in link.adapters if each)
        ):
            raise ValueError("chosen needs a row for each token, and a stack the same rank in each slot")
        check_shapes(x, link.weights, None if link.scale is None else residual, link.gate)
        x = x[0], link.weights[0].shape[0]


def _fits(adapter: Adapter | None, weight: Weight) -> bool:
    if adapter is None:
        return True
    (outputs, inputs), rank = weight.shape, len(adapter.a)
    return (adapter.a.shape, adapter.b.shape) == ((rank, inputs), (outputs, rank))
