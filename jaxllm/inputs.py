"""Checks on the pure functions' arguments. Arrays on a device are never read back for this."""

from typing import Any

import jax
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Int

from jaxllm.checks import must_be
from jaxllm.errors import InputError


def check_key(key: Any) -> None:
    if not isinstance(key, jax.Array | np.ndarray):
        raise must_be("key", "a JAX random key, such as jax.random.key(0)", key)


def on_device(value: Any) -> bool:
    """Whether `value` is a JAX array, or a list with one in it."""
    return any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value))


def as_array(
    name: str, value: Any, shape: tuple[int | None, ...], kinds: str, broadcast: bool = False
) -> Any:
    """`value` with this shape, in which None is any size but 0, and one of these NumPy dtype kinds."""
    if on_device(value):
        array: Any = jax.numpy.asarray(value)
    else:
        try:
            array = np.asarray(value)
        except ValueError as error:
            raise InputError(f"the rows of {name} differ in length; pad them on the right", name) from error
    if broadcast and array.ndim == 0:
        array = array.__array_namespace__().broadcast_to(array, shape)
    if array.size == 0:
        raise InputError.of_option(name, "is empty")
    if array.ndim != len(shape) or any(
        want not in (None, got) for want, got in zip(shape, array.shape, strict=True)
    ):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise InputError.of_option(name, f"must have shape [{wanted}], not {list(array.shape)}")
    if ("f" if jax.dtypes.issubdtype(array.dtype, np.floating) else array.dtype.kind) not in kinds:
        wanted = {"b": "booleans", "f": "floats", "i": "integers"}[kinds[0]]
        raise InputError.of_option(name, f"must hold {wanted}, not {array.dtype}")
    return array


def integers(
    name: str, value: Any, shape: tuple[int | None, ...], low: int, high: int, broadcast: bool = False
) -> Any:
    """`value` as int32, from `low` to `high` if it is on the host."""
    array = as_array(name, value, shape, "iu", broadcast)
    if isinstance(array, np.ndarray) and len(wrong := np.argwhere((array < low) | (array > high))):
        index = tuple(wrong[0].tolist())
        raise InputError(f"{name}{list(index)} is {array[index]}, but must be from {low} to {high}", name)
    return array.astype(np.int32)


def padded_prompts(
    tokens: ArrayLike, lengths: ArrayLike | None, vocab_size: int, batch: int | None, shortest: int
) -> tuple[Any, Any]:
    """Right-padded tokens and their lengths. Padding may hold any integer."""
    ids = as_array("tokens", tokens, (batch, None), "iu")
    rows, width = ids.shape
    counts = integers("lengths", width if lengths is None else lengths, (rows,), 0, width, broadcast=True)
    if isinstance(counts, np.ndarray):
        if counts.min() < shortest:
            raise InputError.of_prompt(int(counts.argmin()), "is empty")
        if isinstance(ids, np.ndarray):
            real = np.where(np.arange(width) < counts[:, None], ids, 0)
            ids = integers("tokens", real, (rows, width), 0, vocab_size - 1)
    return ids.astype(np.int32), counts


def check_one_input(tokens: ArrayLike | None, embeds: ArrayLike | None) -> None:
    if tokens is not None and embeds is not None:
        raise InputError.of_option("embeds", "take the place of tokens, so pass None for those")


def padded_inputs(
    tokens: ArrayLike | None,
    lengths: ArrayLike | None,
    embeds: ArrayLike | None,
    vocab_size: int,
    hidden_size: int,
    shortest: int,
    batch: int | None = None,
) -> tuple[Any, Any, Any]:
    """`padded_prompts`, and the `embeds` if there are any. Without tokens, it gives zeros for them."""
    if embeds is None:
        if tokens is None:
            raise InputError.of_option("tokens", "may be None only with embeds")
        return *padded_prompts(tokens, lengths, vocab_size, batch, shortest), None
    shape = (batch, None) if tokens is None else as_array("tokens", tokens, (batch, None), "iu").shape
    vectors = as_array("embeds", embeds, (*shape, hidden_size), "f")
    ids = np.zeros(vectors.shape[:2], np.int32) if tokens is None else tokens
    return *padded_prompts(ids, lengths, vocab_size, batch, shortest), vectors


def padded_routes(routes: ArrayLike, lengths: Any, shape: tuple[int, ...], experts: int) -> Any:
    """Of shape [batch, length, layers, top_k]. Padding may hold any integers."""
    array = as_array("routes", routes, shape, "iu")
    if not (isinstance(array, np.ndarray) and isinstance(lengths, np.ndarray)):
        return array
    real = np.arange(shape[1]) < lengths[:, None]
    if len(wrong := np.argwhere(real[..., None] & ~are_routes(array, experts))):
        index = tuple(wrong[0].tolist())
        raise InputError(
            f"routes{list(index)} is {array[index].tolist()}, "
            f"but must be different experts from 0 to {experts - 1}, or all -1",
            "routes",
        )
    return array


def are_routes(routes: Int[Array | np.ndarray, "*rows top_k"], experts: int) -> Bool[Any, "*rows"]:
    """Whether each row holds different experts, or only -1."""
    chosen = ((routes >= 0) & (routes <= experts - 1)).all(-1)
    for shift in range(1, routes.shape[-1]):
        chosen &= (routes[..., shift:] != routes[..., :-shift]).all(-1)
    return chosen | (routes == np.int16(-1)).all(-1)
