"""Rings of pages, in which the pure functions keep a row of a sliding layer.

A page table has a column for every page of a row, as ever, but in a ring the columns name the same few pages
again and again. So positions stay as they are, and the kernels need know nothing of rings.
A recurrent layer's state is a ring of one slot, which every token writes over.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Bool, Int32

from jaxllm.cache.pages import PAGE_SIZE, Pages
from jaxllm.model.attention import Heads, KVSpec, PagedKV
from jaxllm.model.delta_net import RecurrentState, StateSpec
from jaxllm.model.part import static
from jaxllm.model.shared_attention import shared_layers
from jaxllm.model.transformer import Model
from pallas_kernels.attention import Preparation, RaggedBatch, Scoring, Sinks
from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule import Runs
from pallas_kernels.padding import cdiv

Table = Int32[Array, "rows columns"]

# Kernels read keys in aligned blocks of up to this many. All of the window's first block is kept: were a
# newer token there, even one that was rewound, its weight of zero would not hide a NaN.
_BLOCK = 128


@dataclasses.dataclass(frozen=True)
class Ring:
    window: int
    pages: int

    @staticmethod
    def with_slack(window: int, tokens: int) -> "Ring":
        """The smallest in which a row can take this many `tokens` in one step, or be rewound by as many."""
        return Ring(window, cdiv(_BLOCK - 1 + window - 1 + max(tokens, 1), PAGE_SIZE))

    def first_column(self, cached: Int32[Array, " rows"]) -> Int32[Array, " rows"]:
        """The first that the next token reads."""
        return jnp.maximum(cached - self.window + 1, 0) // _BLOCK * (_BLOCK // PAGE_SIZE)

    def has_lost(self, cached: Int32[Array, " rows"], longest: Int32[Array, " rows"]) -> Bool[Array, " rows"]:
        """Whether a row that once had `longest` tokens wrote over any that it needs after `cached`."""
        return (cached > 0) & (self.first_column(cached) < cdiv(longest, PAGE_SIZE) - self.pages)


@dataclasses.dataclass(frozen=True)
class OneState(Ring):
    window: int = 0
    pages: int = 1

    def has_lost(self, cached: Int32[Array, " rows"], longest: Int32[Array, " rows"]) -> Bool[Array, " rows"]:
        return (cached > 0) & (cached < longest)


Rings = tuple[Ring | None, ...]  # For each layer. None if it keeps all of a row, or nothing.


def choose_rings(model: Model, max_len: int, slack: int) -> Rings:
    """A ring for each layer where that is smaller than a row of `max_len` tokens.

    A layer that others share keeps everything, or a long step would write over what they have yet to read.
    """
    shared = shared_layers(model.cache_specs)

    def choose(layer: int, spec: Any) -> Ring | None:
        if isinstance(spec, StateSpec):
            return OneState()
        if layer in shared or not (isinstance(spec, KVSpec) and spec.window):
            return None
        ring = Ring.with_slack(spec.window, slack)
        return ring if ring.pages < cdiv(max_len, PAGE_SIZE) else None

    return tuple(choose(*each) for each in enumerate(model.cache_specs))


def pages_kept(ring: Ring | None, columns: int) -> int:
    return min(ring.pages, columns) if ring else columns


def slot(ring: Ring | None, column: Int32[Array, "*shape"], columns: int) -> Int32[Array, "*shape"]:
    """Which of the pages that are kept of `columns` holds this one."""
    return column % ring.pages if ring and ring.pages < columns else column


@dataclasses.dataclass(frozen=True)
class PageTables:
    """Where a batch's rows are in each layer's pool. Layers with equal rings share a table."""

    rings: Rings
    tables: dict[Ring | None, Table]

    @property
    def whole(self) -> Table:
        """That of the layers with no ring."""
        return self.tables[None]

    @staticmethod
    def of(rings: Rings, table: Callable[[Ring | None], Table]) -> "PageTables":
        return PageTables(rings, {ring: table(ring) for ring in dict.fromkeys((None, *rings))})

    @staticmethod
    def consecutive(rings: Rings, rows: int, columns: int) -> "PageTables":
        """Each row owns a run of pages, from the start of the pool."""

        def table(ring: Ring | None) -> Table:
            own = jnp.arange(rows * pages_kept(ring, columns), dtype=jnp.int32).reshape(rows, -1)
            return own[:, slot(ring, jnp.arange(columns), columns)] if ring else own

        return PageTables.of(rings, table)

    def take(self, rows: Int32[Array, " rows"]) -> "PageTables":
        return PageTables.of(self.rings, lambda ring: self.tables[ring][rows])

    def caches(self, pages: Pages, batch: RaggedBatch, kernels: Backend) -> list[Any]:
        """Each layer's cache, for a step of `batch`."""

        def cache(pool: Any, ring: Ring | None) -> PagedKV | RecurrentState:
            own = dataclasses.replace(batch, page_table=self.tables[ring])
            if isinstance(ring, OneState):
                slots, drafts = own.page_table[:, -1], jnp.zeros_like(own.new)
                return RecurrentState(pool, Runs(slots, own.starts, own.cached, own.new, drafts, own.max_new))
            if ring and _pages_for_step(ring, own) > ring.pages:
                return StagedKV(pool, own, kernels, ring)
            return PagedKV(pool, own, kernels)

        return [pool and cache(pool, ring) for pool, ring in zip(pages, self.rings, strict=True)]


def _pages_for_step(ring: Ring, batch: RaggedBatch) -> int:
    """Of a row: all that the step reads and writes."""
    return pages_kept(Ring.with_slack(ring.window, batch.max_new), batch.page_table.shape[1])


class StagedKV(PagedKV):
    """Rings, in a step so long that its last tokens would write over what its first ones read.

    The step runs in temporary pages, which start as a copy of the window, and their end is copied back.
    """

    ring: Ring = static()

    def attend(
        self,
        q: Heads,
        k: Heads | None,
        v: Heads | None,
        preparation: Preparation,
        scoring: Scoring,
        sinks: Sinks | None = None,
    ) -> tuple[Heads, "StagedKV"]:
        batch, table = self.batch, self.batch.page_table
        rows, columns = table.shape
        size = _pages_for_step(self.ring, batch)
        row, first = jnp.arange(rows, dtype=jnp.int32)[:, None], self.ring.first_column(batch.cached)[:, None]
        staged_table = row * size + jnp.clip(jnp.arange(columns, dtype=jnp.int32) - first, 0, size - 1)

        # The barriers keep XLA from making all the layers' temporary pages early, or freeing them late.
        pool, k = lax.optimization_barrier((self.pages, k))
        window = table.at[row, first + jnp.arange(size)].get(mode="clip").reshape(-1)
        staged = jax.tree.map(lambda array: array.at[window].get(mode="clip"), pool)
        step = PagedKV(staged, dataclasses.replace(batch, page_table=staged_table), self.kernels)
        out, step = step.attend(q, k, v, preparation, scoring, sinks)

        cached, new = batch.cached[:, None], batch.new[:, None]
        last = cdiv(cached + new, PAGE_SIZE) - 1 - jnp.arange(self.ring.pages)
        written = (new > 0) & (last >= cached // PAGE_SIZE)
        sources, targets = staged_table[row, last], jnp.where(written, table[row, last], len(pool.entries))
        pool = jax.tree.map(
            lambda array, source: array.at[targets].set(source[sources], mode="drop"), pool, step.pages
        )
        out, pool = lax.optimization_barrier((out, pool))
        return out, self.replace(pages=pool)
