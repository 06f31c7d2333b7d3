"""The ids that end a sequence, which a checkpoint may name in any of three files."""

from collections.abc import Mapping
from pathlib import Path

from jaxllm.checks import is_integer, must_be
from jaxllm.hub.companions import read_companions
from jaxllm.hub.files import GENERATION_CONFIG, TOKENIZER_CONFIG, parse_json
from jaxllm.model.config import Origin, Settings


def eos_ids(*sources: Settings) -> tuple[int, ...]:
    """Each `eos_token_id` once, in order."""
    ids: list[int] = []
    for given in (source.get("eos_token_id") for source in sources):
        ids += () if given is None else given if isinstance(given, list | tuple) else (given,)
        if not all(map(is_integer, ids)):
            raise must_be("eos_token_id", "an integer or a list of them", given)
    return tuple(dict.fromkeys(map(int, ids)))


def with_eos_ids_of(origin: Origin, settings: Settings) -> Settings:
    """The settings, with the ids of the model's generation_config.json and its tokenizer added."""
    files = read_companions(origin)
    ids = eos_ids(settings, _read(files, GENERATION_CONFIG), {"eos_token_id": _tokenizer_eos(files)})
    return settings if ids == eos_ids(settings) else settings | {"eos_token_id": list(ids)}


def _tokenizer_eos(files: Mapping[str, tuple[Path, bytes]]) -> int | None:
    """From the files themselves, since transformers takes seconds to import."""
    config = _read(files, TOKENIZER_CONFIG)
    older = {} if "added_tokens_decoder" in config else _read(files, "special_tokens_map.json")
    token = (config | older).get("eos_token")
    if not (text := token.get("content") if isinstance(token, dict) else token):
        return None
    for number, added in (config.get("added_tokens_decoder") or {}).items():
        if added.get("content") == text:
            return int(number)
    tokenizer = _read(files, "tokenizer.json")
    for added in tokenizer.get("added_tokens") or ():
        if added.get("content") == text:
            return added.get("id")
    vocabulary = (tokenizer.get("model") or {}).get("vocab")
    return vocabulary.get(text) if isinstance(vocabulary, dict) else None


def _read(files: Mapping[str, tuple[Path, bytes]], name: str) -> Settings:
    return parse_json(*files[name]) if name in files else {}
