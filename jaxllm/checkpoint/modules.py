"""Which parts of the model each Hugging Face module holds: the map that reading and writing share."""

import dataclasses

import numpy as np
from jaxtyping import Int

from jaxllm.checkpoint.families import FAMILIES
from jaxllm.checkpoint.naming import module_name
from jaxllm.model.assembly import specs_by_path
from jaxllm.model.config import Config
from jaxllm.model.parameters import LinearSpec, NormSpec, Spec
from jaxllm.model.placement import Placement


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a part is stored: these rows of a module's `outputs`, or all of them."""

    spec: Spec
    module: str
    outputs: int
    rows: Int[np.ndarray, " part_outputs"] | None
    transposed: bool


def slots_by_path(config: Config, placement: Placement) -> dict[str, Slot]:
    family, specs = FAMILIES[config.family], specs_by_path(config, placement)
    members: dict[str, dict[str, int]] = {}
    for path, spec in specs.items():
        size = spec.size if isinstance(spec, NormSpec) else spec.shape[0]
        members.setdefault(module_name(family.names, path), {})[path] = size
    turns = config.layers[0].kv_heads if family.fused_by_kv_head else 1
    slots = {}
    for module, sizes in members.items():
        outputs, start = sum(sizes.values()), 0
        for path, size in sizes.items():
            rows = None
            if len(sizes) > 1:
                rows = np.arange(outputs).reshape(turns, -1)[:, start : start + size // turns].ravel()
                start += size // turns
            transposed = family.transposed and isinstance(specs[path], LinearSpec) and path != "head"
            slots[path] = Slot(specs[path], module, outputs, rows, transposed)
    return slots
