"""Finding a checkpoint on disk or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxllm.errors import InputError
from jaxllm.hub.errors import explained
from jaxllm.hub.files import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    CONFIG_FILES,
    INDEX,
    MANIFEST,
    ORBAX_FOLDER,
    TOKENIZER_FILES,
    local_path,
)
from jaxllm.hub.weight_files import entry_file, preferred_file, stored_files
from jaxllm.progress import download_bar

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
SMALL_FILES = (*CONFIG_FILES, *TOKENIZER_FILES, INDEX, MANIFEST, ADAPTER_CONFIG)


def is_hub_id(source: str | os.PathLike) -> bool:
    """A folder of the same name comes first."""
    return isinstance(source, str) and bool(HUB_ID.fullmatch(source)) and not Path(source).exists()


def locate(source: str | os.PathLike, revision: str | None = None) -> Path:
    """The local folder of a checkpoint. From the hub, only its configuration and tokenizer are fetched."""
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"expected a hub id or a folder, not {type(source).__name__}")
    if is_hub_id(source):
        folder = _download(str(source), revision, SMALL_FILES)
        if not folder.exists():
            raise ValueError(f"{source} has neither a config.json nor a tokenizer; GGUF files are not read")
        return folder
    folder = local_path(source)
    if not folder.exists():
        raise FileNotFoundError(f"there is no folder {source}")
    if not folder.is_dir():
        raise ValueError(f"{source} is a file; name the folder that holds it")
    if revision is not None:
        raise InputError(
            f"revision={revision!r} applies to a hub id, but {source} is a local folder", "revision"
        )
    return folder


def fetch_adapter(source: str | os.PathLike, folder: Path) -> Path:
    """Adds an adapter's weights to the folder that `locate` gave."""
    if is_hub_id(source) and not _fetch(str(source), folder, [ADAPTER_WEIGHTS]):
        check_reachable(str(source), folder)
    if not (folder / ADAPTER_WEIGHTS).exists():
        raise ValueError(
            f"the adapter {source} has no {ADAPTER_WEIGHTS}; pickled (.bin) weights are not read"
        )
    return folder


def fetch_weights(source: str | os.PathLike, folder: Path) -> Path:
    """Adds the weights to the folder that `locate` gave: only the files that are needed."""
    if not is_hub_id(source):
        return folder
    hub_id = str(source)
    if native := (folder / MANIFEST).exists():
        _download(hub_id, folder.name, [MANIFEST, f"{ORBAX_FOLDER}/*"])
    _fetch(hub_id, folder, [preferred_file(folder)])
    if not native and not entry_file(folder):  # AutoGPTQ names its one file otherwise.
        _download(hub_id, folder.name, ["config.json", "*.safetensors"])
    names = stored_files(folder)
    if not (names and _fetch(hub_id, folder, names)) and not (folder / ORBAX_FOLDER).exists():
        check_reachable(hub_id, folder)
    return folder


def _fetch(hub_id: str, folder: Path, names: list[str]) -> bool:
    """Downloads those of the files that the repository has, and says whether all are there."""
    if missing := [glob.escape(name) for name in names if not (folder / name).exists()]:
        # The client warns if no file matches, so some that are there already are asked for too.
        _download(hub_id, folder.name, [*missing, "config.json", ADAPTER_CONFIG])
    return all((folder / name).exists() for name in names)


def check_reachable(hub_id: str, folder: Path) -> None:
    """When the hub fails, its client may give a half-filled cache, as if the repository had no more."""
    import huggingface_hub

    with explained(hub_id, folder.name):
        huggingface_hub.HfApi().repo_info(hub_id, revision=folder.name)


def _download(hub_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    import huggingface_hub  # A local folder need not wait for this import.

    bar = download_bar()
    with explained(hub_id, revision):
        return Path(
            huggingface_hub.snapshot_download(
                hub_id, revision=revision, allow_patterns=list(patterns), tqdm_class=bar
            )
        )
