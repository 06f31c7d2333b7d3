"""Running calibration text through a model a layer at a time, and quantising each layer by AWQ."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.assembly import place_linear, place_norm
from jaxllm.model.config import Config, LayerConfig
from jaxllm.model.contexts import WholeSequences
from jaxllm.model.fusion import Ahead
from jaxllm.model.layers import attention_entrance, before, normalize
from jaxllm.model.parameters import Layer, Linear, LinearSpec, Model, Norm, describe, partition_specs
from jaxllm.model.placement import Placement
from jaxllm.model.transformer import (
    add_attention,
    add_mlp,
    attend,
    enter,
    mlp_activations,
    on_shards,
)
from jaxllm.progress import progress
from jaxllm.quantization.awq import Gram, clip_and_round, search_scales
from jaxllm.quantization.rounding import Rounding

# What feeds each set of projections. Dividing that by the scales leaves the layer's function unchanged.
READERS = {"attention_norm": ("q", "k", "v"), "v": ("o",), "mlp_norm": ("gate", "up"), "up": ("down",)}

Stream = Float[Array, "length hidden"]
Moments = tuple[Gram, Float32[Array, " inputs"]]  # The sums of the inputs' products and of their magnitudes.


def calibrate(model: Model, rows: Int32[np.ndarray, "rows length"], rounding: Rounding, head: bool) -> Model:
    config, placement = model.config, model.placement
    specs, layouts = describe(config, placement), partition_specs(model)
    streams = [_embed(model, row) for row in rows]
    layers = []
    for index in progress(range(len(model.layers)), "Calibrating"):
        layer, spec = model.layers[index], config.layers[index]
        moments: dict[str, Moments] = {}
        for row, x in enumerate(streams):
            streams[row], inputs = _observe(x, layer, layouts.layers[index], spec, config, placement)
            moments = {source: _accumulate(moments.get(source), inputs[source]) for source in READERS}
        if not all(jnp.isfinite(magnitudes).all() for _, magnitudes in moments.values()):
            raise ValueError(f"the activations of layer {index} are not finite in {placement.dtype}")
        layers.append(_quantize_layer(layer, moments, specs.layers[index], spec, placement, rounding))
    quantized = model.replace(layers=tuple(layers))
    if not head:
        return quantized
    normed = (normalize(x, model.final_norm, config.norm_eps) for x in streams)
    gram, magnitudes = functools.reduce(_accumulate, normed, None)  # type: ignore[misc]
    assert model.head is not None
    scales = search_scales([model.head.weight], gram, magnitudes, rounding)
    return quantized.replace(
        final_norm=_divide_norm(model.final_norm, scales, placement),
        head=_finish(model.head, scales, None, gram, specs.head, placement, rounding),
    )


@jax.jit
def _embed(model: Model, tokens: Int32[Array, " length"]) -> Stream:
    replicated = PartitionSpec()
    return on_shards(enter, model, (replicated, replicated), replicated)(tokens, jnp.arange(len(tokens)))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _observe(
    x: Stream,
    layer: Layer,
    layout: Layer,
    spec: LayerConfig,
    config: Config,
    placement: Placement,
) -> tuple[Stream, dict[str, Float[Array, "length _"]]]:
    """The float layer's output, and the inputs of its projections."""

    def run(x: Array, layer: Layer) -> tuple[Array, dict[str, Array]]:
        inputs = {"attention_norm": normalize(x, layer.attention_norm, config.norm_eps)}
        stream = before(x, layer.attention_norm, config.norm_eps, placement)
        context = WholeSequences(jnp.array([len(x)]), len(x), placement.kernels)
        inputs["v"], _ = attend(stream, Ahead(), layer, None, context, spec, config, placement)
        stream = add_attention(stream, inputs["v"], layer, config, placement)
        inputs["mlp_norm"] = normalize(stream.x, layer.mlp_norm, config.norm_eps)
        inputs["up"] = mlp_activations(stream, layer, spec, placement)
        return add_mlp(stream, layer, attention_entrance(layer), spec, config, placement).x, inputs

    whole = PartitionSpec()
    columns = dict.fromkeys(READERS, whole) | {
        "v": placement.spec(None, "heads"),
        "up": placement.spec(None, "mlp"),
    }
    return placement.on_devices(run, (whole, layout), (whole, columns))(x, layer)


@functools.partial(jax.jit, donate_argnums=0)
def _accumulate(total: Moments | None, x: Float[Array, "tokens inputs"]) -> Moments:
    x = x.astype(jnp.float32)
    moments = x.T @ x, jnp.abs(x).sum(0)
    return moments if total is None else jax.tree.map(jnp.add, total, moments)


def _quantize_layer(
    layer: Layer,
    moments: dict[str, Moments],
    specs: Layer,
    spec: LayerConfig,
    placement: Placement,
    rounding: Rounding,
) -> Layer:
    scales: dict[str, Array] = {}
    parts: dict[str, Any] = {}
    readers = {source: [name for name in names if getattr(layer, name)] for source, names in READERS.items()}
    by_kv_head = (spec.kv_heads, -1, spec.head_dim)
    for source, names in readers.items():
        gram, magnitudes = moments[source]
        if source == "v":  # The query heads that share a value head must share its scales.
            shared = magnitudes.reshape(by_kv_head)
            magnitudes = jnp.broadcast_to(shared.mean(1, keepdims=True), shared.shape).ravel()
        if source == "up" and not spec.gated:  # A scale does not pass through an activation.
            magnitudes = jnp.ones_like(magnitudes)
        weights = [getattr(layer, name).weight for name in names]
        scales[source] = search_scales(weights, gram, magnitudes, rounding)
    divisors = {"v": scales["v"].reshape(by_kv_head)[:, 0].ravel(), "up": scales["up"]}
    for source, names in readers.items():
        if source not in divisors:
            parts[source] = _divide_norm(getattr(layer, source), scales[source], placement)
        for name in names:
            parts[name] = _finish(
                getattr(layer, name),
                scales[source],
                divisors.get(name),
                moments[source][0],
                getattr(specs, name),
                placement,
                rounding,
            )
    return layer.replace(**parts)


@functools.partial(jax.jit, static_argnums=2)
def _divide_norm(norm: Norm, scales: Float32[Array, " size"], placement: Placement) -> Norm:
    return place_norm(norm.scale / scales, placement, None if norm.bias is None else norm.bias / scales)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _finish(
    linear: Any,
    input_scales: Float32[Array, " inputs"],
    output_scales: Float32[Array, " outputs"] | None,
    gram: Gram,
    spec: LinearSpec,
    placement: Placement,
    rounding: Rounding,
) -> Linear:
    weight, bias = linear.weight * input_scales, linear.bias
    if output_scales is not None:
        weight, bias = weight / output_scales[:, None], None if bias is None else bias / output_scales
    codes = clip_and_round(weight, gram / jnp.outer(input_scales, input_scales), rounding)
    return place_linear(codes, spec, placement, bias)
