"""Sorts a reply into answer, reasoning and tool calls as it arrives. How it is cut makes no difference."""

import copy
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxllm.tokenizer.replies.calls import read_calls
from jaxllm.tokenizer.replies.formats import Field, Format
from jaxllm.tokenizer.replies.markup import BREAK

ToolCall = dict[str, Any]

_ID_LENGTH = 9  # Mistral's templates take no other.
_REASONING = "reasoning"
_SHORTEST_SLICE, _LONGEST_SLICE = 2**8, 2**14  # Characters.


class Said(NamedTuple):
    """A turn, or what it has gained."""

    content: str
    reasoning: str
    tool_calls: list[ToolCall]


class Regions:
    """A format as a response template that only finds regions. So it cannot fail, whatever is in them."""

    def __init__(self, tokenizer: Any, form: Format, tools: Sequence[Any]) -> None:
        self.tokenizer, self.tools = tokenizer, tools
        self.calls = {f"calls{place}": field for place, field in enumerate(form.calls) if tools}
        self.only_thinks_first = form.only_thinks_first and not self.calls
        fields = {f"content{place}": field for place, field in enumerate(form.content)} | self.calls
        if form.reasoning:
            fields[_REASONING] = form.reasoning
        self.template = {**form.anchor, "fields": {name: _as_text(field) for name, field in fields.items()}}
        self._only_anchor = {**form.anchor, "fields": {"turn": _as_text({})}}
        mentioned = json.dumps(fields, ensure_ascii=False).replace("\\", "")
        self.markers = {
            token: spelling
            for spelling, token in tokenizer.get_added_vocab().items()
            if spelling[0] in "<[" and len(spelling) > 2 and spelling in mentioned
        }

    def start(self, prefix: str) -> "Start | None":
        """`prefix` is the end of the prompt. None if a reply needs no reading, as after closed thinking."""
        whole_turn = self.tokenizer.get_response_parser(self._only_anchor, prefix=prefix).initial_events
        written = "".join(event.get("text", "") for event in whole_turn)
        parser = self.tokenizer.get_response_parser(self.template, prefix="")
        thought, begun = False, set()
        for event in _feed_in_slices(parser, written):
            is_reasoning = event["field"] == _REASONING
            if is_reasoning and event["type"] == "region_close" and self.only_thinks_first:
                return None
            thought |= is_reasoning
            if event.get("text", "").strip():
                begun.add(is_reasoning)
        return Start(parser, thought, reasoning_begun=True in begun, content_begun=False in begun)


class Start(NamedTuple):
    """Where the prompt leaves the turn. It is read once for all samples, since it can be long."""

    parser: Any
    thought: bool
    reasoning_begun: bool
    content_begun: bool


class Reader:
    def __init__(self, regions: Regions, start: Start, seed: str) -> None:
        """The calls' ids follow from `seed`."""
        self._regions, self._seed, self._parser = regions, seed, copy.deepcopy(start.parser)
        self._content = _Trimmed(strips_start=start.thought, begun=start.content_begun)
        self._reasoning = _Trimmed(strips_start=True, begun=start.reasoning_begun)
        self._calls: list[ToolCall] = []
        self._unplaced = ""  # The text since the last region of calls, in which its closing is looked for.

    @property
    def whole(self) -> Said:
        return Said("".join(self._content.parts), "".join(self._reasoning.parts), self._calls)

    @property
    def rest_is_answer(self) -> bool:
        return self._regions.only_thinks_first and self._content.begun and not self._content.space

    def add(self, text: str, last: bool = False) -> Said:
        events = self._parser.feed(text)
        if last:
            events += self._parser.finalize()[1]
        if self._regions.calls:
            self._unplaced += text
        content, reasoning, known = "", "", len(self._calls)
        for event in events:
            kind, name = event["type"], event["field"]
            if name in self._regions.calls:
                if kind == "region_close":
                    content += self._content.add(self._take_calls(self._regions.calls[name], event["value"]))
            elif name != _REASONING:
                content += self._content.add(event["text"]) if kind == "region_chunk" else ""
            elif kind == "region_chunk":
                reasoning += self._reasoning.add(event["text"])
            else:
                self._content.strips_start, self._reasoning.space = True, "\n"
        if last and not self._calls:
            content += self._content.flush()
        return Said(content, reasoning, self._calls[known:])

    def _take_calls(self, field: Field, region: Mapping[str, str]) -> str:
        """Returns the region as text if it is malformed."""
        text = region.get("opening", "") + region["inside"]
        self._unplaced = self._unplaced.partition(text)[2]
        closing = next(filter(self._unplaced.startswith, _listed(field.get("close", ()))), "")
        closed = bool(self._unplaced) or not field.keys() & {"close", "close_pattern"}
        functions = read_calls(self._regions.tokenizer, field, text, closed, self._regions.tools)
        for function in functions:
            digest = hashlib.sha256(f"{self._seed} {len(self._calls)} {function}".encode()).hexdigest()
            self._calls.append({"id": digest[:_ID_LENGTH], "type": "function", "function": function})
            self._content.strips_start = True
        return "" if functions else text + closing


class _Trimmed:
    """Holds white space back until more text follows, since that around markup belongs to the markup."""

    def __init__(self, strips_start: bool, begun: bool) -> None:
        self.strips_start, self.begun = strips_start, begun
        self.space = ""
        self.parts: list[str] = []

    def add(self, text: str) -> str:
        text = self.space + text.replace(BREAK, "")
        if self.strips_start and not self.begun:
            text = text.lstrip()
        solid = text.rstrip()
        self.space = text[len(solid) :]
        if solid:
            self.begun = True
            self.parts.append(solid)
        return solid

    def flush(self) -> str:
        self.parts.append(self.space)
        return self.space


def _feed_in_slices(parser: Any, text: str) -> Iterator[dict[str, Any]]:
    """It searches all its unread text for each region, and all that it holds back for each slice."""
    place, size = 0, _SHORTEST_SLICE
    while place < len(text):
        yield from (events := parser.feed(text[place : place + size]))
        place, size = place + size, _SHORTEST_SLICE if events else min(2 * size, _LONGEST_SLICE)


def _as_text(field: Field) -> dict[str, Any]:
    plain = {key: field[key] for key in ("close", "close_pattern") if key in field}
    plain |= {"content_args": {"strip": False}, "transform": {"inside": "{content}"}}
    if opening := field.get("open_pattern") or "|".join(map(re.escape, _listed(field.get("open", ())))):
        plain["open_pattern"] = f"(?P<opening>{opening})"
        plain["transform"]["opening"] = "{opening}"
    return plain


def _listed(literals: str | Sequence[str]) -> list[str]:
    return [literals] if isinstance(literals, str) else sorted(literals, key=len, reverse=True)
