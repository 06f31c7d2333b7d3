"""A checkpoint's files to a transformers tokenizer."""

import logging
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, pre_tokenizers

from jaxllm.checks import must_be
from jaxllm.hub.companions import tokenizer_folder
from jaxllm.hub.download import locate
from jaxllm.hub.files import VOCABULARY_FILES
from jaxllm.model.config import Config
from jaxllm.tokenizer.files import TOKENIZER_JSON, write_standard_files

# transformers 4 let these classes' settings overrule tokenizer.json on the BOS and the EOS.
_CLASSES_WITH_FLAGS = ("Llama", "CodeLlama", "Gemma", "GPTNeoX", "Cohere")
_SAMPLE = "Why is  the sky blue?\n\n\t1234.5 Très \ufb01n\uff01 谢谢 😀 "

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
        _import_transformers()  # It takes seconds, and token ids do not need it.
        try:
            tokenizer = _read(path)
        except Exception as error:  # The tokenizers library raises plain Exceptions.
            raise ValueError(f"cannot load the tokenizer of {path}: {error}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise must_be("tokenizer", "a hub id, a folder or a fast transformers tokenizer", tokenizer)
    return tokenizer


def _read(folder: Path) -> Any:
    from transformers import AutoTokenizer, PreTrainedTokenizerFast

    with tempfile.TemporaryDirectory() as name:
        settings = write_standard_files(folder, copy := Path(name))
        file = copy / TOKENIZER_JSON
        # A tokenizer's class supplies defaults, such as GPT-2's EOS. One in the checkpoint's code is not run.
        has_class = "tokenizer_class" in settings or (copy / "config.json").exists()
        plain = file.exists() and ("auto_map" in settings or not has_class)
        loader = PreTrainedTokenizerFast if plain else AutoTokenizer
        tokenizer = loader.from_pretrained(name, trust_remote_code=False)
        if not hasattr(tokenizer, "backend_tokenizer"):
            raise ValueError(f"{type(tokenizer).__name__} is not a fast tokenizer")
        # Else the first call does this, and fails if another thread is encoding.
        tokenizer.backend_tokenizer.no_padding()
        tokenizer.backend_tokenizer.no_truncation()
        if file.exists() and type(tokenizer) is not PreTrainedTokenizerFast:
            _restore_pipeline(tokenizer.backend_tokenizer, Tokenizer.from_file(str(file)), settings)
    tokenizer.name_or_path = str(folder)
    _set_bos_and_eos(tokenizer, settings)
    return tokenizer


def _restore_pipeline(built: Tokenizer, written: Tokenizer, settings: dict[str, Any]) -> None:
    """transformers 5 takes tokenizer.json's vocabulary, and the rest from a class that may not fit it.

    A SentencePiece class that fits is left alone: it differs on purpose, in where a prefix space goes.
    """
    written.no_padding()
    written.no_truncation()
    ours, theirs = (each.encode(_SAMPLE, add_special_tokens=False).ids for each in (built, written))
    fits = ours == theirs and built.decode(ours) == written.decode(theirs)
    if fits and not isinstance(written.decoder, decoders.ByteLevel):
        return
    for step in ("normalizer", "pre_tokenizer", "model", "decoder"):
        setattr(built, step, getattr(written, step))
    if settings.get("add_prefix_space") and isinstance(built.pre_tokenizer, pre_tokenizers.ByteLevel):
        built.pre_tokenizer.add_prefix_space = True


def _set_bos_and_eos(tokenizer: Any, settings: dict[str, Any]) -> None:
    """transformers 5 ignores `add_bos_token` and `add_eos_token` wherever there is a tokenizer.json."""
    added = tokenizer.encode("")
    bos = tokenizer.bos_token_id in added[:1]
    eos = tokenizer.eos_token_id in added[bos:]
    name = str(settings.get("tokenizer_class") or type(tokenizer).__name__)
    if name.removesuffix("Fast").removesuffix("Tokenizer") in _CLASSES_WITH_FLAGS:
        wanted = settings.get("add_bos_token", bos), settings.get("add_eos_token", eos)
    else:
        wanted = settings.get("add_bos_token") or bos, eos
    if wanted != (bos, eos):
        tokenizer.add_bos_token = bool(wanted[0] and tokenizer.bos_token)
        tokenizer.add_eos_token = bool(wanted[1] and tokenizer.eos_token)


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in VOCABULARY_FILES)


def _import_transformers() -> None:
    logging.getLogger("transformers").addFilter(_is_news)
    hidden: dict[str, Any] = dict.fromkeys(hidden_packages - sys.modules.keys())
    sys.modules.update(hidden)
    try:
        from transformers import AutoTokenizer  # noqa: F401
    finally:
        for name in hidden:  # SciPy fails on a None there.
            del sys.modules[name]


def _is_news(record: logging.LogRecord) -> bool:
    return not record.getMessage().startswith("PyTorch was not found")
