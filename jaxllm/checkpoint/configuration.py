"""Reading a model's configuration and its blueprint, but no weights."""

import copy
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.orbax.manifest import Manifest
from jaxllm.checkpoint.orbax.structure import config_with_structure, with_structure
from jaxllm.families.settings import family_blueprint, to_config
from jaxllm.hub.eos import with_eos_ids_of
from jaxllm.hub.files import ADAPTER_CONFIG, local_path, read_json
from jaxllm.hub.weight_files import is_native
from jaxllm.model.config import Config, Origin
from jaxllm.model.transformer import Model

ConfigSource = str | os.PathLike | Mapping[str, Any] | Config

# A wheel has the shapes inside the package; a checkout has them beside it.
SHAPE_FOLDERS = tuple(parent / "configs" for parent in Path(__file__).parents[1:3])


def named_shapes() -> dict[str, Path]:
    folder = next(folder for folder in SHAPE_FOLDERS if folder.is_dir())
    return {path.stem: path for path in sorted(folder.glob("*.json"))}


def read_config(source: ConfigSource) -> Config:
    """The Config of a shape's name, a config.json, its folder or its contents. No weights are read."""
    if isinstance(source, Config):
        return source
    if isinstance(source, Mapping):
        return to_config(copy.deepcopy(dict(source)), None)
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"a configuration is a name, a path or a dictionary, not {type(source).__name__}")
    path = local_path(source)
    if not path.exists():
        if str(source) not in (shapes := named_shapes()):
            raise FileNotFoundError(
                f"there is no file {source}, and the named shapes are {', '.join(shapes)}"
            )
        path = shapes[str(source)]
    file = path / "config.json" if path.is_dir() else path
    if not file.exists():
        if (path / ADAPTER_CONFIG).exists():
            raise ValueError(f"{path} is an adapter: name its base model, and give this as adapter=")
        raise FileNotFoundError(f"{path} has no config.json")
    settings, folder = read_json(file), file.parent.absolute()
    if file.name != "config.json":  # The files beside it may be another model's.
        return to_config(settings, folder)
    config = to_config(with_eos_ids_of(Origin(settings, folder), settings), folder)
    structure = is_native(folder) and Manifest.read(folder).structure
    return config_with_structure(config, structure) if structure else config


def read_blueprint(config: Config) -> Model:
    """The parts of the checkpoint that `config` is from: its family's, unless it was saved with others."""
    blueprint, structure = family_blueprint(config), config.origin.structure
    return with_structure(blueprint, structure) if structure else blueprint
