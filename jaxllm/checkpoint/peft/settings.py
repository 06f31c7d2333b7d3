"""adapter_config.json: what it may ask for, and what it says of each module."""

import math
import re
from pathlib import Path
from typing import Any

from jaxllm.checks import check_count, check_finite_number
from jaxllm.hub.files import ADAPTER_CONFIG, read_json

PEFT_VERSION = (0, 22)  # The two sets below are all the fields of its LoraConfig.
# Implemented, or of no effect on a trained adapter's result.
UNDERSTOOD = {
    *("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern", "peft_type", "init_lora_weights"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision", "inference_mode"),
    *("lora_dropout", "megatron_core", "qalora_group_size", "ensure_weight_tying", "runtime_config"),
    *("target_parameters", "modules_to_save"),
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
    *("bias", "lora_bias", "trainable_token_indices"),
    *("use_dora", "use_qalora", "use_bdlora", "alora_invocation_tokens", "layer_replication"),
    *("arrow_config", "kasa_config", "megatron_config", "monteclora_config", "velora_config"),
}
DEFAULTS = {"r": 8, "lora_alpha": 8, "init_lora_weights": True}
# The other initialisations change the base weights too.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")
PATTERNED = ("r", "rank_pattern"), ("lora_alpha", "alpha_pattern")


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
    for name, patterns in PATTERNED:
        check = check_count if name == "r" else check_finite_number
        if not isinstance(by_pattern := settings.get(patterns) or {}, dict):
            raise ValueError(f"{patterns} in the adapter's configuration must be a JSON object")
        for key, value in [(name, settings.get(name)), *((patterns, each) for each in by_pattern.values())]:
            check(f"{key} in the adapter's configuration", value)
    for key in ("target_parameters", "modules_to_save"):
        names = settings[key] = settings.get(key) or []
        if not (isinstance(names, list) and all(isinstance(each, str) for each in names)):
            raise ValueError(f"{key} in the adapter's configuration must be a list of names")
    return settings


def rank_and_scale(name: str, settings: dict[str, Any]) -> tuple[int, float]:
    """Of a module, or of a parameter that is targeted."""
    rank, alpha = (_setting_for(name, settings, *keys) for keys in PATTERNED)
    return rank, alpha / (math.sqrt(rank) if settings.get("use_rslora") else rank)


def is_among(name: str, ends: list[str]) -> bool:
    return any(f".{name}".endswith(f".{end}") for end in ends)


def _setting_for(module: str, settings: dict[str, Any], name: str, patterns: str) -> Any:
    """That of the first pattern to match the end of the module's name, or else the general one."""
    for pattern, value in (settings.get(patterns) or {}).items():
        if _matches(rf"(.*\.)?({pattern})", module, patterns):
            return value
    return settings[name]


def left_out_by(module: str, settings: dict[str, Any]) -> str | None:
    """The setting, if any, for which PEFT would not apply this module's weights."""

    def selects(key: str) -> bool:
        if isinstance(given := settings[key], str):
            return given == "all-linear" or _matches(given, module, key)
        if not isinstance(given, list):
            raise ValueError(f"{key} in the adapter's configuration must be a string or a list")
        return is_among(module, given)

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
