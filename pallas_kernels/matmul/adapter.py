"""A low-rank adapter beside a weight, and its product in plain XLA."""

import dataclasses

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from pallas_kernels.matmul.norm import Normed, materialize
from pallas_kernels.matmul.weight import STATIC
from pallas_kernels.matmul.xla import reference
from pallas_kernels.padding import pad_to, round_up

RANK_MULTIPLE = 16  # The depth of one instruction of the tensor cores.


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Adapter:
    """Adds `scale * x @ a.T @ b.T` to a weight's product. The first product shrinks, the second expands."""

    a: Float[Array, "rank inputs"]
    b: Float[Array, "outputs rank"]
    scale: float = dataclasses.field(default=1.0, metadata=STATIC)

    def rounded(self, multiple: int = RANK_MULTIPLE) -> "Adapter":
        """As the GPU kernel reads it. One that is in this form already is not converted at every call."""
        rank = round_up(len(self.a), multiple)
        a, b = pad_to(self.a, rank, self.a.shape[1]), pad_to(self.b, rank)
        return Adapter(a.astype(jnp.bfloat16), b.astype(jnp.bfloat16), self.scale)


def add_adapter(
    y: Float[Array, "tokens outputs"],
    x: Float[Array, "tokens inputs"] | Normed,
    adapter: Adapter | None,
    chosen: Bool[Array, "tokens slots"] | None = None,
) -> Float[Array, "tokens outputs"]:
    """With `chosen`, it is a stack of adapters of one rank, and each token takes only those that it chose."""
    if adapter is None:
        return y
    (shrunk,) = reference.matmul(materialize(x), (adapter.a,), None, None, jnp.float32)
    if chosen is not None:
        shrunk = jnp.where(chosen.repeat(shrunk.shape[1] // chosen.shape[1], axis=1), shrunk, 0)
    # With the scale applied first and a result like `y`, cuBLAS adds to `y` in place.
    return reference.matmul((shrunk * adapter.scale).astype(x.dtype), (adapter.b,), y, None, y.dtype)[0]
