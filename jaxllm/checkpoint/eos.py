"""The ids that end a sequence, which a checkpoint may name in any of three files."""

from pathlib import Path

from jaxllm.checkpoint.families import Settings
from jaxllm.checkpoint.files import GENERATION_CONFIG, read_json


def eos_ids(*sources: Settings) -> tuple[int, ...]:
    """Each `eos_token_id` once, in order."""
    ids: list[int] = []
    for given in (source.get("eos_token_id") for source in sources):
        ids += () if given is None else given if isinstance(given, list | tuple) else (given,)
        if not all(isinstance(token, int) for token in ids):
            raise ValueError(f"eos_token_id must be an integer or a list of them, not {given!r}")
    return tuple(dict.fromkeys(ids))


def with_eos_ids_of(folder: Path, settings: Settings) -> Settings:
    """The folder's config.json, with the ids of its generation_config.json and its tokenizer added."""
    generation = _read_if_present(folder / GENERATION_CONFIG)
    ids = eos_ids(settings, generation, {"eos_token_id": _tokenizer_eos(folder)})
    return settings if ids == eos_ids(settings) else settings | {"eos_token_id": list(ids)}


def _tokenizer_eos(folder: Path) -> int | None:
    """From the files themselves, since transformers takes seconds to import."""
    config = _read_if_present(folder / "tokenizer_config.json")
    token = config.get("eos_token")
    if not (text := token.get("content") if isinstance(token, dict) else token):
        return None
    for number, added in (config.get("added_tokens_decoder") or {}).items():
        if added.get("content") == text:
            return int(number)
    listed = _read_if_present(folder / "tokenizer.json").get("added_tokens") or ()
    return next((added.get("id") for added in listed if added.get("content") == text), None)


def _read_if_present(path: Path) -> Settings:
    return read_json(path) if path.exists() else {}
