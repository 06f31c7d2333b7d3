"""The model, and its pass over a flat run of tokens. That runs inside `shard_map`, on one device's shards."""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import Mesh
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.errors import InputError
from jaxllm.model import fusion
from jaxllm.model.attention import KVSpec, LayerCache, WholeSequences
from jaxllm.model.block import Stream, scaled
from jaxllm.model.cache_guard import guarded, unguarded
from jaxllm.model.config import Config
from jaxllm.model.context import Context
from jaxllm.model.delta_net import StateSpec
from jaxllm.model.fsdp import gathered, is_scattered, scattered, together
from jaxllm.model.heads import Classifier, check_predicts_tokens
from jaxllm.model.layer_embedding import LayerEmbedding, look_up
from jaxllm.model.linear import Linear, Lora, project
from jaxllm.model.part import Part, parameter, static
from jaxllm.model.replay import Replay
from jaxllm.model.rope import Stretch
from jaxllm.model.sharding import Placement
from jaxllm.model.shared_attention import SharedSpec, cache_owners, shared_layers
from jaxllm.model.specs import partition_specs
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import PackedWeight

BEFORE_BLOCKS = -1  # The embedding's layer, for a hook.

CacheSpec = KVSpec | StateSpec | SharedSpec | None


class Model(Part):
    """A pytree of sharded weights. `head` is None when it is tied to the embedding."""

    embedding: Float[Array, "vocab hidden"] = parameter("vocab", None, table=True)
    position_embedding: Float[Array, "max_len hidden"] | None = parameter(None, None, table=True)
    layers: tuple[Any, ...]
    final_norm: Any
    head: Any  # A Linear over the vocabulary, a Classifier or a NoHead.
    config: Config = static()
    placement: Placement = static(None)  # A blueprint has none until it is placed.
    layer_embedding: LayerEmbedding | None = None

    def __post_init__(self) -> None:
        if isinstance(self.layers, list):  # To JAX, a list would make it a model of another structure.
            object.__setattr__(self, "layers", tuple(self.layers))

    @property
    def mesh(self) -> Mesh:
        return self.placement.mesh

    @property
    def dtype(self) -> np.dtype:
        return self.placement.dtype

    @property
    def kernels(self) -> Backend:
        return self.placement.kernels

    @property
    def cache_specs(self) -> tuple[CacheSpec, ...]:
        return tuple(layer.cache_spec for layer in self.layers)

    @property
    def kv_specs(self) -> list[KVSpec]:
        """Of the layers that attend."""
        return [spec for spec in self.cache_specs if isinstance(spec, KVSpec)]

    @property
    def is_recurrent(self) -> bool:
        """In any of its layers."""
        return any(isinstance(spec, StateSpec) for spec in self.cache_specs)

    @property
    def stretch(self) -> Stretch | None:
        """How RoPE depends on a sequence's length, in the layers where it does."""
        stretches = [spec.stretch for spec in self.kv_specs if spec.stretch]
        if len({(each.kind, each.trained_len) for each in stretches}) > 1:
            raise ValueError("layers whose RoPE depends on the length in different ways are not supported")
        return stretches[0] if stretches else None

    def __repr__(self) -> str:
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Lora | PackedWeight))
        notes = {node.name for node in nodes if isinstance(node, PackedWeight)}
        notes |= {"LoRA" for node in nodes if isinstance(node, Lora)}
        size = sum(getattr(array, "nbytes", 0) for array in jax.tree.leaves(self))
        return (
            f"Model({self.config.family}, {len(self.layers)} layers of {self.config.hidden_size}, "
            f"{', '.join([self.dtype.name, *sorted(notes, key=str.lower)])}, {size / 1e6:,.0f} MB, "
            f"kernels={self.kernels!r}, mesh={dict(self.mesh.shape)})"
        )


class Caches(Protocol):
    """Each layer's cache, which is read before the layer and written after it. A list will do."""

    def __getitem__(self, layer: int, /) -> Any: ...

    def __setitem__(self, layer: int, cache: Any, /) -> None: ...


class PassHook(Protocol):
    """A caller's hook during one pass; see hooks/."""

    def __call__(self, place: str, layer: int, x: Stream) -> Stream: ...

    def looks_inside(self, layer: int) -> bool: ...

    def run_block(
        self, layer: int, block: Any, x: Stream, cache: Any, context: Context, remat: bool
    ) -> tuple[Stream, Any]: ...


def embed(model: Model, tokens: Int32[Array, " tokens"], positions: Int32[Array, " tokens"]) -> Stream:
    """The residual stream before the first block. An id outside the vocabulary gives NaN."""
    x = look_up(model.embedding, tokens, model.placement)
    x = jnp.where(((tokens >= 0) & (tokens < model.config.vocab_size))[:, None], x, jnp.nan)
    x = x.astype(model.placement.stream_dtype)
    if model.position_embedding is not None:
        x += model.position_embedding.at[positions].get(mode="clip").astype(x.dtype)
    return x * model.config.embedding_scale


def without_caches(model: Model, whole: WholeSequences) -> list[WholeSequences | None]:
    """What each layer is given where the step has all of each sequence."""
    specs = model.cache_specs
    shared = shared_layers(specs)
    return [whole.replace(shared=layer in shared) if spec else None for layer, spec in enumerate(specs)]


def transform(
    model: Model,
    tokens: Int32[Array, " tokens"],
    x: Stream,
    caches: Caches,
    context: Context,
    hook: PassHook | None = None,
    remat: bool = False,
    replay: Replay | None = None,
) -> Stream:
    """The residual stream after the last block. With `remat`, a gradient computes each block again."""
    layers, carry = list(model.layers), None
    fused = [fusion.takes(layer, model.placement) and not is_scattered(layer) for layer in layers] + [False]
    inputs = gathered(model.layer_embedding)(tokens, x, context) if model.layer_embedding else None
    x = hook("embedding", BEFORE_BLOCKS, x) if hook else x
    for index, (layer, owner) in enumerate(zip(layers, cache_owners(model.cache_specs), strict=True)):
        if is_scattered(upcoming := layers[index + 1 : index + 2]):  # It is gathered while this one runs.
            x, layers[index + 1] = together((x, *upcoming))
        own = replay.for_block(layer, context) if replay else context
        own = own if inputs is None else own.replace(layer_input=inputs[:, index])
        if hook and hook.looks_inside(index):
            x, caches[owner] = hook.run_block(index, layer, x, caches[owner], own, remat)
        elif fused[index]:
            # The last of a run looks ahead to itself, so that all are traced alike. That wastes a matmul.
            following = layers[index + fused[index + 1]]
            carry = carry or fusion.Carry.into(layer, x, model.placement)
            before = carry, layer, following, caches[owner]
            carry, caches[owner] = call_compiled(fusion.fused_block, remat, before, own, hook is None)
            x = carry.stream.x
        else:
            x, caches[owner] = call_compiled(plain_block, remat, (layer, x, caches[owner]), own)
        if hook or not fused[index + 1]:
            x, carry = hook("block", index, x) if hook else x, None
    return x


def plain_block(block: Any, x: Stream, cache: LayerCache, context: Context) -> tuple[Stream, LayerCache]:
    block = gathered(block)
    y, returned = block(x, given := guarded(block, cache), context)
    if y.shape != x.shape:
        raise ValueError(
            f"{type(block).__name__} was given a stream of shape {x.shape}, but returned {y.shape}"
        )
    return y.astype(x.dtype), unguarded(block, given, returned)


def call_compiled(function: Callable, remat: bool, before: tuple, context: Context, *static: Any) -> Any:
    """`function(*before, context, *static)`, compiled.

    A callback cannot take an array out of a `jit`, so routes leave it as results and are reported outside.
    """
    places = range(len(before) + 1, len(before) + 1 + len(static))
    if context.report_routes is None:
        return _compiled(function, remat, *places)(*before, context, *static)
    run = _compiled(_returning_routes(function, len(before)), remat, *places)
    result, reported = run(*before, context.replace(report_routes=None), *static)
    for routes in reported:
        context.report_routes(routes)
    return result


@functools.cache
def _returning_routes(function: Callable, place: int) -> Callable:
    """`function`, whose argument at `place` is a Context, also returning what was reported to that."""

    def with_routes(*arguments: Any) -> tuple[Any, list[Array]]:
        reported: list[Array] = []
        context = arguments[place].replace(report_routes=reported.append)
        return function(*arguments[:place], context, *arguments[place + 1 :]), reported

    return with_routes


@functools.cache
def _compiled(function: Callable, remat: bool, *static: int) -> Callable:
    """Jitted so that equal layers are traced, and their kernels lowered, only once."""
    return jax.jit(
        jax.checkpoint(function, static_argnums=static) if remat else function, static_argnums=static
    )


def unembed(model: Model, x: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
    """The logits of the stream after the last block."""
    return head_logits(model, final_states(model, x))


def final_states(model: Model, x: Float[Array, "rows hidden"]) -> Float32[Array, "rows hidden"]:
    return model.final_norm(x.astype(jnp.float32))


def head_outputs(model: Model, states: Float[Array, "rows hidden"]) -> Float32[Array, "rows outputs"]:
    return model.head(states) if isinstance(model.head, Classifier) else head_logits(model, states)


def head_logits(model: Model, states: Float[Array, "rows hidden"]) -> Float32[Array, "rows vocab"]:
    check_predicts_tokens(model.head)
    x = scaled(states, model.config.logit_scale)
    head = Linear(model.embedding) if model.head is None else model.head
    nowhere = jnp.zeros(len(x), jnp.int32)
    (logits,) = project(
        x, [head], Context(nowhere, nowhere, model.placement, wide=True), out_dtype=jnp.float32
    )
    if logits.shape[1] < model.config.vocab_size:
        logits = model.placement.all_gather(logits, "vocab")
    cap = model.config.logit_cap
    return logits if cap is None else cap * jnp.tanh(logits / cap)


def on_shards(
    function: Callable, model: Model, in_specs: tuple, out_specs: Any, gather: bool = True
) -> Callable:
    """`function(model, *arguments)`, run by each device on its shard of each.

    Without `gather`, weights that are split along `fsdp` come as they are, for it to gather part by part.
    """
    check_whole(model)
    placement = model.placement
    if gather or placement.fsdp == 1:
        specs = partition_specs(model, placement)
    else:
        model, specs = scattered(model, placement)
    return functools.partial(placement.on_devices(function, (specs, *in_specs), out_specs), model)


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"this needs a Model, such as load() gives or llm.model, not {type(model).__name__}")


def check_takes_embeds(model: Model, embeds: Any) -> None:
    if embeds is not None and model.layer_embedding:
        raise InputError.of_option("embeds", "cannot stand for tokens in a model with per-layer embeddings")


def check_whole(model: Model) -> None:
    """That it has all its weights, and that changes to it have left it in order."""
    check_model(model)
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Linear))
    if model.embedding is None or any(isinstance(part, Linear) and part.weight is None for part in parts):
        raise ValueError("this is only one side of split(model); give combine(trainable, frozen)")
    for index, layer in enumerate(model.layers):
        if not isinstance(layer, Part):
            raise ValueError(f"layer {index} must be a jaxllm.model.Part, not {type(layer).__name__}")
    rows = [model.embedding.shape[0]]
    if by_layer := model.layer_embedding:
        rows.append(by_layer.table.shape[0])
        if model.layers and by_layer.layers != len(model.layers):
            raise ValueError(
                f"layer_embedding is for {by_layer.layers} layers, but there are {len(model.layers)}; "
                "cut its table's columns and its projection's rows alike"
            )
    rows += [model.head.spec(model.placement).shape[0]] if isinstance(model.head, Linear) else []
    if set(rows) != {model.config.vocab_size}:
        raise ValueError(
            f"the embedding or the head has {max(rows, key=model.config.vocab_size.__ne__)} rows, but the "
            f"vocabulary has {model.config.vocab_size} ids; change it with resize_vocabulary(model, size)"
        )
