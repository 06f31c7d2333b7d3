"""Text in and out. A byte order mark or a carriage return must not become tokens of a prompt."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from typing import Any, BinaryIO, cast

import click

from jaxllm.engine.outputs import Completion, Piece

_NOT_UTF8 = re.compile("[\0\udc80-\udcff]")  # Undecodable bytes, and the zeros of UTF-16.


def name_of(file: BinaryIO) -> str:
    return str(getattr(file, "name", "<stdin>"))


def read_lines(file: BinaryIO) -> Iterator[str]:
    """With their newlines, and each as soon as it is typed."""
    for number, line in enumerate(io.TextIOWrapper(file, "utf-8-sig", "surrogateescape"), 1):
        if _NOT_UTF8.search(line):
            raise ValueError(f"{name_of(file)}, line {number}: this is not UTF-8 text; save it as UTF-8")
        yield line.removeprefix("\ufeff")  # Files that were joined have a mark each.


def read_text(file: BinaryIO) -> str:
    return "".join(read_lines(file))


def write(text: str) -> None:
    """As bytes, or a pipe would lose escape sequences, and fail on what the locale's encoding lacks."""
    click.echo(text.encode(errors="backslashreplace"), nl=False)


def json_line(fields: dict[str, Any]) -> bytes:
    return (json.dumps(fields, ensure_ascii=False) + "\n").encode(errors="backslashreplace")


def print_json(fields: dict[str, Any]) -> None:
    click.echo(json_line(fields), nl=False)


def print_stream(pieces: Iterable[Piece]) -> Completion:
    for piece in pieces:
        write(piece.text)
    write("\n")
    return cast(Completion, piece.completion)
