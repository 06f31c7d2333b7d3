"""Roughly how long a step takes, from its sizes alone: a clock would make equal calls take unequal steps."""

import math
from collections import defaultdict
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxllm.cache.pages import page_bytes
from jaxllm.engine.limits import Limits
from jaxllm.engine.scheduling.plan import Step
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


class Costs:
    """Of one model's steps, in seconds on a typical chip of its kind."""

    def __init__(self, model: Model, limits: Limits) -> None:
        chip = _ACCELERATOR_IN_FLOAT32 if model.dtype == jnp.float32 else _ACCELERATOR
        chip = _CPU if model.mesh.devices.flat[0].platform == "cpu" else chip
        shards = model.mesh.size // limits.replicas
        weights = model.layers, model.head or model.embedding
        stored = sum(array.nbytes for array in jax.tree.leaves(weights)) / shards
        parts = jax.tree.leaves(weights, is_leaf=lambda part: isinstance(part, PackedWeight))
        packed = sum(math.prod(part.shape) for part in parts if isinstance(part, PackedWeight))
        floats = sum(part.size for part in parts if not isinstance(part, PackedWeight)) / shards

        self.wait = chip.wait_seconds
        self._fixed = chip.step_seconds + len(model.layers) * chip.layer_seconds
        self._fixed += stored / chip.bytes_per_second
        self._token = (packed + floats) / chip.products_per_second
        self._unpacking = packed / chip.bytes_per_second if model.kernels == "xla" else 0.0
        by_window = defaultdict(list)
        for layer, spec in zip(model.layers, model.cache_specs, strict=True):
            if spec:
                by_window[spec.window or limits.max_len].append(layer)
        self._page_size = limits.page_size
        self._page_seconds = {
            window: page_bytes(model.replace(layers=tuple(layers)), limits.page_size, limits.kv_dtype)
            / chip.bytes_per_second
            for window, layers in by_window.items()
        }

    def attention(self, step: Step) -> float:
        """Of reading the cache for the sequences of `step`, on the replica that has most to read."""
        return max(
            sum(
                seconds * sum(cdiv(min(chunk.start + 1, window), self._page_size) for chunk in plan.chunks)
                for window, seconds in self._page_seconds.items()
            )
            for plan in step
        )

    def step(self, tokens: int, attention: float) -> float:
        """Of a step that computes this many tokens, and whose attention takes this long."""
        unpacking = min(tokens, _MOST_UNPACKINGS) * self._unpacking
        return self._fixed + tokens * self._token + unpacking + attention
