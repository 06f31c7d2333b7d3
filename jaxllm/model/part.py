"""What a model is made of: parts, which are pytrees of weights that can be called and describe themselves."""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Literal, NamedTuple, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from flax import struct

from jaxllm.model.sharding import Axis

Named = TypeVar("Named")

REGISTRY: dict[str, Any] = {}
# By id, with what has been replaced: a notebook's model may still have the class of a cell's earlier run.
NAMES: dict[int, tuple[str, Any]] = {}


def register(name: str) -> Callable[[Named], Named]:
    """Names a part's class, or a dataclass or function that one holds, so that it can be saved.

    A checkpoint has only the name, and never runs code. Registering a name again replaces it.
    """
    if not isinstance(name, str):
        raise ValueError('register needs a name, as in @register("my_mlp")')

    def decorate(value: Any) -> Any:
        if name.startswith("jaxllm.") and name in REGISTRY:
            raise ValueError(f"{name} is one of jaxllm's own; choose another name")
        REGISTRY[name], NAMES[id(value)] = value, (name, value)
        return value

    return decorate


def static(default: Any = dataclasses.MISSING) -> Any:
    """A field that holds a setting and no weights. It must be hashable, and a new value compiles anew."""
    return struct.field(pytree_node=False, default=default)


def parameter(
    *axes: Axis | None,
    initial: Literal["ones", "zeros", "normal"] = "normal",
    table: bool = False,
    default: Any = dataclasses.MISSING,
) -> Any:
    """A field that holds an array with these logical axes. An array in any other field is not split.

    `initial` is for random weights. A `table` is held in the model's `param_dtype`, like a matrix.
    """
    declared = {"axes": axes, "initial": initial, "table": table}
    return struct.field(default=default, metadata={"parameter": declared})


def abstract(*shape: int) -> Any:
    """Stands for an array in a blueprint, which is a model that has no weights yet."""
    return jax.ShapeDtypeStruct(shape, jnp.float32)


class Fold(NamedTuple):
    """Dividing the outputs of `source` by any scales, and multiplying the inputs of `readers` by them, leaves
    the part's result as it is. Both name its fields; a `source` of None is the part's own input.
    """

    source: str | None
    readers: tuple[str, ...]
    head_dim: int | None = None  # Each head of the source feeds several neighbouring heads of the readers.


class Choice(NamedTuple):
    """`weights` are stacks of `experts`, of which a token reads `top_k`. It reads all of any other weight."""

    weights: Any
    top_k: int
    experts: int
    activations: int  # The values that a token has on its way through them.


@dataclass_transform(field_specifiers=(parameter,))
class Part(struct.PyTreeNode):
    """A frozen dataclass of arrays, other parts and `static` settings. `replace` makes a changed copy."""

    def __init_subclass__(cls, **options: Any) -> None:
        """After inherited fields with defaults, a dataclass can add others only as keywords."""
        inherited = getattr(cls, "__dataclass_fields__", {}).values()
        after_defaults = any(field.default is not dataclasses.MISSING for field in inherited)
        super().__init_subclass__(**{"kw_only": after_defaults} | options)

    @property
    def cache_spec(self) -> Any:
        """The cache that it needs: that of the part within it that has one, if any."""
        specs = [spec for part in _inner_parts(self) if (spec := part.cache_spec) is not None]
        if len(specs) > 1:
            raise ValueError(
                f"{type(self).__name__} has {len(specs)} parts with a cache, but a layer has one"
            )
        return specs[0] if specs else None

    def whole_axes(self, shards: int) -> set[Axis]:
        """The logical axes that it cannot have split over this many devices, even if their sizes divide."""
        return set()

    def choices(self) -> list[Choice]:
        """For estimating a step's time and memory: those of the parts within it."""
        return [choice for part in _inner_parts(self) for choice in part.choices()]

    def folds(self) -> list[Fold]:
        """Where AWQ may move scales. A subclass computes something else, so it must say this again."""
        return []


class Node(NamedTuple):
    path: str  # Such as "layers.0.mixer.q".
    value: Any
    declared: Mapping[str, Any]  # What `parameter` was given for its field.


def walk(value: Any, is_leaf: Callable[[Any], bool] = lambda _: False) -> Iterator[Node]:
    """`value` and everything in it, each before its contents, in the order of the pytree."""

    def visit(node: Node) -> Iterator[Node]:
        yield node
        for name, child in () if is_leaf(node.value) else _children(node.value):
            field = getattr(node.value, "__dataclass_fields__", {}).get(name)
            declared = field.metadata.get("parameter", {}) if field else {}
            yield from visit(Node(f"{node.path}.{name}" if node.path else name, child, declared))

    return visit(Node("", value, {}))


def _children(value: Any) -> list[tuple[str, Any]]:
    leaves = jax.tree.leaves_with_path(value, is_leaf=lambda node: node is not value)
    return [
        (jax.tree_util.keystr(key, simple=True), child) for key, child in leaves if key and child is not None
    ]


def _inner_parts(part: Part) -> list[Part]:
    leaves = jax.tree.leaves(part, is_leaf=lambda node: node is not part and isinstance(node, Part))
    return [leaf for leaf in leaves if isinstance(leaf, Part)]
