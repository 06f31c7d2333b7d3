"""Gated DeltaNet, a mixer whose cache does not grow: a state of fixed size for each sequence."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from flax import struct
from jaxtyping import Array, Float, Float32

from jaxllm.model.context import Context
from jaxllm.model.linear import Linear, project
from jaxllm.model.part import Part, parameter, register, static
from jaxllm.model.sharding import Axis, Placement
from pallas_kernels.delta_rule import DeltaWeights, Runs, Sizes, States, ragged_delta_rule
from pallas_kernels.rms import rms_norm

Inputs = Float[Array, "tokens columns"]
Outputs = Float[Array, "tokens value_heads value_dim"]

register("jaxllm.DeltaSizes")(Sizes)


@dataclasses.dataclass(frozen=True)
class StateSpec:
    """The cache that a recurrent layer needs."""

    sizes: Sizes

    def local_sizes(self, placement: Placement) -> Sizes:
        sizes, shards = self.sizes, placement.shards("heads")
        return dataclasses.replace(
            sizes, key_heads=sizes.key_heads // shards, value_heads=sizes.value_heads // shards
        )


class RecurrentState(struct.PyTreeNode):
    """A recurrent layer's cache during a step: a pool of states, and where the step's sequences are in it."""

    pages: States
    runs: Runs

    def recur(self, inputs: Inputs, weights: DeltaWeights) -> tuple[Outputs, "RecurrentState"]:
        out, states = ragged_delta_rule(inputs, weights, self.pages, self.runs)
        return out, self.replace(pages=states)


@register("jaxllm.GatedDeltaNet")
class GatedDeltaNet(Part):
    """The rule is in pallas_kernels/delta_rule. Each head's output is normed, and gated by silu(z)."""

    query: Linear
    key: Linear
    value: Linear
    z: Linear
    decay: Linear  # A logit for each value head,
    beta: Linear  # and another for how much it writes.
    out: Linear
    query_taps: Float32[Array, "channels 1 taps"] = parameter("heads", None, None)
    key_taps: Float32[Array, "channels 1 taps"] = parameter("heads", None, None)
    value_taps: Float32[Array, "channels 1 taps"] = parameter("heads", None, None)
    log_rate: Float32[Array, " value_heads"] = parameter("heads")
    decay_bias: Float32[Array, " value_heads"] = parameter("heads")
    norm: Float32[Array, " value_dim"] = parameter(initial="ones")
    sizes: Sizes = static()
    eps: float = static(1e-6)

    def __call__(
        self, x: Float[Array, "tokens hidden"], cache: Any, context: Context
    ) -> tuple[Float[Array, "tokens hidden"], Any]:
        q, k, v, z = project(x, [self.query, self.key, self.value, self.z], context)
        inputs = jnp.concatenate([q, k, v, *project(x, [self.decay, self.beta], context)], axis=1)
        taps = jnp.concatenate([self.query_taps, self.key_taps, self.value_taps])[:, 0]
        sizes = self.cache_spec.local_sizes(context.placement)
        y, cache = cache.recur(inputs, DeltaWeights(taps, self.log_rate, self.decay_bias, sizes))
        y = rms_norm(y, self.norm, self.eps).reshape(z.shape) * jax.nn.silu(z.astype(jnp.float32))
        return self.out(y, context), cache

    @property
    def cache_spec(self) -> StateSpec:
        return StateSpec(self.sizes)

    def whole_axes(self, shards: int) -> set[Axis]:
        return {"heads"} if self.sizes.key_heads % shards else set()
