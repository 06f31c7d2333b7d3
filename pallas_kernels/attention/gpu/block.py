"""What one block of the GPU attention kernel is given, and where its queries and keys lie."""

import dataclasses
from typing import NamedTuple

import jax.numpy as jnp
from jax import lax
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array, Int32

from pallas_kernels.attention.gpu import partials
from pallas_kernels.attention.gpu.registers import (
    WARPS,
    row_numbers,
)
from pallas_kernels.attention.gpu.tiling import Tiling
from pallas_kernels.attention.gpu.tokens import PerRow, Tokens
from pallas_kernels.attention.scoring import Scoring
from pallas_kernels.backend import Backend
from pallas_kernels.mosaic import WGMMA, WGMMA_ROWS, Index, Ref, barriers, tiled
from pallas_kernels.padding import cdiv, round_up


class Work(NamedTuple):
    """`queries` tokens from `row` and `position` on attend to keys `start` to `end` of a sequence."""

    sequence: Array
    row: Array
    position: Array
    queries: Array
    start: Array
    end: Array


class Operands(NamedTuple):
    tokens: Tokens
    pool: Ref  # Entries, then any scales, with a plane for each page, head, and keys or values.
    page_table: Ref
    work: Ref  # A row of Work's fields for each tile.
    prefix: Ref  # Cascade attention's result for the keys before `start`. Only for short tiles.
    sinks: Ref  # A column, or None.


@dataclasses.dataclass(frozen=True)
class Kernel:
    heads: int
    kv_heads: int
    dim: int
    page_size: int
    quantized: bool
    scoring: Scoring
    backend: Backend
    tiling: Tiling
    writes: bool  # The tiles are short, and their keys and values go into the pool.

    @property
    def group(self) -> int:
        return self.heads // self.kv_heads

    @property
    def rows(self) -> int:
        """The queries that a warpgroup prepares."""
        return round_up(self.tiling.tokens * self.group, WARPS) if self.tiling.short else WGMMA_ROWS

    @property
    def piece(self) -> int:
        """The keys of one copy."""
        return min(self.page_size, self.tiling.keys, self.tiling.piece)

    @property
    def wgmma(self) -> bool:
        return self.backend == "hopper" and not self.tiling.short

    def shared_memory(self) -> dict[str, Ref]:
        t, dim = self.tiling, self.dim
        slots = [tiled(jnp.int8 if self.quantized else jnp.bfloat16, t.stages, 2, t.keys, dim)]
        if self.quantized:
            slots.append(plgpu.SMEM((t.stages, 2, t.keys), jnp.float32))
        shared: dict[str, Ref] = {
            "slots_then_parts": plgpu.RefUnion(
                slots, partials.buffer(t.warp_splits, self.rows if t.short else 1, dim)
            )
        }
        shared["queries"] = tiled(jnp.bfloat16, t.warpgroups, WGMMA_ROWS // t.warp_splits, dim)
        if self.wgmma and self.quantized:
            shared["widened"] = tiled(jnp.bfloat16, t.warpgroups, 2, t.keys, dim)
        if t.clustered:
            shared["inbox"] = partials.buffer(t.splits, cdiv(self.rows, t.splits), dim)
            shared["received"] = barriers.shared_memory()
        if self.backend == "hopper":
            free = plgpu.Barrier(num_arrivals=t.warpgroups, num_barriers=t.stages)
            copies = 2 * len(slots) * t.keys // self.piece
            shared["ready"] = plgpu.Barrier(num_arrivals=copies, num_barriers=t.stages)
            shared["free"] = free if t.warpgroups > 1 else None
        return shared


@dataclasses.dataclass(frozen=True)
class Block:
    kernel: Kernel
    work: Work
    operands: Operands
    outputs: list[Ref]
    shared: dict[str, Ref]

    @property
    def slots(self) -> list[Ref]:
        return self.shared["slots_then_parts"][0]

    def first_key(self, step: Index) -> Int32[Array, ""]:
        """The blocks that split a tile take its slots round-robin."""
        t = self.kernel.tiling
        return (lax.div(self.work.start, t.keys) + lax.axis_index("split") + step * t.splits) * t.keys

    def look_up(self, step: Index) -> list[Index]:
        """The plane of keys of each piece of a step. Past the end any will do: it is masked."""
        k, table = self.kernel, self.operands.page_table
        columns = [
            lax.div(self.first_key(step) + offset, k.page_size) for offset in range(0, k.tiling.keys, k.piece)
        ]
        pages = [table[self.work.sequence, lax.min(column, table.shape[1] - 1)] for column in columns]
        return [(page * k.kv_heads + lax.axis_index("head")) * 2 for page in pages]

    def warp_splits_and_rows(self) -> tuple[PerRow, PerRow]:
        """For each row of the products: its share of the keys, and its row of the tile."""
        row, length = row_numbers(WGMMA_ROWS, WGMMA), WGMMA_ROWS // self.kernel.tiling.warp_splits
        return lax.div(row, length), self.first_row() + lax.rem(row, length)

    def first_row(self) -> Index:
        return lax.axis_index("warpgroup") * WGMMA_ROWS if self.kernel.tiling.warpgroups > 1 else 0

    def token_and_head(self, row: PerRow) -> tuple[PerRow, PerRow]:
        """Of rows of the tile. Spare rows repeat its last token."""
        group = self.kernel.group
        token = jnp.minimum(lax.div(row, group), self.work.queries - 1)
        return token, lax.axis_index("head") * group + lax.rem(row, group)

    def output_rows(self, row: PerRow) -> PerRow:
        token, head = self.token_and_head(row)
        return (self.work.row + token) * self.kernel.heads + head
