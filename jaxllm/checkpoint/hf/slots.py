"""Which weights each Hugging Face module or tensor holds: the map that reading and writing share."""

import dataclasses
import re
from collections.abc import Iterable, Mapping

import numpy as np
from jaxtyping import Int

from jaxllm.families.family import FAMILIES, Family
from jaxllm.model.heads import Classifier
from jaxllm.model.linear import LinearSpec
from jaxllm.model.specs import Spec, describe
from jaxllm.model.transformer import Model

# Buffers that follow from the configuration, encoders of images and sound, and drafters.
_UNUSED = re.compile(
    r"\.rotary_emb\.|\.(attn|attention)\.(masked_)?bias$"
    r"|^(model\.)?((vision|audio)_tower|embed_(vision|audio)|vision_embedder"
    r"|visual|multi_modal_projector|mtp)\."
)
_OUT_OF_WRAPPERS = {r"^(language_model\.model|model\.language_model)\.": "model.", r"^language_model\.": ""}


@dataclasses.dataclass(frozen=True)
class Slot:
    """Where a weight is stored: these rows of the `outputs` of a tensor or a module, or all of them.

    Experts are in the tensor `name` if they are stacked, or else in the modules `each_expert`.
    """

    spec: Spec
    name: str
    outputs: int
    rows: Int[np.ndarray, " own_outputs"] | None
    transposed: bool
    offset: float  # Added to what is stored.
    each_expert: str = ""  # An expert's number goes for {}.

    @property
    def module(self) -> str:
        return self.name.removesuffix(".weight")

    @property
    def weight(self) -> str:
        """A projection's tensor, if it is in floats."""
        return self.name if self.each_expert else f"{self.name}.weight"

    @property
    def bias(self) -> str:
        return f"{self.module}_bias" if self.each_expert else f"{self.module}.bias"

    def of_expert(self, index: int) -> "Slot":
        assert isinstance(self.spec, LinearSpec)
        spec = dataclasses.replace(self.spec, experts=None)
        return Slot(spec, self.each_expert.format(index), spec.shape[0], None, False, 0.0)


def slots_by_path(blueprint: Model, named_only: bool = False) -> dict[str, Slot]:
    """`named_only` passes over the weights of a user's parts, which the family cannot name."""
    family, specs = FAMILIES[blueprint.config.family], describe(blueprint, blueprint.placement)
    if isinstance(blueprint.head, Classifier):
        module = family.names["sequence_classifier" if blueprint.head.bias is None else "token_classifier"]
        family = dataclasses.replace(family, names={**family.names, "head": module})
    stacks = {path for path, spec in specs.items() if isinstance(spec, LinearSpec) and spec.experts}
    members: dict[str, list[str]] = {}
    for path in specs:
        field = "stack_names" if path in stacks else "names"
        if name := _stored_name(family, getattr(family, field), path):
            members.setdefault(name, []).append(path)
        elif not named_only:
            raise ValueError(f"the family has no name for {path} in its `{field}`")
    kv_heads = blueprint.kv_specs[0].kv_heads if family.fused_by_kv_head else 1
    slots = {}
    for name, paths in members.items():
        sizes = [specs[path].shape[0] for path in paths]
        for path, size, end in zip(paths, sizes, np.cumsum(sizes), strict=True):
            spec, rows, each_expert, turns = specs[path], None, "", kv_heads
            transposed = family.transposed and isinstance(spec, LinearSpec) and path != "head"
            if path in stacks:
                each_expert = _stored_name(family, family.expert_names, path) or f"{name}.{{}}"
                transposed, turns = family.interleaved_stacks, size if family.interleaved_stacks else 1
            if len(paths) > 1:  # The members take so many turns at the rows.
                rows = (
                    np.arange(sum(sizes)).reshape(turns, -1)[:, (end - size) // turns : end // turns].ravel()
                )
            offset = family.norm_offset if path.endswith(".scale") else 0.0
            slots[path] = Slot(spec, name, sum(sizes), rows, transposed, offset, each_expert)
    return slots


def _stored_name(family: Family, names: Mapping[str, str], path: str) -> str | None:
    """An array that has no name of its own goes by its part's, as a norm's scale does."""
    prefix, own = "", path
    if path.startswith("layers."):
        _, index, own = path.split(".", 2)
        prefix = f"{family.names['layers']}.{index}."
    owner, _, field = own.rpartition(".")
    if own not in names and owner not in names:
        return None
    return prefix + (names.get(own) or f"{names[owner]}.{'weight' if field == 'scale' else field}")


def spellings(stored: Iterable[str], family: str) -> dict[str, str]:
    """The stored name of each tensor that is used, by the name that its family's `names` give it."""
    found: dict[str, str] = {}
    for name in (name for name in stored if not _UNUSED.search(name)):
        usual = name
        for pattern, replacement in {**_OUT_OF_WRAPPERS, **FAMILIES[family].renames}.items():
            usual = re.sub(pattern, replacement, usual)
        if (first := found.setdefault(usual, name)) != name:
            raise ValueError(f"the checkpoint has both {first} and {name}, which name the same weight")
    return found
