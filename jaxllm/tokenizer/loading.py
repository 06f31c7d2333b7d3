"""A checkpoint's files to a transformers tokenizer."""

import logging
import os
import sys
from pathlib import Path
from typing import Any

from jaxllm.checkpoint.companions import tokenizer_folder
from jaxllm.checkpoint.files import QWEN_VOCABULARY, VOCABULARY_FILES
from jaxllm.checkpoint.hub import locate
from jaxllm.model.config import Config
from jaxllm.tokenizer.qwen import load_qwen_tokenizer

# transformers takes these to be missing, for good. So only a process that runs nothing else may add one.
hidden_packages: set[str] = set()


def own_tokenizer(config: Config) -> Any | None:
    """That of the checkpoint which a model came from."""
    with tokenizer_folder(config.origin) as folder:
        return load_tokenizer(folder) if folder else None


def load_tokenizer(tokenizer: Any) -> Any:
    """The transformers tokenizer of a hub id or a folder, or that tokenizer itself."""
    if isinstance(tokenizer, str | os.PathLike):
        path = locate(tokenizer)
        if not _has_tokenizer(path):
            raise ValueError(f"{tokenizer} has no tokenizer: none of {', '.join(VOCABULARY_FILES)}")
        auto_tokenizer = _import_auto_tokenizer()  # It takes seconds, and token ids do not need it.
        try:
            if (path / QWEN_VOCABULARY).exists() and not (path / "tokenizer.json").exists():
                return load_qwen_tokenizer(path)
            tokenizer = auto_tokenizer.from_pretrained(str(path), trust_remote_code=False)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise ValueError(f"cannot load the tokenizer of {path}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(
            f"tokenizer must be a hub id, a folder or a fast transformers tokenizer, got {tokenizer!r}"
        )
    return tokenizer


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def _import_auto_tokenizer() -> Any:
    logging.getLogger("transformers").addFilter(_is_news)
    hidden: dict[str, Any] = dict.fromkeys(hidden_packages - sys.modules.keys())
    sys.modules.update(hidden)
    try:
        from transformers import AutoTokenizer
    finally:
        for name in hidden:  # SciPy fails on a None there.
            del sys.modules[name]
    return AutoTokenizer


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("PyTorch was not found")
