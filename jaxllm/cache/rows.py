"""The cache of the pure functions, in which each row owns its pages."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int32

from jaxllm.cache.pages import PAGE_SIZE, Pages, allocate_pages, pages_spec
from jaxllm.cache.rings import OneState, PageTables, Rings, choose_rings, pages_kept
from jaxllm.checks import check_count, check_integer
from jaxllm.inputs import integers
from jaxllm.model.attention import KVSpec
from jaxllm.model.delta_net import StateSpec
from jaxllm.model.devices import out_of_memory
from jaxllm.model.rope import Stretch
from jaxllm.model.sharding import Placement, with_auto_axes
from jaxllm.model.transformer import Model
from pallas_kernels.padding import cdiv

Counts = Int32[Array, " batch"]


class RopeHistory(struct.PyTreeNode):
    """What a cache also keeps if its rows can outgrow the length that RoPE was trained on."""

    rope_lengths: Int32[Array, " batch"]  # By which each row's frequencies were last chosen.
    tokens: Int32[Array, "batch trained_len"]  # To compute a row again with other frequencies.
    steered: Bool[Array, " batch"]  # It has had a hook or embeds, so its tokens cannot give it again.

    def changes_sides(self, stretch: Stretch, cached: Counts, new: Counts) -> Bool[Array, " batch"]:
        """Whether LongRoPE must compute a row's `cached` tokens again before it can take `new` ones."""
        other_side = (cached + new > stretch.trained_len) != (self.rope_lengths > stretch.trained_len)
        return other_side & (cached > 0) & (new > 0) & stretch.recomputes

    def appended(
        self,
        stretch: Stretch,
        tokens: Int32[Array, "batch length"],
        cached: Counts,
        new: Counts,
        steered: bool,
    ) -> tuple["RopeHistory", Counts]:
        """With `new` more tokens; and how many of each row's cached ones must be computed again."""
        unchanged = (new == 0) | (cached > 0) & stretch.keeps_the_prompts
        places = jnp.arange(len(tokens))[:, None], cached[:, None] + jnp.arange(tokens.shape[1])
        history = RopeHistory(
            jnp.where(unchanged, self.rope_lengths, cached + new),
            self.tokens.at[places].set(tokens, mode="drop"),
            self.steered & (cached > 0) | (new > 0) & steered,
        )
        return history, self.changes_sides(stretch, cached, new) * cached


class Cache(struct.PyTreeNode):
    """The keys and values of a batch. Each row owns a run of pages, which in a sliding layer is a ring."""

    pages: Pages
    lengths: Int32[Array, " batch"]
    longest: Int32[Array, " batch"] | None  # Each row's greatest length since it was empty. Only with rings.
    rope_history: RopeHistory | None
    max_len: int = struct.field(pytree_node=False)
    rings: Rings = struct.field(pytree_node=False)
    placement: Placement = struct.field(pytree_node=False)

    def take(self, rows: ArrayLike) -> "Cache":
        """A copy with these rows, in this order; a row may be repeated."""
        indices = integers("rows", rows, (None,), 0, self.lengths.shape[0] - 1)
        return _take(self, indices)

    def truncate(self, lengths: ArrayLike) -> "Cache":
        """Rewinds each row to at most `lengths` tokens. The result shares this cache's pages.

        A row that goes further back than `init_cache`'s `max_rewind` may need keys that are gone, and a
        recurrent layer can go back only to 0. That raises a ValueError; or under `jit`, the row gives NaN
        logits until it is rewound to 0.
        """
        limits = integers("lengths", lengths, self.lengths.shape, 0, self.max_len, broadcast=True)
        cache = self.replace(lengths=jnp.clip(limits, 0, self.lengths))
        if self.longest is not None:
            back = _rewound_too_far(cache.lengths, self.longest, self.rings)
            if not isinstance(back, jax.core.Tracer) and (most := int(back.max())):
                why = (
                    "a recurrent layer's state cannot forget tokens. Keep a copy from cache.take to return to"
                    if OneState() in self.rings
                    else "its sliding layers have freed those pages. "
                    f"Pass init_cache a max_rewind of {most} or more, or None to keep everything"
                )
                raise ValueError(
                    f"row {back.argmax()} cannot be rewound by {most} tokens from its greatest length: "
                    f"{why}; or rewind the row to 0"
                )
        return cache

    def check_made_for(self, model: Model) -> None:
        specs = model.cache_specs
        if (
            self.placement != model.placement
            or [pool is not None for pool in self.pages]
            != [isinstance(spec, KVSpec | StateSpec) for spec in specs]
            or [ring == OneState() for ring in self.rings] != [isinstance(spec, StateSpec) for spec in specs]
            or any(
                ring and isinstance(spec, KVSpec) and (spec.window or self.max_len) > ring.window
                for ring, spec in zip(self.rings, specs, strict=True)
            )
        ):
            raise ValueError("the cache was made for another model, mesh or dtype")

    def page_tables(self) -> PageTables:
        return PageTables.consecutive(self.rings, len(self.lengths), cdiv(self.max_len, PAGE_SIZE))

    def check_can_steer(self, model: Model, new: Counts) -> None:
        if self.rope_history is None:
            return
        stuck = self._steered_across(model, new)
        if not isinstance(stuck, jax.core.Tracer) and stuck.any():
            raise ValueError(
                f"row {stuck.argmax()} would cross LongRoPE's trained length, so its tokens must be computed "
                "again, but a hook has run on them or they came as embeds: rewind it to 0 and prefill all "
                "of it, or use generate"
            )

    def _steered_across(self, model: Model, new: Counts) -> Bool[Array, " batch"]:
        if not ((history := self.rope_history) and (stretch := model.stretch)):
            return jnp.zeros(len(self.lengths), bool)
        return history.steered & history.changes_sides(stretch, self.lengths, new)

    def can_append(self, model: Model, new: Counts) -> Bool[Array, " batch"]:
        fits = (self.lengths + new <= self.max_len) & ~self._steered_across(model, new)
        if self.longest is None:
            return fits
        return fits & ((new == 0) | (_rewound_too_far(self.lengths, self.longest, self.rings) == 0))

    def appended(self, new: Int32[Array, " batch"]) -> "Cache":
        """With `new` more tokens counted in each row."""
        lengths, longest = self.lengths + new, self.longest
        if longest is not None:
            longest = jnp.maximum(jnp.where(self.lengths > 0, longest, 0), lengths)
        return self.replace(lengths=lengths, longest=longest)

    def __repr__(self) -> str:
        return f"Cache(batch={self.lengths.shape[0]}, max_len={self.max_len})"


@functools.partial(jax.jit, static_argnums=2)
def _rewound_too_far(
    lengths: Int32[Array, " batch"], longest: Int32[Array, " batch"], rings: Rings
) -> Int32[Array, " batch"]:
    """How far back each row is from its longest, if a ring has lost keys that it needs; otherwise 0."""
    lost = jnp.stack([ring.has_lost(lengths, longest) for ring in dict.fromkeys(rings) if ring]).any(0)
    return jnp.where(lost, longest - lengths, 0)


@out_of_memory("lower batch or max_len, or pass kv_dtype='int8'")
def init_cache(
    model: Model, batch: int, max_len: int, *, kv_dtype: str | None = None, max_rewind: int | None = 256
) -> Cache:
    """An empty cache for `batch` rows of up to `max_len` tokens.

    A sliding layer keeps its window, and enough before it for `truncate` to go `max_rewind` tokens back from
    the longest that a row has been. With None it keeps everything.
    """
    check_count("batch", batch)
    check_count("max_len", max_len, model.config.max_len)
    slack = max_len if max_rewind is None else max_rewind
    check_integer("max_rewind", slack, 0)
    axis = model.placement.row_axis(batch)
    rings = choose_rings(model, max_len, int(slack))
    counts = tuple(batch * pages_kept(ring, cdiv(max_len, PAGE_SIZE)) for ring in rings)
    pages = allocate_pages(model, counts, PAGE_SIZE, kv_dtype, axis)
    jax.block_until_ready(pages)  # Or a lack of memory would be reported by whatever reads them.

    def zeros(*shape: int, dtype: Any = np.int32) -> Array:
        return jax.device_put(np.zeros(shape, dtype), NamedSharding(model.mesh, PartitionSpec(axis)))

    trained_len = stretch.trained_len if (stretch := model.stretch) else max_len
    history = None
    if max_len > trained_len:
        history = RopeHistory(zeros(batch), zeros(batch, trained_len), zeros(batch, dtype=bool))
    return Cache(
        pages, zeros(batch), zeros(batch) if any(rings) else None, history, max_len, rings, model.placement
    )


@jax.jit
def _take(cache: Cache, rows: Int32[Array, " rows"]) -> Cache:
    batch, placement = cache.lengths.shape[0], cache.placement
    axis = placement.row_axis(rows.shape[0])
    specs = pages_spec(placement, axis), PartitionSpec(axis)

    def take(cache: Cache, rows: Array) -> tuple[Pages, tuple[Any, ...]]:
        def of_rows(array: Array) -> Array:
            taken = array.reshape(batch, -1, *array.shape[1:]).at[rows].get(mode="clip")
            return taken.reshape(-1, *array.shape[1:])

        # A row that does not exist comes out full, so that its next step gives NaN.
        lengths = cache.lengths.at[rows].get(
            mode="fill", fill_value=cache.max_len, wrap_negative_indices=False
        )
        pages, longest, history = jax.tree.map(of_rows, (cache.pages, cache.longest, cache.rope_history))
        shardings = tuple(NamedSharding(placement.automatic.mesh, spec) for spec in specs)
        return jax.lax.with_sharding_constraint((pages, (lengths, longest, history)), shardings)

    pages, (lengths, longest, history) = with_auto_axes(take, placement.mesh, specs)(cache, rows)
    return cache.replace(pages=pages, lengths=lengths, longest=longest, rope_history=history)
