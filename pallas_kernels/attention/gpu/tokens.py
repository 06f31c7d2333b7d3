"""New tokens inside a GPU kernel: preparing their heads, and storing their keys and values."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, BFloat16, Int32

from pallas_kernels.attention.gpu.registers import gather_rows, per_row, scatter_rows, warp_rows
from pallas_kernels.attention.pages import quantize
from pallas_kernels.attention.preparation import rotate
from pallas_kernels.mosaic import Index, Ref

PerRow = Int32[Array, " rows"]
Stored = list[list[Array]]  # Keys and values. Of each, the entries and then any scales.


class Tokens(NamedTuple):
    """Whatever its methods take and return is in the `warp_rows` layout."""

    heads: Ref  # [tokens, heads, dim]: queries, then any keys and values.
    preparation: Ref
    places: Ref  # Of each token's first key among the pool's rows; negative for an unused token.

    def queries(self, token: PerRow, head: PerRow) -> BFloat16[Array, "rows dim"]:
        return self._prepare(self._read(token, head), token, norm=0)

    def keys_and_values(self, token: PerRow, head: Index, kv_heads: int, quantized: bool) -> Stored:
        first = self.heads.shape[1] - 2 * kv_heads + head
        halves = self._prepare(self._read(token, first), token, norm=1), self._read(token, first + kv_heads)
        return [_quantize(half) if quantized else [half] for half in halves]

    def store(
        self, pool: list[Ref], stored: Stored, token: PerRow, head: Index, wanted: Array | bool = True
    ) -> None:
        _, page_size, dim = pool[0].shape
        place = gather_rows(self.places, token, warp_rows(dim), 0)
        for half, arrays in enumerate(stored):
            rows = jnp.where(wanted & (place >= 0), place + (2 * head + half) * page_size, -1)
            for target, array, width in zip(pool, arrays, (dim, 1), strict=False):
                scatter_rows(target.reshape(-1, width), rows, array, warp_rows(dim))

    def _read(self, token: PerRow, head: PerRow | Index) -> BFloat16[Array, "rows dim"]:
        _, heads, dim = self.heads.shape
        return gather_rows(self.heads.reshape(-1, dim), token * heads + head, warp_rows(dim))

    def _prepare(
        self, raw: BFloat16[Array, "rows dim"], token: PerRow, norm: int
    ) -> BFloat16[Array, "rows dim"]:
        preparation, dim, x = self.preparation, raw.shape[1], raw.astype(jnp.float32)
        layout = warp_rows(dim)
        if preparation.norms is not None:
            x *= per_row(lax.rsqrt((x * x).sum(1) * (1 / dim) + preparation.eps), dim, layout)
            x *= gather_rows(preparation.norms[norm].reshape(1, dim), 0 * token, layout)
        if preparation.cos_sin is not None:
            x = rotate(x, gather_rows(preparation.cos_sin, token, layout))
        return x.astype(jnp.bfloat16)


def _quantize(entries: BFloat16[Array, "rows dim"]) -> list[Array]:
    x, dim = entries.astype(jnp.float32), entries.shape[1]
    scales = (jnp.abs(x).max(1) * (1 / 127)).astype(jnp.bfloat16).astype(jnp.float32)
    return [quantize(x, per_row(scales, dim, warp_rows(dim))), scales]
