"""The weights that an adapter holds whole: its `modules_to_save`, and the embedding and head if resized."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.checkpoint.hf.importing import open_weight
from jaxllm.checkpoint.hf.slots import Slot, slots_by_path
from jaxllm.checkpoint.peft.settings import is_among
from jaxllm.checkpoint.tensors import Tensor, Tensors
from jaxllm.checkpoint.transfer import Loader
from jaxllm.families.family import FAMILIES
from jaxllm.families.settings import head_spec
from jaxllm.model.linear import Linear
from jaxllm.model.part import abstract
from jaxllm.model.specs import ArraySpec
from jaxllm.model.transformer import Model
from jaxllm.model.vocabulary import with_vocabulary_size

# PEFT's wrappers hold the base model's weight, and perhaps a copy of it that was trained.
_OF_THE_BASE = re.compile(r"\.original_module(?=\.)|\.base_layer(?=\.(weight|bias)$)")
_OF_THE_COPY = re.compile(r"\.modules_to_save(?=\.)")


def unwrap(named: Mapping[str, Tensor], blueprint: Model, settings: Mapping[str, Any]) -> Tensors:
    """Under a checkpoint's names. What replaces a tied weight replaces both, unless it is a trained copy."""
    base, own = {}, {}
    for name, tensor in named.items():
        if _OF_THE_BASE.search(name):
            base[_OF_THE_BASE.sub("", name)] = tensor
        else:
            own[_OF_THE_COPY.sub("", name)] = tensor
    if blueprint.head is None:
        ends = _ends(blueprint)
        copied = [] if settings.get("ensure_weight_tying") else settings["modules_to_save"]
        shared = [own[name] for name in ends if name in own and not _is_saved(name, copied)]
        if shared := shared or [base[name] for name in ends if name in base]:
            base |= dict.fromkeys(ends, shared[0])
    return Tensors(base | own)


def sized_for(tensors: Tensors, blueprint: Model) -> Model:
    """With a head of its own, and the vocabulary of the adapter."""
    config, ends = blueprint.config, _ends(blueprint)
    sizes = [tensors.take(name, None, config.hidden_size).shape[0] for name in ends if name in tensors]
    if not sizes or sizes[0] == config.vocab_size:
        return blueprint.replace(head=blueprint.head or head_spec(config).blueprint())
    if len(sizes) == 1 or not isinstance(blueprint.head, Linear | None):
        raise ValueError(
            f"the adapter is for a vocabulary of {sizes[0]} ids and the model has {config.vocab_size}, "
            f"so it must replace both {' and '.join(ends)}"
        )
    spec = blueprint.head.spec(blueprint.placement) if blueprint.head else head_spec(config)
    shape = sizes[0], config.hidden_size
    return with_vocabulary_size(blueprint, sizes[0]).replace(
        embedding=abstract(*shape), head=dataclasses.replace(spec, shape=shape).blueprint()
    )


def open_whole(tensors: Tensors, blueprint: Model, settings: Mapping[str, Any]) -> dict[str, Loader]:
    """By their paths. They stay in floats, as in PEFT, even where the base is quantised."""
    loaders = {}
    for path, slot in slots_by_path(blueprint, named_only=True).items():
        if (name := _tensor_of(slot)) in tensors:
            loaders[path] = open_weight(tensors, slot, None, blueprint.placement, None)
        elif _is_saved(name, settings["modules_to_save"]):
            raise ValueError(f"the adapter has no tensor {name}, which its modules_to_save includes")
    return loaders


def _ends(blueprint: Model) -> tuple[str, str]:
    names = FAMILIES[blueprint.config.family].names
    return names["embedding"], f"{names['head']}.weight"


def _tensor_of(slot: Slot) -> str:
    return slot.name if isinstance(slot.spec, ArraySpec) else slot.weight


def _is_saved(tensor: str, modules: list[str]) -> bool:
    return is_among(tensor.rpartition(".")[0], modules)
