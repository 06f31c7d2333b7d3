"""The tokenizer and generation defaults that go with a model: its checkpoint's, or else its adapter's."""

import contextlib
import dataclasses
import fnmatch
import json
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from jaxllm.hub.files import (
    GENERATION_CONFIG,
    TEMPLATE_FILES,
    TOKENIZER_CONFIG,
    TOKENIZER_FILES,
    VOCABULARY_FILES,
    read_json,
)
from jaxllm.model.config import Config, Origin

Value = TypeVar("Value")

_COMPANIONS = (*TOKENIZER_FILES, GENERATION_CONFIG)


def companion_files(origin: Origin) -> dict[str, Path]:
    """The tokenizer's files and generation_config.json, by the names that they have in a checkpoint."""
    own = files_in(origin.adapter, *_COMPANIONS)
    return _not_replaced(files_in(origin.folder, *_COMPANIONS), own) | own


def with_adapters_companions(origin: Origin, adapter: Path) -> Origin:
    """Over the companions that the model was loaded with, whose folder may have changed or gone since."""
    own = files_in(adapter, *_COMPANIONS)
    contents = {name: (file, file.read_bytes()) for name, file in own.items()}
    companions = _not_replaced(read_companions(origin), own) | contents
    return dataclasses.replace(origin, adapter=adapter, companions=companions)


def _not_replaced(base: Mapping[str, Value], adapter: Mapping[str, Path]) -> dict[str, Value]:
    """An adapter's vocabulary replaces the whole tokenizer, and its chat template all the templates."""
    replaced: tuple[str, ...] = ()
    if adapter.keys() & VOCABULARY_FILES:
        replaced = TOKENIZER_FILES
    elif any(_matches(name, TEMPLATE_FILES) for name in adapter) or (
        TOKENIZER_CONFIG in adapter and read_json(adapter[TOKENIZER_CONFIG]).get("chat_template")
    ):
        replaced = TEMPLATE_FILES
    return {name: value for name, value in base.items() if not _matches(name, replaced)}


def _matches(name: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in patterns)


def read_companions(origin: Origin) -> Mapping[str, tuple[Path, bytes]]:
    """The path and the contents of each of `companion_files`, as they were when the model was loaded."""
    if origin.companions is not None:
        return origin.companions
    return {name: (file, file.read_bytes()) for name, file in companion_files(origin).items()}


def remember_companions(config: Config) -> Config:
    origin = dataclasses.replace(config.origin, companions=read_companions(config.origin))
    return dataclasses.replace(config, origin=origin)


def write_companions(folder: Path, contents: Mapping[str, bytes]) -> None:
    for name, content in contents.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(content)


def files_in(folder: Path | None, *patterns: str) -> dict[str, Path]:
    if folder is None:
        return {}
    return {file.relative_to(folder).as_posix(): file for each in patterns for file in folder.glob(each)}


@contextlib.contextmanager
def tokenizer_folder(origin: Origin) -> Iterator[Path | None]:
    """A folder with a model's tokenizer, if it has one. It may last only as long as the context."""
    files = read_companions(origin)
    if not files.keys() & VOCABULARY_FILES:
        yield None
        return
    unchanged = files == read_companions(dataclasses.replace(origin, companions=None))
    own = files_in(origin.adapter, *TOKENIZER_FILES)
    if unchanged and not own:
        yield origin.folder
    elif unchanged and own.keys() & VOCABULARY_FILES and TOKENIZER_CONFIG in own:
        yield origin.adapter
    else:  # transformers reads one folder, and may need config.json to choose the tokenizer's class.
        with tempfile.TemporaryDirectory() as merged:
            write_companions(Path(merged), {name: content for name, (_, content) in files.items()})
            Path(merged, "config.json").write_text(json.dumps(dict(origin.settings), default=str))
            yield Path(merged)
