"""An online softmax over 64 rows of queries, in a warpgroup's registers."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Float32

from pallas_kernels.attention.reference import MASKED
from pallas_kernels.attention.registers import per_row
from pallas_kernels.mosaic import PER_ROW, WGMMA_ROWS
from pallas_kernels.mosaic.products import zeros


class Softmax(NamedTuple):
    """A key's weight is 2 ** (its logit - `peak`)."""

    weighted_values: Float32[Array, "rows dim"]
    peak: Float32[Array, " rows"]
    total_weight: Float32[Array, " rows"]

    @staticmethod
    def empty(dim: int) -> "Softmax":
        peak, total = (plgpu.layout_cast(jnp.full(WGMMA_ROWS, x, jnp.float32), PER_ROW) for x in (MASKED, 0))
        return Softmax(zeros(dim), peak, total)

    def add(
        self,
        products: Float32[Array, "rows keys"],
        to_logit: float,
        add_values: Callable[[Array, Array], Array],
    ) -> "Softmax":
        """`add_values(total, weights)` adds the weighted values of these keys to a total."""
        peak = jnp.maximum(self.peak, products.max(1) * to_logit)
        decay = jnp.exp2(self.peak - peak)
        weights = jnp.exp2(products * to_logit - per_row(peak, products.shape[1]))
        total = self.total_weight * decay + weights.sum(1)
        kept = self.weighted_values * per_row(decay, self.weighted_values.shape[1])
        return Softmax(add_values(kept, weights.astype(jnp.bfloat16)), peak, total)

    def result(self, unit: float) -> "Part":
        """A row that saw no key has a mean of zero and a finite log weight."""
        total = jnp.maximum(self.total_weight, 2.0**-60)
        mean = self.weighted_values * per_row(unit / total, self.weighted_values.shape[1])
        return Part(mean, self.peak + jnp.log2(total))


class Part(NamedTuple):
    """A finished softmax over some of the keys."""

    mean: Float32[Array, "rows dim"]
    log_weight: Float32[Array, "rows *dim"]


def merge(parts: Sequence[Part], spread: Callable[[Array], Array] = lambda x: x) -> Part:
    """`spread` gives a weight the shape of a mean. With a loop or a broadcast, XLA uses several kernels."""
    if len(parts) == 1:
        return parts[0]
    peak = functools.reduce(jnp.maximum, [part.log_weight for part in parts])
    weights = [jnp.exp2(part.log_weight - peak) for part in parts]
    total = functools.reduce(jnp.add, weights)
    weighted = [spread(weight) * part.mean for weight, part in zip(weights, parts, strict=True)]
    return Part(functools.reduce(jnp.add, weighted) * spread(1 / total), peak + jnp.log2(total))
