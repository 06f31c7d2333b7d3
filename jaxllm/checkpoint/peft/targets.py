"""What PEFT adapts in the place of each projection: a module, or for experts a stacked parameter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.checkpoint.hf.slots import slots_by_path
from jaxllm.families.family import FAMILIES
from jaxllm.model.linear import LinearSpec
from jaxllm.model.transformer import Model

PREFIX = "base_model.model."

_GATE_UP, _DOWN = "gate_up_proj", "down_proj"


class Target(NamedTuple):
    """A projection is these rows of its `outputs`, or all of them."""

    spec: LinearSpec
    name: str
    outputs: int
    rows: Int[np.ndarray, " own_outputs"] | slice
    each_expert: str | None = None  # Before transformers 5, an expert was modules: its number goes for {}.


def targets_by_path(blueprint: Model) -> dict[str, Target]:
    return {
        path: _stack(blueprint, path, slot.spec)
        if slot.spec.experts
        else Target(slot.spec, slot.name, slot.outputs, slice(None) if slot.rows is None else slot.rows)
        for path, slot in slots_by_path(blueprint, named_only=True).items()
        if isinstance(slot.spec, LinearSpec) and not slot.spec.exact
    }


def _stack(blueprint: Model, path: str, spec: LinearSpec) -> Target:
    family, (_, index, own), size = FAMILIES[blueprint.config.family], path.split(".", 2), spec.shape[0]
    layer = f"{family.names['layers']}.{index}"
    module, each_expert = f"{layer}.{family.experts_module}", f"{layer}.{family.expert_names[own]}"
    if own == "ffn.down":
        return Target(spec, f"{module}.{_DOWN}", size, slice(None), each_expert)
    half = int(own == "ffn.up")
    rows = slice(half, None, 2) if family.interleaved_stacks else slice(half * size, (half + 1) * size)
    return Target(spec, f"{module}.{_GATE_UP}", 2 * size, rows, each_expert)


def wrapper_of(parameter: str, adapted: Sequence[str]) -> str:
    """The module under whose name a parameter's adapter is stored.

    PEFT wraps the experts' module once for each of its `adapted` parameters, the gate's first.
    """
    module, _, own = parameter.rpartition(".")
    return f"{module}.base_layer" if own == _GATE_UP and f"{module}.{_DOWN}" in adapted else module
