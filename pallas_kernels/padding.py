"""Rounding sizes up to what a kernel's tiles need."""

from typing import overload

import jax.numpy as jnp
from jaxtyping import Array


@overload
def cdiv(size: int, divisor: int) -> int: ...
@overload
def cdiv(size: Array, divisor: int) -> Array: ...
def cdiv(size: int | Array, divisor: int) -> int | Array:
    """Divides and rounds up. JAX's own `cdiv` would import Pallas, which the XLA back end does without."""
    return (size + divisor - 1) // divisor


def round_up(size: int, multiple: int) -> int:
    return cdiv(size, multiple) * multiple


def pad_to(array: Array, *sizes: int) -> Array:
    """Appends zeros until the last axes have these sizes."""
    target = (*array.shape[: array.ndim - len(sizes)], *sizes)
    if target == array.shape:
        return array
    return jnp.pad(array, [(0, new - old) for new, old in zip(target, array.shape, strict=True)])
