"""Checks on single values. `name` and `field` are those of `InputError.of_option`."""

import difflib
import math
import numbers
import sys
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from jaxllm.errors import InputError

_FINITE = sys.float_info.max


def must_be(name: str, expected: str, value: Any, field: str | None = None) -> InputError:
    return InputError.of_option(name, f"must be {expected}, not {value!r:.200}", field)


def is_integer(value: Any) -> bool:
    """Python's or NumPy's. True is not taken for 1."""
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def check_integer(
    name: str, value: Any, low: float = -math.inf, high: float = math.inf, field: str | None = None
) -> None:
    if not is_integer(value):
        raise must_be(name, "an integer", value, field)
    check_number(name, value, low, high, field)


def check_number(name: str, value: Any, low: float, high: float, field: str | None = None) -> None:
    if not is_number(value):
        raise must_be(name, "a number", value, field)
    if not low <= _exact(value) <= high:
        bounds = f"at least {low}" if high == math.inf else f"between {low} and {high}"
        raise must_be(name, bounds, value, field)


def check_finite_number(name: str, value: Any) -> None:
    if not (is_number(value) and abs(_exact(value)) <= _FINITE):
        raise must_be(name, "a finite number", value)


def check_positive(name: str, value: Any, high: float = _FINITE) -> None:
    if not (is_number(value) and 0 < _exact(value) <= high):
        raise must_be(name, "a positive number" if high == _FINITE else f"above 0 and at most {high}", value)


def check_count(name: str, value: Any, limit: int | None = None) -> None:
    """`limit` is the model's."""
    if not is_integer(value) or value < 1:
        raise must_be(name, "a positive integer", value)
    if limit is not None and value > limit:
        raise InputError.of_option(name, f"is {value}, more than the model's limit of {limit}")


def check_flag(name: str, value: Any) -> None:
    if not isinstance(value, bool | np.bool_):
        raise must_be(name, "True or False", value)


def check_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    if value not in choices:
        raise must_be(name, f"one of {', '.join(map(str, choices))}", value)


def check_size(name: str, size: int, most: int, unit: str = "entries", field: str | None = None) -> None:
    if size > most:
        raise InputError.of_option(name, f"may have at most {most:,} {unit}", field)


def check_names(kind: str, given: Iterable[str], known: Sequence[str]) -> None:
    for name in given:
        if name not in known:
            hint = suggestion(name, known)
            raise InputError(
                f"unknown {kind} {name!r}{hint}; the {kind.split()[-1]}s are {', '.join(known)}", name
            )


def suggestion(name: str, known: Iterable[str]) -> str:
    """To follow an unknown name in a message."""
    close = difflib.get_close_matches(name[:100].lower(), known, n=1)
    return f" (did you mean {close[0]!r}?)" if close else ""


def _exact(value: Any) -> Any:
    """NumPy would round a bound to the value's dtype, and `float` would fail on a huge integer."""
    return value.item() if isinstance(value, np.generic) else value
