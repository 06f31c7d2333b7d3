"""The prompts of `jaxllm generate --input`: text, or JSON Lines."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from jaxllm.checks import check_names
from jaxllm.cli.chatting import checked_sampling, opening
from jaxllm.cli.text import name_of, read_lines
from jaxllm.engine.options import SAMPLING_NAMES
from jaxllm.errors import InputError, LocatedError

FORMATS = ("text", "jsonl")

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Also an array of objects, or indented JSON: better refused than run as text.
_STARTS_JSON = re.compile(r'\s*(\[?\s*\{\s*"|[\[{]\s*$)')


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    prompt: Any  # Text, ids, or messages.
    is_chat: bool
    options: dict[str, Any]  # Its own sampling options.
    id: Any = None


class Meaning(NamedTuple):
    """What a prompt that is a string stands for, by `--chat`, `--system` and `--ids`."""

    chat: bool
    system: str | None
    ids: bool

    def of(self, text: str) -> Any:
        if not self.ids:
            return [*opening(self.system), {"role": "user", "content": text}] if self.chat else text
        if not re.fullmatch(r"[\d\s,]*", text):
            raise ValueError("with --ids, a prompt must be whole numbers")
        return [int(token) for token in re.findall(r"\d+", text)]


def read_prompts(file: BinaryIO, format: str | None, flags: dict[str, Any], meaning: Meaning) -> list[Line]:
    """Every line that is not blank. `flags` are the command's sampling options."""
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
            if "seed" in flags:  # Or equal prompts would get equal completions.
                fields.setdefault("seed", flags["seed"] * 2**32 + len(lines))
            lines.append(line := _line(number, fields, meaning))
            checked_sampling(flags | line.options, line.is_chat)
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from None
    if not lines:
        raise ValueError(f"{name} has no prompts")
    return lines


@contextlib.contextmanager
def errors_by_line(name: str, lines: Sequence[Line]) -> Iterator[None]:
    """The library names a prompt by its index in the call."""
    try:
        yield
    except LocatedError as error:
        if error.index is None:
            raise
        line = lines[error.index]
        if error.field and error.field not in line.options:  # A flag or `--config` set it, for every line.
            raise InputError(error.unnumbered, error.field) from error
        raise ValueError(f"{name}, line {line.number}: {error.unnumbered}") from error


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
    check_names("prompt option", fields, ["prompt", "messages", "id", *SAMPLING_NAMES])
    try:
        json.dumps(fields.get("id"), allow_nan=False)
    except ValueError:
        raise ValueError('"id" holds NaN or an infinity, which the results could not') from None
    if isinstance(biases := fields.get("logit_bias"), dict):  # JSON's keys are strings.
        fields["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
    return {name: value for name, value in fields.items() if value is not None}


def _line(number: int, fields: dict[str, Any], meaning: Meaning) -> Line:
    prompt, messages, id = (fields.pop(name, None) for name in ("prompt", "messages", "id"))
    if (prompt is None) == (messages is None):
        raise ValueError('a line needs either "prompt" or "messages"')
    if not isinstance(messages, list | None):
        raise ValueError('"messages" must be a list')
    if isinstance(prompt, str):
        return Line(number, meaning.of(prompt), meaning.chat, fields, id)
    if messages is None:
        return Line(number, prompt, False, fields, id)
    roles = {str(message.get("role")) for message in messages if isinstance(message, dict)}
    system = opening(meaning.system) if roles and not roles & {"system", "developer"} else []
    return Line(number, [*system, *messages], True, fields, id)
