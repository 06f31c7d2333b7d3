"""The grammar of a turn whose tool calls are enforced, in llguidance's dialect of Lark."""

import json
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.errors import InputError
from jaxllm.tokenizer.replies.calls import function_of
from jaxllm.tokenizer.replies.formats import Syntax
from jaxllm.tokenizer.replies.tools import Tools

# As `json.dumps` and chat templates write it: given a free choice of whitespace, a model may write nothing
# else. It replaces a schema's own `x-guidance`, which could loosen the enforcement.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_PLAIN_OBJECT = {"type", "properties", "required", "title", "description", "$defs"}
_ANYTHING = "(?s:.*)"


def turn_grammar(
    syntax: Syntax, tools: Tools, added: Mapping[str, int], answer: Mapping[str, Any] | None
) -> str:
    """`added` has the tokenizer's added tokens, and `answer` is the schema of a reply that is no call."""
    written = "".join([syntax.call, syntax.before, syntax.tag, syntax.thought, syntax.answer])
    tokens = {text: token for text, token in added.items() if text[0] in "<[" and text in written}
    parts = re.compile("(" + "|".join([r"\$arguments", r"\$text", *map(re.escape, tokens)]) + ")")

    def sequence(text: str, arguments: str = "") -> str:
        names = {"$arguments": arguments, "$text": "THOUGHT"} | {a: f"<[{b}]>" for a, b in tokens.items()}
        return " ".join(names.get(part) or json.dumps(part) for part in parts.split(text) if part)

    rules, endings = [], []
    if tools.allowed:
        for place, tool in enumerate(tools.allowed):
            name, schema = _signature(function_of(tool), tools.required)
            call = sequence(syntax.call.replace("$name", name), f"arguments{place}")
            rules += [f"call{place}: {call}", f"arguments{place}: {_json(schema)}"]
        more = f"({sequence(syntax.between)} call)*" if syntax.between is not None and tools.parallel else ""
        rules.append("call: " + " | ".join(f"call{place}" for place in range(len(tools.allowed))))
        rules.append(f"calls: {sequence(syntax.before)} call {more} {sequence(syntax.after)}")
        optional = "?" if tools.required or answer is None else ""
        endings.append(f"{sequence(syntax.tag)}{optional} calls" if syntax.tag in tokens else "calls")
    if not tools.required and answer is not None:
        rules.append(f"answer: {_json(answer)}")
        endings.append(f"{sequence(syntax.answer)} answer")
    elif not tools.required:
        rules.append(f"TEXT: {_free_text(syntax)}")
        # Text can only give way to a call at a token of its own: the lexer does not go back.
        preamble = syntax.openers and syntax.openers[0] in tokens
        endings.append(f"{sequence(syntax.answer)} TEXT {'calls?' if preamble else ''}")
    thought = f"({sequence(syntax.thought)})?" if syntax.thought else ""
    return "\n".join([f"start: {thought} ({' | '.join(endings)})", f"THOUGHT: /{_ANYTHING}/", *rules])


def _signature(function: Mapping[str, Any], required: bool) -> tuple[str, Mapping[str, Any]]:
    name, schema = function.get("name"), function.get("parameters") or {"properties": {}}
    if not (isinstance(name, str) and re.fullmatch(r"[\w.-]+", name, re.ASCII)):
        raise InputError.of_option("tools", f"need names of letters, digits and '_.-', not {name!r:.100}")
    if not isinstance(schema, Mapping) or schema.get("type", "object") != "object":
        raise InputError.of_option("tools", f"need an object's schema as parameters, which {name} lacks")
    if not (required or function.get("strict")):
        return name, {"type": "object"}
    # Left open, as JSON Schema has it, a model could make arguments up.
    closed = (
        {"additionalProperties": False} if schema.keys() <= _PLAIN_OBJECT and "properties" in schema else {}
    )
    return name, {"type": "object", **closed, **schema}


def json_rule(schema: Mapping[str, Any]) -> str:
    """The right side of a rule for the JSON that `schema` allows."""
    return "%json " + json.dumps({**schema, "x-guidance": _JSON_STYLE}, ensure_ascii=False, allow_nan=False)


def _json(schema: Mapping[str, Any]) -> str:
    try:
        return json_rule(schema)
    except (TypeError, ValueError) as error:
        raise InputError.of_option("tools", f"have a schema that is not JSON: {error}") from None


def _free_text(syntax: Syntax) -> str:
    """Any that would not be read as a call."""
    if syntax.openers:
        openers = "|".join(re.sub(r"([|\[\]])", r"\\\1", opener) for opener in syntax.openers)
        return f"/(?s:.+)/ & ~/{_ANYTHING}({openers}){_ANYTHING}/"
    return "/(?s:.+)/" if syntax.answer else rf"/\s*[^{{\s]{_ANYTHING}/"
