"""The last stage: `weighted_sum` of each token's experts, and its addition to the residual stream.

Warp roles: every thread has eight outputs of one token, so eight threads have a tile.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl

from pallas_kernels.experts.gpu.dispatch import Dispatched
from pallas_kernels.experts.gpu.tiling import WARPGROUPS
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.padding import cdiv

_THREADS = 128 * WARPGROUPS


@dataclasses.dataclass(frozen=True)
class Combine:
    tokens: int
    hidden: int

    @property
    def blocks(self) -> int:
        return cdiv(self.tokens * self.hidden // 8, _THREADS)

    def shared_memory(self) -> dict[str, Ref]:
        return {}

    def run(
        self,
        block: Index,
        shared: Ref,
        results: Ref,
        routes: Dispatched,
        residual: Ref,
        scale: Ref,
        outputs: Sequence[Ref],
        await_routes: Wait,
        await_results: Wait,
    ) -> None:
        """With the `scale` of a norm it adds to `residual`, and the PartialNorm follows the first output."""
        first = 8 * (block * _THREADS + simt.thread_in_block())
        token, column = lax.min(lax.div(first, self.hidden), self.tokens - 1), lax.rem(first, self.hidden)
        mine = first < self.tokens * self.hidden
        await_routes()
        choices = [(routes.places[token, i], routes.weights[token, i]) for i in range(routes.places.shape[1])]
        scales = None if scale is None else simt.load_eight(scale, column)
        stream = None if scale is None else simt.load_eight(residual, token, column)
        await_results()

        loaded = [simt.load_words(results, place, column) for place, _ in choices]
        y = [jnp.float32(0)] * 8
        for words, (_, weight) in zip(loaded, choices, strict=True):
            values = simt.unpacked([jnp.where(weight == 0, 0, word) for word in words])
            y = [total + weight * value for total, value in zip(y, values, strict=True)]
        rounded = simt.packed(y if stream is None else list(map(jnp.add, y, stream)))
        pl.when(mine)(lambda: simt.store_words(rounded, outputs[0], 0, token, column))
        if scales is None:
            return
        (scaled, squares), y = outputs[1:], simt.unpacked(rounded)
        total = simt.warp_sum(functools.reduce(jnp.add, [value * value for value in y]), ROWS // 8)
        pl.when(mine)(
            lambda: simt.store_words(simt.packed(list(map(jnp.multiply, y, scales))), scaled, token, column)
        )

        opens_tile = mine & (lax.rem(column, ROWS) == 0)
        pl.when(opens_tile)(lambda: squares.__setitem__((lax.div(column, ROWS), token), total))
