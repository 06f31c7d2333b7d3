"""From PEFT's files to an adapter on the devices."""

import re
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.checkpoint.hf.slots import spellings
from jaxllm.checkpoint.peft.adapter import PeftAdapter
from jaxllm.checkpoint.peft.settings import is_among, left_out_by, rank_and_scale, read_settings
from jaxllm.checkpoint.peft.targets import PREFIX, Target, in_multimodal, targets_by_path, wrapper_of
from jaxllm.checkpoint.peft.whole import open_whole, sized_for, unwrap
from jaxllm.checkpoint.tensors import open_file
from jaxllm.checkpoint.transfer import run_loaders, upload
from jaxllm.families.family import FAMILIES
from jaxllm.families.settings import head_spec
from jaxllm.hub.files import ADAPTER_WEIGHTS
from jaxllm.model.linear import Linear, LinearSpec, Lora
from jaxllm.model.sharding import Placement
from jaxllm.model.transformer import Model

# A PEFT model's own state_dict has the adapter's name in its keys.
_ADAPTERS_NAME = re.compile(r"(lora_(embedding_)?[AB]|modules_to_save)\.default\b")


def read_adapter(folder: Path, base: Model) -> PeftAdapter:
    """The projections of one fused module each get a copy of its A."""
    family, targets = base.config.family, targets_by_path(base)
    file = _File(folder, base, [each.name for each in targets.values() if each.spec.experts])
    sized = sized_for(file.tensors, base)
    loras = {
        path: _uploaded(lora, target.spec, sized.placement)
        for path, target in targets.items()
        if (lora := file.adapter(target))
    }
    merged = {
        path: _uploaded(lora, head_spec(sized.config), sized.placement)
        for path, lora in file.ends(sized).items()
        if lora
    }
    whole = open_whole(file.tensors, sized, file.settings)
    if file.tensors.untaken or not (loras or merged or whole):
        raise ValueError(
            f"the adapter has {min(file.tensors.untaken, default='no tensors')}, but only LoRA on the "
            f"projections of this {family} model's {len(base.layers)} layers, on its embedding and on its "
            "head, and its whole modules, are supported"
            + ": LoRA never on a router, and on stacked experts only if target_parameters names them"
            * any(each.spec.experts for each in targets.values())
        )
    return PeftAdapter(loras, merged, run_loaders(whole) if whole else {}, sized.config.vocab_size)


def _uploaded(lora: Lora, spec: LinearSpec, placement: Placement) -> Lora:
    outputs, inputs = spec.axes
    a = upload(lora.a, placement, *spec.stacked_axes(None, inputs))
    return Lora(a, upload(lora.b, placement, *spec.stacked_axes(outputs, None)), lora.scale)


class _File:
    """Its adapters are on the host."""

    def __init__(self, folder: Path, base: Model, stacks: list[str]) -> None:
        self.settings = read_settings(folder)
        stored = {
            _ADAPTERS_NAME.sub(r"\1", name.removeprefix(PREFIX)): tensor
            for name, tensor in open_file(folder / ADAPTER_WEIGHTS).items()
        }
        self._names = spellings(stored, base.config.family)
        # The settings go by the names in the model that it was trained on.
        wrapped = any(name.startswith(in_multimodal("model.")) for name in stored)
        spelled = {name: in_multimodal(name) if wrapped else name for name in stacks}
        chosen = self.settings["target_parameters"]
        self._stacks = {name: own for name, own in spelled.items() if is_among(own, chosen)}
        named = {usual: stored[name] for usual, name in self._names.items()}
        self.tensors = unwrap(named, base, self.settings)

    def ends(self, sized: Model) -> dict[str, Any]:
        """The embedding's and the head's, both as for a matrix of [vocab, hidden]."""
        names, (vocab, hidden) = FAMILIES[sized.config.family].names, sized.embedding.shape
        module, table = names["embedding"].removesuffix(".weight"), None
        if (first := f"{module}.lora_embedding_A") in self.tensors:
            rank, scale = self._rank_and_scale(first)
            a, b = self._read(first, rank, vocab), self._read(f"{module}.lora_embedding_B", hidden, rank)
            table = Lora(b.T, a.T, scale)
        # PEFT takes a head out of the targets when it ties its adapter to the embedding's.
        tied = bool(table and self.settings.get("ensure_weight_tying"))
        head = isinstance(sized.head, Linear) and self._module(names["head"], vocab, hidden, tied)
        return {"embedding": table, "head": head}

    def adapter(self, target: Target) -> Any:
        if not target.spec.experts:
            lora = self._module(target.name, target.outputs, target.spec.shape[1])
        elif not (lora := self._stack(target)):
            modules = map(target.each_expert.format, range(target.spec.experts))
            return _stacked([self._module(module, *target.spec.shape) for module in modules])
        return lora and lora.replace(b=lora.b[..., target.rows, :])

    def _module(self, module: str, outputs: int, inputs: int, implied: bool = False) -> Any:
        if (first := f"{module}.lora_A.weight") not in self.tensors:
            return None
        rank, scale = self._rank_and_scale(first, implied)
        a, b = self._factors(module, outputs, rank, inputs)
        return Lora(a, b, scale)

    def _rank_and_scale(self, factor: str, implied: bool = False) -> tuple[int, float]:
        """Of the module that has this tensor. The settings must choose that, unless it is `implied`."""
        spelled = self._names.get(factor, factor).partition(".lora_")[0]
        if not implied and (key := left_out_by(spelled, self.settings)):
            raise ValueError(f"the adapter has weights for {spelled}, which its {key} leaves out")
        return rank_and_scale(spelled, self.settings)

    def _stack(self, target: Target) -> Any:
        """A's rows go expert by expert, but B's columns rank by rank."""
        module = wrapper_of(target.name, list(self._stacks))
        if target.name not in self._stacks or f"{module}.lora_A.weight" not in self.tensors:
            return None
        rank, scale = rank_and_scale(self._stacks[target.name], self.settings)
        experts = target.spec.experts or 0
        a, b = self._factors(module, target.outputs, experts * rank, target.spec.shape[1])
        return Lora(a.reshape(experts, rank, -1), b.reshape(-1, rank, experts).transpose(2, 0, 1), scale)

    def _factors(self, module: str, outputs: int, rank: int, inputs: int) -> tuple[Any, Any]:
        a = self._read(f"{module}.lora_A.weight", rank, inputs)
        return a, self._read(f"{module}.lora_B.weight", outputs, rank)

    def _read(self, name: str, *shape: int) -> Any:
        return self.tensors.take(name, *shape).read().astype(np.float32)


def _stacked(loras: list[Any]) -> Any:
    """One rank and one scale for all. Zeros fill in for an expert that has a lower rank, or no adapter."""
    if not (present := {expert: lora for expert, lora in enumerate(loras) if lora}):
        return None
    widest = max(present.values(), key=lambda lora: len(lora.a))
    a, b = (np.zeros((len(loras), *factor.shape), np.float32) for factor in (widest.a, widest.b))
    scale = widest.scale or 1.0
    for expert, lora in present.items():
        a[expert, : len(lora.a)], b[expert, :, : len(lora.a)] = lora.a, lora.b * (lora.scale / scale)
    return Lora(a, b, scale)  # type: ignore[arg-type]
