"""Rounding sizes up to what a kernel's tiles need."""

import jax.numpy as jnp
from jaxtyping import Array


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def pad_to(array: Array, *sizes: int) -> Array:
    """Appends zeros until the last axes have these sizes."""
    target = (*array.shape[: array.ndim - len(sizes)], *sizes)
    if target == array.shape:
        return array
    return jnp.pad(array, [(0, new - old) for new, old in zip(target, array.shape, strict=True)])
