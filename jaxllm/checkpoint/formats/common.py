"""Checks on settings and tensors that the formats share."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.quantization.rounding import Rounding
from pallas_kernels.padding import cdiv


def lowercase(value: Any) -> str:
    return str(value).lower()


def require(format: str, key: str, value: Any, *supported: Any) -> None:
    if value not in supported:
        choices = "" if supported == (None,) else f"; it must be {' or '.join(map(repr, supported))}"
        raise ValueError(f"{format} with {key}={value!r} is not supported{choices}")


def narrowest(roundings: Iterable[Rounding]) -> Rounding | None:
    """The estimate for a file that mixes formats, so that none that would fit is refused."""
    return min(roundings, key=lambda each: each.bits, default=None)


def bits_of(name: str, words: int, inputs: int) -> int:
    for bits in (4, 8):
        if words == cdiv(inputs * bits, 32):
            return bits
    raise ValueError(f"{name} has {words} words for {inputs} inputs, which fits neither 4 bits nor 8")


def group_size_of(
    name: str, groups: int, inputs: int, configured: Iterable[int | None], of: str = "inputs"
) -> int:
    """The last group may be short, so the count alone does not give the size."""
    for size in (inputs, *configured):
        if size and size > 0 and cdiv(inputs, size) == groups:
            return size
    raise ValueError(f"{name} has {groups} groups for {inputs} {of}, which fits no configured group_size")


def group_index(tensors: Tensors, name: str, inputs: int, required: bool) -> Tensor | None:
    return tensors.take(name, inputs, integer=True) if required or name in tensors else None


def input_order(module: str, index: Tensor | None, size: int) -> Int32[np.ndarray, " inputs"] | None:
    """The inputs sorted by group, unless they are so already."""
    if index is None:
        return None
    groups = index.read()
    in_order = np.arange(len(groups)) // size
    if (groups == in_order).all() or (groups == -1).all():
        return None
    order = np.argsort(groups, kind="stable")
    if (groups[order] != in_order).any():
        raise ValueError(f"the g_idx of {module} does not put {size} inputs in each group")
    return order.astype(np.int32)
