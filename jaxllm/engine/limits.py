"""The engine's sizes: what the user asked for, and what the device's memory makes of the rest."""

import bisect
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any, Literal

from jaxllm.cache.groups import CacheGroup, choose_groups
from jaxllm.cache.pages import PAGE_SIZE, page_bytes, state_bytes
from jaxllm.checks import check_count, check_integer
from jaxllm.engine.options import Sampling
from jaxllm.errors import ContextLengthError, InputError, attributed_to
from jaxllm.model.transformer import Model
from pallas_kernels.attention import FEW_TOKENS
from pallas_kernels.backend import LANES
from pallas_kernels.padding import cdiv

Speculate = Literal["ngram"] | Model | None

_GIB = 2**30
_CPU_POOL_BYTES = _GIB // 2
_SHARE_OF_FREE_MEMORY = 0.9
_SMALLEST_BATCH = 4  # That the memory for recurrent states is allowed to bring the default down to.
_PADDED_GROUPS = 1.3  # The experts' rows with their padding, over those without.

# A step's tokens are padded to powers of two, and to the midpoints from where padding costs real time.
BUCKETS = (1, 4, 8, 16, 32, 64, 128, *(size << shift for shift in range(16) for size in (256, 384)))
MAX_DRAFTS = FEW_TOKENS - 1  # For one sequence in a step, which attention takes in one launch.
# The tokens of each step that verifies drafts, and its sequences. Fewer sequences get more of the chip each.
_VERIFY_SIZES = {8: 1, 16: 4, 32: 8, 64: 32, 128: 64, 256: 128}


def verify_sizes(max_batch: int, max_batch_tokens: int) -> dict[int, int]:
    """Those of `_VERIFY_SIZES` that an engine with these limits can use."""
    return {
        min(tokens, max_batch_tokens): min(sequences, max_batch)
        for tokens, sequences in _VERIFY_SIZES.items()
        if tokens // 2 < min(max_batch * (MAX_DRAFTS + 1), max_batch_tokens)
    }


def _rounded(count: int) -> int:
    """So that a few bytes more or less in use do not miss the compilation cache."""
    return count - count % 2 ** max(count.bit_length() - 6, 0)


def _activation_bytes(model: Model) -> int:
    """Of one token in a layer. Experts hold copies of it, in groups that are padded to whole tiles."""
    hidden = model.config.hidden_size
    routed = max((choice.activations for choice in model.choices()), default=0)
    return max(64 * hidden, 16 * hidden + int(_PADDED_GROUPS * routed * model.dtype.itemsize))


@dataclasses.dataclass(frozen=True, kw_only=True)
class EngineOptions:
    """The options of `LLM` that are not `load`'s. None leaves a size to `Limits.choose`."""

    max_len: int | None = None
    max_batch: int | None = None
    max_batch_tokens: int | None = None
    cache_tokens: int | None = None
    page_size: int = PAGE_SIZE
    kv_dtype: str | None = None
    prefix_cache: bool = True

    def __post_init__(self) -> None:
        check_integer("page_size", self.page_size, 1)
        for name, least in {"max_len": 2, "max_batch": 1, "max_batch_tokens": 1, "cache_tokens": 2}.items():
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), least)

    def check_against(self, model: Model) -> None:
        if self.max_len is not None:
            check_count("max_len", self.max_len, model.config.max_len)
        with attributed_to("page_size"):
            page_bytes(model, self.page_size, self.kv_dtype)  # Raises for a layout that the kernels lack.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Limits:
    """The sizes of each replica."""

    max_len: int
    max_batch: int
    max_batch_tokens: int
    pages: int  # Each has room for `page_size` tokens in every layer.
    page_size: int
    kv_dtype: str | None = None
    prefix_cache: bool = True
    replicas: int = 1
    speculates: bool = False
    groups: tuple[CacheGroup, ...] = (CacheGroup(),)
    window_stride: int = 1  # A window's table starts at a multiple of this many pages.
    recurrent: bool = False
    state_slots: int = 0  # Each holds a sequence's states in every recurrent layer, or a snapshot of them.

    @property
    def tables(self) -> int:
        """Of a sequence. The pools hold this many times `pages`, each page for that share of the layers."""
        return sum(group.tables for group in self.groups)

    @property
    def pool_size(self) -> int:
        return self.pages * self.tables

    def table_width(self, window: int | None, new: int) -> int:
        """The pages that a step of `new` tokens can reach, after any drafts that are yet to be accepted."""
        reach = self.max_len
        if window:
            reach = min(reach, self.window_stride * self.page_size - 1 + window - 1 + MAX_DRAFTS + new)
        return cdiv(reach, self.page_size)

    def most_places(self, window: int | None) -> int:
        """The most pages that a sequence has in one table."""
        return self.table_width(window, max(self.max_batch_tokens, MAX_DRAFTS + 1))

    def pages_needed(self, length: int) -> int:
        """The most of `pages` that a sequence of this length takes, which it does while it is prefilled."""
        places = cdiv(length, self.page_size)
        return cdiv(
            sum(count * min(places, self.most_places(size)) for size, count in self.groups), self.tables
        )

    @functools.cached_property
    def longest(self) -> int:
        """The longest sequence, up to `max_len`, that fits. With windows it can pass `cache_tokens`."""
        return bisect.bisect_right(range(1, self.max_len + 1), self.pages, key=self.pages_needed)

    def for_model(self, model: Model) -> "Limits":
        """With the cache groups of this model's layers."""
        # A TPU keeps an int8 token's scale in the lane of its position, which a table's start must not move.
        by_lane = model.kernels == "tpu" and self.kv_dtype == "int8"
        stride = cdiv(LANES, self.page_size) if by_lane else 1
        groups = choose_groups(model.cache_specs, self.max_len)
        return dataclasses.replace(self, groups=groups, window_stride=stride, recurrent=model.is_recurrent)

    @property
    def prompts_at_once(self) -> int:
        """How many of a large call's prompts join the queue together."""
        return self.max_batch * self.replicas

    @property
    def cache_tokens(self) -> int:
        return self.pages * self.page_size

    @property
    def out_of_memory_advice(self) -> str:
        return (
            f"lower cache_tokens ({self.cache_tokens}) to leave more room for a step, "
            f"or else max_batch_tokens ({self.max_batch_tokens}) or max_batch ({self.max_batch})"
        )

    def check_prompt(self, index: int, length: int, new: int) -> None:
        """Refuses a prompt that leaves no room for a new token, or that could outgrow the whole pool."""
        needed, held = min(length + new, self.max_len), self.longest
        if length + min(new, 1) > self.max_len:
            room = ", which must leave room for a new one" if new else ""
            full = dataclasses.replace(self, max_len=self.max_len + 1).longest == self.max_len
            why = "; that is all the cache holds, see cache_tokens" if full else ""
            raise ContextLengthError.of_prompt(
                index, f"has {length} tokens, but max_len is {self.max_len}{room}{why}"
            )
        if needed > held:
            raise ContextLengthError.of_prompt(
                index,
                f"and its completion need {needed} tokens, but the cache holds {held}; "
                "lower max_tokens or raise cache_tokens",
            )

    def chat_sampling(self, length: int, options: Mapping[str, Any]) -> Sampling:
        """Unless the `options` limit it, a reply may take all the room after a prompt of this `length`."""
        room = self.longest - length
        return Sampling(**{"max_tokens": max(room, options.get("min_tokens", 0), 1), **options})

    @staticmethod
    def choose(
        model: Model, options: EngineOptions, memory: tuple[int, int] | None, speculate: Speculate = None
    ) -> "Limits":
        """`memory` is a device's total and free bytes, or None on CPU."""
        batch, batch_tokens = (
            (32, 512) if memory is None else (128, 2048) if memory[0] < 24 * _GIB else (512, 8192)
        )
        batch_tokens = options.max_batch_tokens or max(batch_tokens, options.max_batch or 0)
        batch = min(options.max_batch or batch, batch_tokens)

        size, config = options.page_size, model.config
        max_len = options.max_len or config.max_len
        models = [each for each in (model, speculate) if isinstance(each, Model)]
        one_page = max(sum(page_bytes(each, size, options.kv_dtype) for each in models), 1)
        limits = Limits(
            max_len=max_len,
            max_batch=batch,
            max_batch_tokens=batch_tokens,
            pages=0,
            page_size=size,
            kv_dtype=options.kv_dtype,
            prefix_cache=options.prefix_cache,
            replicas=model.placement.replicas,
            speculates=speculate is not None,
        ).for_model(model)
        one_slot = sum(state_bytes(each, MAX_DRAFTS * limits.speculates) for each in models)

        def with_states(room: float) -> "Limits":
            """They get `room` bytes, or what a batch that the user chose needs. Spare slots are snapshots."""
            if not one_slot:
                return limits
            fewest, spare = options.max_batch or min(batch, _SMALLEST_BATCH), options.prefix_cache
            slots = min(max(_rounded(int(room // one_slot)), fewest + spare), batch * (1 + spare))
            running = max(min(batch, slots - spare * cdiv(slots, 8)), fewest)
            return dataclasses.replace(limits, state_slots=slots, max_batch=running)

        if options.cache_tokens:
            pages = cdiv(options.cache_tokens, size)
            limits = with_states(pages * one_page)
            if memory and (needed := pages * one_page + limits.state_slots * one_slot) > memory[1]:
                raise InputError(
                    f"cache_tokens={options.cache_tokens} takes {needed / 1e9:.1f} GB a device, "
                    f"and {memory[1] / 1e9:.1f} GB are free",
                    "cache_tokens",
                )
        elif memory is None:
            pages = max(_CPU_POOL_BYTES // one_page, limits.pages_needed(options.max_len or 2))
            limits = with_states(_CPU_POOL_BYTES)
        else:
            # Several copies of the logits and the penalties' tables, and one layer's activations.
            rows = max([batch, *(verify_sizes(batch, batch_tokens) if speculate else ())])
            workspace = 32 * rows * config.vocab_size + batch_tokens * _activation_bytes(model)
            room = int(_SHARE_OF_FREE_MEMORY * (memory[1] - workspace))
            limits = with_states(room / 2)
            pages = _rounded((room - limits.state_slots * one_slot) // one_page)
            if pages < 1:
                raise ValueError(
                    f"the device has {memory[1] / 1e9:.1f} GB free, which leaves nothing for the KV cache; "
                    "release() any other LLM, or lower max_batch and max_batch_tokens"
                )
        if not options.cache_tokens:
            pages = min(pages, limits.max_batch * cdiv(max_len, size))
        limits = dataclasses.replace(limits, pages=pages)
        return dataclasses.replace(limits, max_len=options.max_len or limits.longest)
