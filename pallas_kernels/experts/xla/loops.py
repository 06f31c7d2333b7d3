"""The grouped matmul and its two gradients, as loops over the groups that are in use.

A CPU takes a group at a time. An accelerator takes as many as memory allows, since every iteration costs it
several launches and a round trip to the host.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Bool, Float, Float32, Int32

from pallas_kernels.backend import precision_for
from pallas_kernels.matmul.layouts import unpack
from pallas_kernels.matmul.weight import PackedWeight, Weight
from pallas_kernels.matmul.xla import reference
from pallas_kernels.padding import cdiv

BATCH_BYTES = 256 << 20  # Of the matrices that an accelerator writes out for one iteration.

Used = Int32[Array, "1"]
Owners = Int32[Array, " groups"]  # Each group's expert, in ascending order.


def product(
    used: Used, owners: Owners, x: Float[Array, "groups rows inputs"], weight: Weight, *, on_cpu: bool
) -> Float[Array, "groups rows outputs"]:
    def multiply(rows: Array, own: Weight) -> Array:
        return reference.matmul(rows, (own,), None, None, x.dtype)[0]

    return _map_groups(multiply, used, owners, x, weight, weight.shape[-2], on_cpu)


def transposed_product(
    used: Used, owners: Owners, y: Float[Array, "groups rows outputs"], weight: Weight, *, on_cpu: bool
) -> Float[Array, "groups rows inputs"]:
    def multiply(rows: Array, own: Weight) -> Array:
        matrix = unpack(own).dequantize(y.dtype) if isinstance(own, PackedWeight) else own.astype(y.dtype)
        return _einsum("rn,nk->rk", rows, matrix).astype(y.dtype)

    return _map_groups(multiply, used, owners, y, weight, weight.shape[-1], on_cpu)


def outer_product(
    used: Used,
    owners: Owners,
    y: Float[Array, "groups rows outputs"],
    x: Float[Array, "groups rows inputs"],
    *,
    experts: int,
    on_cpu: bool,
) -> Float32[Array, "experts outputs inputs"]:
    """The sum of `y.T @ x` over each expert's groups."""
    shape = y.shape[2], x.shape[2]
    size = _batch_size(len(x), shape, jnp.float32, on_cpu)

    def add(sums: Array, start: Array, fresh: Array) -> Array:
        ys, xs, own = (lax.dynamic_slice_in_dim(array, start, size) for array in (y, x, owners))
        own = jnp.where(fresh, own, experts)
        # Only an expert's last group adds: a GPU's scatter would add several in any order.
        last = jnp.append(own[1:] != own[:-1], True)
        totals = _running_sums(_einsum("grn,grk->gnk", ys, xs), own)
        return sums.at[jnp.where(last, own, experts)].add(totals, mode="drop")

    return _loop(add, jnp.zeros_like(x, jnp.float32, (experts, *shape)), used, len(x), size)


def _map_groups(
    multiply: Callable[[Array, Weight], Array],
    used: Used,
    owners: Owners,
    x: Float[Array, "groups rows _"],
    weight: Weight,
    columns: int,
    on_cpu: bool,
) -> Float[Array, "groups rows columns"]:
    size = _batch_size(len(x), weight.shape[-2:], x.dtype, on_cpu)

    def one(rows: Array, expert: Array) -> Array:
        # Without the barrier, jax 0.10 widens a whole stack of bfloat16 before the loop.
        stacks, expert = lax.optimization_barrier((weight, expert)) if on_cpu else (weight, expert)
        take = functools.partial(lax.dynamic_index_in_dim, index=expert, keepdims=False)
        return multiply(rows, jax.tree.map(take, stacks))

    def store(out: Array, start: Array, _: Array) -> Array:
        rows, own = (lax.dynamic_slice_in_dim(array, start, size) for array in (x, owners))
        results = one(rows[0], own[0])[None] if size == 1 else jax.vmap(one)(rows, own)
        return lax.dynamic_update_slice_in_dim(out, results, start, 0)

    return _loop(store, jnp.zeros_like(x, shape=(*x.shape[:2], columns)), used, len(x), size)


def _batch_size(groups: int, matrix: tuple[int, ...], dtype: DTypeLike, on_cpu: bool) -> int:
    most = 1 if on_cpu else max(BATCH_BYTES // (matrix[0] * matrix[1] * jnp.dtype(dtype).itemsize), 1)
    return cdiv(groups, cdiv(groups, most))


def _loop(
    step: Callable[[Array, Int32[Array, ""], Bool[Array, " size"]], Array],
    out: Array,
    used: Used,
    groups: int,
    size: int,
) -> Array:
    """`step` gets a batch's first group, and which of its groups are used and were in no earlier batch."""

    def body(batch: Array, out: Array) -> Array:
        start = jnp.minimum(batch * size, groups - size)
        numbers = start + jnp.arange(size, dtype=jnp.int32)
        return step(out, start, (numbers >= batch * size) & (numbers < used[0]))

    return body(jnp.int32(0), out) if size == groups else lax.fori_loop(0, cdiv(used[0], size), body, out)


def _running_sums(terms: Float32[Array, "groups n k"], owners: Owners) -> Float32[Array, "groups n k"]:
    """They start again with each expert."""

    def add(left: tuple[Array, Array], right: tuple[Array, Array]) -> tuple[Array, Array]:
        return jnp.where(left[1] == right[1], left[0], 0) + right[0], right[1]

    return lax.associative_scan(add, (terms, owners[:, None, None]))[0]


def _einsum(subscripts: str, a: Array, b: Array) -> Float32[Array, "..."]:
    return jnp.einsum(subscripts, a, b, precision=precision_for(a.dtype), preferred_element_type=jnp.float32)
