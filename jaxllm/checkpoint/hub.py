"""Finding a checkpoint on disk or on the Hugging Face hub."""

import glob
import os
import re
from collections.abc import Iterable
from pathlib import Path

from jaxllm.checkpoint.configuration import read_config
from jaxllm.checkpoint.files import (
    ADAPTER_CONFIG,
    ADAPTER_FILES,
    CONFIG_FILES,
    INDEX,
    MANIFEST,
    ORBAX_FOLDER,
    TOKENIZER_FILES,
    WEIGHTS,
    read_index,
)
from jaxllm.checkpoint.formats import read_format
from jaxllm.progress import download_bar

HUB_ID = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")


def locate(source: str | os.PathLike, revision: str | None = None) -> Path:
    """The local folder of a checkpoint. From the hub, only its configuration and tokenizer are fetched."""
    folder = _find(source, revision, (*CONFIG_FILES, *TOKENIZER_FILES, INDEX, MANIFEST, ADAPTER_CONFIG))
    if not folder.exists():
        raise ValueError(f"{source} has neither a config.json nor a tokenizer; GGUF files are not read")
    return folder


def locate_adapter(source: str | os.PathLike) -> Path:
    folder = _find(source, None, ADAPTER_FILES)
    if missing := [name for name in ADAPTER_FILES if not (folder / name).exists()]:
        raise ValueError(f"the adapter {source} has no {missing[0]}; pickled (.bin) weights are not read")
    return folder


def _find(source: str | os.PathLike, revision: str | None, files: Iterable[str]) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ValueError(f"expected a hub id or a folder, not {type(source).__name__}")
    path = Path(source).expanduser()
    if path.is_dir():
        if revision is not None:
            raise ValueError(f"revision={revision!r} applies to a hub id, but {source} is a local folder")
        return path
    if path.exists():
        raise ValueError(f"{source} is a file; name the folder that holds it")
    if not isinstance(source, str) or not HUB_ID.fullmatch(source):
        raise FileNotFoundError(f"there is no folder {source}")
    return _download(source, revision, files)


def fetch_weights(source: str | os.PathLike, folder: Path) -> Path:
    """Adds the weights to the folder that `locate` gave: only the files that are needed."""
    if not isinstance(source, str) or Path(source).expanduser().is_dir():
        return folder
    read_format(read_config(folder).origin)  # A model that cannot run is refused before its weights come.
    if (folder / MANIFEST).exists():
        return _download(source, folder.name, [f"{ORBAX_FOLDER}/*"])
    indexed = (folder / INDEX).exists()
    wanted = set(read_index(folder).values()) if indexed else {WEIGHTS}
    if missing := [glob.escape(name) for name in wanted if not (folder / name).exists()]:
        _download(source, folder.name, missing)
        if not indexed and not (folder / WEIGHTS).exists():
            _download(source, folder.name, ["*.safetensors"])  # AutoGPTQ names its one file otherwise.
    return folder


def _download(hub_id: str, revision: str | None, patterns: Iterable[str]) -> Path:
    import huggingface_hub  # A local folder need not wait for this import.
    from huggingface_hub import errors

    try:
        return Path(
            huggingface_hub.snapshot_download(
                hub_id, revision=revision, allow_patterns=list(patterns), tqdm_class=download_bar()
            )
        )
    except errors.GatedRepoError as error:
        raise ValueError(
            f"{hub_id} is gated: accept its terms on the hub, then run `hf auth login`"
        ) from error
    except errors.RevisionNotFoundError as error:
        raise ValueError(f"{hub_id} has no revision {revision!r}") from error
    except (errors.HfHubHTTPError, errors.LocalEntryNotFoundError, errors.HFValidationError) as error:
        reason = str(error).strip().splitlines()[0]
        raise FileNotFoundError(
            f"there is no folder {hub_id}, and the hub did not supply it: {reason}"
        ) from error
