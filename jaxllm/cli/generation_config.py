"""The sampling that a checkpoint's makers recommend, in its generation_config.json."""

from pathlib import Path
from typing import Any

import click

from jaxllm.engine.options import Sampling
from jaxllm.hub.companions import companion_files
from jaxllm.hub.files import GENERATION_CONFIG, read_json
from jaxllm.llm import LLM

# Each of `Sampling`'s options that the file can set, and its name there.
_KEYS = {
    "temperature": "temperature",
    "top_k": "top_k",
    "top_p": "top_p",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "presence_penalty": "presence_penalty",
    "frequency_penalty": "frequency_penalty",
    "max_tokens": "max_new_tokens",
}
# What else changes the text in transformers. Many files spell out the values with which these do nothing.
_OFF_AT_ONE = ["num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"]
_OFF_IF_EMPTY = [
    *("min_length", "min_new_tokens", "stop_strings", "forced_bos_token_id", "forced_eos_token_id"),
    *("top_h", "epsilon_cutoff", "eta_cutoff", "penalty_alpha", "exponential_decay_length_penalty"),
    *("no_repeat_ngram_size", "bad_words_ids", "sequence_bias", "suppress_tokens", "begin_suppress_tokens"),
]


def with_checkpoint_defaults(llm: LLM, given: dict[str, Any]) -> dict[str, Any]:
    """The `given` sampling options, and the checkpoint's for the rest. It tells the user of those."""
    if not (path := companion_files(llm.model.config.origin).get(GENERATION_CONFIG)):
        return given
    recommended = read_json(path)
    defaults = {name: value for name, value in _options(path, recommended).items() if name not in given}
    for name, value in defaults.items():
        try:
            Sampling(**{name: value})
        except ValueError as error:
            raise _refusal(path, str(error)) from None
    unsupported = [key for key in _OFF_AT_ONE if recommended.get(key) not in (None, 1)]
    unsupported += [key for key in _OFF_IF_EMPTY if recommended.get(key)]
    if defaults or unsupported:
        taken = ", ".join(f"{name}={value}" for name, value in defaults.items()) or "none"
        left = f" Not supported, so not applied: {', '.join(unsupported)}." if unsupported else ""
        click.echo(f"Sampling defaults from {GENERATION_CONFIG}: {taken}.{left}", err=True)
    return defaults | given


def _options(path: Path, recommended: dict[str, Any]) -> dict[str, Any]:
    """Only a `do_sample` that is written out is heeded: most files that lack it say nothing of sampling."""
    options = {name: recommended[key] for name, key in _KEYS.items() if recommended.get(key) is not None}
    if not isinstance(samples := recommended.get("do_sample"), bool | None):
        raise _refusal(path, f"do_sample must be true or false, not {samples!r}")
    return options | {"temperature": 0} if samples is False else options


def _refusal(path: Path, cause: str) -> ValueError:
    return ValueError(f"{path}: {cause}; --no-generation-config leaves this file's sampling out")
