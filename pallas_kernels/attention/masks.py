"""A user's attention mask, translated for the kernels if it is simple enough.

Mosaic lowers only some of JAX, and shows what it lacks only when a whole program is compiled. So a kernel
never calls the user's function. It replays the function's jaxpr, provided that every operation is listed
here. Booleans become 0 or 1 in an int32, the one integer type that every chip has vector arithmetic for.
"""

import dataclasses
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal
from jaxtyping import Array, Bool, Int32

from pallas_kernels.attention.scoring import Scoring

_ZERO, _ONE = np.int32(0), np.int32(1)


def _comparison(name: str) -> tuple[Callable, Callable]:
    compare = getattr(operator, name)
    return compare, lambda a, b: jnp.where(compare(a, b), _ONE, _ZERO)


# Each operation on constants, and on arrays.
_OPERATIONS: dict[str, tuple[Callable, Callable]] = {
    "add": (np.add, lax.add),
    "sub": (np.subtract, lax.sub),
    "mul": (np.multiply, lax.mul),
    "div": (lambda a, b: (a - np.fmod(a, b)) // b, lax.div),
    "rem": (np.fmod, lax.rem),
    "max": (np.maximum, lax.max),
    "min": (np.minimum, lax.min),
    "and": (np.bitwise_and, lax.bitwise_and),
    "or": (np.bitwise_or, lax.bitwise_or),
    "xor": (np.bitwise_xor, lax.bitwise_xor),
    "shift_left": (np.left_shift, lax.shift_left),
    "shift_right_arithmetic": (np.right_shift, lax.shift_right_arithmetic),
    "select_n": (lambda which, a, b: b if which else a, lambda which, a, b: jnp.where(which != 0, b, a)),
    **{name: _comparison(name) for name in ("eq", "ne", "lt", "le", "gt", "ge")},
}
# These need a constant in this range on the right. With other operands, chips disagree.
_RIGHT_OPERANDS = {
    "div": range(1, 2**31),
    "rem": range(1, 2**31),
    "shift_left": range(32),
    "shift_right_arithmetic": range(32),
}


@dataclasses.dataclass(frozen=True)
class _Variable:
    index: int  # 0 is the queries' positions and 1 the keys'. The steps' results follow.


_Operand = _Variable | np.int32
_QUERY, _KEY = _Variable(0), _Variable(1)


class _Step(NamedTuple):
    operation: str
    operands: tuple[_Operand, ...]


@dataclasses.dataclass(frozen=True)
class KernelMask:
    """It compares by value, so masks that compute the same way share a compiled kernel."""

    steps: tuple[_Step, ...]
    result: _Variable

    def __call__(self, query: Int32[Array, "*shape"], key: Int32[Array, "*shape"]) -> Bool[Array, "*shape"]:
        values = [query, key]
        for operation, operands in self.steps:
            arguments = [values[x.index] if isinstance(x, _Variable) else x for x in operands]
            values.append(_OPERATIONS[operation][1](*arguments))
        return values[self.result.index] != 0


def for_kernels(scoring: Scoring) -> Scoring | None:
    """The same scoring in the form that a kernel takes, or None if its mask needs XLA."""
    if scoring.mask is None or isinstance(scoring.mask, KernelMask):
        return scoring
    positions, translator = jax.ShapeDtypeStruct((2, 2), jnp.int32), _Translator()
    traced = jax.make_jaxpr(lambda query, key: scoring.allows(query, key))(positions, positions)
    try:
        (result,) = translator.call(traced, [_QUERY, _KEY])
    except _UnlistedError:
        return None
    if not isinstance(result, _Variable):  # The mask ignores its arguments.
        result = translator.step("eq" if result else "ne", _KEY, _KEY)
    return dataclasses.replace(scoring, mask=KernelMask(tuple(translator.steps), result))


class _UnlistedError(Exception):
    """The mask does something that the kernels do not."""


class _Translator:
    """Flattens a jaxpr into steps, and folds its constants."""

    def __init__(self) -> None:
        self.steps: list[_Step] = []

    def call(self, function: ClosedJaxpr, arguments: Sequence[_Operand]) -> list[_Operand]:
        jaxpr = function.jaxpr
        inputs = [*map(_constant, function.consts), *arguments]
        known = dict(zip([*jaxpr.constvars, *jaxpr.invars], inputs, strict=True))

        def read(atoms: Sequence[Any]) -> list[_Operand]:
            return [_constant(atom.val) if isinstance(atom, Literal) else known[atom] for atom in atoms]

        for equation in jaxpr.eqns:
            if equation.primitive.name == "jit":
                results = self.call(equation.params["jaxpr"], read(equation.invars))
            else:
                results = [self._translate(equation, read(equation.invars))]
            known.update(zip(equation.outvars, results, strict=True))
        return read(jaxpr.outvars)

    def step(self, operation: str, *operands: Any) -> Any:
        if operation not in _OPERATIONS or (operation == "select_n" and len(operands) != 3):
            raise _UnlistedError
        if (allowed := _RIGHT_OPERANDS.get(operation)) and (
            isinstance(operands[1], _Variable) or int(operands[1]) not in allowed
        ):
            raise _UnlistedError
        if operation == "select_n" and not isinstance(operands[0], _Variable):
            return _OPERATIONS[operation][0](*operands)
        if not any(isinstance(operand, _Variable) for operand in operands):
            return np.int32(_OPERATIONS[operation][0](*operands))
        self.steps.append(_Step(operation, operands))
        return _Variable(len(self.steps) + 1)

    def _translate(self, equation: JaxprEqn, operands: list[_Operand]) -> _Operand:
        dtypes = [str(getattr(result.aval, "dtype", None)) for result in equation.outvars]
        if not operands or dtypes not in (["int32"], ["bool"]):
            raise _UnlistedError
        x, is_bool = operands[0], dtypes == ["bool"]
        match equation.primitive.name:
            case "broadcast_in_dim" if not isinstance(x, _Variable):
                return x
            case "convert_element_type":
                return self.step("ne", x, _ZERO) if is_bool else x
            case "not":
                return self.step("xor", x, _ONE if is_bool else -_ONE)
            case "neg":
                return self.step("sub", _ZERO, x)
            case "abs":
                return self.step("max", x, self.step("sub", _ZERO, x))
            case "sign":
                return self.step("min", self.step("max", x, -_ONE), _ONE)
            case name:
                return self.step(name, *operands)


def _constant(value: Any) -> np.int32:
    is_scalar = not isinstance(value, jax.core.Tracer) and np.ndim(value) == 0
    if not (is_scalar and str(jax.typeof(value).dtype).startswith(("bool", "int"))):
        raise _UnlistedError
    if not -(2**31) <= int(value) < 2**31:
        raise _UnlistedError
    return np.int32(int(value))
