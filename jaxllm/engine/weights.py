"""Checking the weights that an engine borrows against those that its programs were compiled for."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.engine.execution.compiler import describe_arrays
from jaxllm.model.assembly import for_inference, without_masters
from jaxllm.model.config import Origin
from jaxllm.model.linear import Lora
from jaxllm.model.resharding import reshard
from jaxllm.model.transformer import Model
from pallas_kernels.matmul import PackedWeight

Difference = tuple[str, str, str]  # A path, what a new model has there, and what the engine's has.


class Signature:
    """A model's structure, shapes and shardings, without its arrays."""

    def __init__(self, model: Model) -> None:
        self._tree: Any = jax.tree.structure(model)
        self._arrays = describe_arrays(model)
        self._model: Model = jax.tree.unflatten(self._tree, self._arrays)
        self.head = self._model.head

    def conform(self, model: Model) -> Model:
        """`model` as the programs take it. It may be on any mesh, and sharded there as XLA saw fit."""
        tree, arrays, config = self._tree, self._arrays, self._model.config
        if not model.config.agrees_with(config):
            _check_same("model.config", model.config, config)
        if model.config != config:
            model = model.replace(config=config)  # The engine keeps its tokenizer.
        _check_same("model.dtype", model.dtype, self._model.dtype)
        model, placement = without_masters(model), self._model.placement  # Halved before they move.
        if dataclasses.replace(model.placement, fsdp=1) != placement:
            model = reshard(model, placement.mesh, kernels=placement.kernels)
        model = for_inference(model)
        leaves, structure = jax.tree.flatten(model)
        if structure != tree or list(map(_array_type, leaves)) != list(map(_array_type, arrays)):
            _check_same("model", model, self._model)
            raise ValueError("update() needs a model of the same pytree structure as the engine's")
        in_place = all(
            isinstance(new, jax.Array) and new.sharding.is_equivalent_to(old.sharding, new.ndim)
            for new, old in zip(leaves, arrays, strict=True)
        )
        return model if in_place else jax.device_put(model, tree.unflatten(old.sharding for old in arrays))


def donated(model: Model) -> str | None:
    """The path of an array that was donated or deleted, if there is one."""
    for path, array in jax.tree.leaves_with_path(model):
        if isinstance(array, jax.Array) and array.is_deleted():
            return f"model{jax.tree_util.keystr(path)}"
    return None


def not_donated(model: Model) -> Model:
    if path := donated(model):
        raise ValueError(f"{path} was donated or deleted; give LLM() or update() the model that replaced it")
    return model


def _check_same(path: str, new: Any, old: Any) -> None:
    for where, given, held in _differences(path, new, old):
        raise ValueError(
            f"{where} must be {held}, as in the engine's model, not {given}; "
            "update() changes only the weights' values, so make a new LLM for this model"
        )


def _differences(path: str, new: Any, old: Any) -> Iterator[Difference]:
    """In settings, in the kinds of parts, and in the arrays' shapes and dtypes."""
    ours, theirs = _contents(old), _contents(new)
    if isinstance(old, Origin):
        return
    if _describe(new) != _describe(old):
        yield path, _describe(new), _describe(old)
    elif ours and type(new) is type(old) and ours.keys() == theirs.keys():
        for name, value in ours.items():
            yield from _differences(path + name, theirs[name], value)
    elif not _is_array(old) and (type(new) is not type(old) or ours or new != old):
        yield path, "another of that name", _describe(old)  # Such as a class that was defined again.


def _contents(value: Any) -> dict[str, Any]:
    """By what each adds to a path."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {
            f".{each.name}": getattr(value, each.name) for each in dataclasses.fields(value) if each.compare
        }
    if isinstance(value, tuple | list | Mapping):
        items = value.items() if isinstance(value, Mapping) else enumerate(value)
        return {f"[{key!r}]": item for key, item in items}
    return {}


def _describe(value: Any) -> str:
    if _is_array(value):
        shape, dtype = _array_type(value)
        return f"an array of {dtype}{list(shape)}"
    if isinstance(value, PackedWeight):
        return f"quantised to {value.name}"
    if isinstance(value, Lora):
        return f"an adapter of rank {value.a.shape[-2]}"
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return f"of type {type(value).__name__}"
    if isinstance(value, tuple | list) and any(map(_contents, value)):
        return f"of length {len(value)}"
    return f"{value!s:.200}"


def _is_array(value: Any) -> bool:
    return isinstance(value, jax.Array | np.ndarray | jax.ShapeDtypeStruct)


def _array_type(array: Any) -> tuple[tuple[int, ...], np.dtype]:
    """As it would be on the device."""
    return np.shape(array), array.dtype if isinstance(array, jax.Array) else jnp.result_type(array)
