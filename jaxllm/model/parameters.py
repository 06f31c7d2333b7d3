"""The parameter tree, and the one description of it that init, loading and sharding all follow."""

import dataclasses
from typing import Any

import jax
import numpy as np
from flax import serialization, struct
from jax.sharding import Mesh
from jaxtyping import Array, Float, Float32, Int32

from jaxllm.model.config import Config, LayerConfig
from jaxllm.model.placement import Axis, Placement
from pallas_kernels.backend import Backend
from pallas_kernels.matmul import PackedWeight, Weight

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
    scale: float = struct.field(pytree_node=False)


class Linear(struct.PyTreeNode):
    """`x[:, order] @ weight.T + lora(x) + bias`. `group_size` is a quantised weight's, before sharding."""

    weight: Weight
    bias: Float32[Array, " outputs"] | None = None
    order: Int32[Array, " inputs"] | None = None
    group_size: int | None = struct.field(pytree_node=False, default=None)
    lora: Lora | None = None


class Norm(struct.PyTreeNode):
    """RMSNorm; with a bias, LayerNorm."""

    scale: Float32[Array, " size"]
    bias: Float32[Array, " size"] | None = None


class Layer(struct.PyTreeNode):
    attention_norm: Norm
    q: Linear
    k: Linear
    v: Linear
    q_norm: Norm | None
    k_norm: Norm | None
    o: Linear
    mlp_norm: Norm
    gate: Linear | None
    up: Linear
    down: Linear
    attention_out_norm: Norm | None
    mlp_out_norm: Norm | None


class Model(struct.PyTreeNode):
    """A pytree of sharded weights. `head` is None when it is tied to the embedding."""

    embedding: Float[Array, "vocab hidden"]
    position_embedding: Float[Array, "max_len hidden"] | None
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Linear | None
    config: Config = struct.field(pytree_node=False)
    placement: Placement = struct.field(pytree_node=False)

    @property
    def mesh(self) -> Mesh:
        return self.placement.mesh

    @property
    def dtype(self) -> np.dtype:
        return self.placement.dtype

    @property
    def kernels(self) -> Backend:
        return self.placement.kernels

    def __repr__(self) -> str:
        nodes = jax.tree.leaves(self, is_leaf=lambda node: isinstance(node, Lora | PackedWeight))
        notes = {f"int{node.bits}" for node in nodes if isinstance(node, PackedWeight)}
        notes |= {"LoRA" for node in nodes if isinstance(node, Lora)}
        size = sum(getattr(array, "nbytes", 0) for array in jax.tree.leaves(self))
        return (
            f"Model({self.config.family}, {len(self.layers)} layers of {self.config.hidden_size}, "
            f"{', '.join([self.dtype.name, *sorted(notes, key=str.lower)])}, {size / 1e6:,.0f} MB, "
            f"kernels={self.kernels!r}, mesh={dict(self.mesh.shape)})"
        )


def check_model(model: Any) -> None:
    if not isinstance(model, Model):
        raise ValueError(f"this needs a Model, such as load() gives or llm.model, not {type(model).__name__}")


def check_whole(model: Model) -> None:
    check_model(model)
    parts = jax.tree.leaves(model, is_leaf=lambda node: isinstance(node, Linear))
    if model.embedding is None or any(isinstance(part, Linear) and part.weight is None for part in parts):
        raise ValueError("this is only one side of split(model); give combine(trainable, frozen)")


@dataclasses.dataclass(frozen=True)
class TableSpec:
    shape: tuple[int, int]
    axes: tuple[Axis | None, Axis | None]


@dataclasses.dataclass(frozen=True)
class LinearSpec:
    shape: tuple[int, int]  # Outputs, inputs.
    axes: tuple[Axis | None, Axis | None]
    bias: bool = False

    def lora_specs(self, placement: Placement, scale: float) -> Lora:
        """The rank is never split, so an adapter needs no all-reduce but its projection's own."""
        specs: Any = placement.spec(None, self.axes[1]), placement.spec(self.axes[0], None)
        return Lora(specs[0], specs[1], scale)


@dataclasses.dataclass(frozen=True)
class NormSpec:
    size: int
    bias: bool = False


Spec = TableSpec | LinearSpec | NormSpec


def describe(config: Config, placement: Placement) -> Model:
    """A Model with a Spec in the place of each table, Linear and Norm."""
    shape = (config.vocab_size, config.hidden_size)
    norm = NormSpec(config.hidden_size, config.layer_norm)
    positions = TableSpec((config.max_len, config.hidden_size), (None, None))
    parts: dict[str, Any] = {
        "embedding": TableSpec(shape, ("vocab", None)),
        "position_embedding": positions if config.learned_positions else None,
        "layers": tuple(_describe_layer(layer, config.hidden_size, norm) for layer in config.layers),
        "final_norm": norm,
        "head": None if config.tied_head else LinearSpec(shape, ("vocab", None)),
    }
    return Model(**parts, config=config, placement=placement)


def _describe_layer(layer: LayerConfig, hidden: int, norm: NormSpec) -> Layer:
    queries, keys = layer.heads * layer.head_dim, layer.kv_heads * layer.head_dim
    head_norm = NormSpec(layer.head_dim) if layer.qk_norm else None
    key_or_value = LinearSpec((keys, hidden), ("kv_heads", None), layer.qkv_bias)
    gate_or_up = LinearSpec((layer.mlp_size, hidden), ("mlp", None), layer.mlp_bias)
    parts: dict[str, Any] = {
        "attention_norm": norm,
        "q": LinearSpec((queries, hidden), ("heads", None), layer.qkv_bias),
        "k": key_or_value,
        "v": key_or_value,
        "q_norm": head_norm,
        "k_norm": head_norm,
        "o": LinearSpec((hidden, queries), (None, "heads"), layer.o_bias),
        "mlp_norm": norm,
        "gate": gate_or_up if layer.gated else None,
        "up": gate_or_up,
        "down": LinearSpec((hidden, layer.mlp_size), (None, "mlp"), layer.mlp_bias),
        "attention_out_norm": norm if layer.out_norms else None,
        "mlp_out_norm": norm if layer.out_norms else None,
    }
    return Layer(**parts)


def partition_specs(model: Model) -> Model:
    """The PartitionSpec of each of the model's arrays."""
    spec_of = model.placement.spec

    def partition(spec: Spec, part: Any) -> Any:
        if isinstance(spec, LinearSpec):
            outputs, inputs = spec.axes
            return part.replace(
                weight=jax.tree.map(lambda _: spec_of(outputs, inputs), part.weight),
                bias=jax.tree.map(lambda _: spec_of(outputs), part.bias),
                order=jax.tree.map(lambda _: spec_of(inputs), part.order),
                lora=part.lora and spec.lora_specs(model.placement, part.lora.scale),
            )
        return jax.tree.map(lambda _: spec_of(*spec.axes) if isinstance(spec, TableSpec) else spec_of(), part)

    return jax.tree.map(partition, describe(model.config, model.placement), model)
