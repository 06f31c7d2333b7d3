"""From each projection's adapter to PEFT's files."""

import collections
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.checkpoint.peft.settings import PATTERNED
from jaxllm.checkpoint.peft.targets import PREFIX, Target, in_multimodal, targets_by_path, wrapper_of
from jaxllm.checkpoint.tensors import write_tensors
from jaxllm.families.family import FAMILIES
from jaxllm.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, write_json
from jaxllm.model.linear import Lora
from jaxllm.model.transformer import Model


def write_adapters(loras: Mapping[str, Lora], blueprint: Model, folder: Path) -> None:
    """`loras` must be whole on this host."""
    config, targets = blueprint.config, targets_by_path(blueprint)
    members: dict[str, list[tuple[Target, Lora]]] = {}
    for path, lora in loras.items():
        target = targets[path]
        name = in_multimodal(target.name) if config.origin.wrapped else target.name
        members.setdefault(name, []).append((target, jax.tree.map(np.asarray, lora)))
    fused = {name: _fused(parts) for name, parts in members.items()}
    stacks = sorted(name for name, parts in members.items() if parts[0][0].spec.experts)
    sizes = {name: (_rank(lora), lora.scale * _rank(lora)) for name, lora in fused.items()}
    ((usual, _),) = collections.Counter(sizes.values()).most_common(1)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": sorted(fused.keys() - stacks),
        **({"target_parameters": stacks} if stacks else {}),
        "fan_in_fan_out": FAMILIES[config.family].transposed,
    }
    for index, (key, patterns) in enumerate(PATTERNED):
        settings[key] = usual[index]
        settings[patterns] = {re.escape(name): own[index] for name, own in sizes.items() if own != usual}
    tensors: dict[str, Any] = {}
    for name, lora in fused.items():
        module, a, b = name, lora.a, lora.b
        if name in stacks:  # A's rows go expert by expert, but B's columns rank by rank.
            module = wrapper_of(name, stacks)
            a, b = a.reshape(-1, a.shape[-1]), b.transpose(1, 2, 0).reshape(b.shape[1], -1)
        tensors[f"{PREFIX}{module}.lora_A.weight"] = np.ascontiguousarray(a)
        tensors[f"{PREFIX}{module}.lora_B.weight"] = np.ascontiguousarray(b)
    write_json(folder / ADAPTER_CONFIG, settings)
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)


def _fused(members: list[tuple[Target, Any]]) -> Any:
    """One adapter for a target that may hold several projections. Their ranks add, unless they share an A."""
    targets, loras = zip(*members, strict=True)
    shared = all(np.array_equal(lora.a, loras[0].a) for lora in loras)
    a = loras[0].a if shared else np.concatenate([lora.a for lora in loras], -2)
    b, first = np.zeros(targets[0].spec.stacked(targets[0].outputs, a.shape[-2]), np.float32), 0
    scale = loras[0].scale or 1.0
    for target, lora in members:
        b[..., target.rows, first : first + _rank(lora)] = lora.b * (lora.scale / scale)
        first += 0 if shared else _rank(lora)
    return Lora(a, b, scale)  # type: ignore[arg-type]


def _rank(lora: Lora) -> int:
    return lora.a.shape[-2]
