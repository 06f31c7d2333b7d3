"""The one transformer, over a flat run of tokens. It runs inside `shard_map`."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.config import Config, LayerConfig
from jaxllm.model.fusion import Ahead, after_attention
from jaxllm.model.hooks import AfterBlock
from jaxllm.model.layers import (
    Entrance,
    attention_entrance,
    before,
    embed,
    mlp_entrance,
    normalize,
    normalized,
    project,
    project_and_reduce,
    project_into,
    residual_dtype,
)
from jaxllm.model.parameters import Layer, Linear, Model, Norm, check_whole, partition_specs
from jaxllm.model.placement import Axis, Placement
from pallas_kernels.attention import Preparation, Scoring
from pallas_kernels.matmul import Normed

ACTIVATIONS: dict[str, Callable[[Array], Array]] = {"silu": jax.nn.silu, "gelu_tanh": jax.nn.gelu}


class Context(Protocol):
    """A pytree that says where the tokens stand and what they attend to."""

    @property
    def positions(self) -> Int32[Array, " tokens"]: ...

    @property
    def rope_lengths(self) -> Int32[Array, " tokens"]:
        """The length of each token's prompt, for RoPE that depends on it."""
        ...

    def attend(
        self, q: Array, k: Array, v: Array, preparation: Preparation, state: Any, scoring: Scoring
    ) -> tuple[Array, Any]:
        """Attention's output, and the layer's new state."""
        ...


def on_shards(function: Callable, model: Model, in_specs: tuple, out_specs: Any) -> Callable:
    """`function(model, *arguments)`, run by each device on its shard of each."""
    check_whole(model)
    specs: tuple[Model | PartitionSpec, ...] = (partition_specs(model), *in_specs)
    return functools.partial(model.placement.on_devices(function, specs, out_specs), model)


def transform(
    model: Model,
    x: Float[Array, "tokens hidden"],
    context: Context,
    states: Sequence[Any],
    after_block: AfterBlock | None = None,
    remat: bool = False,
) -> tuple[Float[Array, "tokens hidden"], tuple[Any, ...]]:
    """The residual stream after the last block, and each layer's new state."""
    layers, config, placement = model.layers, model.config, model.placement
    stream = before(x, layers[0].attention_norm, config.norm_eps, placement)
    block, ahead, new_states = _rematerialized_block if remat else _block, Ahead(), []
    fuses = after_block is None and config.branch_scale == 1
    for index, (layer, spec, state) in enumerate(zip(layers, config.layers, states, strict=True)):
        # The first layer follows the last, so that all are traced alike. A chain wastes one matmul on it.
        following = attention_entrance(layers[(index + 1) % len(layers)])
        stream, ahead, state = block(
            stream, ahead, layer, following, state, context, spec, config, placement, fuses
        )
        if after_block:
            stream = before(after_block(index, stream.x), following.norm, config.norm_eps, placement)
        new_states.append(state)
    return stream.x, tuple(new_states)


def enter(
    model: Model, tokens: Int32[Array, " tokens"], positions: Int32[Array, " tokens"]
) -> Float[Array, "tokens hidden"]:
    """The residual stream before the first block."""
    x = embed(model.embedding, tokens, model.placement).astype(residual_dtype(model.placement))
    if model.position_embedding is not None:
        x += model.position_embedding.at[positions].get(mode="clip")
    return x * model.config.embedding_scale


def unembed(model: Model, x: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
    x = normalize(x, model.final_norm, model.config.norm_eps) * model.config.logit_scale
    head = Linear(model.embedding) if model.head is None else model.head
    (logits,) = project(x, [head], model.placement, out_dtype=jnp.float32)
    if "vocab" in model.placement.split_axes:
        logits = lax.all_gather(logits, model.placement.model_axis, axis=1, tiled=True)
    cap = model.config.logit_cap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def local_kv_heads(spec: LayerConfig, placement: Placement) -> int:
    """Devices that outnumber the KV heads keep one each."""
    return max(spec.kv_heads // placement.shards("heads"), 1)


def _whole_heads(q: Float[Array, "tokens _"], spec: LayerConfig, placement: Placement) -> Array:
    """Where shards cut through query heads, the devices that share a KV head each attend with all of its."""
    if spec.heads % (shards := placement.shards("heads")) == 0:
        return q
    groups = lax.all_gather(q, placement.model_axis, axis=1, tiled=True).reshape(len(q), spec.kv_heads, -1)
    return groups[:, lax.axis_index(placement.model_axis) * spec.kv_heads // shards]


def _own_columns(attended: Float[Array, "tokens _ dim"], spec: LayerConfig, placement: Placement) -> Array:
    """The part of attention's output that this device's shard of the projection takes."""
    if spec.heads % (shards := placement.shards("heads")) == 0:
        return attended.reshape(len(attended), -1)
    sharers = shards // spec.kv_heads
    return attended.reshape(len(attended), sharers, -1)[:, lax.axis_index(placement.model_axis) % sharers]


# Jitted so that equal layers are traced, and their kernels lowered, only once.
@functools.partial(jax.jit, static_argnums=(6, 7, 8, 9))
def _block(
    stream: Normed,
    ahead: Ahead,
    layer: Layer,
    following: Entrance,
    state: Any,
    context: Context,
    spec: LayerConfig,
    config: Config,
    placement: Placement,
    fuses: bool,
) -> tuple[Normed, Ahead, Any]:
    attended, state = attend(stream, ahead, layer, state, context, spec, config, placement)
    gate = ACTIVATIONS[spec.activation]
    if fuses and (fused := after_attention(stream, ahead, attended, layer, gate, following, placement)):
        return *fused, state
    stream = add_attention(stream, attended, layer, config, placement)
    return add_mlp(stream, layer, following, spec, config, placement), Ahead(), state


_rematerialized_block = jax.jit(
    jax.checkpoint(_block, static_argnums=(6, 7, 8, 9)), static_argnums=(6, 7, 8, 9)
)


def attend(
    stream: Normed,
    ahead: Ahead,
    layer: Layer,
    state: Any,
    context: Context,
    spec: LayerConfig,
    config: Config,
    placement: Placement,
) -> tuple[Float[Array, "tokens inputs"], Any]:
    """The input of the projection that follows attention, and the layer's new state."""
    q, k, v = _queries_keys_values(stream, ahead, layer, spec, placement)
    attended, state = context.attend(q, k, v, _preparation(layer, context, spec, config), state, spec.scoring)
    return _own_columns(attended, spec, placement), state


def add_attention(
    stream: Normed,
    attended: Float[Array, "tokens inputs"],
    layer: Layer,
    config: Config,
    placement: Placement,
) -> Normed:
    branch = attended, layer.o, layer.attention_out_norm
    return _add_branch(stream, *branch, "heads", mlp_entrance(layer), config, placement)


def add_mlp(
    stream: Normed, layer: Layer, following: Entrance, spec: LayerConfig, config: Config, placement: Placement
) -> Normed:
    branch = mlp_activations(stream, layer, spec, placement), layer.down, layer.mlp_out_norm
    return _add_branch(stream, *branch, "mlp", following, config, placement)


def mlp_activations(
    stream: Normed, layer: Layer, spec: LayerConfig, placement: Placement
) -> Float[Array, "tokens mlp"]:
    activation, (norm, linears, then) = ACTIVATIONS[spec.activation], mlp_entrance(layer)
    run = functools.partial(project, normalized(stream, norm), linears, placement, upcoming=[then])
    return activation(run(out_dtype=jnp.float32)[0]) if layer.gate is None else run(gate=activation)[0]


def _add_branch(
    stream: Normed,
    x: Float[Array, "tokens inputs"],
    linear: Linear,
    norm: Norm | None,
    axis: Axis,
    following: Entrance,
    config: Config,
    placement: Placement,
) -> Normed:
    if norm is None and config.branch_scale == 1:
        return project_into(stream, x, linear, axis, placement, following)
    y = project_and_reduce(x, linear, axis, placement, upcoming=following.linears)
    y = y.astype(jnp.float32) if norm is None else normalize(y, norm, config.norm_eps)
    total = stream.x + (y * config.branch_scale).astype(stream.x.dtype)
    return before(total, following.norm, config.norm_eps, placement)


def _queries_keys_values(
    stream: Normed, ahead: Ahead, layer: Layer, spec: LayerConfig, placement: Placement
) -> tuple[Float[Array, "tokens _ dim"], ...]:
    norm, linears, then = attention_entrance(layer)
    q, k, v = ahead.queries_keys_values or project(
        normalized(stream, norm), linears, placement, upcoming=[then]
    )
    q, k, v = (y.reshape(len(y), -1, spec.head_dim) for y in (_whole_heads(q, spec, placement), k, v))
    if k.shape[1] > local_kv_heads(spec, placement):
        head = lax.axis_index(placement.model_axis) * spec.kv_heads // placement.shards("heads")
        k, v = (lax.dynamic_slice_in_dim(y, head, 1, axis=1) for y in (k, v))
    return q, k, v


def _preparation(layer: Layer, context: Context, spec: LayerConfig, config: Config) -> Preparation:
    base = spec.log_n_base
    return Preparation(
        norms=(layer.q_norm.scale, layer.k_norm.scale) if layer.q_norm and layer.k_norm else None,
        turns=spec.rope.cos_sin(context.positions, context.rope_lengths) if spec.rope else None,
        query_factors=jnp.maximum(jnp.log1p(context.positions) / math.log(base), 1) if base else None,
        eps=config.norm_eps,
    )
