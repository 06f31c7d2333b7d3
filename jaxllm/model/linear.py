"""Projections: float or quantised, with a bias and an adapter, on one device's share of the weight."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from flax import serialization, struct
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.activations import IN_KERNELS
from jaxllm.model.context import Context
from jaxllm.model.part import Part, abstract, register, static
from jaxllm.model.sharding import Axis, Placement
from pallas_kernels.matmul import Normed, PackedWeight, Weight, matmul
from pallas_kernels.matmul.adapter import Adapter, add_adapter
from pallas_kernels.matmul.epilogue import Activation, apply_gate
from pallas_kernels.matmul.norm import materialize

# The kernels do not depend on Flax, so it learns of their weight here.
serialization.register_serialization_state(
    PackedWeight,
    lambda weight: serialization.to_state_dict(weight.arrays),
    lambda weight, state: dataclasses.replace(
        weight, arrays=serialization.from_state_dict(weight.arrays, state)
    ),
)


class Lora(struct.PyTreeNode):
    """A low-rank adapter: `scale * x @ a.T @ b.T`."""

    a: Float32[Array, "rank inputs"]
    b: Float32[Array, "outputs rank"]
    scale: float = static()


@dataclasses.dataclass(frozen=True)
class LinearSpec:
    """A Linear without its values, and whatever their encoding."""

    shape: tuple[int, int]  # Outputs, inputs.
    axes: tuple[Axis | None, Axis | None]
    bias: bool = False
    exact: bool = False
    experts: int | None = None  # It is a stack of so many, on a first axis of every array.

    def stacked(self, *shape: int) -> tuple[int, ...]:
        """The shape of an array of which one matrix has this much."""
        return (self.experts, *shape) if self.experts else shape

    def stacked_axes(self, *axes: Axis | None) -> tuple[Axis | None, ...]:
        return ("experts", *axes) if self.experts else axes

    def lora_specs(self, placement: Placement, scale: float) -> Lora:
        """The rank is never split, so an adapter needs no all-reduce but its projection's own."""
        factors = (None, self.axes[1]), (self.axes[0], None)
        specs: Any = [placement.spec(*self.stacked_axes(*axes)) for axes in factors]
        return Lora(specs[0], specs[1], scale)

    def linear(self, weight: Weight, **fields: Any) -> "Linear":
        return Linear(weight, axes=self.axes, exact=self.exact, experts=self.experts, **fields)

    def blueprint(self) -> "Linear":
        bias = abstract(*self.stacked(self.shape[0])) if self.bias else None
        return self.linear(abstract(*self.stacked(*self.shape)), bias=bias)


@register("jaxllm.Linear")
class Linear(Part):
    """`x[:, order] @ weight.T + lora(x) + bias`, with a weight of [outputs, inputs] and those logical `axes`.

    Where its outputs are split, each device gets its own columns. Where its inputs are, it takes such columns
    and sums the devices' results.
    """

    weight: Weight
    bias: Float32[Array, " outputs"] | None = None
    order: Int32[Array, " inputs"] | None = None
    lora: Lora | None = None
    axes: tuple[Axis | None, Axis | None] = static((None, None))
    exact: bool = static(False)  # `quantize` and `add_lora` pass it over, as they must a router.
    group_size: int | None = static(None)  # Of a quantised weight, before sharding.
    experts: int | None = static(None)  # It is a stack of so many, for Experts to call.

    def __init_subclass__(cls) -> None:
        raise TypeError(
            "quantising and saving make a Linear anew, so put it in a Part and do not subclass it"
        )

    def __call__(self, x: Float[Array, "tokens inputs"], context: Context) -> Float[Array, "tokens outputs"]:
        return add_projection(None, x, self, context)

    @property
    def adapter(self) -> Adapter | None:
        return None if self.lora is None else Adapter(self.lora.a, self.lora.b, self.lora.scale)

    def spec(self, placement: Placement) -> LinearSpec:
        outputs, inputs = self.weight.shape[-2:]
        if isinstance(self.weight, PackedWeight):  # Its shape is that of one shard.
            outputs, inputs = (
                outputs * placement.shards(self.axes[0]),
                inputs * placement.shards(self.axes[1]),
            )
        return LinearSpec((outputs, inputs), self.axes, self.bias is not None, self.exact, self.experts)


def project(
    x: Float[Array, "tokens inputs"] | Normed,
    linears: Sequence[Any],
    context: Context,
    *,
    gate: Activation | None = None,
    out_dtype: DTypeLike | None = None,
    upcoming: Sequence[Linear] = (),
) -> tuple[Float[Array, "tokens _"], ...]:
    """Several projections of `x` in one launch; with `gate`, the one result `gate(first) * second`.

    `upcoming` is a hint to the kernel: the projections that run next.
    """
    placement = context.placement
    if not all(type(linear) is Linear and linear.axes[1] is None for linear in linears):
        products = tuple(linear(x, context).astype(out_dtype or placement.dtype) for linear in linears)
        return apply_gate(products, gate)
    x = x if isinstance(x, Normed) else x.astype(placement.dtype)
    if context.observe:
        context.observe(linears, materialize(x))
    hints: dict[str, Any] = {
        "backend": placement.kernels,
        "out_dtype": out_dtype,
        "upcoming": weights_of(upcoming),
    }
    if any(linear.order is not None for linear in linears):
        products = tuple(matmul(reorder(materialize(x), each), [each.weight], **hints)[0] for each in linears)
    elif gate in IN_KERNELS and all(linear.bias is None and linear.lora is None for linear in linears):
        return matmul(x, weights_of(linears), gate=gate, **hints)
    else:
        products = matmul(x, weights_of(linears), **hints)
    adapted = (
        add_adapter(y, x, linear.adapter, context.adapters)
        for y, linear in zip(products, linears, strict=True)
    )
    return apply_gate(tuple(map(_add_bias, adapted, linears)), gate)


def add_projection(
    residual: Float[Array, "tokens outputs"] | None,
    x: Float[Array, "tokens inputs"],
    linear: Linear,
    context: Context,
    upcoming: Sequence[Linear] = (),
) -> Float[Array, "tokens outputs"]:
    """`residual` plus the projection of `x`, in the residual stream's dtype."""
    placement, axis = context.placement, linear.axes[1]
    split, x = axis in placement.split_axes, x.astype(placement.dtype)
    if context.observe:
        context.observe([linear], x)
    (y,) = matmul(
        x if linear.order is None else reorder(placement.all_gather(x, axis), linear),
        [linear.weight],
        backend=placement.kernels,
        residual=None if split else residual,
        out_dtype=jnp.float32 if context.wide else placement.stream_dtype,
        upcoming=weights_of(upcoming),
    )
    y = placement.all_reduce(add_adapter(y, x, linear.adapter, context.adapters), axis)
    return _add_bias(residual + y if split and residual is not None else y, linear)


def disagreeing_axes(first: Any, last: Any) -> set[Axis]:
    """Where `last` reads the columns of `first`, a logical axis that only one of them has cannot be split."""
    if not (isinstance(first, Linear) and isinstance(last, Linear)) or first.axes[0] == last.axes[1]:
        return set()
    return {axis for axis in (first.axes[0], last.axes[1]) if axis}


def weights_of(linears: Sequence[Linear]) -> tuple[Weight, ...]:
    return tuple(linear.weight for linear in linears)


def reorder(x: Float[Array, "tokens inputs"], linear: Linear) -> Float[Array, "tokens _"]:
    if linear.order is None:
        return x
    # Otherwise XLA folds the gather's transpose into the product, which a CPU then sums in bfloat16.
    return lax.optimization_barrier(x.at[:, linear.order].get(mode="promise_in_bounds"))


def _add_bias(y: Array, linear: Linear) -> Array:
    return y if linear.bias is None else (y + linear.bias).astype(y.dtype)
