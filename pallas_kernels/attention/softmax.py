"""An online softmax over 64 rows of queries, in a warpgroup's registers."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.attention.reference import MASKED
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import PER_ROW, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.mosaic.products import add_product, zeros


def per_row(values: Array, columns: int) -> Array:
    return plgpu.layout_cast(lax.broadcast_in_dim(values, (len(values), columns), [0]), WGMMA)


class Softmax(NamedTuple):
    """A key's weight is 2 ** (its logit - `peak`)."""

    weighted_values: Float32[Array, "rows dim"]
    peak: Float32[Array, " rows"]
    total_weight: Float32[Array, " rows"]

    @staticmethod
    def empty(dim: int) -> "Softmax":
        peak, total = (plgpu.layout_cast(jnp.full(WGMMA_ROWS, x, jnp.float32), PER_ROW) for x in (MASKED, 0))
        return Softmax(zeros(dim), peak, total)

    @staticmethod
    def of(mean: Float32[Array, "rows dim"], log_weight: Float32[Array, " rows"]) -> "Softmax":
        return Softmax(mean, log_weight, plgpu.layout_cast(jnp.ones(WGMMA_ROWS, jnp.float32), PER_ROW))

    def add(
        self, products: Float32[Array, "rows keys"], to_logit: float, values: Ref, backend: Backend
    ) -> "Softmax":
        peak = jnp.maximum(self.peak, products.max(1) * to_logit)
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(products * to_logit - per_row(peak, products.shape[1]))
        total = self.total_weight * decay + weights.sum(1)
        kept = self.weighted_values * per_row(decay, values.shape[1])
        return Softmax(add_product(kept, weights.astype(jnp.bfloat16), values, backend), peak, total)

    def mean(self) -> Float32[Array, "rows dim"]:
        """Zero for a row that saw no key."""
        share = 1 / jnp.maximum(self.total_weight, -1 / MASKED)
        return self.weighted_values * per_row(share, self.weighted_values.shape[1])

    def log_weight(self, columns: int) -> Float32[Array, "rows columns"]:
        return per_row(self.peak + jnp.log2(self.total_weight), columns)


def merge(
    means: Iterable[Float32[Array, "rows dim"]], log_weights: Iterable[Float32[Array, "rows dim"]]
) -> Float32[Array, "rows dim"]:
    """Joins softmaxes over different keys. A loop or a broadcast would make XLA use several kernels."""
    log_weights = list(log_weights)
    peak = functools.reduce(jnp.maximum, log_weights)
    weights = [jnp.exp2(log - peak) for log in log_weights]
    return functools.reduce(jnp.add, map(jnp.multiply, weights, means)) / functools.reduce(jnp.add, weights)
