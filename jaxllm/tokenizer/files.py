"""A checkpoint's tokenizer files, copied in the one form that every version of transformers reads alike."""

import json
import logging
from pathlib import Path
from typing import Any

from jaxllm.hub.files import QWEN_VOCABULARY, TOKENIZER_CONFIG, TOKENIZER_FILES, read_json, write_json
from jaxllm.tokenizer.qwen import convert_qwen
from jaxllm.tokenizer.sentencepiece_model import convert_sentencepiece

TOKENIZER_JSON = "tokenizer.json"
_SENTENCEPIECE, _PROCESSOR_TEMPLATE = "tokenizer.model", "chat_template.json"

_log = logging.getLogger(__name__)


def write_standard_files(folder: Path, copy: Path) -> dict[str, Any]:
    """Fills the empty folder `copy`, and returns the settings of its tokenizer_config.json."""
    for pattern in ("config.json", *TOKENIZER_FILES):
        for file in folder.glob(pattern):
            if file.name != _SENTENCEPIECE:
                target = copy / file.relative_to(folder)
                target.parent.mkdir(exist_ok=True)
                target.write_bytes(_read_text(file).encode())
    settings = read_json(folder / TOKENIZER_CONFIG) if (folder / TOKENIZER_CONFIG).exists() else {}
    if isinstance(template := settings.pop("chat_template", None), str):
        template = template.removeprefix("\ufeff")  # Saved from a file that had the mark.
    if template := _choose_template(copy, template):
        settings["chat_template"] = template
    settings = _convert_vocabulary(folder, copy, settings) | settings
    write_json(copy / TOKENIZER_CONFIG, settings)
    return settings


def _read_text(file: Path) -> str:
    """Without the byte order mark and the line ends that Windows' editors write."""
    data = file.read_bytes()
    try:
        return data.decode(json.detect_encoding(data)).replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{file.name} is not UTF-8: {error}") from error


def _choose_template(folder: Path, in_settings: Any) -> Any:
    """transformers reads chat_template.json only for a processor, yet it may be a model's only template."""
    if not (folder / _PROCESSOR_TEMPLATE).exists():
        return in_settings
    if not (in_json := read_json(folder / _PROCESSOR_TEMPLATE).get("chat_template")):
        raise ValueError(f"{_PROCESSOR_TEMPLATE} has no chat_template")
    jinja = folder / "chat_template.jinja"  # transformers prefers it to the settings.
    own = _read_text(jinja) if jinja.exists() else in_settings
    if own and str(own).strip() != str(in_json).strip():
        source = jinja.name if jinja.exists() else TOKENIZER_CONFIG
        _log.warning("%s and %s hold different chat templates; using the first", source, _PROCESSOR_TEMPLATE)
    return own or in_json


def _convert_vocabulary(folder: Path, copy: Path, settings: dict[str, Any]) -> dict[str, Any]:
    """Writes a tokenizer.json if the vocabulary has another format, and returns that format's defaults."""
    if (copy / TOKENIZER_JSON).exists():
        return {}
    if (copy / QWEN_VOCABULARY).exists():
        tokenizer, defaults = convert_qwen(copy / QWEN_VOCABULARY)
    elif (folder / _SENTENCEPIECE).exists():
        tokenizer, defaults = convert_sentencepiece(folder / _SENTENCEPIECE, settings)
    else:
        return {}
    tokenizer.save(str(copy / TOKENIZER_JSON))
    return {"tokenizer_class": "PreTrainedTokenizerFast", **defaults}
