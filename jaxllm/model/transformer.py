"""The one transformer, over a flat run of tokens. It runs inside `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.config import Config, LayerConfig
from jaxllm.model.layers import embed, normalize, project, project_and_reduce, residual_dtype
from jaxllm.model.parameters import Layer, Linear, Model, partition_specs
from jaxllm.model.placement import MODEL, Placement
from jaxllm.model.rope import rotate
from pallas_kernels.attention import Scoring


class Context(Protocol):
    """A pytree that says where the tokens stand and what they attend to."""

    @property
    def positions(self) -> Int32[Array, " tokens"]: ...

    def attend(self, q: Array, k: Array, v: Array, state: Any, scoring: Scoring) -> tuple[Array, Any]:
        """Attention's output, and the layer's new state."""
        ...


def on_shards(function: Callable, model: Model, in_specs: tuple, out_specs: Any) -> Callable:
    """`function(model, *arguments)`, run by each device on its shard of each."""
    specs: tuple[Model | PartitionSpec, ...] = (partition_specs(model), *in_specs)
    sharded = jax.shard_map(function, mesh=model.mesh, in_specs=specs, out_specs=out_specs, check_vma=False)
    return functools.partial(sharded, model)


def transform(
    model: Model, tokens: Int32[Array, " tokens"], context: Context, states: Sequence[Any]
) -> tuple[Float[Array, "tokens hidden"], tuple[Any, ...]]:
    """The residual stream after the last block, and each layer's new state."""
    x = embed(model.embedding, tokens, model.placement).astype(residual_dtype(model.placement))
    new_states = []
    for layer, spec, state in zip(model.layers, model.config.layers, states, strict=True):
        x, state = _block(x, layer, state, context, spec, model.config, model.placement)
        new_states.append(state)
    return x, tuple(new_states)


def unembed(model: Model, x: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
    x = normalize(x, model.final_norm, model.config.norm_eps)
    head = Linear(model.embedding) if model.head is None else model.head
    (logits,) = project(x, [head], model.placement, out_dtype=jnp.float32)
    if "vocab" in model.placement.split_axes:
        logits = lax.all_gather(logits, MODEL, axis=1, tiled=True)
    return logits


def local_kv_heads(spec: LayerConfig, placement: Placement) -> int:
    """Devices that outnumber the KV heads keep one each."""
    return max(spec.kv_heads // placement.shards("heads"), 1)


# Jitted so that equal layers are traced, and their kernels lowered, only once.
@functools.partial(jax.jit, static_argnums=(4, 5, 6))
def _block(
    x: Float[Array, "tokens hidden"],
    layer: Layer,
    state: Any,
    context: Context,
    spec: LayerConfig,
    config: Config,
    placement: Placement,
) -> tuple[Float[Array, "tokens hidden"], Any]:
    normed = normalize(x, layer.attention_norm, config.norm_eps)
    q, k, v = _queries_keys_values(normed, layer, context, spec, config, placement)
    attended, state = context.attend(q, k, v, state, spec.scoring)
    x += project_and_reduce(attended.reshape(x.shape[0], -1), layer.o, "heads", placement)

    normed = normalize(x, layer.mlp_norm, config.norm_eps)
    (gated,) = project(normed, [layer.gate, layer.up], placement, gate=jax.nn.silu)
    return x + project_and_reduce(gated, layer.down, "mlp", placement), state


def _queries_keys_values(
    x: Float[Array, "tokens hidden"],
    layer: Layer,
    context: Context,
    spec: LayerConfig,
    config: Config,
    placement: Placement,
) -> tuple[Float[Array, "tokens _ dim"], ...]:
    products = project(x, [layer.q, layer.k, layer.v], placement)
    q, k, v = (y.reshape(x.shape[0], -1, spec.head_dim) for y in products)
    if k.shape[1] > local_kv_heads(spec, placement):
        head = lax.axis_index(MODEL) * spec.kv_heads // placement.shards("heads")
        k, v = (lax.dynamic_slice_in_dim(y, head, 1, axis=1) for y in (k, v))
    if layer.q_norm is not None and layer.k_norm is not None:
        q, k = normalize(q, layer.q_norm, config.norm_eps), normalize(k, layer.k_norm, config.norm_eps)
    q, k = (rotate(y, context.positions, spec.rope).astype(v.dtype) for y in (q, k))
    return q, k, v
