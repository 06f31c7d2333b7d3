"""The `hook` option: a function, or one for each of some places."""

from collections.abc import Callable, Mapping
from typing import Any

from jaxtyping import Array, Float, Int32

from jaxllm.checks import check_names, must_be
from jaxllm.model.hooks.places import PLACES, Site, find_sites
from jaxllm.model.transformer import Model

Rows = Float[Array, "batch ..."]
Positions = Int32[Array, "batch length"]  # -1 where a row has no token.
AtOnePlace = Callable[[Any, int, Rows, Positions], tuple[Rows, Any]]
HookFunction = AtOnePlace | Mapping[str, AtOnePlace]
AtAnyPlace = Callable[[str, Any, int, Rows, Positions], tuple[Rows, Any]]  # The place comes first.


def resolve(hook: HookFunction | None, model: Model, cached: bool) -> tuple[AtAnyPlace, tuple[Site, ...]]:
    """The `hook` option as one function that checks its results, and where it is to be called."""
    functions: dict[str, Any] = dict(hook) if isinstance(hook, Mapping) else {"block": hook}
    if not (functions and all(map(callable, functions.values()))):
        raise must_be("hook", "a function of (state, layer, x, positions), or such functions by place", hook)
    check_names("hook place", map(str, functions), PLACES)

    def function(place: str, state: Any, layer: int, x: Rows, positions: Positions) -> tuple[Rows, Any]:
        name = f"hook at {place!r}" if isinstance(hook, Mapping) else "hook"
        try:
            result = functions[place](state, layer, x, positions)
        except NotImplementedError as error:
            if "Closing over" not in str(error):
                raise
            raise ValueError(
                f"{name} closes over an array on a mesh with Explicit axes; pass that array in hook_state"
            ) from error
        if not (isinstance(result, tuple | list) and len(result) == 2):
            raise ValueError(f"{name} must return (x, state), not {type(result).__name__}")
        if (shape := getattr(result[0], "shape", None)) != x.shape:
            raise ValueError(f"{name} was given an x of shape {x.shape}, but returned {shape}")
        return result[0], result[1]

    return function, find_sites(model, functions, cached)
