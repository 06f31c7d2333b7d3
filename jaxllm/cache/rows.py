"""The cache of the pure functions, in which each row owns its pages."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike
from jaxtyping import Array, Int32

from jaxllm.cache.pages import PAGE_SIZE, Pages, allocate_pages, pages_spec
from jaxllm.checks import check_count
from jaxllm.inputs import integers
from jaxllm.model.devices import out_of_memory
from jaxllm.model.rope import Stretch
from jaxllm.model.sharding import Placement, with_auto_axes
from jaxllm.model.transformer import Model


class RopeHistory(struct.PyTreeNode):
    """What a cache also keeps if its rows can outgrow the length that RoPE was trained on."""

    rope_lengths: Int32[Array, " batch"]  # By which each row's frequencies were last chosen.
    tokens: Int32[Array, "batch trained_len"]  # To compute a row again with other frequencies.

    def appended(
        self,
        stretch: Stretch,
        tokens: Int32[Array, "batch length"],
        cached: Int32[Array, " batch"],
        new: Int32[Array, " batch"],
    ) -> tuple["RopeHistory", Int32[Array, " batch"]]:
        """With `new` more tokens; and how many of each row's cached ones LongRoPE must compute again."""
        unchanged = (new == 0) | (cached > 0) & stretch.keeps_the_prompts
        lengths = jnp.where(unchanged, self.rope_lengths, cached + new)
        stale = (lengths > stretch.trained_len) != (self.rope_lengths > stretch.trained_len)
        places = jnp.arange(len(tokens))[:, None], cached[:, None] + jnp.arange(tokens.shape[1])
        return RopeHistory(lengths, self.tokens.at[places].set(tokens, mode="drop")), stale * cached


class Cache(struct.PyTreeNode):
    """The keys and values of a batch. Each row owns a run of consecutive pages."""

    pages: Pages
    lengths: Int32[Array, " batch"]
    rope_history: RopeHistory | None
    max_len: int = struct.field(pytree_node=False)
    placement: Placement = struct.field(pytree_node=False)

    def take(self, rows: ArrayLike) -> "Cache":
        """A copy with these rows, in this order; a row may be repeated."""
        indices = integers("rows", rows, (None,), 0, self.lengths.shape[0] - 1)
        return _take(self, indices)

    def truncate(self, lengths: ArrayLike) -> "Cache":
        """Rewinds each row to at most `lengths` tokens. The result shares this cache's pages."""
        limits = integers("lengths", lengths, self.lengths.shape, 0, self.max_len, broadcast=True)
        return self.replace(lengths=jnp.clip(limits, 0, self.lengths))

    def __repr__(self) -> str:
        return f"Cache(batch={self.lengths.shape[0]}, max_len={self.max_len})"


@out_of_memory("lower batch or max_len, or pass kv_dtype='int8'")
def init_cache(model: Model, batch: int, max_len: int, *, kv_dtype: str | None = None) -> Cache:
    """An empty cache for `batch` rows of up to `max_len` tokens."""
    check_count("batch", batch)
    check_count("max_len", max_len, model.config.max_len)
    axis = model.placement.row_axis(batch)
    pages = allocate_pages(model, batch * -(-max_len // PAGE_SIZE), PAGE_SIZE, kv_dtype, axis)
    jax.block_until_ready(pages)  # Or a lack of memory would be reported by whatever reads them.

    def zeros(*shape: int) -> Array:
        return jax.device_put(np.zeros(shape, np.int32), NamedSharding(model.mesh, PartitionSpec(axis)))

    trained_len = stretch.trained_len if (stretch := model.stretch) else max_len
    history = RopeHistory(zeros(batch), zeros(batch, trained_len)) if max_len > trained_len else None
    return Cache(pages, zeros(batch), history, max_len, model.placement)


@jax.jit
def _take(cache: Cache, rows: Int32[Array, " rows"]) -> Cache:
    batch, placement = cache.lengths.shape[0], cache.placement
    axis = placement.row_axis(rows.shape[0])
    specs = pages_spec(placement, axis), PartitionSpec(axis)

    def take(cache: Cache, rows: Array) -> tuple[Pages, tuple[Array, RopeHistory | None]]:
        def of_rows(array: Array) -> Array:
            taken = array.reshape(batch, -1, *array.shape[1:]).at[rows].get(mode="clip")
            return taken.reshape(-1, *array.shape[1:])

        # A row that does not exist comes out full, so that its next step gives NaN.
        lengths = cache.lengths.at[rows].get(
            mode="fill", fill_value=cache.max_len, wrap_negative_indices=False
        )
        pages, history = jax.tree.map(of_rows, (cache.pages, cache.rope_history))
        shardings = tuple(NamedSharding(placement.automatic.mesh, spec) for spec in specs)
        return jax.lax.with_sharding_constraint((pages, (lengths, history)), shardings)

    pages, (lengths, history) = with_auto_axes(take, placement.mesh, specs)(cache, rows)
    return cache.replace(pages=pages, lengths=lengths, rope_history=history)
