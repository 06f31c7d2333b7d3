"""Prompts and conversations to token ids, and ids back to text."""

import inspect
import logging
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from jaxllm.checkpoint.files import QWEN_VOCABULARY, VOCABULARY_FILES
from jaxllm.checkpoint.hub import locate
from jaxllm.checkpoint.qwen_tokenizer import load_qwen_tokenizer
from jaxllm.model.config import Config

Prompt = str | Sequence[int] | np.ndarray
Conversation = Sequence[Mapping[str, Any]]

# transformers takes these to be missing, for good. So only a process that runs nothing else may add one.
hidden_packages: set[str] = set()


def own_tokenizer(config: Config) -> Any | None:
    """That of the checkpoint which a model came from."""
    return load_tokenizer(config.folder) if config.folder and _has_tokenizer(config.folder) else None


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


def encode_prompts(
    tokenizer: Any | None, prompts: str | Sequence[Prompt], vocab_size: int
) -> list[list[int]]:
    """The checked ids of each prompt. Text gets the tokenizer's special tokens, such as BOS."""
    if not isinstance(prompts, str) and not (
        hasattr(prompts, "__iter__") and not isinstance(prompts, Mapping)
    ):
        raise ValueError(f"prompts must be a string or a list of prompts, got {type(prompts).__name__}")
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    texts = {index: prompt for index, prompt in enumerate(listed) if isinstance(prompt, str)}
    for index, text in texts.items():
        if tokenizer is None:
            raise ValueError(
                f"prompt {index} is text, but there is no tokenizer: pass tokenizer= or token ids"
            )
        _check_text(index, text)
    if tokenizer is not None and texts:
        for index, ids in zip(
            texts, tokenizer(list(texts.values()), verbose=False)["input_ids"], strict=True
        ):
            listed[index] = ids
    return [_checked_ids(index, prompt, vocab_size) for index, prompt in enumerate(listed)]


def is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def encode_conversations(
    tokenizer: Any | None,
    conversations: Conversation | Sequence[Conversation],
    tools: Sequence[Any] | None,
    template_options: Mapping[str, Any] | None,
) -> list[list[int]]:
    """The ids of each conversation, ready for the assistant's turn. Only the template writes a BOS."""
    if tokenizer is None or not (tokenizer.chat_template or "chat_template" in (template_options or {})):
        raise ValueError("chat needs a tokenizer with a chat template; use generate() for a base model")
    from jinja2 import TemplateError

    options = {"add_generation_prompt": not (template_options or {}).get("continue_final_message")}
    options.update(template_options or {})
    single = is_conversation(conversations) or isinstance(conversations, str | Mapping)
    listed: Sequence[Any] = [conversations] if single else conversations
    texts = []
    for index, messages in enumerate(listed):
        if not is_conversation(messages) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise ValueError(
                f"conversation {index} must be a list of {{'role': ..., 'content': ...}} messages"
            )
        try:
            texts.append(
                tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False, **options)
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses conversation {index}: {error}") from error
        _check_text(index, texts[-1])
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []


def check_template_variables(tokenizer: Any | None, names: Iterable[str]) -> None:
    """For names from a stranger, who may set a template's variables but not, say, send a template to run."""
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters if tokenizer is not None else {}
    for name in names:
        if name in reserved:
            raise ValueError(f"chat_template_kwargs takes the template's own variables, and not {name!r}")


def _check_text(index: int, text: str) -> None:
    if not text:
        raise ValueError(f"prompt {index} is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"prompt {index} is not valid Unicode: {error}") from error


def _checked_ids(index: int, prompt: Any, vocab_size: int) -> list[int]:
    try:
        ids = np.asarray(prompt)
    except ValueError:
        ids = np.asarray(None)  # Nested lists of different lengths.
    if ids.size == 0:
        raise ValueError(f"prompt {index} is empty")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        hint = "; one prompt of ids is written [[1, 2, 3]]" if ids.dtype.kind in "iu" else ""
        if isinstance(prompt, Mapping) or is_conversation(prompt):
            hint = "; messages go to chat()"
        raise ValueError(f"prompt {index} must be a string or a list of token ids{hint}")
    if ids.min() < 0 or ids.max() >= vocab_size:
        wrong = ids[(ids < 0) | (ids >= vocab_size)][0]
        raise ValueError(f"prompt {index} has the token id {wrong}; ids go from 0 to {vocab_size - 1}")
    return ids.tolist()
