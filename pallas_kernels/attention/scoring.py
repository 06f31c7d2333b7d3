"""How queries score keys, and which keys they see: shared by every implementation."""

import dataclasses
import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.padding import cdiv

MASKED = -1e30  # Finite, so that a row with no visible key yet subtracts no infinity from itself.

Mask = Callable[[Int32[Array, "..."], Int32[Array, "..."]], Bool[Array, "..."]]
Run = tuple[Int32[Array, ""], Int32[Array, ""]]  # Its first position and its last.
# A logit for each query head, neither scaled nor capped, that joins the softmax as a key whose value is zero.
Sinks = Float32[Array, " heads"]


@dataclasses.dataclass(frozen=True)
class Scoring:
    """A query at position p sees the keys p - window < j <= p.

    Of those, `mask(query_positions, key_positions)` hides the ones for which it is false, except j = p. It
    works elementwise, on int32 arrays that broadcast against each other.
    """

    scale: float
    window: int | None = None
    soft_cap: float | None = None
    mask: Mask | None = None

    def __post_init__(self) -> None:
        if self.window is not None and self.window < 1:
            raise ValueError(f"window must be at least 1, or None for no window, not {self.window}")

    @property
    def scale_log2(self) -> float:
        """The scale, for a softmax that takes powers of two."""
        return self.scale * math.log2(math.e)

    def cap(self, products: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        """Applies the soft cap to products that are yet to be scaled."""
        if self.soft_cap is None:
            return products
        limit = self.soft_cap / self.scale
        return limit * jnp.tanh(products * (1 / limit))

    def logits(self, products: Float32[Array, "*shape"]) -> Float32[Array, "*shape"]:
        return self.cap(products) * self.scale

    def sees(self, query: Int32[Array, "*shape"], key: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
        seen = key <= query if self.window is None else (key <= query) & (key > query - self.window)
        return seen if self.mask is None else seen & (self.allows(query, key) | (key == query))

    def allows(self, query: Int32[Array, "..."], key: Int32[Array, "..."]) -> Bool[Array, "..."]:
        """The mask alone."""
        assert self.mask is not None
        allowed = jnp.asarray(self.mask(query.astype(jnp.int32), key.astype(jnp.int32)))
        shape = jnp.broadcast_shapes(query.shape, key.shape)
        sizes = zip(reversed(allowed.shape), reversed(shape), strict=False)
        if allowed.dtype != bool or allowed.ndim > len(shape) or any(a not in (1, b) for a, b in sizes):
            raise ValueError(
                f"an attention mask must give a boolean for each pair of positions: for {query.shape} "
                f"queries and {key.shape} keys it gave {allowed.dtype} of shape {allowed.shape}"
            )
        return allowed

    def masked_if_needed(
        self, products: Float32[Array, "*shape"], masked: Callable[[], Array], queries: Run, keys: Run
    ) -> Float32[Array, "*shape"]:
        """`masked()`, unless every one of these queries sees every one of these keys."""
        if self.mask is not None:  # The corners of a block say nothing of what a mask does inside it.
            return masked()
        sees_all = self.sees(queries[0], keys[1]) & self.sees(queries[1], keys[0])
        return lax.cond(sees_all, lambda: products, masked)

    def reach(self, size: int, blocks: int) -> int:
        """How many blocks of `size` tokens before its own a block of queries sees."""
        return blocks if self.window is None else cdiv(self.window - 1, size)

    def first_key(self, query: Int32[Array, ""]) -> Int32[Array, ""] | int:
        return 0 if self.window is None else jnp.maximum(query - self.window + 1, 0)
