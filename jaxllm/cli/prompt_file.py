"""The prompts of `jaxllm generate --input`: text, or JSON Lines."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO

from jaxllm.cli.text import name_of, read_lines
from jaxllm.engine.options import SAMPLING_NAMES, Sampling, check_names

FORMATS = ("text", "jsonl")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Also an array of objects, or indented JSON: better refused than run as text.
_STARTS_JSON = re.compile(r'\s*(\[?\s*\{\s*"|[\[{]\s*$)')


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    prompt: Any  # Text, ids, or messages.
    is_chat: bool
    sampling: Sampling
    id: Any = None


def read_prompts(file: BinaryIO, format: str | None, sampling: Sampling, chat: bool, ids: bool) -> list[Line]:
    """Every line that is not blank. `chat` and `ids` say what a prompt given as a string is."""
    name = name_of(file)
    lines: list[Line] = []
    for number, text in enumerate(read_lines(file), 1):
        if not text.strip():
            continue
        if format is None:
            is_json = name.lower().endswith(_JSON_SUFFIXES) or _STARTS_JSON.match(text)
            format = "jsonl" if is_json else "text"
        try:
            fields: dict[str, Any] = (
                _json_fields(text) if format == "jsonl" else {"prompt": text.removesuffix("\n")}
            )
            if sampling.seed is not None:  # Or equal prompts would get equal completions.
                fields.setdefault("seed", sampling.seed * 2**32 + len(lines))
            lines.append(_line(number, fields, sampling, chat, ids))
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from None
    if not lines:
        raise ValueError(f"{name} has no prompts")
    return lines


def interpret(text: str, chat: bool, ids: bool) -> Any:
    """A prompt as `--chat` and `--ids` mean it."""
    if not ids:
        return [{"role": "user", "content": text}] if chat else text
    if not re.fullmatch(r"[\d\s,]*", text):
        raise ValueError("with --ids, a prompt must be whole numbers")
    return [int(token) for token in re.findall(r"\d+", text)]


@contextlib.contextmanager
def errors_by_line(name: str, lines: Sequence[Line]) -> Iterator[None]:
    """The library names a prompt by its index in the call."""
    try:
        yield
    except (ValueError, FloatingPointError) as error:
        if not (match := re.search(r"\b(prompt|conversation) (\d+)", str(error))):
            raise
        message = str(error).replace(match[0], f"the {match[1]}", 1).removeprefix("the prompt: ")
        raise ValueError(f"{name}, line {lines[int(match[2])].number}: {message}") from error


def _json_fields(text: str) -> dict[str, Any]:
    expected = 'a line must be one JSON object, such as {"prompt": "Hello"}'
    try:
        fields = json.loads(text.rstrip())
    except json.JSONDecodeError as error:
        raise ValueError(f"{error.msg}, at column {error.colno}; {expected}") from None
    except RecursionError:
        raise ValueError(f"it is nested too deeply; {expected}") from None
    if not isinstance(fields, dict):
        raise ValueError(expected)
    check_names("prompt", fields, ["prompt", "messages", "id", *SAMPLING_NAMES])
    try:
        json.dumps(fields.get("id"), allow_nan=False)
    except ValueError:
        raise ValueError('"id" holds NaN or an infinity, which the results could not') from None
    if isinstance(biases := fields.get("logit_bias"), dict):  # JSON's keys are strings.
        fields["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
    return {name: value for name, value in fields.items() if value is not None}


def _line(number: int, fields: dict[str, Any], sampling: Sampling, chat: bool, ids: bool) -> Line:
    prompt, messages, id = (fields.pop(name, None) for name in ("prompt", "messages", "id"))
    if (prompt is None) == (messages is None):
        raise ValueError('a line needs either "prompt" or "messages"')
    if not isinstance(messages, list | None):
        raise ValueError('"messages" must be a list')
    sampling = dataclasses.replace(sampling, **fields) if fields else sampling
    if isinstance(prompt, str):
        return Line(number, interpret(prompt, chat, ids), chat, sampling, id)
    return Line(number, messages if prompt is None else prompt, prompt is None, sampling, id)
