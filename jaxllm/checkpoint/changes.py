"""The config.json to save with a model, and where the model has been changed beyond what that can say."""

import contextlib
import itertools
import json
from typing import Any

from jaxllm.families.family import FAMILIES
from jaxllm.families.frequencies import FULL, RECURRENT, SLIDING
from jaxllm.families.settings import family_blueprint, to_config
from jaxllm.model.config import Settings
from jaxllm.model.delta_net import StateSpec
from jaxllm.model.part import walk
from jaxllm.model.transformer import Model

_OF_THE_OLD_FILES = ("quantization_config", "compression_config", "transformers_weights")


def settings_for(blueprint: Model) -> tuple[Settings, str | None]:
    """The settings nearest to a blueprint, and the first thing in it, if any, that they fail to describe."""
    settings = blueprint.config.origin.settings
    given = {key: value for key, value in settings.items() if not key.endswith(_OF_THE_OLD_FILES)}
    given = json.loads(json.dumps(given, default=str))  # A trainer's may hold a dtype.
    given["tie_word_embeddings"] = blueprint.head is None
    if change := _first_change(given, blueprint):
        with contextlib.suppress(ValueError, AttributeError):  # Its blocks may be of any kind.
            if not _first_change(other := given | _layer_settings(given, blueprint), blueprint):
                return other, None
    return given, change


def first_difference(usual: Any, changed: Any) -> str | None:
    """The path of the first part that differs, and of the innermost there."""
    if usual == changed:
        return None
    theirs = {node.path: node.value for node in walk(usual)}
    paths = [path for path, value, _ in walk(changed) if theirs.get(path) != value]
    return (
        next((a for a, b in itertools.pairwise(paths) if a and not b.startswith(f"{a}.")), paths[-1])
        or "a part"
    )


def _first_change(settings: Settings, blueprint: Model) -> str | None:
    config = to_config(settings, None)
    for name, value in vars(config).items():
        if name != "origin" and value != getattr(blueprint.config, name):
            return f"config.{name}"
    return first_difference(
        family_blueprint(config).replace(config=blueprint.config, placement=blueprint.placement), blueprint
    )


def _layer_settings(given: Settings, blueprint: Model) -> Settings:
    """Those that change when layers are dropped or repeated."""
    family = FAMILIES[blueprint.config.family]
    counts = {
        "num_hidden_layers",
        *(own for own, ours in family.aliases.items() if ours == "num_hidden_layers"),
    }
    settings: Settings = dict.fromkeys(given.keys() & counts, len(blueprint.layers))
    settings |= {key: list(map(read, blueprint.layers)) for key, read in family.per_layer.items()}
    types = [
        RECURRENT if isinstance(spec, StateSpec) else SLIDING if spec and spec.window else FULL
        for spec in blueprint.cache_specs
    ]
    listed = given.get("layer_types") or set(types) != {FULL} or RECURRENT in family.layer_types
    return settings | ({"layer_types": types} if listed else {})
