"""`save`: a whole checkpoint folder appears at once, or nothing changes."""

import json
import os
import shutil
import warnings
from collections.abc import Callable
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from jaxllm.checkpoint import native
from jaxllm.checkpoint.configuration import read_config
from jaxllm.checkpoint.exporting import Export
from jaxllm.checkpoint.families import Settings
from jaxllm.checkpoint.files import CONFIG_FILES, INDEX, MANIFEST, ORBAX_FOLDER, TOKENIZER_FILES, write_json
from jaxllm.checkpoint.hub import locate
from jaxllm.model.assembly import retyped
from jaxllm.model.parameters import Model
from jaxllm.model.placement import no_context_mesh

FORMATS = ("orbax", "hf")
CHECKPOINT_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, INDEX, MANIFEST, ORBAX_FOLDER, "model*.safetensors")
# Of no use to jaxllm, but other tools take their sampling defaults from it.
GENERATION_CONFIG = "generation_config.json"


@no_context_mesh()
def save(
    model: Model,
    path: str | os.PathLike,
    *,
    format: str = "orbax",
    tokenizer: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder that `load` reads; with format="hf", one that transformers reads too.

    The tokenizer is copied from the hub id or folder `tokenizer`, or else from where the model was loaded.
    """
    if format not in FORMATS:
        raise ValueError(f"format must be 'orbax' or 'hf', not {format!r}")
    target = check_target(path, overwrite)
    model = retyped(model, model.placement.automatic)
    settings = _settings(model)
    export = Export(model, settings) if format == "hf" else None
    companions = _companions(model, tokenizer)
    partial = target.with_name(f"{target.name}.jaxllm-partial")

    def prepare() -> None:
        shutil.rmtree(partial, ignore_errors=True)  # Left by a save that was killed.
        partial.mkdir(parents=True)
        write_json(partial / "config.json", export.settings if export else settings)
        for name, source in companions.items():
            (partial / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, partial / name)

    try:
        _on_first_host(prepare)
        if export:
            export.write_weights(partial)
        else:
            manifest = native.write_weights(model, partial)
            _on_first_host(lambda: write_json(partial / MANIFEST, manifest))
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _on_first_host(lambda: _replace(target, partial, overwrite))


def check_target(path: str | os.PathLike, overwrite: bool) -> Path:
    """The folder to write. Even with `overwrite`, nothing but a checkpoint's own files is ever removed."""
    target = Path(path).expanduser().resolve()
    if target.is_file():
        raise FileExistsError(f"{path} is a file; a checkpoint is a folder")
    if target == Path.cwd():
        raise ValueError(f"{path} is the working directory; a checkpoint needs a folder of its own")
    entries = set(target.iterdir()) if target.exists() else set()
    if entries and not overwrite:
        raise FileExistsError(f"{path} already exists, and overwrite is not set")
    own = {entry for pattern in CHECKPOINT_FILES for entry in target.glob(Path(pattern).parts[0])}
    if others := sorted(entry.name for entry in entries - own):
        raise FileExistsError(f"{path} is not replaced, since {others[0]} in it is no part of a checkpoint")
    return target


def _settings(model: Model) -> Settings:
    config = model.config
    given = config.origin.settings if config.origin else {}
    settings = {
        key: value
        for key, value in given.items()
        if not key.endswith(("quantization_config", "compression_config"))
    }
    settings["tie_word_embeddings"] = config.tied_head
    if not given or read_config(settings) != config:
        raise ValueError("the model's configuration was not read from a config.json, so none can be written")
    return json.loads(json.dumps(settings, default=str))  # A trainer's may hold a dtype.


def _companions(model: Model, tokenizer: str | os.PathLike | None) -> dict[Path, Path]:
    """The files to copy, by their names in the new folder."""
    home = model.config.origin.folder if model.config.origin else None
    folder = home if tokenizer is None else locate(tokenizer)
    if folder is None:
        return {}
    if not folder.exists():  # No reason to lose the weights.
        warnings.warn(f"saving no tokenizer: {folder} is gone; name another with tokenizer=", stacklevel=3)
    files = {file.relative_to(folder): file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)}
    if tokenizer is not None and not files:
        raise ValueError(f"{tokenizer} has no tokenizer")
    return files | {Path(file.name): file for file in (home.glob(GENERATION_CONFIG) if home else ())}


def _replace(target: Path, finished: Path, overwrite: bool) -> None:
    """The old checkpoint is removed only once the new one is on the disk and in its place."""
    for path in (*finished.rglob("*"), finished):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    try:
        check_target(target, overwrite)  # Again, since writing can take minutes.
    except FileExistsError as error:
        raise FileExistsError(f"{error}; the new checkpoint is in {finished}") from None
    previous = target.with_name(f"{target.name}.jaxllm-previous")
    if target.exists():
        shutil.rmtree(previous, ignore_errors=True)
        target.rename(previous)
    finished.rename(target)
    shutil.rmtree(previous, ignore_errors=True)


def _on_first_host(action: Callable[[], None]) -> None:
    if jax.process_count() == 1:
        return action()
    multihost_utils.sync_global_devices("jaxllm.save")
    if jax.process_index() == 0:
        action()
    multihost_utils.sync_global_devices("jaxllm.save")
