"""Roughly how long a step takes, from its sizes alone: a clock would make equal calls take unequal steps."""

import math
import operator
from collections import defaultdict
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.cache.pages import page_bytes, state_bytes
from jaxllm.engine.limits import Limits
from jaxllm.engine.scheduling.plan import Step
from jaxllm.model.attention import KVSpec
from jaxllm.model.experts import expected_experts
from jaxllm.model.linear import Linear
from jaxllm.model.shared_attention import cache_owners
from jaxllm.model.transformer import Model
from pallas_kernels.matmul.weight import PackedWeight
from pallas_kernels.padding import cdiv


class Chip(NamedTuple):
    """Drafting needs only the ratios, which differ little between chips of one kind."""

    bytes_per_second: float
    products_per_second: float
    layer_seconds: float  # Its launches.
    step_seconds: float
    wait_seconds: float  # What the device idles when the host reads a step before it plans the next.


_CPU = Chip(26e9, 80e9, 50e-6, 300e-6, 300e-6)
_ACCELERATOR = Chip(3e12, 350e12, 12e-6, 100e-6, 1300e-6)
_ACCELERATOR_IN_FLOAT32 = _ACCELERATOR._replace(products_per_second=30e12)
# Plain XLA unpacks quantised weights anew for each token, at about a byte's cost, or else once for all.
_MOST_UNPACKINGS = 4


class _Seconds(NamedTuple):
    """What it takes to go over some weights once."""

    reading: float
    multiplying: float  # By one token.
    unpacking: float


def _seconds(weights: Any, model: Model, chip: Chip) -> _Seconds:
    """As if the model axis divided them all."""
    shards = model.placement.devices_for("mlp")
    stored = sum(array.nbytes for array in jax.tree.leaves(weights)) / shards
    packed = floats = 0.0
    for node in jax.tree.leaves(weights, is_leaf=lambda node: isinstance(node, Linear)):
        for part in jax.tree.leaves(node, is_leaf=lambda part: isinstance(part, PackedWeight)):
            if isinstance(part, PackedWeight):  # Its shape is that of one shard of one matrix.
                packed += math.prod(part.shape) * (getattr(node, "experts", None) or 1)
            else:
                floats += part.size
    products = (packed + floats / shards) / chip.products_per_second
    unpacking = packed / chip.bytes_per_second if model.kernels == "xla" else 0.0
    return _Seconds(stored / chip.bytes_per_second, products, unpacking)


class Costs:
    """Of one model's steps, in seconds on a typical chip of its kind."""

    def __init__(self, model: Model, limits: Limits) -> None:
        chip = _ACCELERATOR_IN_FLOAT32 if model.dtype == jnp.float32 else _ACCELERATOR
        chip = _CPU if model.mesh.devices.flat[0].platform == "cpu" else chip
        by_choice = defaultdict(list)
        for choice in model.choices():
            by_choice[choice.experts, choice.top_k].append(choice.weights)
        self._chosen = [(*sizes, _seconds(weights, model, chip)) for sizes, weights in by_choice.items()]
        whole = _seconds((model.layers, model.head or model.embedding), model, chip)
        reading, self._token, self._unpacking = map(
            operator.sub, whole, _seconds([*by_choice.values()], model, chip)
        )
        self._fixed = chip.step_seconds + len(model.layers) * chip.layer_seconds + reading
        self._expert_shards = model.placement.shards("experts")
        self.wait = chip.wait_seconds
        by_window = defaultdict(list)
        for layer in (model.layers[owner] for owner in cache_owners(model.cache_specs)):
            if isinstance(spec := layer.cache_spec, KVSpec):
                by_window[spec.window or limits.max_len].append(layer)
        self._state_seconds = 2 * state_bytes(model) / chip.bytes_per_second  # It is read and written.
        self._page_size = limits.page_size
        self._page_seconds = {
            window: page_bytes(model.replace(layers=tuple(layers)), limits.page_size, limits.kv_dtype)
            / chip.bytes_per_second
            for window, layers in by_window.items()
        }

    def attention(self, step: Step) -> float:
        """Of reading the cache for the sequences of `step`, on the replica that has most to read."""
        return max(
            self._state_seconds * len(plan.chunks)
            + sum(
                seconds * sum(cdiv(min(chunk.start + 1, window), self._page_size) for chunk in plan.chunks)
                for window, seconds in self._page_seconds.items()
            )
            for plan in step
        )

    def step(self, tokens: int, attention: float, real: int | None = None) -> float:
        """Of a step of this many tokens, all or some of them `real`, whose attention takes this long."""
        unpacking = min(tokens, _MOST_UNPACKINGS) * self._unpacking
        return self._fixed + tokens * self._token + unpacking + attention + self.experts(real or tokens)

    def experts(self, tokens: int) -> float:
        """The part of a step that goes to the experts which these tokens choose. Padding chooses none."""
        total = 0.0
        for experts, top_k, seconds in self._chosen:
            read, multiplied = expected_experts(experts, top_k, tokens) / experts, tokens * top_k / experts
            total += read * seconds.reading + multiplied * seconds.multiplying
            total += min(multiplied, _MOST_UNPACKINGS * read) * seconds.unpacking
        return total / self._expert_shards
