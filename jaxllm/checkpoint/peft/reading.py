"""From PEFT's files to each projection's adapter."""

from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.checkpoint.hf.slots import spellings
from jaxllm.checkpoint.peft.settings import is_among, left_out_by, rank_and_scale, read_settings
from jaxllm.checkpoint.peft.targets import PREFIX, Target, targets_by_path, wrapper_of
from jaxllm.checkpoint.tensors import Tensors, open_file
from jaxllm.checkpoint.transfer import upload
from jaxllm.hub.files import ADAPTER_WEIGHTS
from jaxllm.model.linear import Lora
from jaxllm.model.transformer import Model


def read_adapters(folder: Path, blueprint: Model) -> dict[str, Lora]:
    """Each projection's adapter, by its path. Those of one fused module each get a copy of its A."""
    family, placement, targets = blueprint.config.family, blueprint.placement, targets_by_path(blueprint)
    file, found = _File(folder, family, [each.name for each in targets.values() if each.spec.experts]), {}
    for path, target in targets.items():
        if lora := file.adapter(target):
            (outputs, inputs), stacked = target.spec.axes, target.spec.stacked_axes
            a = upload(lora.a, placement, *stacked(None, inputs))
            found[path] = Lora(a, upload(lora.b, placement, *stacked(outputs, None)), lora.scale)
    if file.tensors.untaken or not found:
        raise ValueError(
            f"the adapter has {min(file.tensors.untaken, default='no tensors')}, but only LoRA on the "
            f"projections of this {family} model's {len(blueprint.layers)} layers is supported"
            + ": never on a router, and on stacked experts only if target_parameters names them"
            * any(each.spec.experts for each in targets.values())
        )
    return found


class _File:
    """Its adapters are on the host."""

    def __init__(self, folder: Path, family: str, stacks: list[str]) -> None:
        self._settings = read_settings(folder)
        stored = {
            # A PEFT model's own state_dict has the adapter's name in its keys.
            name.removeprefix(PREFIX).replace(".default.weight", ".weight"): tensor
            for name, tensor in open_file(folder / ADAPTER_WEIGHTS).items()
        }
        self._names = spellings(stored, family)
        self._stacks = [
            name for name in stacks if is_among(name, self._settings.get("target_parameters") or [])
        ]
        self.tensors = Tensors({usual: stored[name] for usual, name in self._names.items()})

    def adapter(self, target: Target) -> Any:
        if not target.spec.experts:
            lora = self._module(target.name, target.outputs, target.spec.shape[1])
        elif not (lora := self._stack(target)):
            modules = map(target.each_expert.format, range(target.spec.experts))
            return _stacked([self._module(module, *target.spec.shape) for module in modules])
        return lora and lora.replace(b=lora.b[..., target.rows, :])

    def _module(self, module: str, outputs: int, inputs: int) -> Any:
        if f"{module}.lora_A.weight" not in self.tensors:
            return None
        spelled = self._names[f"{module}.lora_A.weight"].removesuffix(".lora_A.weight")
        if key := left_out_by(spelled, self._settings):
            raise ValueError(f"the adapter has weights for {spelled}, which its {key} leaves out")
        rank, scale = rank_and_scale(spelled, self._settings)
        a, b = self._factors(module, outputs, rank, inputs)
        return Lora(a, b, scale)

    def _stack(self, target: Target) -> Any:
        """A's rows go expert by expert, but B's columns rank by rank."""
        module = wrapper_of(target.name, self._stacks)
        if target.name not in self._stacks or f"{module}.lora_A.weight" not in self.tensors:
            return None
        (rank, scale), experts = rank_and_scale(target.name, self._settings), target.spec.experts or 0
        a, b = self._factors(module, target.outputs, experts * rank, target.spec.shape[1])
        return Lora(a.reshape(experts, rank, -1), b.reshape(-1, rank, experts).transpose(2, 0, 1), scale)

    def _factors(self, module: str, outputs: int, rank: int, inputs: int) -> tuple[Any, Any]:
        a = self.tensors.take(f"{module}.lora_A.weight", rank, inputs)
        b = self.tensors.take(f"{module}.lora_B.weight", outputs, rank)
        return a.read().astype(np.float32), b.read().astype(np.float32)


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
