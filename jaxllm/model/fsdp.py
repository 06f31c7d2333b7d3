"""Fully sharded data parallelism: between uses, each device along the `fsdp` axis keeps a slice of a matrix.

A block gathers its own matrices inside `shard_map`. JAX transposes that into a reduce-scatter of their
gradients, so neither is ever whole for more than a block.
"""

import dataclasses
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array

from jaxllm.model.sharding import FSDP, Placement
from jaxllm.model.specs import partition_specs

Tree = TypeVar("Tree")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Scattered:
    """Stands for an array until it is `gathered`."""

    array: Array
    dimension: int = dataclasses.field(metadata={"static": True})


def stored_specs(tree: Tree, placement: Placement) -> Tree:
    """The PartitionSpec that each array has between uses."""
    specs = partition_specs(tree, placement)
    return jax.tree.map(lambda array, spec: placement.stored(spec, jax.numpy.shape(array)), tree, specs)


def scattered(tree: Tree, placement: Placement) -> tuple[Tree, Tree]:
    """`tree` and its specs, for a `shard_map` that leaves the gathering to its function."""
    specs = partition_specs(tree, placement)

    def mark(array: Any, spec: Any, value: Any) -> Any:
        dimension = placement.fsdp_dimension(spec, jax.numpy.shape(array))
        return value if dimension is None else Scattered(value, dimension)

    return jax.tree.map(mark, tree, specs, tree), jax.tree.map(
        mark, tree, specs, stored_specs(tree, placement)
    )


def is_scattered(tree: Any) -> bool:
    return any(map(_is_slice, jax.tree.leaves(tree, is_leaf=_is_slice)))


def gathered(tree: Tree) -> Tree:
    """The very same tree if nothing in it is scattered, since calibration knows parts by their identity."""

    def gather(node: Any) -> Any:
        return lax.all_gather(node.array, FSDP, axis=node.dimension, tiled=True) if _is_slice(node) else node

    return jax.tree.map(gather, tree, is_leaf=_is_slice) if is_scattered(tree) else tree


@jax.custom_jvp
def together(tree: Tree) -> Tree:
    """Nothing reads any of it before all of it is there. XLA would otherwise gather every block at the start.

    Derivatives pass it by, so that frozen weights still get none.
    """
    return lax.optimization_barrier(tree)


together.defjvp(lambda primals, tangents: (together(*primals), *tangents), symbolic_zeros=True)


def _is_slice(node: Any) -> bool:
    return isinstance(node, Scattered)
