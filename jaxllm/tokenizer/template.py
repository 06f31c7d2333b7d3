"""Runs a chat template, and finds out what it left out."""

import dataclasses
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.tokenizer.messages import ASSISTANT_ROLES, Message, conversation_error

_LABEL = "70431958"  # Digits pass through a template's escaping and changes of case.


@dataclasses.dataclass(frozen=True)
class Chat:
    """All that a template is given for one conversation."""

    tokenizer: Any
    index: int  # In its call, for errors.
    messages: list[Message]
    options: Mapping[str, Any]  # Of `apply_chat_template`: tools, documents, the template's own variables.

    def render(self) -> str:
        try:
            return self.tokenizer.apply_chat_template(self.messages, tokenize=False, **self.options)
        except Exception as error:  # A template is a program, and can fail in any way.
            raise conversation_error(
                self.index, f": {error!s:.500}", before="the chat template refuses"
            ) from error


def check_nothing_is_lost(chat: Chat, text: str) -> None:
    """Refuses a chat with a part that has no effect on `text`, which is what it renders as."""
    for option in ("tools", "documents"):
        if chat.options.get(option) and _variant(chat, options={**chat.options, option: None}) == text:
            raise _no_place(chat, f"{option} in")
    if any("tool_calls" in message for message in chat.messages):
        without = [{key: value for key, value in m.items() if key != "tool_calls"} for m in chat.messages]
        if _variant(chat, messages=without) == text:
            raise _no_place(chat, "the tool_calls in")
    for role, index in _first_unseen_messages(chat).items():
        # A template that only shortens a message cuts its labels off too, but it reacts to other content.
        other = list(chat.messages)
        other[index] = other[index] | {"content": _LABEL}
        if _variant(chat, messages=other) == text:
            raise _no_place(chat, f"message {index} ({role!r:.50}) of")
    results = (m["content"] for m in chat.messages if isinstance(m["content"], Mapping | list | tuple))
    if "'" in (printed := str(next(results, ""))) and printed in text:
        raise conversation_error(
            chat.index, "; use json.dumps", before="the chat template takes only text as a tool's result in"
        )


def _no_place(chat: Chat, part: str) -> ValueError:
    return conversation_error(chat.index, before=f"the chat template has no place for {part}")


def _first_unseen_messages(chat: Chat) -> dict[str, int]:
    """Labels every message, so that one rendering shows which are missing; the first of each usual role."""
    labels = {
        index: f"{_LABEL}{index:09}"
        for index, message in enumerate(chat.messages)
        # Templates shorten the assistant's turns by design, to leave its reasoning out.
        if message["role"] not in ASSISTANT_ROLES and message["content"] != ""
    }
    labelled = list(chat.messages)
    for index, label in labels.items():
        labelled[index] = labelled[index] | {"content": label}
    seen = set(re.findall(rf"{_LABEL}\d{{9}}", _variant(chat, messages=labelled) or ""))
    unseen: dict[str, int] = {}
    for index, label in labels.items():
        if label not in seen and len(unseen) < 4:  # Each costs a rendering, and roles can be made up.
            unseen.setdefault(chat.messages[index]["role"], index)
    return unseen


def _variant(chat: Chat, **changes: Any) -> str | None:
    """None if the template fails on the change, and so does not ignore it."""
    try:
        return dataclasses.replace(chat, **changes).render()
    except ValueError:
        return None
