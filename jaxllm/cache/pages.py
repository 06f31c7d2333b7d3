"""Pools of KV pages on the devices."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jaxtyping import Array, Int32

from jaxllm.checks import must_be
from jaxllm.model.attention import PagedKV
from jaxllm.model.devices import total_bytes
from jaxllm.model.sharding import Placement
from jaxllm.model.transformer import Model, on_shards
from pallas_kernels.attention import RaggedBatch, empty_pages
from pallas_kernels.backend import Backend

PAGE_SIZE = 64

Pages = tuple[Any, ...]  # Pools, each of one layer or of several that share it. None where there is none.


def pages_spec(placement: Placement, row_axis: tuple[str, ...] | None = None) -> PartitionSpec:
    return PartitionSpec(row_axis, *placement.spec("heads"))


def local_pages(model: Model, pages: int | tuple[int, ...], page_size: int, kv_dtype: str | None) -> Pages:
    """One device's share of an empty pool. `pages` is one number, or one for each layer."""
    if kv_dtype not in (None, "int8", model.dtype.name):
        raise must_be("kv_dtype", "None or 'int8'", kv_dtype)
    dtype = jnp.dtype(kv_dtype or model.dtype)
    on_cpu = model.mesh.devices.flat[0].platform == "cpu"
    if dtype == jnp.bfloat16 and on_cpu and jax.__version_info__ < (0, 11):
        # That XLA would widen the whole pool and narrow it again at every step.
        dtype = jnp.dtype(jnp.float32)
    return tuple(
        spec
        and empty_pages(
            count, spec.local_heads(model.placement), page_size, spec.head_dim, dtype, model.kernels
        )
        for spec, count in zip(
            model.cache_specs, np.broadcast_to(pages, len(model.layers)).tolist(), strict=True
        )
    )


@functools.partial(jax.jit, static_argnames=("pages", "page_size", "kv_dtype", "row_axis"))
def allocate_pages(
    model: Model,
    pages: int | tuple[int, ...],
    page_size: int,
    kv_dtype: str | None = None,
    row_axis: tuple[str, ...] | None = None,
) -> Pages:
    """An empty pool. With `row_axis`, the devices along it share the pages out."""
    share = jax.tree.map(lambda count: count // model.placement.replicas, pages) if row_axis else pages
    allocate = functools.partial(local_pages, pages=share, page_size=page_size, kv_dtype=kv_dtype)
    return on_shards(allocate, model, (), pages_spec(model.placement, row_axis))()


def page_bytes(model: Model, page_size: int, kv_dtype: str | None = None) -> int:
    """What one page of all layers takes on each device."""
    return total_bytes(jax.eval_shape(lambda: local_pages(model, 1, page_size, kv_dtype)))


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
        batches: Sequence[RaggedBatch],
        places: Sequence[tuple[int, int] | None],
        kernels: Backend,
    ) -> None:
        self._pools, self._batches, self._places, self._kernels = list(pools), batches, places, kernels

    @property
    def pools(self) -> Pages:
        """With all that the layers have written so far."""
        return tuple(self._pools)

    def __getitem__(self, layer: int) -> PagedKV | None:
        place = self._places[layer]
        return (
            None if place is None else PagedKV(self._pools[place[0]], self._batches[place[1]], self._kernels)
        )

    def __setitem__(self, layer: int, cache: PagedKV) -> None:
        if place := self._places[layer]:
            self._pools[place[0]] = cache.pages
