"""An online softmax over 64 rows of queries, in a warpgroup's registers."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Bool, Float32, Int32

from pallas_kernels.attention.gpu.registers import gather_rows, per_row
from pallas_kernels.attention.scoring import MASKED
from pallas_kernels.mosaic import PER_ROW, WGMMA, WGMMA_ROWS, Ref
from pallas_kernels.mosaic.products import zeros

LOG2_E = math.log2(math.e)


class Softmax(NamedTuple):
    """A key's weight is 2 ** (its logit - `row_max`)."""

    weighted_values: Float32[Array, "rows dim"]
    row_max: Float32[Array, " rows"]
    row_sum: Float32[Array, " rows"]

    @staticmethod
    def empty(dim: int) -> "Softmax":
        row_max, total = (
            plgpu.layout_cast(jnp.full(WGMMA_ROWS, x, jnp.float32), PER_ROW) for x in (MASKED, 0)
        )
        return Softmax(zeros(dim), row_max, total)

    @staticmethod
    def of_sinks(dim: int, sinks: Ref, heads: Int32[Array, " rows"]) -> "Softmax":
        """Each row has seen only its head's sink. `sinks` is a column."""
        logits = jnp.maximum(gather_rows(sinks, heads, WGMMA, 0) * LOG2_E, MASKED)
        empty = Softmax.empty(dim)
        return empty._replace(row_max=logits, row_sum=empty.row_sum + 1)

    def only_in(self, rows: Bool[Array, " rows"]) -> "Softmax":
        """Of one with no values yet: the other rows are empty."""
        return self._replace(
            row_max=jnp.where(rows, self.row_max, MASKED), row_sum=jnp.where(rows, self.row_sum, 0)
        )

    def add(
        self,
        products: Float32[Array, "rows keys"],
        to_logit: float,
        add_values: Callable[[Array, Array], Array],
    ) -> "Softmax":
        """`add_values(total, weights)` adds the weighted values of these keys to a total."""
        row_max = jnp.maximum(self.row_max, products.max(1) * to_logit)
        decay = jnp.exp2(self.row_max - row_max)
        weights = jnp.exp2(products * to_logit - per_row(row_max, products.shape[1]))
        total = self.row_sum * decay + weights.sum(1)
        kept = self.weighted_values * per_row(decay, self.weighted_values.shape[1])
        return Softmax(add_values(kept, weights.astype(jnp.bfloat16)), row_max, total)

    def result(self, unit: float) -> "PartialAttention":
        """A row that saw no key has a mean of zero and a finite `lse`."""
        total = jnp.maximum(self.row_sum, 2.0**-60)
        mean = self.weighted_values * per_row(unit / total, self.weighted_values.shape[1])
        return PartialAttention(mean, self.row_max + jnp.log2(total))


class PartialAttention(NamedTuple):
    """Attention over some of the keys. `lse` is the log-sum-exp of their logits, to base 2."""

    mean: Float32[Array, "rows dim"]
    lse: Float32[Array, "rows *dim"]


def merge(
    parts: Sequence[PartialAttention], spread: Callable[[Array], Array] = lambda x: x
) -> PartialAttention:
    """`spread` gives a weight the shape of a mean. With a loop or a broadcast, XLA uses several kernels."""
    if len(parts) == 1:
        return parts[0]
    row_max = functools.reduce(jnp.maximum, [part.lse for part in parts])
    weights = [jnp.exp2(part.lse - row_max) for part in parts]
    total = functools.reduce(jnp.add, weights)
    weighted = [spread(weight) * part.mean for weight, part in zip(weights, parts, strict=True)]
    return PartialAttention(
        functools.reduce(jnp.add, weighted) * spread(1 / total), row_max + jnp.log2(total)
    )
