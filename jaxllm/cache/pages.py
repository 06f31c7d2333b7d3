"""Pools of KV pages, and of recurrent layers' states, on the devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int32

from jaxllm.checks import must_be
from jaxllm.model.attention import KVSpec, PagedKV
from jaxllm.model.delta_net import RecurrentState, StateSpec
from jaxllm.model.devices import total_bytes
from jaxllm.model.sharding import Placement
from jaxllm.model.transformer import CacheSpec, Model, on_shards
from pallas_kernels.attention import RaggedBatch, empty_pages
from pallas_kernels.backend import Backend
from pallas_kernels.delta_rule import Runs, empty_states

PAGE_SIZE = 64

Pages = tuple[Any, ...]  # Pools, each of one layer or of several that share it. None where there is none.


def pages_spec(placement: Placement, row_axis: tuple[str, ...] | None = None) -> PartitionSpec:
    return PartitionSpec(row_axis, *placement.spec("heads"))


def local_pages(
    model: Model, pages: int | tuple[int, ...], page_size: int, kv_dtype: str | None, drafts: int = 0
) -> Pages:
    """One device's share of an empty pool. `pages` is one number, or one for each layer.

    A recurrent layer gets that many slots, each with room for `drafts`.
    """
    if kv_dtype not in (None, "int8", model.dtype.name):
        raise must_be("kv_dtype", "None or 'int8'", kv_dtype)
    dtype = jnp.dtype(kv_dtype or model.dtype)
    on_cpu = model.mesh.devices.flat[0].platform == "cpu"
    if dtype == jnp.bfloat16 and on_cpu and jax.__version_info__ < (0, 11):
        # That XLA would widen the whole pool and narrow it again at every step.
        dtype = jnp.dtype(jnp.float32)

    def pool(spec: CacheSpec, count: int) -> Any:
        if isinstance(spec, StateSpec):
            return empty_states(count, spec.local_sizes(model.placement), model.dtype, drafts)
        if not isinstance(spec, KVSpec):
            return None
        return empty_pages(
            count, spec.local_heads(model.placement), page_size, spec.head_dim, dtype, model.kernels
        )

    return tuple(map(pool, model.cache_specs, np.broadcast_to(pages, len(model.layers)).tolist()))


def by_layer(model: Model, pages: int, slots: int) -> tuple[int, ...]:
    return tuple(slots if isinstance(spec, StateSpec) else pages for spec in model.cache_specs)


@functools.partial(jax.jit, static_argnames=("pages", "page_size", "kv_dtype", "row_axis", "drafts"))
def allocate_pages(
    model: Model,
    pages: int | tuple[int, ...],
    page_size: int,
    kv_dtype: str | None = None,
    row_axis: tuple[str, ...] | None = None,
    drafts: int = 0,
) -> Pages:
    """An empty pool. With `row_axis`, the devices along it share the pages out."""
    share = jax.tree.map(lambda count: count // model.placement.replicas, pages) if row_axis else pages
    allocate = functools.partial(
        local_pages, pages=share, page_size=page_size, kv_dtype=kv_dtype, drafts=drafts
    )
    return on_shards(allocate, model, (), pages_spec(model.placement, row_axis))()


def page_bytes(model: Model, page_size: int, kv_dtype: str | None = None) -> int:
    """What one page of all layers takes on each device."""
    return total_bytes(jax.eval_shape(lambda: local_pages(model, by_layer(model, 1, 0), page_size, kv_dtype)))


def state_bytes(model: Model, drafts: int = 0) -> int:
    """What one sequence's states in all recurrent layers take on each device."""
    return total_bytes(
        jax.eval_shape(lambda: local_pages(model, by_layer(model, 0, 1), PAGE_SIZE, None, drafts))
    )


def copy_pages(pages: Pages, sources: Int32[Array, " copies"], targets: Int32[Array, " copies"]) -> Pages:
    """Copies whole pages. A target outside the pool is skipped."""

    def copy(pool: Array) -> Array:
        return pool.at[targets].set(pool[sources], mode="drop", wrap_negative_indices=False)

    return jax.tree.map(copy, pages)


class PagedCaches:
    """The layers' caches during a step. Layers may share a pool, if their tables name different pages.

    `places` has each layer's index into `pools` and into `batches`, or None if it keeps nothing.
    """

    def __init__(
        self,
        pools: Pages,
        batches: Sequence[RaggedBatch | Runs],
        places: Sequence[tuple[int, int] | None],
        kernels: Backend,
    ) -> None:
        self._pools, self._batches, self._places, self._kernels = list(pools), batches, places, kernels

    @property
    def pools(self) -> Pages:
        """With all that the layers have written so far."""
        return tuple(self._pools)

    def __getitem__(self, layer: int) -> PagedKV | RecurrentState | None:
        if (place := self._places[layer]) is None:
            return None
        pool, batch = self._pools[place[0]], self._batches[place[1]]
        return RecurrentState(pool, batch) if isinstance(batch, Runs) else PagedKV(pool, batch, self._kernels)

    def __setitem__(self, layer: int, cache: PagedKV | RecurrentState) -> None:
        if place := self._places[layer]:
            self._pools[place[0]] = cache.pages
