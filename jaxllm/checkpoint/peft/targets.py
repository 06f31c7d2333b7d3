"""What PEFT adapts in the place of each projection: a module, or for experts a stacked parameter."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from jaxllm.checkpoint.hf.slots import slots_by_path
from jaxllm.families.family import FAMILIES, STACK_NAMES
from jaxllm.model.linear import LinearSpec
from jaxllm.model.transformer import Model

PREFIX = "base_model.model."


class Target(NamedTuple):
    """A projection is these rows of its `outputs`."""

    spec: LinearSpec
    name: str
    outputs: int
    rows: Int[np.ndarray, " own_outputs"] | slice
    each_expert: str  # Before transformers 5, each expert had modules of its own. Its number goes for {}.


def targets_by_path(blueprint: Model) -> dict[str, Target]:
    family, targets = FAMILIES[blueprint.config.family], {}
    for path, slot in slots_by_path(blueprint, named_only=True).items():
        if not isinstance(slot.spec, LinearSpec) or path == "head":
            continue
        name, rows = slot.name, slice(None) if slot.rows is None else slot.rows
        if slot.spec.experts:
            _, index, own = path.split(".", 2)
            parameter = STACK_NAMES.get(own, name).rpartition(".")[2]
            name = f"{family.names['layers']}.{index}.{family.experts_module}.{parameter}"
        targets[path] = Target(slot.spec, name, slot.outputs, rows, slot.each_expert)
    return targets


def in_multimodal(name: str) -> str:
    """A module's name where the text model is part of a multimodal one."""
    return name.replace("model.", "model.language_model.", 1)


def wrapper_of(parameter: str, adapted: Sequence[str]) -> str:
    """The module under whose name a parameter's adapter is stored.

    PEFT wraps the experts' module once for each of its `adapted` parameters, with down_proj's outermost.
    """
    module, _, own = parameter.rpartition(".")
    return f"{module}.base_layer" if own != "down_proj" and f"{module}.down_proj" in adapted else module
