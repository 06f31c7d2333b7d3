"""What a function computes now, as a key for `jit`, which by itself goes by the function's identity."""

import functools
import hashlib
import inspect
import re
from collections.abc import Callable, Hashable, Iterator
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


def fingerprint(function: Callable, *arguments: Any) -> Hashable:
    """Traces `function`. Its operations are in the result, and so is every value that it reads."""
    traced = jax.make_jaxpr(lambda *given: function(*given))(*arguments)  # A new lambda misses JAX's cache.
    return _ADDRESS.sub("", str(traced)), *_unprinted(traced)


def _unprinted(traced: Any) -> Iterator[Hashable]:
    """What the text of a jaxpr leaves out: its constants, and the Python functions that it will call."""
    yield from map(_constant, getattr(traced, "consts", ()))
    jaxpr = getattr(traced, "jaxpr", traced)
    for atom in (*(atom for equation in jaxpr.eqns for atom in equation.invars), *jaxpr.outvars):
        if isinstance(atom, core.Literal):
            yield _constant(atom.val)
    for equation in jaxpr.eqns:
        for value in jax.tree.leaves(equation.params):
            if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                yield from _unprinted(value)
            else:
                yield from _users_functions(value, set())


def _constant(value: Any) -> Hashable:
    """A JAX array cannot change, and is never read back."""
    if isinstance(value, jax.Array) or not (np.isscalar(value) or hasattr(value, "__array__")):
        return _Same(value)
    return hashlib.sha256(np.asarray(value).tobytes()).digest()


def _users_functions(value: Any, seen: set[int]) -> Iterator[Hashable]:
    """Callbacks and custom derivatives with the values that they hold, out of the wrappers made by JAX."""
    if id(value) in seen:
        return
    seen.add(id(value))
    held: list[Any] = []
    if isinstance(value, functools.partial):
        held = [value.func, *value.args, *value.keywords.values()]
    elif inspect.isfunction(value):
        held = [*inspect.getclosurevars(value).nonlocals.values(), *(value.__defaults__ or ())]
    if inspect.isfunction(value) and not _is_jaxs(value):
        yield value.__code__
        held += inspect.getclosurevars(value).globals.values()
        yield from (_constant(each) for each in held if not callable(each))
    elif _is_jaxs(value):  # The attributes in which its wrappers keep a function.
        held += [getattr(value, name) for name in ("f", "callback_func") if hasattr(value, name)]
    elif inspect.ismethod(value) or inspect.isbuiltin(value):
        yield _Same(value.__self__), value.__name__
    elif isinstance(value, functools.partial):
        yield from (_constant(each) for each in held if not callable(each))
    elif callable(value):
        yield _Same(value)
    for each in filter(callable, held):
        yield from _users_functions(each, seen)


def _is_jaxs(value: Any) -> bool:
    source = value.__code__.co_filename if inspect.isfunction(value) else ""
    return source.startswith(jax.__path__[0]) if source else type(value).__module__.startswith("jax")
