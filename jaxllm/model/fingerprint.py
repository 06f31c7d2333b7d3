"""What a function computes now, as a key for `jit`, which by itself goes by the function's identity."""

import functools
import hashlib
import inspect
import os
import re
from collections.abc import Callable, Hashable, Iterator
from types import CellType
from typing import Any

import jax
import numpy as np
from jax.extend import core

_ADDRESS = re.compile(r" at 0x[0-9a-f]+")


class Fingerprinted:
    """A function that equals another only if their fingerprints are equal."""

    def __init__(self, function: Callable, fingerprint: Hashable) -> None:
        self.function, self._fingerprint = function, fingerprint

    def __call__(self, *arguments: Any) -> Any:
        return self.function(*arguments)

    def __hash__(self) -> int:
        return hash(self._fingerprint)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Fingerprinted) and self._fingerprint == other._fingerprint


class _Same:
    """Compares by identity, and keeps the object alive so that no other takes its id."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Same) and self.value is other.value


class _Variable:
    """One that a callback closes over. It is read when the callback runs, so its value may change."""

    def __init__(self, cell: CellType) -> None:
        self.cell, self.value = cell, _reference(cell.cell_contents)

    def __hash__(self) -> int:
        return 0

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Variable) and (self.cell is other.cell or self.value == other.value)


def fingerprint(function: Callable, *arguments: Any) -> Hashable:
    """Traces `function`. Its operations are in the result, and so is every value that it reads."""
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)  # A new lambda misses JAX's cache.
    return _ADDRESS.sub("", str(traced)), *_unprinted(traced)


def _unprinted(traced: Any) -> Iterator[Hashable]:
    """What the text of a jaxpr leaves out: its constants, and the Python functions that it will call."""
    yield from map(_contents, getattr(traced, "consts", ()))
    jaxpr = getattr(traced, "jaxpr", traced)
    for atom in (*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars):
        if isinstance(atom, core.Literal):
            yield _contents(atom.val)
    for equation in jaxpr.eqns:
        describe = _callback if "callback" in equation.primitive.name else _derivative
        for value in jax.tree.leaves(equation.params):
            if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                yield from _unprinted(value)
            else:
                yield from map(describe, _users_functions(value, set()))


def _users_functions(value: Any, seen: set[int]) -> Iterator[Callable]:
    """The callables in `value`, out of the wrappers that JAX makes anew for each trace."""
    if id(value) in seen:
        return
    seen.add(id(value))
    held = [
        getattr(value, name) for name in ("f", "callback_func") if _is_jaxs(value) and hasattr(value, name)
    ]
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        held = list(inspect.getclosurevars(value).nonlocals.values())
    if callable(value) and not _is_jaxs(value):
        yield value
    for each in filter(callable, held):
        yield from _users_functions(each, seen)


def _callback(function: Any) -> Hashable:
    """It runs later, and sees what its objects hold then. So only which objects they are matters."""
    if inspect.isfunction(function):
        return (
            function.__code__,
            _reference(function.__defaults__),
            *map(_Variable, function.__closure__ or ()),
        )
    if isinstance(function, functools.partial):
        return _reference((*function.args, *function.keywords.items()))
    owner = getattr(function, "__self__", None)
    return _Same(function) if owner is None else (_Same(owner), function.__name__)


def _derivative(function: Any) -> Hashable:
    """It is traced with the gradient, and so takes in the values that it reads."""
    if not inspect.isfunction(function):
        return _callback(function)
    variables = inspect.getclosurevars(function)
    read = jax.tree.leaves([dict(variables.nonlocals), dict(variables.globals), function.__defaults__])
    return function.__code__, *(_contents(each) for each in read if not callable(each))


def _reference(value: Any) -> Hashable:
    if isinstance(value, tuple):
        return tuple(map(_reference, value))
    if callable(value):  # `_users_functions` finds it too.
        return None
    return value if np.isscalar(value) else _Same(value)


def _contents(value: Any) -> Hashable:
    """A JAX array cannot change, and is never read back."""
    if isinstance(value, jax.Array) or not (np.isscalar(value) or hasattr(value, "__array__")):
        return _Same(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()


def _is_jaxs(value: Any) -> bool:
    if inspect.isfunction(value):
        return value.__code__.co_filename.startswith(f"{jax.__path__[0]}{os.sep}")
    return type(value).__module__.partition(".")[0] in ("jax", "jaxlib")
