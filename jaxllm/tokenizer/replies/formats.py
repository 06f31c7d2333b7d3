"""How each family writes reasoning and tool calls, and which of them a tokenizer follows.

A field is one of transformers' response templates: the delimiters of a region, and how to read its inside.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

Field = Mapping[str, Any]

REASONING_FIELDS = ("reasoning_content", "reasoning", "thinking")  # Templates differ in the name.

_TURNS = (
    r"<\|im_start\|>assistant\n|<\|end_header_id\|>\n\n|\[/INST\]|\[/TOOL_RESULTS\]|<\|end_of_role\|>"
    r"|<\|turn>model\n|<tool_response\|>|<\|start\|>assistant|<\uff5cAssistant\uff5c>"
)
# Where the turn starts in the prompt. With an unknown header, all that counts is a last `<think>`.
_ANCHOR = {"start_anchor_pattern": rf"\A(?:.*(?:{_TURNS})|.*(?=<think>\s*\Z)|.*)"}
_THINK = {"open_pattern": r"\A\s*<think>", "close": "</think>"}


@dataclasses.dataclass(frozen=True)
class Syntax:
    """One way to write calls, for a grammar. `$name`, `$arguments` and `$text` stand for what varies."""

    call: str
    between: str | None = None  # None if a turn has one call at most.
    before: str = ""
    after: str = ""
    openers: tuple[str, ...] = ()  # Text that would be read as the start of a call.
    tag: str = ""  # A token that may come before calls, and tells them from an answer in JSON.
    thought: str = ""  # What may come first, unless it lies between two tokens that the engine lets through.
    answer: str = ""  # What comes before a reply that is no call.


@dataclasses.dataclass(frozen=True)
class Format:
    calls: tuple[Field, ...] = ()
    syntax: Syntax | None = None
    reasoning: Field | None = None
    content: tuple[Field, ...] = ({},)  # One with no opening takes the rest, and drops its `close`.
    anchor: Field = dataclasses.field(default_factory=lambda: _ANCHOR)

    @property
    def only_thinks_first(self) -> bool:
        """Whether, calls aside, all that follows the answer's first character is answer."""
        return self.reasoning in (None, _THINK) and self.content == ({},)

    def opened_by(self, tag: str) -> "Format":
        """With calls that start only at this tag."""
        calls = ({key: value for key, value in each.items() if key != "open_pattern"} for each in self.calls)
        return dataclasses.replace(self, calls=tuple({**each, "open": tag} for each in calls))


_NAME = r"(?P<name>[\w.-]+)"
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_OBJECT = '{"name": "$name", "arguments": $arguments}'

_QWEN = Format(
    calls=(
        {"open": "<tool_call>", "close": "</tool_call>", "content": "json"},
        {
            "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED,
        },
    ),
    syntax=Syntax(f"<tool_call>\n{_OBJECT}\n</tool_call>", "\n", openers=("<tool_call>",)),
)
_LLAMA = Format(
    calls=({"open_pattern": r"<\|python_tag\|>|\A\s*(?=\{)", "content": "json"},),
    syntax=Syntax('{"name": "$name", "parameters": $arguments}', tag="<|python_tag|>"),
)
_MISTRAL_LIST = Format(
    calls=(
        {"open": "[TOOL_CALLS]", "content": "json"},
        {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "content": "json",
            "transform": _NAMED,
        },
    ),
    syntax=Syntax(_OBJECT, ", ", "[TOOL_CALLS][", "]", openers=("[TOOL_CALLS]",)),
)
_MISTRAL = dataclasses.replace(
    _MISTRAL_LIST, syntax=Syntax("[TOOL_CALLS]$name[ARGS]$arguments", "", openers=("[TOOL_CALLS]",))
)
_THINKING_MISTRAL = dataclasses.replace(_MISTRAL, reasoning={"open": "[THINK]", "close": "[/THINK]"})
_GEMMA = Format(
    calls=(
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
    ),
    syntax=Syntax("<|tool_call>call:$name$arguments<tool_call|>", "", openers=("<|tool_call>",)),
    reasoning={"open": "<|channel>thought\n", "close": "<channel|>"},
)
_KIND = r" ?(?:<\|constrain\|>)?\w*<\|message\|>"  # Such as "json", at the end of a header.
_GPT_OSS = Format(
    calls=(
        {
            # The recipient comes before or after the channel.
            "open_pattern": rf"(?:<\|channel\|>\w+)? to=functions\.{_NAME}(?:<\|channel\|>\w+)?{_KIND}",
            "close": ["<|call|>", "<|end|>"],
            "content": "json",
            "transform": _NAMED,
        },
    ),
    syntax=Syntax(
        "<|channel|>commentary to=functions.$name <|constrain|>json<|message|>$arguments",
        thought="<|channel|>analysis<|message|>$text<|end|><|start|>assistant",
        answer="<|channel|>final<|message|>",
    ),
    reasoning={"open": "<|channel|>analysis<|message|>", "close": "<|end|>"},
    content=(
        {
            "close_pattern": rf"<\|start\|>assistant|<\|channel\|>(?:final|commentary){_KIND}"
            r"|<\|(?:end|return|call)\|>|<\|(?:start|channel)\|>\w*\Z"
        },
    ),
)
GRANITE = Format(
    calls=({"open": ["<|tool_call|>", "<tool_call>"], "content": "json"},),
    syntax=Syntax(_OBJECT, ", ", "<|tool_call|>[", "]", openers=("<|tool_call|>", "<tool_call>")),
)

# The first whose marks are all in the chat template. Fine-tunes keep a format under other model types.
_BY_MARKS = (
    (("<|channel|>", "<|message|>"), _GPT_OSS),
    (("<|tool_call>",), _GEMMA),
    (("<|tool_call|>", "<|start_of_role|>"), GRANITE),
    (("[TOOL_CALLS]", "[THINK]"), _THINKING_MISTRAL),
    (("[TOOL_CALLS]", "[ARGS]"), _MISTRAL),
    (("[TOOL_CALLS]",), _MISTRAL_LIST),
    (("<tool_call>",), _QWEN),
    (("<|start_header_id|>", "ipython"), _LLAMA),
)


def family_format(template: str, thinking: bool = False) -> Format:
    """`template` is a chat template, and `thinking` its variable of that name."""
    found = next((each for marks, each in _BY_MARKS if all(mark in template for mark in marks)), Format())
    if found.reasoning is None and "think>" in template:
        found = dataclasses.replace(found, reasoning=_THINK)
    # Granite 3 puts its answer there if told to think. Otherwise those are tags like any other.
    if thinking and "<response></response>" in template:
        found = dataclasses.replace(found, content=({"close": ["<response>", "</response>"]},))
    return found


def format_of(tokenizer: Any, template: str, thinking: bool) -> Format:
    """A tokenizer's own response template prevails. It says how to read calls, but not how to write them."""
    family, own = family_format(template, thinking), getattr(tokenizer, "response_template", None)
    if not own:
        return family
    try:
        tokenizer.get_response_parser(own, prefix="")
    except ValueError:  # Written for a later transformers.
        return family
    fields = dict(own["fields"])
    calls = (fields.pop("tool_calls"),) if "tool_calls" in fields else ()
    reasoning = next((fields.pop(name) for name in REASONING_FIELDS if name in fields), None)
    has_rest = any(not field.keys() & {"open", "open_pattern"} for field in own["fields"].values())
    return Format(
        calls=calls,
        syntax=family.syntax if calls else None,
        reasoning=reasoning,
        content=(*fields.values(), *(() if has_rest else ({},))),
        anchor={key: value for key, value in own.items() if key.startswith("start_anchor")},
    )
