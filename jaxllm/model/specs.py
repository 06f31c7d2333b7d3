"""A part's weights by their paths. Loading, saving, sharding, sizing and quantising all follow from these.

A weight is a Linear, or any array outside one.
"""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.model.linear import Linear, LinearSpec
from jaxllm.model.part import Node, Part, walk
from jaxllm.model.sharding import RULES, Axis, Placement
from pallas_kernels.matmul.layouts.affine import SMALLEST_GROUP

Tree = TypeVar("Tree")


@dataclasses.dataclass(frozen=True)
class ArraySpec:
    """An array's shape and dtype, and what its field's `parameter` declares."""

    shape: tuple[int, ...]
    dtype: np.dtype
    axes: tuple[Axis | None, ...] = ()
    initial: str = "normal"
    table: bool = False

    def held_as(self, placement: Placement) -> np.dtype:
        return placement.param_dtype if self.table else self.dtype

    def blueprint(self) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(self.shape, self.dtype)


Spec = ArraySpec | LinearSpec


def dimensions(spec: Spec) -> tuple[tuple[Axis | None, ...], tuple[int, ...]]:
    """The logical axes and the shape of an array, or of a Linear's float weight."""
    if isinstance(spec, ArraySpec):
        return spec.axes, spec.shape
    return spec.stacked_axes(*spec.axes), spec.stacked(*spec.shape)


def is_linear(value: Any) -> bool:
    return isinstance(value, Linear)


def weights(tree: Any) -> dict[str, Any]:
    return {node.path: node.value for node in _weight_nodes(tree)}


def describe(tree: Any, placement: Placement) -> dict[str, Spec]:
    return {node.path: _spec(node, placement) for node in _weight_nodes(tree)}


def with_weights(tree: Tree, new: Mapping[str, Any]) -> Tree:
    """`tree` with other weights at some of its paths."""
    structure = jax.tree.structure(tree, is_leaf=is_linear)
    return jax.tree.unflatten(structure, [new.get(path, old) for path, old in weights(tree).items()])


def map_weights(function: Callable[[str, Spec, Any], Any], tree: Tree, placement: Placement) -> Tree:
    """`function(path, spec, weight)` in the place of each weight."""
    nodes = _weight_nodes(tree)
    return with_weights(tree, {n.path: function(n.path, _spec(n, placement), n.value) for n in nodes})


def blueprint(tree: Tree, placement: Placement) -> Tree:
    """The same parts with shapes for values, as if they had never been quantised or adapted."""
    return map_weights(lambda path, spec, _: spec.blueprint(), tree, placement)


def partition_specs(tree: Tree, placement: Placement) -> Tree:
    """The PartitionSpec of each array."""
    for axis, path in whole_axes(tree, placement).items():
        if axis in placement.split_axes:
            raise ValueError(
                f"{path} does not divide over the {placement.shards(axis)} devices that split this model's "
                f"{axis!r}. Give it a size that does and its projections matching axes, or use another mesh"
            )

    def partition(_: str, spec: Spec, weight: Any) -> Any:
        if isinstance(spec, ArraySpec):
            return placement.spec(*spec.axes)
        outputs, inputs = spec.axes

        def along(arrays: Any, *axes: Axis | None) -> Any:
            return jax.tree.map(lambda _: placement.spec(*spec.stacked_axes(*axes)), arrays)

        return weight.replace(
            weight=along(weight.weight, outputs, inputs),
            bias=along(weight.bias, outputs),
            order=along(weight.order, inputs),
            lora=weight.lora and spec.lora_specs(placement, weight.lora.scale),
        )

    return map_weights(partition, tree, placement)


def whole_axes(tree: Any, placement: Placement) -> dict[Axis, str]:
    """The logical axes that cannot be split over the devices that the rules give them, and what says so."""
    whole: dict[Axis, str] = {}
    for path, spec in describe(tree, placement).items():
        # A shard of a projection's inputs must hold whole groups, in case it is quantised.
        axes, shape = dimensions(spec)
        units = [1] * (len(shape) - 1) + [SMALLEST_GROUP if isinstance(spec, LinearSpec) else 1]
        for axis, size, unit in zip(axes, shape, units, strict=False):
            if axis not in (None, *RULES):
                raise ValueError(f"{path} has the axis {axis!r}; the logical axes are {', '.join(RULES)}")
            if axis and (shards := placement.devices_for(axis)) > 1 and size % (shards * unit):
                whole.setdefault(axis, path)
    for path, part, _ in walk(tree, is_linear):
        for axis in RULES if isinstance(part, Part) else ():
            if axis in part.whole_axes(placement.devices_for(axis)):
                whole.setdefault(axis, path)
    if "heads" in whole:  # Each device then attends with every head.
        whole.setdefault("kv_heads", whole["heads"])
    return whole


def _weight_nodes(tree: Any) -> list[Node]:
    return [node for node in walk(tree, is_linear) if is_linear(node.value) or _is_array(node.value)]


def _is_array(value: Any) -> bool:
    return jax.tree_util.all_leaves([value])


def _spec(node: Node, placement: Placement) -> Spec:
    if is_linear(node.value):
        return node.value.spec(placement)
    if not (hasattr(node.value, "shape") or np.isscalar(node.value)) or isinstance(node.value, str):
        raise ValueError(
            f"{node.path} is a {type(node.value).__name__}, which is neither an array nor a Part; "
            "declare a setting's field with static()"
        )
    dtype = jnp.dtype(jnp.float32 if node.declared.get("table") else jnp.result_type(node.value))
    return ArraySpec(np.shape(node.value), dtype, **node.declared)
