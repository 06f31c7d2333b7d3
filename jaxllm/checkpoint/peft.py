"""PEFT's files for a LoRA adapter, read and written."""

import collections
import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxllm.checkpoint.hf.slots import Slot, slots_by_path, spellings
from jaxllm.checkpoint.tensors import Tensors, open_file, write_tensors
from jaxllm.checkpoint.transfer import upload
from jaxllm.checks import check_count, check_finite_number
from jaxllm.families.family import FAMILIES
from jaxllm.hub.files import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json, write_json
from jaxllm.model.linear import LinearSpec, Lora
from jaxllm.model.transformer import Model

PREFIX = "base_model.model."

PEFT_VERSION = (0, 22)  # The two sets below are all the fields of its LoraConfig.
# Implemented, or of no effect on a trained adapter's result.
UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "peft_type", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
    *(
        "eva_config",
        "loftq_config",
        "corda_config",
        "astra_config",
        "lora_ga_config",
    ),  # Of init_lora_weights.
}
# These must be off.
VARIANTS = {
    *("bias", "lora_bias", "modules_to_save", "trainable_token_indices", "target_parameters"),
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "megatron_config", "monteclora_config", "velora_config"),
}
DEFAULTS = {"r": 8, "lora_alpha": 8, "init_lora_weights": True}
# The other initialisations change the base weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
_PATTERNED = ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")


def read_adapters(folder: Path, blueprint: Model) -> dict[str, Lora]:
    """Each projection's adapter, by its path. Those of one fused module each get a copy of its A."""
    settings, config, placement = read_settings(folder), blueprint.config, blueprint.placement
    stored = {
        # A PEFT model's own state_dict has the adapter's name in its keys.
        name.removeprefix(PREFIX).replace(".default.weight", ".weight"): tensor
        for name, tensor in open_file(folder / ADAPTER_WEIGHTS).items()
    }
    names = spellings(stored, config.family)
    tensors = Tensors({usual: stored[name] for usual, name in names.items()})
    found = {}
    for path, slot in slots_by_path(blueprint, named_only=True).items():
        spec, module = slot.spec, slot.name
        if isinstance(spec, LinearSpec) and not spec.exact and f"{module}.lora_A.weight" in tensors:
            spelled = names[f"{module}.lora_A.weight"].removesuffix(".lora_A.weight")
            if key := _left_out_by(spelled, settings):
                raise ValueError(f"the adapter has weights for {spelled}, which its {key} leaves out")
            rank, alpha = (_setting_for(spelled, settings, *keys) for keys in _PATTERNED)
            a = tensors.take(f"{module}.lora_A.weight", rank, spec.shape[1]).read().astype(np.float32)
            b = tensors.take(f"{module}.lora_B.weight", slot.outputs, rank).read().astype(np.float32)
            found[path] = Lora(
                upload(a, placement, None, spec.axes[1]),
                upload(b if slot.rows is None else b[slot.rows], placement, spec.axes[0], None),
                alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank),
            )
    if tensors.untaken or not found:
        raise ValueError(
            f"the adapter has {min(tensors.untaken, default='no tensors')}, but only LoRA on the "
            f"projections of this {config.family} model's {len(blueprint.layers)} layers is supported"
        )
    return found


def read_settings(folder: Path) -> dict[str, Any]:
    """adapter_config.json, which is refused if PEFT would compute anything but plain LoRA from it."""
    settings = DEFAULTS | read_json(folder / ADAPTER_CONFIG)
    on = [key for key, value in settings.items() if key not in UNDERSTOOD and value and value != "none"]
    # PEFT ignores the keys that other tools add. But in a later version's file, one may be a new variant.
    later = tuple(map(int, re.findall(r"\d{1,9}", str(settings.get("peft_version")))[:2])) > PEFT_VERSION
    refused = [key for key in on if key in VARIANTS or (later and not key.startswith("unsloth"))]
    refused += ["peft_type"] * (settings.get("peft_type") != "LORA")
    refused += ["init_lora_weights"] * (settings["init_lora_weights"] not in PLAIN_STARTS)
    if refused:
        raise ValueError(f"the adapter has {refused[0]}={settings.get(refused[0])!r}, which is not supported")
    for name, patterns in _PATTERNED:
        check = check_count if name == "r" else check_finite_number
        if not isinstance(by_pattern := settings.get(patterns) or {}, dict):
            raise ValueError(f"{patterns} in the adapter's configuration must be a JSON object")
        for key, value in [(name, settings.get(name)), *((patterns, each) for each in by_pattern.values())]:
            check(f"{key} in the adapter's configuration", value)
    return settings


def _setting_for(module: str, settings: dict[str, Any], name: str, patterns: str) -> Any:
    """That of the first pattern to match the end of the module's name, or else the general one."""
    for pattern, value in (settings.get(patterns) or {}).items():
        if _matches(rf"(.*\.)?({pattern})", module, patterns):
            return value
    return settings[name]


def _left_out_by(module: str, settings: dict[str, Any]) -> str | None:
    """The setting, if any, for which PEFT would not apply this module's weights."""

    def selects(key: str) -> bool:
        if isinstance(given := settings[key], str):
            return given == "all-linear" or _matches(given, module, key)
        if not isinstance(given, list):
            raise ValueError(f"{key} in the adapter's configuration must be a string or a list")
        return any(f".{module}".endswith(f".{name}") for name in given)

    if settings.get("exclude_modules") and selects("exclude_modules"):
        return "exclude_modules"
    if (targets := settings.get("target_modules")) and not selects("target_modules"):
        return "target_modules"
    layers = settings.get("layers_to_transform")
    if layers in (None, []) or isinstance(targets, str) or module in (targets or ()):
        return None
    listed = layers if isinstance(layers, list) else [layers]
    return None if any(f".{layer}." in module for layer in listed) else "layers_to_transform"


def _matches(pattern: str, module: str, key: str) -> bool:
    try:
        return bool(re.fullmatch(pattern, module))
    except re.error as error:
        raise ValueError(f"{pattern!r} in the adapter's {key} is no regular expression") from error


def write_adapters(loras: Mapping[str, Lora], blueprint: Model, folder: Path) -> None:
    """`loras` must be whole on this host."""
    config = blueprint.config
    slots, wrapped = slots_by_path(blueprint, named_only=True), config.origin.wrapped
    members: dict[str, list[tuple[Slot, Lora]]] = {}
    for path, lora in loras.items():
        slot = slots[path]
        module = slot.name.replace("model.", "model.language_model.", 1) if wrapped else slot.name
        members.setdefault(module, []).append((slot, jax.tree.map(np.asarray, lora)))
    modules = {module: _fused(parts) for module, parts in members.items()}
    sizes = {module: (len(lora.a), lora.scale * len(lora.a)) for module, lora in modules.items()}
    ((usual, _),) = collections.Counter(sizes.values()).most_common(1)
    settings: dict[str, Any] = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "target_modules": sorted(modules),
        "fan_in_fan_out": FAMILIES[config.family].transposed,
    }
    for index, (name, patterns) in enumerate(_PATTERNED):
        settings[name] = usual[index]
        settings[patterns] = {re.escape(module): own[index] for module, own in sizes.items() if own != usual}
    tensors: dict[str, Any] = {}
    for module, lora in modules.items():
        tensors |= {f"{PREFIX}{module}.lora_A.weight": lora.a, f"{PREFIX}{module}.lora_B.weight": lora.b}
    write_json(folder / ADAPTER_CONFIG, settings)
    write_tensors(folder / ADAPTER_WEIGHTS, tensors)


def _fused(members: list[tuple[Slot, Any]]) -> Any:
    """One adapter for a module that may hold several projections. Their ranks add, unless they share an A."""
    slots, loras = zip(*members, strict=True)
    shared = all(np.array_equal(lora.a, loras[0].a) for lora in loras)
    a = loras[0].a if shared else np.concatenate([lora.a for lora in loras])
    b, first = np.zeros((slots[0].outputs, len(a)), np.float32), 0
    scale = loras[0].scale or 1.0
    for slot, lora in members:
        rows = slice(None) if slot.rows is None else slot.rows
        b[rows, first : first + len(lora.a)] = lora.b * (lora.scale / scale)
        first += 0 if shared else len(lora.a)
    return Lora(a, b, scale)  # type: ignore[arg-type]
