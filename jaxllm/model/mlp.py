"""The feed-forward part of a block."""

from collections.abc import Sequence

import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxllm.model.activations import silu
from jaxllm.model.context import Context
from jaxllm.model.linear import Linear, disagreeing_axes, project
from jaxllm.model.part import Fold, Part, register, static
from jaxllm.model.sharding import Axis
from pallas_kernels.matmul import Activation, Normed


@register("jaxllm.MLP")
class MLP(Part):
    """`down(activation(gate(x)) * up(x))`, or with no gate `down(activation(up(x)))`.

    To change it, subclass it: fusion/ has a schedule of its own for this exact type.
    """

    gate: Linear | None
    up: Linear
    down: Linear
    activation: Activation = static(silu)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        return self.down(self.activations(x, context), context)

    def activations(
        self, x: Float[Array, "tokens hidden"] | Normed, context: Context, upcoming: Sequence[Linear] = ()
    ) -> Float[Array, "tokens mlp"]:
        if self.gate is None:
            return self.activation(
                project(x, [self.up], context, out_dtype=jnp.float32, upcoming=upcoming)[0]
            )
        return project(x, [self.gate, self.up], context, gate=self.activation, upcoming=upcoming)[0]

    def whole_axes(self, shards: int) -> set[Axis]:
        return disagreeing_axes(self.gate, self.down) | disagreeing_axes(self.up, self.down)

    def folds(self) -> list[Fold]:
        if self.gate is None:  # A scale does not pass through an activation.
            return [Fold(None, ("up",))]
        return [Fold(None, ("gate", "up")), Fold("up", ("down",))]
