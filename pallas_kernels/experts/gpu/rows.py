"""Between tokens and the groups' rows: copying each token to its rows, and the weighted sum of their results.

Warp roles: every thread has eight values of one token, so eight threads have a tile.
"""

import dataclasses
import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Bool

from pallas_kernels.experts.gpu.tiling import WARPGROUPS
from pallas_kernels.matmul.layouts.gpu import ROWS
from pallas_kernels.mosaic import Index, Ref, simt
from pallas_kernels.mosaic.stages import Wait
from pallas_kernels.padding import cdiv

_THREADS = 128 * WARPGROUPS


@dataclasses.dataclass(frozen=True)
class _ByToken:
    tokens: int
    hidden: int

    @property
    def blocks(self) -> int:
        return cdiv(self.tokens * self.hidden // 8, _THREADS)

    def own_values(self, block: Index) -> tuple[Index, Index, Bool[Array, ""]]:
        """This thread's token and first column, and whether they are its own or repeat another's."""
        token, eighth = (
            each(block * _THREADS + simt.thread_in_block(), self.hidden // 8) for each in (lax.div, lax.rem)
        )
        return lax.min(token, self.tokens - 1), 8 * eighth, token < self.tokens

    def shared_memory(self) -> dict[str, Ref]:
        return {}


class Scatter(_ByToken):
    """`gather_tokens`, but that it reads each token once and writes no empty row."""

    def run(self, block: Index, shared: Ref, x: Ref, places: Ref, rows: Ref) -> None:
        token, column, mine = self.own_values(block)
        words = simt.load_words(x, token, column)
        for place in [places[token, i] for i in range(places.shape[1])]:
            pl.when(mine & (place < rows.shape[0]))(
                functools.partial(simt.store_words, words, rows, place, column)
            )


class Combine(_ByToken):
    """`weighted_sum`, and as the last stage of a link its addition to the residual stream."""

    def run(
        self,
        block: Index,
        shared: Ref,
        results: Ref,
        places: Ref,
        weights: Ref,
        outputs: Sequence[Ref],
        residual: Ref = None,
        scale: Ref = None,
        await_routes: Wait = lambda: None,
        await_results: Wait = lambda: None,
    ) -> None:
        """With the `scale` of a norm it adds to `residual`, and the PartialNorm follows the first output."""
        token, column, mine = self.own_values(block)
        await_routes()
        choices = [
            (lax.min(places[token, i], results.shape[0] - 1), weights[token, i])
            for i in range(places.shape[1])
        ]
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
        total = simt.warp_sum(simt.total(value * value for value in y), ROWS // 8)
        pl.when(mine)(
            lambda: simt.store_words(simt.packed(list(map(jnp.multiply, y, scales))), scaled, token, column)
        )

        opens_tile = mine & (lax.rem(column, ROWS) == 0)
        pl.when(opens_tile)(lambda: squares.__setitem__((lax.div(column, ROWS), token), total))
