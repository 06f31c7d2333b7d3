"""The pieces of a block. They run inside `shard_map`, on one device's share of the weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.parameters import Layer, Linear, Norm
from jaxllm.model.placement import Axis, Placement
from pallas_kernels.matmul import Normed, Weight, add_and_normalize, matmul
from pallas_kernels.matmul.norm import computed
from pallas_kernels.matmul.reference import Activation, apply_gate
from pallas_kernels.rms import rms_norm


class Entrance(NamedTuple):
    """What the residual stream meets first in a branch."""

    norm: Norm
    linears: tuple[Linear, ...]
    then: Linear  # The branch's way out.


def attention_entrance(layer: Layer) -> Entrance:
    return Entrance(layer.attention_norm, (layer.q, layer.k, layer.v), layer.o)


def mlp_entrance(layer: Layer) -> Entrance:
    return Entrance(layer.mlp_norm, (layer.up,) if layer.gate is None else (layer.gate, layer.up), layer.down)


def normalize(x: Float[Array, "... size"], norm: Norm, eps: float) -> Float32[Array, "... size"]:
    x = x.astype(jnp.float32)
    if norm.bias is not None:
        return rms_norm(x - x.mean(-1, keepdims=True), norm.scale, eps) + norm.bias
    return rms_norm(x, norm.scale, eps)


def before(x: Float[Array, "tokens hidden"], norm: Norm, eps: float, placement: Placement) -> Normed:
    """The residual stream on its way into a norm, which is left to the next projection if it can be."""
    return Normed.of(x, norm.scale, eps, placement.dtype, placement.kernels)


def normalized(stream: Normed, norm: Norm) -> Float[Array, "tokens hidden"] | Normed:
    return stream if norm.bias is None else normalize(stream.x, norm, stream.eps)


def embed(
    table: Float[Array, "vocab hidden"], tokens: Int32[Array, " tokens"], placement: Placement
) -> Float[Array, "tokens hidden"]:
    """An id outside the vocabulary gives NaN."""
    rows, shards = table.shape[0], placement.shards("vocab")
    if shards == 1:
        x = table.at[tokens].get(mode="clip")
    else:
        local = tokens - lax.axis_index(placement.model_axis) * rows
        x = table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
        x = lax.psum(x, placement.model_axis)
    return jnp.where(((tokens >= 0) & (tokens < rows * shards))[:, None], x, jnp.nan)


def project(
    x: Float[Array, "tokens inputs"] | Normed,
    linears: Sequence[Linear],
    placement: Placement,
    *,
    gate: Activation | None = None,
    out_dtype: DTypeLike | None = None,
    upcoming: Sequence[Linear] = (),
) -> tuple[Float[Array, "tokens _"], ...]:
    """Projections of a whole `x`; with `gate`, the one result `gate(first) * second`."""
    x = x if isinstance(x, Normed) else x.astype(placement.dtype)
    options: dict[str, Any] = {
        "backend": placement.kernels,
        "out_dtype": out_dtype,
        "upcoming": weights_of(upcoming),
    }
    if any(linear.order is not None for linear in linears):
        products = tuple(
            matmul(_reorder(computed(x), linear), [linear.weight], **options)[0] for linear in linears
        )
    elif all(linear.bias is None and linear.lora is None for linear in linears):
        return matmul(x, weights_of(linears), gate=gate, **options)
    else:
        products = matmul(x, weights_of(linears), **options)
    adapted = (_add_adapter(y, x, linear) for y, linear in zip(products, linears, strict=True))
    return apply_gate(tuple(map(_add_bias, adapted, linears)), gate)


def project_and_reduce(
    x: Float[Array, "tokens inputs"],
    linear: Linear,
    axis: Axis,
    placement: Placement,
    residual: Float[Array, "tokens hidden"] | None = None,
    upcoming: Sequence[Linear] = (),
) -> Float[Array, "tokens hidden"]:
    """`residual` plus the projection of an `x` whose columns are split along `axis`, summed over devices."""
    split, x = axis in placement.split_axes, x.astype(placement.dtype)
    gathers = split and linear.order is not None
    (y,) = matmul(
        _reorder(lax.all_gather(x, placement.model_axis, axis=1, tiled=True) if gathers else x, linear),
        [linear.weight],
        backend=placement.kernels,
        residual=None if split else residual,
        out_dtype=residual_dtype(placement),
        upcoming=weights_of(upcoming),
    )
    y = _add_adapter(y, x, linear)
    if split:
        y = lax.psum(y, placement.model_axis)
        y = y if residual is None else residual + y
    return _add_bias(y, linear)


def project_into(
    stream: Normed,
    x: Float[Array, "tokens inputs"],
    linear: Linear,
    axis: Axis,
    placement: Placement,
    following: Entrance,
) -> Normed:
    """Adds the projection to the stream."""
    norm, upcoming, _ = following
    if axis in placement.split_axes or linear.bias is not None or linear.lora is not None:
        return before(
            project_and_reduce(x, linear, axis, placement, stream.x, upcoming), norm, stream.eps, placement
        )
    x = _reorder(x.astype(placement.dtype), linear)
    return add_and_normalize(
        x,
        linear.weight,
        stream.x,
        norm.scale,
        stream.eps,
        backend=placement.kernels,
        upcoming=weights_of(upcoming),
    )


def residual_dtype(placement: Placement) -> DTypeLike:
    """Residual streams outgrow float16."""
    return jnp.float32 if placement.dtype == jnp.float16 else placement.dtype


def weights_of(linears: Sequence[Linear]) -> tuple[Weight, ...]:
    return tuple(linear.weight for linear in linears)


def _reorder(x: Array, linear: Linear) -> Array:
    if linear.order is None:
        return x
    # Otherwise XLA folds the gather's transpose into the product, which a CPU then sums in bfloat16.
    return lax.optimization_barrier(x.at[:, linear.order].get(mode="promise_in_bounds"))


def _add_adapter(y: Array, x: Array | Normed, linear: Linear) -> Array:
    if linear.lora is None:
        return y
    (narrow,) = matmul(computed(x), [linear.lora.a], backend="xla")
    (change,) = matmul(narrow, [linear.lora.b], backend="xla", out_dtype=jnp.float32)
    return (y + change * linear.lora.scale).astype(y.dtype)


def _add_bias(y: Array, linear: Linear) -> Array:
    return y if linear.bias is None else (y + linear.bias).astype(y.dtype)
