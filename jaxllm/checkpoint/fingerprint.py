"""What tells a checkpoint from any other: its files' contents, since a name or a folder can be reused."""

import hashlib
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from jaxllm.hub.companions import companion_files, files_in
from jaxllm.hub.files import ADAPTER_FILES, CONFIG_FILES, MANIFEST, ORBAX_FOLDER, TOKENIZER_FILES
from jaxllm.hub.weight_files import is_native, stored_files
from jaxllm.model.config import Origin


def fingerprints(origin: Origin, tokenizer: Path | None) -> dict[str, str]:
    """Of the model, its adapter and its tokenizer, which may be another folder's. It reads every weight."""
    model = [*files_in(origin.folder, *CONFIG_FILES).values(), *_weight_files(origin.folder)]
    companions = companion_files(origin) | files_in(tokenizer, *TOKENIZER_FILES)
    return {
        "model": _digest(model),
        "adapter": adapter_fingerprint(origin.adapter),
        "tokenizer or generation_config.json": _digest(companions.values()),
    }


def adapter_fingerprint(folder: Path | None) -> str:
    return _digest(files_in(folder, *ADAPTER_FILES).values())


def _weight_files(folder: Path | None) -> list[Path]:
    if folder is None:
        return []
    if is_native(folder):
        return [folder / MANIFEST, *filter(Path.is_file, (folder / ORBAX_FOLDER).rglob("*"))]
    return [folder / name for name in stored_files(folder)]


def _digest(files: Iterable[Path]) -> str:
    def of_file(path: Path) -> bytes:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").digest()

    with ThreadPoolExecutor() as threads:
        return hashlib.sha256(b"".join(sorted(threads.map(of_file, files)))).hexdigest()
