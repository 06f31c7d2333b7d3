"""Constraints on the command line. A sample has one at most, so one that is set later replaces any other."""

import json
from pathlib import Path
from typing import Any

from jaxllm.cli.text import read_text
from jaxllm.engine.options import CONSTRAINTS


def text_or_file(value: str) -> str:
    """Neither JSON nor a grammar can start with @."""
    if not value.startswith("@"):
        return value
    try:
        with Path(value[1:]).expanduser().open("rb") as file:
            return read_text(file)
    except OSError as error:
        raise ValueError(f"cannot read {value[1:]!r}: {error.strerror}") from None


def parse_schema(value: str) -> dict[str, Any]:
    if not isinstance(schema := _parse_json(value), dict):
        raise ValueError(f"{value!r:.80} is not a JSON object")
    return schema


def parse_tools(value: str) -> list[dict[str, Any]]:
    tools = _parse_json(value)
    if not (isinstance(tools, list) and all(isinstance(tool, dict) for tool in tools)):
        raise ValueError(f"{value!r:.80} is not a list of JSON objects")
    return tools


def _parse_json(value: str) -> Any:
    try:
        return json.loads(text_or_file(value))
    except (json.JSONDecodeError, RecursionError) as error:
        hint = "" if value.startswith("@") else "; a file is given as @FILE"
        raise ValueError(f"{value!r:.80} is not JSON: {error}{hint}") from None


def replacing_constraints(options: dict[str, Any]) -> dict[str, Any]:
    """If they have a constraint, they also turn off that of the options which they are laid over."""
    return dict.fromkeys(CONSTRAINTS) | options if options.keys() & CONSTRAINTS else options
