"""The names of a checkpoint's files, and its small ones."""

import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

INDEX = "model.safetensors.index.json"
WEIGHTS = "model.safetensors"
MANIFEST, ORBAX_FOLDER = "jaxllm.json", "orbax"
ADAPTER_CONFIG, ADAPTER_WEIGHTS = ADAPTER_FILES = "adapter_config.json", "adapter_model.safetensors"
GENERATION_CONFIG = "generation_config.json"
# Of early AutoAWQ and AutoGPTQ, and of ModelOpt.
QUANTIZATION_FILES = ("quant_config.json", "quantize_config.json", "hf_quant_config.json")
CONFIG_FILES = ("config.json", GENERATION_CONFIG, *QUANTIZATION_FILES)
QWEN_VOCABULARY = "qwen.tiktoken"
VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", QWEN_VOCABULARY)
TOKENIZER_CONFIG = "tokenizer_config.json"
TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json", "additional_chat_templates/*.jinja")
TOKENIZER_FILES = (
    *VOCABULARY_FILES,
    TOKENIZER_CONFIG,
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    *TEMPLATE_FILES,
)


def local_path(source: str | os.PathLike) -> Path:
    """Refuses a URL, which Path would take for a relative folder."""
    # A Path has dropped one of the slashes already.
    if re.match(r"[A-Za-z][A-Za-z0-9+.-]+://|(gs|gcs|s3a?|az|abfss?|hf|hdfs|https?):/", os.fspath(source)):
        raise ValueError(
            f"{source} is a URL, but only local folders and hub ids (such as Qwen/Qwen3-8B) are supported. "
            "Copy the files to a folder, or mount the bucket"
        )
    return Path(source).expanduser()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, path.read_bytes())


def parse_json(path: Path, text: bytes) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(content, dict):
        raise ValueError(f"{path} must hold a JSON object")
    return content


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2, sort_keys=True) + "\n")
