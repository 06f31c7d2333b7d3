"""Running calibration text through a model a layer at a time, and quantising each layer by AWQ."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.assembly import place_linear
from jaxllm.model.attention import WholeSequences
from jaxllm.model.block import Stream
from jaxllm.model.context import Context
from jaxllm.model.linear import Linear, LinearSpec
from jaxllm.model.part import Fold
from jaxllm.model.sharding import Placement
from jaxllm.model.shared_attention import cache_owners
from jaxllm.model.specs import ArraySpec, Spec, map_weights, partition_specs, weights
from jaxllm.model.transformer import Model, embed, on_shards, plain_block, without_caches
from jaxllm.progress import progress
from jaxllm.quantization.awq import Gram, clip_and_round, search_scales
from jaxllm.quantization.folding import folds_of, takes_scales
from jaxllm.quantization.rounding import Rounding

Moments = tuple[Gram, Float32[Array, " inputs"]]  # The sums of the inputs' products and of their magnitudes.
Readers = tuple[str, ...]  # The paths of projections that read one input.


def calibrate(model: Model, rows: Int32[np.ndarray, "rows length"], rounding: Rounding, head: bool) -> Model:
    """Experts, and any projection that the text does not reach, are left as they are."""
    placement, streams, layers = model.placement, [_embed(model, row) for row in rows], []
    caches = [without_caches(model, WholeSequences(len(row), placement.kernels)) for row in rows]
    owners = cache_owners(model.cache_specs)
    for index, layer in enumerate(progress(model.layers, "Calibrating")):
        moments: dict[Readers, Moments] = {}
        for row, (x, own) in enumerate(zip(streams, caches, strict=True)):
            given = _layer_inputs(model, rows[row])[:, index] if model.layer_embedding else None
            streams[row], own[owners[index]], inputs = _observe(
                layer, x, own[owners[index]], given, placement
            )
            moments = {readers: _accumulate(moments.get(readers), each) for readers, each in inputs.items()}
        if not all(jnp.isfinite(magnitudes).all() for _, magnitudes in moments.values()):
            raise ValueError(f"the activations of layer {index} are not finite in {placement.dtype}")
        layers.append(_quantize(layer, moments, folds_of(layer), placement, rounding))
    ends = {"final_norm": model.final_norm, "head": model.head}
    if head:
        normed = (model.final_norm(x.astype(jnp.float32)) for x in streams)
        moments = {("head",): functools.reduce(_accumulate, normed, None)}  # type: ignore[dict-item]
        folds = (
            [Fold("final_norm", ("head",))]
            if takes_scales(model.final_norm) and isinstance(model.head, Linear)
            else []
        )
        ends = _quantize(ends, moments, folds, placement, rounding)
    return model.replace(layers=tuple(layers), **ends)


@jax.jit
def _embed(model: Model, tokens: Int32[Array, " length"]) -> Stream:
    replicated = PartitionSpec()
    return on_shards(embed, model, (replicated, replicated), replicated)(tokens, jnp.arange(len(tokens)))


@jax.jit
def _layer_inputs(model: Model, tokens: Int32[Array, " length"]) -> Float[Array, "length layers size"]:
    def run(model: Model, tokens: Array) -> Array:
        assert model.layer_embedding
        context = _context(len(tokens), model.placement)
        return model.layer_embedding(tokens, embed(model, tokens, context.positions), context)

    return on_shards(run, model, (PartitionSpec(),), PartitionSpec())(tokens)


def _context(length: int, placement: Placement, **fields: Any) -> Context:
    return Context(jnp.arange(length), jnp.full(length, length), placement, **fields)


@functools.partial(jax.jit, static_argnums=4)
def _observe(
    layer: Any, x: Stream, cache: Any, layer_input: Float[Array, "tokens size"] | None, placement: Placement
) -> tuple[Stream, Any, dict[Readers, Float[Array, "tokens inputs"]]]:
    """The float layer's output, its cache, and the inputs of its projections."""

    def run(layer: Any, x: Array, cache: Any, layer_input: Any) -> tuple[Array, Any, dict[Readers, Array]]:
        paths = {id(weight): path for path, weight in weights(layer).items()}
        seen: dict[Readers, list[Array]] = {}

        def observe(linears: Sequence[Linear], inputs: Array) -> None:
            if readers := tuple(paths[id(each)] for each in linears if id(each) in paths and not each.exact):
                seen.setdefault(readers, []).append(placement.all_gather(inputs, linears[0].axes[1]))

        context = _context(len(x), placement, observe=observe, layer_input=layer_input)
        y, cache = plain_block(layer, x, cache, context)
        return y, cache, {readers: jnp.concatenate(inputs) for readers, inputs in seen.items()}

    whole, heads = PartitionSpec(), placement.spec(None, "heads")
    specs = partition_specs(layer, placement), whole, heads, whole
    return placement.on_devices(run, specs, (whole, heads, whole))(layer, x, cache, layer_input)


@functools.partial(jax.jit, donate_argnums=0)
def _accumulate(total: Moments | None, x: Float[Array, "tokens inputs"]) -> Moments:
    x = x.astype(jnp.float32)
    moments = x.T @ x, jnp.abs(x).sum(0)
    return moments if total is None else jax.tree.map(jnp.add, total, moments)


def _quantize(
    part: Any,
    moments: dict[Readers, Moments],
    folds: Iterable[Fold],
    placement: Placement,
    rounding: Rounding,
) -> Any:
    own, moments_of = weights(part), {path: each for readers, each in moments.items() for path in readers}
    input_scales: dict[str, Array] = {}
    output_scales: dict[str | None, Array] = {}
    for source, readers, head_dim in folds:
        gram, magnitudes = moments_of[readers[0]]
        # The inputs that one output of the source feeds, such as a value head's query heads, share its scale.
        shape = (own[str(source)].weight.shape[0] // head_dim, -1, head_dim) if head_dim else (1, 1, -1)
        shared = magnitudes.reshape(shape)
        magnitudes = jnp.broadcast_to(shared.mean(1, keepdims=True), shared.shape).ravel()
        scales = search_scales([own[path].weight for path in readers], gram, magnitudes, rounding)
        input_scales |= dict.fromkeys(readers, scales)
        output_scales[source] = scales.reshape(shape)[:, 0].ravel()

    def finish(path: str, spec: Spec, weight: Any) -> Any:
        if isinstance(spec, ArraySpec):
            divisor = output_scales.get(path.rpartition(".")[0])  # A norm's scale, or its bias.
            return weight if divisor is None else jax.device_put(weight / divisor, placement.sharding())
        if path not in moments_of:
            return weight
        gram, magnitudes = moments_of[path]
        scales = input_scales.get(path, jnp.ones_like(magnitudes)), output_scales.get(path)
        return _scale_and_round(weight, *scales, gram, spec, placement, rounding)

    return map_weights(finish, part, placement)


@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _scale_and_round(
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
