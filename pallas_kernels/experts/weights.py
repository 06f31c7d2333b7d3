"""The weights of a layer's experts, stacked: every array has the experts on its first axis."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float32, Int32

from pallas_kernels.matmul.adapter import Adapter
from pallas_kernels.matmul.epilogue import Activation
from pallas_kernels.matmul.weight import STATIC, Weight


@dataclasses.dataclass(frozen=True)
class Glu:
    """`activation(gate) * (up + up_offset)`. A `limit` first bounds `gate` from above, and `up` both ways."""

    activation: Activation
    limit: float | None = None
    up_offset: float = 0.0
    in_kernel: bool = True  # Whether Pallas can lower the activation.

    def __call__(self, gate: Float32[Array, "*shape"], up: Float32[Array, "*shape"]) -> Array:
        if self.limit is not None:
            gate, up = jnp.minimum(gate, self.limit), jnp.clip(up, -self.limit, self.limit)
        return self.activation(gate) * (up + self.up_offset if self.up_offset else up)


class Projection(NamedTuple):
    """Expert e gives `x[:, order[e]] @ weight[e].T + adapter[e](x) + bias[e]`."""

    weight: Weight
    bias: Float32[Array, "experts outputs"] | None = None
    adapter: Adapter | None = None
    order: Int32[Array, "experts inputs"] | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """Experts, outputs and inputs."""
        outputs, inputs = self.weight.shape[-2:]
        return len(jax.tree.leaves(self.weight)[0]), outputs, inputs

    @property
    def is_plain(self) -> bool:
        return self.adapter is None and self.order is None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ExpertWeights:
    """Each expert is the MLP `down(glu(gate(x), up(x)))`."""

    gate: Projection
    up: Projection
    down: Projection
    glu: Glu = dataclasses.field(metadata=STATIC)

    @property
    def count(self) -> int:
        return self.gate.shape[0]

    def check(self, hidden: int) -> None:
        experts, width, _ = self.gate.shape
        shapes = self.gate.shape, self.up.shape, self.down.shape
        if shapes != ((experts, width, hidden),) * 2 + ((experts, hidden, width),):
            raise ValueError(
                f"for x of {hidden} inputs, gate and up must be [experts, width, {hidden}] and down "
                f"[experts, {hidden}, width], not {', '.join(map(str, shapes))}"
            )
