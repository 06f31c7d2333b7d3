"""`save`: a whole checkpoint folder appears at once, or nothing changes."""

import json
import os
import shutil
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from jax.experimental import multihost_utils

from jaxllm.checkpoint import native
from jaxllm.checkpoint.companions import companion_files, files_in
from jaxllm.checkpoint.configuration import read_config
from jaxllm.checkpoint.exporting import Export
from jaxllm.checkpoint.families import Settings
from jaxllm.checkpoint.files import (
    ADAPTER_FILES,
    CONFIG_FILES,
    GENERATION_CONFIG,
    INDEX,
    MANIFEST,
    ORBAX_FOLDER,
    TOKENIZER_FILES,
    write_json,
)
from jaxllm.checkpoint.hub import locate
from jaxllm.checkpoint.peft import write_adapters
from jaxllm.lora import adapters
from jaxllm.model.assembly import retyped
from jaxllm.model.parameters import Model, check_model, check_whole
from jaxllm.model.placement import no_context_mesh

FORMATS = ("orbax", "hf")  # Of a whole model.
CHECKPOINT_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, INDEX, MANIFEST, ORBAX_FOLDER, "model*.safetensors")


@no_context_mesh()
def save(
    model: Model,
    path: str | os.PathLike,
    *,
    format: str = "orbax",
    tokenizer: str | os.PathLike | None = None,
    overwrite: bool = False,
) -> None:
    """Writes a folder that `load` reads; with format="hf", one that transformers reads too; with
    format="peft", only the adapters, for PEFT or for `load`'s `adapter=`.

    The tokenizer is copied from the hub id or folder `tokenizer`, or else from where the model was loaded.
    """
    check_model(model)
    if format not in (*FORMATS, "peft"):
        raise ValueError(f"format must be 'orbax', 'hf' or 'peft', not {format!r}")
    own_files = ADAPTER_FILES if format == "peft" else CHECKPOINT_FILES
    target = check_target(path, overwrite, own_files)
    model = retyped(model, model.placement.automatic)
    write = _adapter_writer(model, tokenizer) if format == "peft" else _model_writer(model, format, tokenizer)
    partial = target.with_name(f"{target.name}.jaxllm-partial")

    def prepare() -> None:
        shutil.rmtree(partial, ignore_errors=True)  # Left by a save that was killed.
        partial.mkdir(parents=True)
        if target.exists():  # A private folder stays private.
            shutil.copymode(target, partial)

    try:
        _on_first_host(prepare)
        write(partial)
    except BaseException:
        shutil.rmtree(partial, ignore_errors=True)
        raise
    _on_first_host(lambda: _replace(target, partial, overwrite, own_files))


def _model_writer(model: Model, format: str, tokenizer: str | os.PathLike | None) -> Callable[[Path], None]:
    """Checks all that it can, and gives the function that fills an empty folder."""
    check_whole(model)
    settings = _settings(model)
    export = Export(model, settings) if format == "hf" else None
    companions = _companions(model, tokenizer)

    def describe(folder: Path) -> None:
        write_json(folder / "config.json", export.settings if export else settings)
        for name, source in companions.items():
            (folder / name).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, folder / name)

    def write(folder: Path) -> None:
        _on_first_host(lambda: describe(folder))
        if export:
            export.write_weights(folder)
        else:
            manifest = native.write_weights(model, folder)
            _on_first_host(lambda: write_json(folder / MANIFEST, manifest))

    return write


def _adapter_writer(model: Model, tokenizer: str | os.PathLike | None) -> Callable[[Path], None]:
    if not adapters(model) or tokenizer is not None:
        raise ValueError("format='peft' holds adapters and nothing else: it needs them, and no tokenizer")
    whole = jax.sharding.NamedSharding(model.mesh, jax.sharding.PartitionSpec())
    loras = jax.device_put({path: linear.lora for path, (_, linear) in adapters(model).items()}, whole)
    return lambda folder: _on_first_host(lambda: write_adapters(loras, model.config, model.placement, folder))


def check_target(
    path: str | os.PathLike, overwrite: bool, own_files: Sequence[str] = CHECKPOINT_FILES
) -> Path:
    """The folder to write. Even with `overwrite`, nothing but a checkpoint's own files is ever removed."""
    target = Path(path).expanduser().resolve()
    if target.is_file():
        raise FileExistsError(f"{path} is a file; a checkpoint is a folder")
    if target == Path.cwd():
        raise ValueError(f"{path} is the working directory; a checkpoint needs a folder of its own")
    if os.path.ismount(target):
        raise ValueError(f"{path} is a mount point, which cannot be replaced; name a folder inside it")
    parent = next(folder for folder in target.parents if folder.exists())
    if not os.access(parent, os.W_OK):
        raise PermissionError(f"{path} is written beside itself and then renamed, but {parent} is read-only")
    entries = set(target.iterdir()) if target.exists() else set()
    if entries and not overwrite:
        raise FileExistsError(f"{path} already exists, and overwrite is not set")
    own = {entry for pattern in own_files for entry in target.glob(Path(pattern).parts[0])}
    if others := sorted(entry.name for entry in entries - own):
        raise FileExistsError(
            f"{path} is not replaced, since {others[0]} in it is no part of a checkpoint in this format"
        )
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
    origin = model.config.origin
    files = companion_files(origin)
    if tokenizer is not None:
        if not (given := files_in(locate(tokenizer), *TOKENIZER_FILES)):
            raise ValueError(f"{tokenizer} has no tokenizer")
        files = given | {name: file for name, file in files.items() if name == GENERATION_CONFIG}
    elif origin and (
        gone := [each for each in (origin.folder, origin.adapter) if each and not each.exists()]
    ):
        # No reason to lose the weights.
        warnings.warn(f"saving no tokenizer: {gone[0]} is gone; name another with tokenizer=", stacklevel=4)
    return {Path(name): file for name, file in files.items()}


def _replace(target: Path, finished: Path, overwrite: bool, own_files: Sequence[str]) -> None:
    """The old checkpoint is removed only once the new one is on the disk and in its place."""
    for path in (*finished.rglob("*"), finished):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
    previous = target.with_name(f"{target.name}.jaxllm-previous")
    try:
        check_target(target, overwrite, own_files)  # Again, since writing can take minutes.
        if target.exists():
            shutil.rmtree(previous, ignore_errors=True)
            target.rename(previous)  # Fails for a bind mount, which can look like any folder.
    except OSError as error:
        raise type(error)(f"{error}; the new checkpoint is in {finished}") from None
    finished.rename(target)
    shutil.rmtree(previous, ignore_errors=True)


def _on_first_host(action: Callable[[], None]) -> None:
    if jax.process_count() == 1:
        return action()
    multihost_utils.sync_global_devices("jaxllm.save")
    if jax.process_index() == 0:
        action()
    multihost_utils.sync_global_devices("jaxllm.save")
