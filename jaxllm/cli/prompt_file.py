"""The prompts of `jaxllm generate --input`: text, or JSON Lines."""

import contextlib
import dataclasses
import json
import re
from collections.abc import Collection, Iterator, Sequence
from typing import Any, BinaryIO, NamedTuple

from jaxllm.checks import check_names
from jaxllm.cli.chatting import checked_sampling, opening
from jaxllm.cli.constraints import replacing_constraints
from jaxllm.cli.text import name_of, read_lines
from jaxllm.engine.options import SAMPLING_NAMES
from jaxllm.errors import InputError, LocatedError

FORMATS = ("text", "jsonl")

_OWN_KEYS = ("prompt", "messages", "id")
_KEYS = (*_OWN_KEYS, *SAMPLING_NAMES)
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
# Also an array of objects, or indented JSON: better refused than run as text.
_STARTS_JSON = re.compile(r'\s*(\[?\s*\{\s*"|[\[{]\s*$)')


@dataclasses.dataclass(frozen=True)
class Line:
    number: int
    index: int  # Among those that are not blank.
    prompt: Any  # Text, ids, or messages.
    is_chat: bool
    options: dict[str, Any]  # Its own sampling options.
    id: Any = None
    columns: dict[str, Any] | None = None  # Copied into its results.

    def places(self, flags: dict[str, Any]) -> list[tuple[int, int]]:
        """The index and sample of each of its results."""
        return [(self.index, sample) for sample in range(self.options.get("n", flags.get("n", 1)))]


class Keep(NamedTuple):
    """Which of a line's keys are copied into its results, by `--keep` and `--keep-all`."""

    names: Sequence[str]
    others: bool

    def take(self, fields: dict[str, Any]) -> dict[str, Any] | None:
        """Removes them, so a column may have an option's name. The prompt and the id are only copied."""
        if not (self.names or self.others):
            return None
        kept = [name for name in fields if name in self.names or (self.others and name not in _KEYS)]
        return {name: fields[name] if name in _OWN_KEYS else fields.pop(name) for name in kept}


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


def read_prompts(
    file: BinaryIO, format: str | None, flags: dict[str, Any], meaning: Meaning, keep: Keep
) -> list[Line]:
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
            lines.append(line := _line(number, len(lines), fields, meaning, keep))
            checked_sampling(flags | line.options, line.is_chat)
        except ValueError as error:
            raise ValueError(f"{name}, line {number}: {error}") from None
    if not lines:
        raise ValueError(f"{name} has no prompts")
    for column in keep.names:
        if not any(column in (line.columns or ()) for line in lines):
            raise InputError(f"no line of {name} has the key {column!r} to keep", "keep")
    return lines


def check_adapters(name: str, lines: Sequence[Line], adapters: Collection[str]) -> None:
    for line in lines:
        if (chosen := line.options.get("adapter")) is not None and chosen not in adapters:
            known = ", ".join(adapters) or "there are none"
            raise ValueError(
                f"{name}, line {line.number}: the adapter {chosen!r} is not among --adapters ({known})"
            )


def with_seeds(lines: Sequence[Line], seed: int) -> list[Line]:
    """Each has its own, or equal prompts would get equal completions."""
    return [
        dataclasses.replace(line, options={"seed": seed * 2**32 + line.index} | line.options)
        for line in lines
    ]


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
    return fields


def _line(number: int, index: int, fields: dict[str, Any], meaning: Meaning, keep: Keep) -> Line:
    columns = keep.take(fields)
    try:
        check_names("prompt option", fields, _KEYS)
    except InputError as error:
        raise ValueError(f"{error}. --keep or --keep-all copies other keys into the results") from None
    for name, value in {"id": fields.get("id"), **(columns or {})}.items():
        try:
            json.dumps(value, allow_nan=False)
        except ValueError:
            raise ValueError(f'"{name}" holds NaN or an infinity, which the results could not') from None
    options = {name: value for name, value in fields.items() if value is not None}
    if isinstance(biases := options.get("logit_bias"), dict):  # JSON's keys are strings.
        options["logit_bias"] = {int(key) if key.isdecimal() else key: bias for key, bias in biases.items()}
    prompt, messages, id = (options.pop(name, None) for name in _OWN_KEYS)
    return Line(
        number, index, *_prompt(prompt, messages, meaning), replacing_constraints(options), id, columns
    )


def _prompt(prompt: Any, messages: Any, meaning: Meaning) -> tuple[Any, bool]:
    """And whether it is a conversation."""
    if (prompt is None) == (messages is None):
        raise ValueError('a line needs either "prompt" or "messages"')
    if not isinstance(messages, list | None):
        raise ValueError('"messages" must be a list')
    if isinstance(prompt, str):
        return meaning.of(prompt), meaning.chat
    if messages is None:
        return prompt, False
    roles = {str(message.get("role")) for message in messages if isinstance(message, dict)}
    system = opening(meaning.system) if roles and not roles & {"system", "developer"} else []
    return [*system, *messages], True
