"""How queries score keys, and which keys they see: shared by every implementation."""

import dataclasses

import jax.numpy as jnp
from jaxtyping import Array, Bool, Float32, Int32


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A query at position p sees the keys p - window < j <= p."""

    scale: float
    window: int | None = None
    soft_cap: float | None = None

    def cap(self, products: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Applies the soft cap to products that are yet to be scaled."""
        if self.soft_cap is None:
            return products
        limit = self.soft_cap / self.scale
        return limit * jnp.tanh(products * (1 / limit))

    def logits(self, products: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self.cap(products) * self.scale

    def sees(self, query: Int32[Array, "*shape"], key: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
        return key <= query if self.window is None else (key <= query) & (key > query - self.window)

    def first_key(self, query: Int32[Array, ""]) -> Int32[Array, ""] | int:
        return 0 if self.window is None else jnp.maximum(query - self.window + 1, 0)
