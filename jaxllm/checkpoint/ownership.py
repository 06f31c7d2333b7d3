"""Which of a folder's files a `save` wrote. No other is ever deleted."""

import contextlib
import dataclasses
import fnmatch
import functools
import hashlib
import re
from pathlib import Path

import numpy as np

from jaxllm.checkpoint.tensors import open_file
from jaxllm.hub.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    GENERATION_CONFIG,
    INDEX,
    MANIFEST,
    ORBAX_FOLDER,
    TOKENIZER_FILES,
    WEIGHTS,
    read_json,
    write_json,
)
from jaxllm.hub.weight_files import stored_files

RECORD = "jaxllm-files.json"

_COMPANIONS = ("config.json", GENERATION_CONFIG, *TOKENIZER_FILES, "additional_chat_templates")
_SHARD = re.compile(r"model-\d{5}\.safetensors")
_TEMPORARY = r"(\.orbax-checkpoint-tmp[\w-]*|\.__lock)?"
_ORBAX_NAME = re.compile(
    r"(_CHECKPOINT_METADATA|_METADATA|_sharding|commit_success\.txt|array_metadatas|process_\d+"
    rf"|ocdbt\.process_\d+|manifest\.ocdbt|d|[0-9a-f]{{32}}){_TEMPORARY}"
)
_ADAPTER_KEYS = {
    *("peft_type", "task_type", "target_modules", "fan_in_fan_out"),
    *("r", "rank_pattern", "lora_alpha", "alpha_pattern"),
}


def entries(folder: Path) -> list[str]:
    """Files and folders at every depth, each folder before what it holds. Links are not followed."""
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*"))


def write_record(folder: Path) -> None:
    write_json(folder / RECORD, {name: _fingerprint(folder, name) for name in entries(folder)})


def saved_entries(folder: Path, unfinished: bool = False) -> list[str]:
    """The `entries` that are as a save left them. `unfinished` says that a save was writing the folder."""
    names = [name for name in entries(folder) if not (folder / name).is_symlink()]
    with contextlib.suppress(ValueError, FileNotFoundError):
        record = read_json(folder / RECORD)
        return [
            name
            for name in names
            if name == RECORD or (name in record and record[name] == _fingerprint(folder, name))
        ]
    if unfinished:
        return [name for name in names if _could_be_written(name)]
    with contextlib.suppress(ValueError, FileNotFoundError):
        return _saved_without_record(folder, names)
    return []


def _fingerprint(folder: Path, name: str) -> str | int:
    if (path := folder / name).is_dir():
        return "folder"
    status = path.stat()
    if name.startswith(f"{ORBAX_FOLDER}/"):  # Its data files have random names, so none need be read.
        return status.st_size
    return _sha256(_Version((status.st_dev, status.st_ino, status.st_ctime_ns, status.st_size), path))


@dataclasses.dataclass(frozen=True)
class _Version:
    status: tuple[int, ...]
    path: Path = dataclasses.field(compare=False)  # Renaming its folder leaves a file as it is.


@functools.lru_cache(maxsize=1024)
def _sha256(version: _Version) -> str:
    """Cached, since a folder is checked both before a save and after it."""
    with version.path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _could_be_written(name: str) -> bool:
    return (
        name in (RECORD, MANIFEST, INDEX, WEIGHTS, *ADAPTER_FILES)
        or _is_companion(name)
        or _is_orbax(name)
        or bool(_SHARD.fullmatch(name) or re.fullmatch(r"\.tmp\w{6}", name))  # The second is safetensors'.
    )


def _is_companion(name: str) -> bool:
    return name.count("/") <= 1 and any(fnmatch.fnmatchcase(name, pattern) for pattern in _COMPANIONS)


def _is_orbax(name: str, pieces: int | None = None) -> bool:
    top, *inside = name.split("/")
    if top != ORBAX_FOLDER or not inside:
        return top == ORBAX_FOLDER
    piece = re.fullmatch(rf"([1-9]\d*){_TEMPORARY}", inside[0])
    return bool(
        piece and (pieces is None or int(piece[1]) <= pieces) and all(map(_ORBAX_NAME.fullmatch, inside[1:]))
    )


def _saved_without_record(folder: Path, names: list[str]) -> list[str]:
    """The first releases wrote no record, so their checkpoints are known by what other tools do not write."""
    if ADAPTER_CONFIG in names:  # PEFT writes every one of its many settings.
        ours = read_json(folder / ADAPTER_CONFIG).keys() == _ADAPTER_KEYS
        return [name for name in names if ours and name in ADAPTER_FILES]
    if MANIFEST in names:
        pieces = read_json(folder / MANIFEST).get("pieces")
        pieces = pieces if isinstance(pieces, int) else 0
        weights = {MANIFEST, *(name for name in names if _is_orbax(name, pieces))}
    else:
        weights = _exported_weights(folder)
    return [name for name in names if weights and (name in weights or _is_companion(name))]


def _exported_weights(folder: Path) -> set[str]:
    settings = read_json(folder / "config.json")
    if "dtype" not in settings or "torch_dtype" in settings:
        return set()
    if (folder / INDEX).exists():  # transformers' shards are named like model-00001-of-00002.
        shards = set(stored_files(folder))
        return {INDEX, *shards} if all(map(_SHARD.fullmatch, shards)) else set()
    tensors = open_file(folder / WEIGHTS).values()
    wide_vectors = all(tensor.dtype == np.float32 for tensor in tensors if len(tensor.shape) == 1)
    narrow_matrices = any(tensor.dtype != np.float32 for tensor in tensors)
    # All in float32, a file could as well be transformers', unless that never touched the configuration.
    ours = wide_vectors and (narrow_matrices or "transformers_version" not in settings)
    return {WEIGHTS} if ours else set()
