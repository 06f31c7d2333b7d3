"""`save`: a whole checkpoint folder appears at once, or nothing changes."""

import contextlib
import dataclasses
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from jaxllm.checkpoint import replacing
from jaxllm.checkpoint.changes import first_difference, settings_for
from jaxllm.checkpoint.configuration import read_blueprint, read_config
from jaxllm.checkpoint.hf.exporting import Export
from jaxllm.checkpoint.hf.heads import settings_for_export
from jaxllm.checkpoint.hf.importing import plan_import
from jaxllm.checkpoint.hf.slots import slots_by_path
from jaxllm.checkpoint.hosts import on_every_host, on_first_host
from jaxllm.checkpoint.orbax.structure import to_structure
from jaxllm.checkpoint.orbax.weights import check_weights, write_weights
from jaxllm.checkpoint.ownership import entries, saved_entries, write_record
from jaxllm.checkpoint.peft import read_adapter, write_adapters
from jaxllm.checkpoint.tensors import open_tensors
from jaxllm.checks import check_choice
from jaxllm.hub.companions import files_in, read_companions, write_companions
from jaxllm.hub.download import locate
from jaxllm.hub.files import (
    ADAPTER_CONFIG,
    GENERATION_CONFIG,
    TOKENIZER_FILES,
    local_path,
    write_json,
)
from jaxllm.lora import adapters, check_only_lora
from jaxllm.model.assembly import placed
from jaxllm.model.heads import Classifier
from jaxllm.model.sharding import no_context_mesh
from jaxllm.model.specs import blueprint, weights, with_weights
from jaxllm.model.transformer import Model, check_model

FORMATS = ("orbax", "hf")  # Of a whole model.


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

    The tokenizer is that of the hub id or folder `tokenizer`, or else the one that the model was loaded with.
    """
    check_model(model)
    check_choice("format", format, [*FORMATS, "peft"])
    target = _local_folder(path)
    placement = model.placement.automatic
    if format == "peft":
        write = _adapter_writer(model, tokenizer)
    else:
        write = _model_writer(placed(model, placement), format, tokenizer)
    with contextlib.ExitStack() as stack:

        def begin() -> str:
            check_target(target, overwrite, format)
            partial = stack.enter_context(replacing.writing(target))
            _check_contents(target, overwrite, format)  # Another save may have gone first.
            return partial.name

        def finish() -> None:
            write_record(partial)
            replacing.replace(target, partial, lambda: _check_contents(target, overwrite, format))
            stack.close()

        partial = target.with_name(on_first_host(begin))
        on_every_host(lambda: _check_shared(partial))
        write(partial)
        on_every_host(lambda: _open(partial, model.replace(placement=placement), format))
        on_first_host(finish)


def _model_writer(model: Model, format: str, tokenizer: str | os.PathLike | None) -> Callable[[Path], None]:
    """Checks all that it can, and gives the function that fills an empty folder."""
    parts = blueprint(model, model.placement)
    settings, changed = (settings_for_export if format == "hf" else settings_for)(parts)
    if changed and format == "hf":
        raise ValueError(
            f"format='hf' cannot hold {changed}, which is not as its family has it; use format='orbax'"
        )
    structure = to_structure(parts) if changed else None
    export = Export(model, parts, settings) if format == "hf" else None
    companions = _companions(model, tokenizer)

    def describe(folder: Path) -> None:
        write_json(folder / "config.json", export.settings if export else settings)
        write_companions(folder, companions)

    def write(folder: Path) -> None:
        on_first_host(lambda: describe(folder))
        if export:
            export.write_weights(folder)
        else:
            manifest = dataclasses.replace(write_weights(model, folder), structure=structure)
            on_first_host(lambda: manifest.write(folder))

    return write


def _adapter_writer(model: Model, tokenizer: str | os.PathLike | None) -> Callable[[Path], None]:
    check_only_lora(model, "format='peft' would leave that out; use format='orbax'")
    if isinstance(model.head, Classifier):
        raise ValueError("format='peft' would leave out the classifier's head; use format='orbax'")
    if not adapters(model) or tokenizer is not None:
        raise ValueError("format='peft' holds adapters and nothing else: it needs them, and no tokenizer")
    whole = jax.sharding.NamedSharding(model.mesh, jax.sharding.PartitionSpec())
    loras = jax.device_put({path: linear.lora for path, linear in adapters(model).items()}, whole)
    base = _base_of(model)
    if change := first_difference(_without_weights(base), _without_weights(model)):
        raise ValueError(
            f"format='peft' would leave out the change to {change}, so the adapters would not fit the base. "
            "Use format='orbax', or save the changed base and load it before adding them"
        )
    if foreign := loras.keys() - slots_by_path(base, named_only=True).keys():
        raise ValueError(
            f"format='peft' has no name for {min(foreign)}, which its family lacks; use format='orbax'"
        )
    origin = model.config.origin
    companions = {  # Those that came with an adapter stay with it.
        name: content
        for name, (file, content) in read_companions(origin).items()
        if origin.adapter and file == origin.adapter / name
    }

    def write(folder: Path) -> None:
        write_adapters(loras, base, folder)
        write_companions(folder, companions)

    return lambda folder: on_first_host(lambda: write(folder))


def _base_of(model: Model) -> Model:
    """The blueprint that PEFT's names refer to."""
    return read_blueprint(model.config).replace(placement=model.placement.automatic)


def _without_weights(model: Model) -> dict[str, Any]:
    """The layers' types and settings, which either side of `split` has too."""
    return {"layers": with_weights(model.layers, dict.fromkeys(weights(model.layers)))}


def _check_shared(partial: Path) -> None:
    if not partial.parent.is_dir() or partial.name not in os.listdir(partial.parent):  # Past NFS's cache.
        raise ValueError(f"every host must see the same folder, but {partial.parent} is not the first host's")


def _open(folder: Path, model: Model, format: str) -> None:
    """Does what `load` does, short of reading the weights."""
    try:
        if format == "peft":
            read_adapter(folder, _base_of(model))
            return
        stored = read_blueprint(read_config(folder)).replace(placement=model.placement)
        if format == "hf":
            plan_import(stored, open_tensors(folder), None)
        else:
            check_weights(folder, stored)
    except ValueError as error:
        raise ValueError(f"nothing was saved, since the checkpoint could not be loaded: {error}") from error


def check_target(path: str | os.PathLike, overwrite: bool, format: str) -> None:
    """Refuses what `save` would, and writes nothing."""
    target = _local_folder(path)
    parent = next(folder for folder in target.parents if os.path.exists(folder))
    if not parent.is_dir():
        raise NotADirectoryError(f"{path} cannot be made, since {parent} is a file")
    longest = os.pathconf(parent, "PC_NAME_MAX")
    if any(len(os.fsencode(name)) > longest > 0 for name in target.relative_to(parent).parts):
        raise ValueError(f"{path} has a name of more than {longest} bytes, which its file system cannot hold")
    if target.is_file():
        raise FileExistsError(f"{path} is a file; a checkpoint is a folder")
    if target == Path.cwd():
        raise ValueError(f"{path} is the working directory; a checkpoint needs a folder of its own")
    if os.path.ismount(target):
        raise ValueError(f"{path} is a mount point, which cannot be replaced; name a folder inside it")
    if not os.access(parent, os.W_OK):
        raise PermissionError(f"{path} is written beside itself and then renamed, but {parent} is read-only")
    with replacing.reading(target) as found:
        if found:
            _check_contents(target, overwrite, format)


def _local_folder(path: str | os.PathLike) -> Path:
    target = Path(os.path.realpath(local_path(path)))
    if not target.name or any(map(replacing.RESERVED_NAME.fullmatch, target.parts)):
        raise ValueError(f"{path} cannot be replaced; a checkpoint needs a folder of its own")
    return target


def _check_contents(target: Path, overwrite: bool, format: str) -> None:
    """Even with `overwrite`, nothing is removed but what a save wrote."""
    if not target.exists() or not any(target.iterdir()):
        return
    if not overwrite:
        raise FileExistsError(f"{target} already exists, and overwrite is not set")
    if others := set(entries(target)) - set(saved_entries(target)):
        listed = ", ".join(sorted(others)[:5]) + ", ..." * (len(others) > 5)
        raise FileExistsError(
            f"{target} is not replaced, since it holds what is no part of a checkpoint as jaxllm saved it: "
            f"{listed}. Move that away, or name another folder"
        )
    if (target / ADAPTER_CONFIG).exists() != (format == "peft"):  # An adapter is of no use without its base.
        raise FileExistsError(
            f"{target} is not replaced, since what it holds is no part of a checkpoint in format={format!r}"
        )


def _companions(model: Model, tokenizer: str | os.PathLike | None) -> dict[str, bytes]:
    own = {name: content for name, (_, content) in read_companions(model.config.origin).items()}
    if tokenizer is None:
        return own
    with replacing.reading(tokenizer):
        given = {
            name: file.read_bytes() for name, file in files_in(locate(tokenizer), *TOKENIZER_FILES).items()
        }
    if not given:
        raise ValueError(f"{tokenizer} has no tokenizer")
    return given | {name: content for name, content in own.items() if name == GENERATION_CONFIG}
