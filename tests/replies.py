"""Each family's way to write a turn, and a tokenizer of bytes that has its markup as tokens."""

import functools
import re
from typing import NamedTuple

from engine import tiny
from tokenizers import AddedToken, Tokenizer

CITY = 'Zürich, "x": {天}'
WEATHER = {
    "type": "function",
    "function": {
        "name": "weather",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
            "required": ["city"],
        },
    },
}
TOOLS = [WEATHER, {"type": "function", "function": {"name": "now"}}]
FIRST = {"name": "weather", "arguments": {"city": CITY, "days": 3}}
SECOND = {"name": "now", "arguments": {}}
_ARGUMENTS = '{"city": "Zürich, \\"x\\": {天}", "days": 3}'
_FIRST, _SECOND = f'{{"name": "weather", "arguments": {_ARGUMENTS}}}', '{"name": "now", "arguments": {}}'


class Family(NamedTuple):
    markup: str  # Its added tokens, and after a bar what else marks its template.
    header: str
    reply: str
    content: str = ""
    reasoning: str = ""
    calls: tuple = (FIRST, SECOND)
    special: bool = True


_QWEN = "<think> </think> <tool_call> </tool_call>"
FAMILIES = {
    "qwen3": Family(
        _QWEN,
        "<|im_start|>assistant\n",
        f"<think>\nHm, é.\n</think>\n\nSo <b>.\n<tool_call>\n{_FIRST}\n</tool_call>\n"
        f"<tool_call>\n{_SECOND}\n</tool_call>",
        "So <b>.",
        "Hm, é.",
        special=False,
    ),
    "qwen3.5": Family(
        _QWEN,
        "<|im_start|>assistant\n<think>\n",
        f"Hm.\n</think>\n\n<tool_call>\n<function=weather>\n<parameter=city>\n{CITY}\n</parameter>\n"
        "<parameter=days>\n3\n</parameter>\n</function>\n</tool_call>\n"
        "<tool_call>\n<function=now>\n</function>\n</tool_call>",
        reasoning="Hm.",
        special=False,
    ),
    "llama": Family(
        "<|python_tag|> <|start_header_id|> <|end_header_id|> | ipython",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        f'{{"name": "weather", "parameters": {_ARGUMENTS}}}',
        calls=(FIRST,),
    ),
    "llama-tagged": Family(
        "<|python_tag|> <|start_header_id|> <|end_header_id|> | ipython",
        "<|start_header_id|>assistant<|end_header_id|>\n\n",
        f'<|python_tag|>{{"name": "weather", "parameters": {_ARGUMENTS}}}',
        calls=(FIRST,),
    ),
    "mistral-list": Family("[TOOL_CALLS] [/INST]", "[/INST]", f"[TOOL_CALLS] [{_FIRST}, {_SECOND}]"),
    "mistral": Family(
        "[TOOL_CALLS] [ARGS] [CALL_ID] [THINK] [/THINK] [/INST]",
        "[/INST]",
        f"[THINK]Hm.[/THINK]So.[TOOL_CALLS]weather[CALL_ID]a1b2c3d4e[ARGS]{_ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
        "So.",
        "Hm.",
    ),
    "gemma4": Family(
        '<|tool_call> <tool_call|> <|channel> <channel|> <|"|>',
        "<|turn>model\n",
        f'<|channel>thought\nHm.<channel|><|tool_call>call:weather{{city:<|"|>{CITY}<|"|>,days:3}}<tool_call|>'
        "<|tool_call>call:now{}<tool_call|>",
        reasoning="Hm.",
    ),
    "gpt-oss": Family(
        "<|start|> <|end|> <|channel|> <|message|> <|constrain|> <|call|>",
        "<|start|>assistant",
        "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant<|channel|>commentary<|message|>So.<|end|>"
        "<|start|>assistant<|channel|>commentary to=functions.weather <|constrain|>json"
        f"<|message|>{_ARGUMENTS}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}<|call|>",
        "So.",
        "Hm.",
    ),
    "granite": Family(
        "<|tool_call|> <|start_of_role|> <|end_of_role|>",
        "<|start_of_role|>assistant<|end_of_role|>",
        f"<|tool_call|>[{_FIRST}, {_SECOND}]",
    ),
}


@functools.cache
def tokenizer_of(name):
    """Its ids fit the tiny model. The template is short, and writes every field of a message."""
    from transformers import PreTrainedTokenizerFast

    family = FAMILIES[name]
    backend = Tokenizer.from_str(tiny.tokenizer().backend_tokenizer.to_str())
    spellings = family.markup.split(" | ")[0].split()
    backend.add_tokens([AddedToken(each, special=family.special, normalized=False) for each in spellings])
    calls = "{% for c in m.tool_calls %}({{ c.function.arguments.city }}){% endfor %}" * (name != "granite")
    template = (
        f"{{# {family.markup} #}}{{{{ reasoning_effort }}}}"
        "{% for tool in tools or [] %}[{{ tool.function.name }}]{% endfor %}"
        "{% for m in messages %}{{ m.role[0] }}:{{ m.reasoning_content }}{{ m.content }}"
        f"{calls};{{% endfor %}}{{{{ {family.header!r} }}}}"
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=template
    )


def ids_of(tokenizer, text):
    """Markup between « and » is spelled in ordinary tokens."""
    ids = []
    for place, part in enumerate(re.split("[«»]", text)):
        ids += list(part.encode()) if place % 2 else tokenizer.encode(part, add_special_tokens=False)
    return ids
