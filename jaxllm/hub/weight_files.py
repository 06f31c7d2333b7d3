"""Which of a folder's files hold its weights. Saving over a folder can leave those of an earlier model."""

from pathlib import Path

from jaxllm.hub.files import ADAPTER_WEIGHTS, INDEX, MANIFEST, ORBAX_FOLDER, WEIGHTS, read_json


def preferred_file(folder: Path) -> str:
    """The file that transformers looks for first."""
    settings = read_json(folder / "config.json") if (folder / "config.json").exists() else {}
    return _checked_name(settings.get("transformers_weights") or WEIGHTS, folder / "config.json")


def entry_file(folder: Path) -> str | None:
    """The safetensors file or the index that transformers would read."""
    name = preferred_file(folder)
    if name != WEIGHTS or (folder / name).exists():
        return name
    return INDEX if (folder / INDEX).exists() else None


def stored_files(folder: Path) -> list[str]:
    """The safetensors files to read, which may be missing."""
    if (entry := entry_file(folder)) is None:  # AutoGPTQ names its one file otherwise.
        return sorted(path.name for path in folder.glob("*.safetensors") if path.name != ADAPTER_WEIGHTS)
    return sorted(set(read_index(folder / entry).values())) if is_index(entry) else [entry]


def is_native(folder: Path) -> bool:
    """Whether the weights are in jaxllm's own format. Dates do not survive copying, so none is trusted."""
    if not (folder / MANIFEST).exists():
        return False
    entry = entry_file(folder)
    if not (entry and any((folder / name).exists() for name in stored_files(folder))):
        return True
    if (folder / ORBAX_FOLDER).exists():
        raise ValueError(
            f"{folder} holds two models, that of {MANIFEST} and that of {entry}; remove the older file"
        )
    return False


def is_index(name: str) -> bool:
    return name.endswith(".index.json")


def read_index(path: Path) -> dict[str, str]:
    """The file that holds each tensor."""
    files = read_json(path).get("weight_map")
    if not isinstance(files, dict):
        raise ValueError(f"{path} has no weight_map")
    return {tensor: _checked_name(file, path) for tensor, file in files.items()}


def _checked_name(file: object, named_in: Path) -> str:
    if not isinstance(file, str) or Path(file).name != file or file in ("", ".."):
        raise ValueError(f"{named_in} names {file!r}, which is not a file of that folder")
    return file
