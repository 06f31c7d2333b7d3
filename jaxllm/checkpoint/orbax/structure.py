"""A changed model's parts as JSON. Classes and functions go by their registered names: no code is stored."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxllm.model.config import Config
from jaxllm.model.part import NAMES, REGISTRY
from jaxllm.model.transformer import Model

_FIELDS = [field.name for field in dataclasses.fields(Model) if field.metadata.get("pytree_node", True)]


def to_structure(blueprint: Model) -> dict[str, Any]:
    config = {
        name: _encode(value, name) for name, value in vars(blueprint.config).items() if name != "origin"
    }
    return {name: _encode(getattr(blueprint, name), name) for name in _FIELDS} | {"config": config}


def config_with_structure(config: Config, structure: Any) -> Config:
    with _fitting():
        fields = {name: _decode(value) for name, value in structure["config"].items()}
        return dataclasses.replace(
            config, **fields, origin=dataclasses.replace(config.origin, structure=structure)
        )


def with_structure(blueprint: Model, structure: Any) -> Model:
    with _fitting():
        return blueprint.replace(**{name: _decode(structure[name]) for name in _FIELDS})


@contextlib.contextmanager
def _fitting() -> Iterator[None]:
    try:
        yield
    except (KeyError, TypeError, AttributeError) as error:
        raise ValueError(
            f"the checkpoint's parts do not fit the classes that have their names: {error}"
        ) from error


def _encode(value: Any, path: str) -> Any:
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or type(value) in (bool, int, float, str):
        return value
    if type(value) in (tuple, list):
        items = [_encode(each, f"{path}.{index}") for index, each in enumerate(value)]
        return items if type(value) is tuple else {"list": items}
    if type(value) is dict and all(type(key) is str for key in value):
        return {"dict": {key: _encode(each, f"{path}.{key}") for key, each in value.items()}}
    if isinstance(value, jax.ShapeDtypeStruct):
        return {"shape": value.shape, "dtype": value.dtype.name}
    if id(value) in NAMES:
        return {"name": NAMES[id(value)][0]}
    if id(type(value)) not in NAMES or not dataclasses.is_dataclass(value):
        kind = getattr(value, "__name__", type(value).__name__)
        raise ValueError(
            f"{path} is {kind}, which cannot be saved: name the part, dataclass or function with "
            '@jaxllm.model.register("a_name")'
        )
    fields = (field.name for field in dataclasses.fields(value) if field.init)
    return {
        "name": NAMES[id(type(value))][0],
        "fields": {f: _encode(getattr(value, f), f"{path}.{f}") for f in fields},
    }


def _decode(stored: Any) -> Any:
    if isinstance(stored, list):
        return tuple(map(_decode, stored))
    if not isinstance(stored, dict):
        return stored
    if "list" in stored:
        return list(_decode(stored["list"]))
    if "dict" in stored:
        return {key: _decode(each) for key, each in stored["dict"].items()}
    if "shape" in stored:
        return jax.ShapeDtypeStruct(stored["shape"], jnp.dtype(stored["dtype"]))
    if (named := REGISTRY.get(stored["name"])) is None:
        raise ValueError(
            f"the checkpoint has a part or function named {stored['name']!r}; before loading, import the "
            "code that registers it"
        )
    if "fields" not in stored:
        return named
    if not (isinstance(named, type) and dataclasses.is_dataclass(named)):  # A file may not call a function.
        raise TypeError(f"{stored['name']!r} is no dataclass")
    return named(**{name: _decode(each) for name, each in stored["fields"].items()})
