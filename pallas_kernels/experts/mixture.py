"""A router and its experts together, as one link of a chain."""

import dataclasses

import jax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.experts.routing import Router
from pallas_kernels.experts.weights import ExpertWeights
from pallas_kernels.matmul.weight import STATIC


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Mixture:
    """`route`, then `routed_experts`. With the `scale` of a norm, it adds to the stream as a `Link` does."""

    router: Router
    experts: ExpertWeights
    real: Bool[Array, " tokens"] | None = None
    first_expert: Int32[Array, ""] | None = None  # The router's number for it, if the stack has only some.
    scale: Float32[Array, " hidden"] | None = None
    eps: float = dataclasses.field(default=0.0, metadata=STATIC)
