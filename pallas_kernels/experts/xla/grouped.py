"""Each group of rows times its own expert's weight. `lax.ragged_dot` would multiply by all on a GPU.

JAX cannot transpose a loop of unknown length, so the three products of `loops` are one primitive. Each is
linear in both of its factors, and its transposes are the other two.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array, Float

from pallas_kernels.experts.groups import Groups
from pallas_kernels.experts.weights import ExpertWeights
from pallas_kernels.experts.xla import loops
from pallas_kernels.matmul.weight import PackedWeight, Weight


def group_rows(choices: int, experts: ExpertWeights) -> int:
    """About what an expert gets. Or twice that, while a group's time goes mostly to reading its weight."""
    mean = choices // experts.count
    # One row multiplies the packed integers, at a third of the cost of unpacking them.
    if mean < (3 if isinstance(experts.gate.weight, PackedWeight) else 1):
        return 1
    rows = 1 << mean.bit_length() - 1
    return 2 * rows if rows < 32 else min(rows, 512)


def grouped_matmul(
    x: Float[Array, "groups rows inputs"], weight: Weight, groups: Groups
) -> Float[Array, "groups rows outputs"]:
    """The result of an unused group may be anything. Packed weights are frozen."""
    weight = lax.stop_gradient(weight) if isinstance(weight, PackedWeight) else weight
    return _bind(loops.product, groups.used, groups.experts, x, weight)


def _bind(loop: Callable[..., Array], *operands: Any, **options: int) -> Array:
    leaves, tree = jax.tree.flatten(operands)
    return _grouped_p.bind(*_varying_alike(leaves), loop=loop, tree=tree, options=tuple(options.items()))


def _varying_alike(arrays: list[Array]) -> list[Array]:
    """Within `shard_map`, a primitive's operands must vary over the same axes of the mesh."""
    axes = [jax.typeof(array).manual_axis_type.varying for array in arrays]
    missing = [tuple(frozenset().union(*axes) - own) for own in axes]
    return [lax.pcast(a, own, to="varying") if own else a for a, own in zip(arrays, missing, strict=True)]


def _run(*leaves: Array, loop: Callable[..., Array], tree: Any, options: Any, on_cpu: bool) -> Array:
    return loop(*tree.unflatten(leaves), **dict(options), on_cpu=on_cpu)


def _result_type(*leaves: Any, loop: Callable[..., Array], tree: Any, options: Any) -> Any:
    _, _, rows, other = tree.unflatten(leaves)
    if loop is loops.outer_product:
        shape = dict(options)["experts"], rows.shape[2], other.shape[2]
        return rows.update(shape=shape, dtype=jnp.dtype(jnp.float32), weak_type=False)
    return rows.update(shape=(*rows.shape[:2], other.shape[-2 if loop is loops.product else -1]))


def _jvp(leaves: Sequence[Array], tangents: Sequence[Any], **params: Any) -> tuple[Array, Array]:
    terms = [
        _grouped_p.bind(*leaves[:i], tangent, *leaves[i + 1 :], **params)
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, ad.Zero)
    ]
    return _grouped_p.bind(*leaves, **params), functools.reduce(jnp.add, terms)


def _transpose(cotangent: Any, *leaves: Any, loop: Callable[..., Array], tree: Any, options: Any) -> Any:
    used, owners, first, second = tree.unflatten(leaves)
    linear = next(i for i, leaf in enumerate(leaves) if ad.is_undefined_primal(leaf))
    wanted, of_first = leaves[linear].aval, ad.is_undefined_primal(first)
    cotangent = ad.instantiate_zeros(cotangent)
    if loop is loops.outer_product:
        other, rows = (loops.product, second) if of_first else (loops.transposed_product, first)
        result = _bind(other, used, owners, rows, cotangent)
    elif of_first:
        other = loops.transposed_product if loop is loops.product else loops.product
        result = _bind(other, used, owners, cotangent, second)
    else:
        factors = (cotangent, first) if loop is loops.product else (first, cotangent)
        result = _bind(loops.outer_product, used, owners, *factors, experts=wanted.shape[0])
    return [result.astype(wanted.dtype) if i == linear else None for i in range(len(leaves))]


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], **params: Any) -> tuple[Array, int]:
    """One example after another, since each has its own number of groups."""

    def one(own: dict[int, Array]) -> Array:
        return _grouped_p.bind(*(own.get(i, leaf) for i, leaf in enumerate(leaves)), **params)

    batched = {i: jnp.moveaxis(leaves[i], axis, 0) for i, axis in enumerate(axes) if axis is not None}
    return lax.map(one, batched), 0


def _eagerly(*leaves: Array, **params: Any) -> Array:
    with jax.disable_jit(False):  # Or it would call itself.
        return _compiled(*leaves, **params)


_grouped_p = Primitive("grouped_matmul")
_compiled = jax.jit(_grouped_p.bind, static_argnames=("loop", "tree", "options"))
_grouped_p.def_impl(_eagerly)
_grouped_p.def_abstract_eval(_result_type)
ad.primitive_jvps[_grouped_p] = _jvp
ad.primitive_transposes[_grouped_p] = _transpose
batching.primitive_batchers[_grouped_p] = _batch
for _platform in ("cpu", None):
    _lowering = mlir.lower_fun(functools.partial(_run, on_cpu=_platform == "cpu"), multiple_results=False)
    mlir.register_lowering(_grouped_p, _lowering, _platform)
