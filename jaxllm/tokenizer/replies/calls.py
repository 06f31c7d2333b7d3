"""The text of one region of tool calls, to the functions that it calls."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from jaxllm.tokenizer.replies.formats import Field
from jaxllm.tokenizer.replies.markup import BREAK

# transformers reads the tags that it finds and passes over the rest, which would lose an argument.
_WHOLE_FUNCTION = re.compile(
    r"[^=]*=[^>]*>(?:\s*<parameter=[^>]+>(?:(?!</?parameter\b).)*</parameter>)*\s*</function>\s*", re.DOTALL
)


def function_of(tool: Mapping[str, Any]) -> Any:
    """Of a tool or a call, with or without OpenAI's wrapping."""
    return tool.get("function", tool)


def read_calls(
    tokenizer: Any, field: Field, text: str, closed: bool, tools: Sequence[Any]
) -> list[dict[str, Any]]:
    """Each one's `name` and `arguments`; none if any is malformed or is not among the `tools`.

    `text` starts with the region's opening, and lacks its closing.
    """
    if field.get("content") == "json":
        # Plain JSON first: a dialect's rewriting of keys can reach into its strings.
        ways = [{**field, "content_args": {}}, field]
    elif "<function=" in field.get("open_pattern", ""):
        ways = [field] if _WHOLE_FUNCTION.fullmatch(text) else []
    else:
        ways = [field] if closed else []  # Only JSON shows by itself that it was not cut short.
    names = [function_of(tool).get("name") for tool in tools]
    for way in ways:
        template = {"start_anchor": BREAK, "fields": {"calls": {**way, "repeats": True, "optional": True}}}
        parser = tokenizer.get_response_parser(template, prefix="", tools=tools)
        try:
            parser.feed(text)
            (found,) = parser.finalize()[0]["calls"]
            functions = [_checked(call, names) for call in (found if isinstance(found, list) else [found])]
            written = json.dumps(functions, ensure_ascii=False, allow_nan=False).replace(BREAK, "")
            return json.loads(written.encode())  # Half of a surrogate pair could not go back into a prompt.
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError, OverflowError):
            continue
    return []


def _checked(call: Any, names: Sequence[str]) -> dict[str, Any]:
    function = function_of(call)
    if function.keys() == {"name"}:
        arguments = {}
    else:
        arguments = function["arguments" if "arguments" in function else "parameters"]
    if isinstance(arguments, str):
        arguments = json.loads(arguments)
    if function["name"] not in names or not isinstance(arguments, dict):
        raise ValueError("not a call of a tool that was offered")
    return {"name": function["name"], "arguments": arguments}
