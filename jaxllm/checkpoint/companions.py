"""The tokenizer and generation defaults that go with a model: its checkpoint's, or else its adapter's."""

import contextlib
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jaxllm.checkpoint.files import (
    GENERATION_CONFIG,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    read_json,
)
from jaxllm.model.config import Origin


def companion_files(origin: Origin | None) -> dict[str, Path]:
    """The tokenizer's files and generation_config.json, by the names that they have in a checkpoint.

    An adapter's file replaces the checkpoint's. Its vocabulary replaces the whole tokenizer, and its chat
    template all the templates.
    """
    if origin is None:
        return {}
    own = files_in(origin.adapter, *TOKENIZER_FILES, GENERATION_CONFIG)
    replaced: tuple[str, ...] = ()
    if own.keys() & VOCABULARY_FILES:
        replaced = TOKENIZER_FILES
    elif files_in(origin.adapter, *TEMPLATE_FILES) or (
        TOKENIZER_CONFIG in own and read_json(own[TOKENIZER_CONFIG]).get("chat_template")
    ):
        replaced = TEMPLATE_FILES
    kept = (pattern for pattern in TOKENIZER_FILES if pattern not in replaced)
    return files_in(origin.folder, *kept, GENERATION_CONFIG) | own


def files_in(folder: Path | None, *patterns: str) -> dict[str, Path]:
    if folder is None:
        return {}
    return {file.relative_to(folder).as_posix(): file for each in patterns for file in folder.glob(each)}


@contextlib.contextmanager
def tokenizer_folder(origin: Origin | None) -> Iterator[Path | None]:
    """A folder with a model's tokenizer, if it has one. It may last only as long as the context."""
    files = companion_files(origin)
    if origin is None or not files.keys() & VOCABULARY_FILES:
        yield None
    elif not (own := files_in(origin.adapter, *TOKENIZER_FILES)):
        yield origin.folder
    elif own.keys() & VOCABULARY_FILES and TOKENIZER_CONFIG in own:
        yield origin.adapter
    else:  # transformers reads one folder, and may need config.json to choose the tokenizer's class.
        with tempfile.TemporaryDirectory() as merged:
            for name, file in (files | files_in(origin.folder, "config.json")).items():
                Path(merged, name).parent.mkdir(exist_ok=True)
                shutil.copyfile(file, Path(merged, name))
            yield Path(merged)
