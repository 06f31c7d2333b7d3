"""A mixture of experts, as the feed-forward part of a block."""

import functools

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Float32

from jaxllm.model.activations import IN_KERNELS, silu
from jaxllm.model.context import Context
from jaxllm.model.linear import Linear, disagreeing_axes, project
from jaxllm.model.mlp import MLP
from jaxllm.model.part import Choice, Part, parameter, register, static
from jaxllm.model.sharding import Axis, Placement
from pallas_kernels import experts as kernels
from pallas_kernels.experts import ExpertWeights, Glu, Projection, Routes, route, routed_experts
from pallas_kernels.matmul import Activation


def expected_experts(experts: int, top_k: int, tokens: int) -> float:
    """How many different experts this many tokens take, if they choose uniformly."""
    return experts * (1 - (1 - top_k / experts) ** tokens)


@register("jaxllm.Router")
class Router(Part):
    """Gives each token its `top_k` experts, weighted by a softmax: with `normalize`, over those alone.

    It is no Linear, so it stays float32 and is never quantised or adapted.
    """

    weight: Float32[Array, "experts hidden"] = parameter()
    bias: Float32[Array, " experts"] | None = parameter(initial="zeros")
    top_k: int = static()
    normalize: bool = static(True)

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Routes:
        routes = route(x, self.operands, context.real, context.given_routes)
        context.report(routes.experts)
        return routes

    @property
    def operands(self) -> kernels.Router:
        return kernels.Router(self.weight, self.bias, self.top_k, self.normalize)


@register("jaxllm.Experts")
class Experts(Part):
    """The weighted sum of the MLPs that `router` chooses. `gate`, `up` and `down` are stacks of theirs.

    To change it, subclass it or replace its router: fusion/ has a schedule of its own for these exact types.
    """

    router: Router
    gate: Linear
    up: Linear
    down: Linear
    activation: Activation = static(silu)
    limit: float | None = static(None)  # Bounds `gate` from above, and `up` both ways.
    up_offset: float = static(0.0)
    shared: MLP | None = None  # An expert that every token takes.
    shared_gate: Linear | None = None  # The sigmoid of its one output weights the shared expert.

    def __call__(self, x: Float[Array, "tokens hidden"], context: Context) -> Float[Array, "tokens hidden"]:
        y = self.routed(x, self.router(x, context), context)
        if self.shared is not None:
            shared = self.shared(x, context).astype(jnp.float32)
            if self.shared_gate is not None:
                shared *= jax.nn.sigmoid(project(x, [self.shared_gate], context, out_dtype=jnp.float32)[0])
            y += shared
        return y.astype(context.placement.stream_dtype)

    def routed(
        self, x: Float[Array, "tokens hidden"], routes: Routes, context: Context
    ) -> Float32[Array, "tokens hidden"]:
        """Each device has all the tokens, and its own experts or its own columns of them."""
        placement, width = context.placement, self.down.axes[1]
        operands = self.operands(placement)
        own = routes._replace(experts=routes.experts - placement.shard_index("experts") * operands.count)
        y = routed_experts(
            x.astype(placement.dtype),
            own,
            operands,
            backend=placement.kernels,
            whole_width=functools.partial(placement.all_gather, axis=width),
        )
        return placement.all_reduce(y, "experts", width)

    def operands(self, placement: Placement) -> ExpertWeights:
        gate, up, down = (
            Projection(each.weight, each.bias, each.adapter, each.order)
            for each in (self.gate, self.up, self.down)
        )
        if down.bias is not None and self.down.axes[1] in placement.split_axes:  # The shards are summed.
            down = down._replace(bias=down.bias / placement.shards(self.down.axes[1]))
        glu = Glu(self.activation, self.limit, self.up_offset, self.activation in IN_KERNELS)
        return ExpertWeights(gate, up, down, glu)

    def choices(self) -> list[Choice]:
        """A router that does not state its `top_k` is taken to choose every expert."""
        experts, (width, hidden) = self.up.experts or 1, self.up.weight.shape[-2:]
        top_k = getattr(self.router, "top_k", experts)
        return [Choice((self.gate, self.up, self.down), top_k, experts, top_k * (2 * hidden + width))]

    def whole_axes(self, shards: int) -> set[Axis]:
        return disagreeing_axes(self.gate, self.down) | disagreeing_axes(self.up, self.down)
