"""Per-layer embeddings: a short vector for each token that goes straight to each layer."""

import jax.numpy as jnp
from jaxtyping import Array, Float, Int32

from jaxllm.model.context import Context
from jaxllm.model.linear import Linear
from jaxllm.model.norm import RMSNorm
from jaxllm.model.part import Part, parameter, register
from jaxllm.model.sharding import Placement


def look_up(
    table: Float[Array, "vocab size"], tokens: Int32[Array, " tokens"], placement: Placement
) -> Float[Array, "tokens size"]:
    """Each device has some of the table's rows. An id outside it gives zeros."""
    local = tokens - placement.shard_index("vocab") * len(table)
    own = table.at[local].get(mode="fill", fill_value=0, wrap_negative_indices=False)
    return placement.all_reduce(own, "vocab")


@register("jaxllm.LayerEmbedding")
class LayerEmbedding(Part):
    """A row of its own table, plus a projection of the usual embedding. Layer i takes the ith piece."""

    projection: Linear
    norm: RMSNorm
    table: Float[Array, "vocab layers*size"] = parameter("vocab", None, table=True)

    def __call__(
        self, tokens: Int32[Array, " tokens"], x: Float[Array, "tokens hidden"], context: Context
    ) -> Float[Array, "tokens layers size"]:
        shape = len(x), self.layers, -1
        own = look_up(self.table, tokens, context.placement).astype(jnp.float32).reshape(shape)
        projected = self.projection(x, context).astype(jnp.float32).reshape(shape) * x.shape[1] ** -0.5
        return ((own * own.shape[2] ** 0.5 + self.norm(projected)) * 0.5**0.5).astype(x.dtype)

    @property
    def layers(self) -> int:
        return self.table.shape[1] // self.norm.scale.shape[0]
