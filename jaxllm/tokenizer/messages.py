"""Messages as people and OpenAI's clients write them, to the plain form that chat templates read."""

from collections.abc import Mapping
from typing import Any

from jaxllm.errors import InputError
from jaxllm.tokenizer.prompts import is_conversation
from jaxllm.tokenizer.replies.history import adapted

Message = dict[str, Any]

ASSISTANT_ROLES = ("assistant", "model")  # Gemma's templates take either.
_TOOL_ROLES = ("tool", "ipython")  # Llama 3's do.
_MEDIA_FIELDS = ("images", "audio")
_MEDIA_PARTS = ("image", "image_url", "audio", "input_audio", "video")


def conversation_error(index: int, after: str = "", *, before: str = "") -> InputError:
    return InputError.of_prompt(index, after, before=before, noun="conversation")


def plain_messages(conversation: int, messages: Any, template: str) -> list[Message]:
    """Each with a role and a content, which is a string unless it is a tool's structured result."""
    if not is_conversation(messages) or not all(
        isinstance(message, Mapping) and isinstance(message.get("role"), str) for message in messages
    ):
        raise conversation_error(conversation, "must be a list of {'role': ..., 'content': ...} messages")
    knows_developer = "'developer'" in template or '"developer"' in template
    plain = []
    for index, given in enumerate(messages):
        # Templates ask whether a field is there, and clients send the unused ones empty.
        message = {field: value for field, value in given.items() if not _is_unset(field, value)}
        if message["role"] == "developer" and not knows_developer:
            message["role"] = "system"
        try:
            message["content"] = _content(message)
            if message["role"] in ASSISTANT_ROLES:
                message = adapted(message, template)
        except ValueError as error:
            raise conversation_error(conversation, str(error), before=f"message {index} of") from None
        plain.append(message)
    return plain


def _is_unset(field: str, value: Any) -> bool:
    return value is None or (field in ("name", "tool_calls", *_MEDIA_FIELDS) and value in ("", [], ()))


def _content(message: Message) -> Any:
    for field in _MEDIA_FIELDS:
        if field in message:
            raise ValueError(f"has {field!r}, but only text is supported")
    if "content" not in message:
        if "tool_calls" in message or "reasoning_content" in message:
            return ""
        raise ValueError("has no content")
    content = message["content"]
    if isinstance(content, str):
        return content
    if message["role"] in _TOOL_ROLES and _is_structured(content):
        return content
    if not isinstance(content, list | tuple):
        raise ValueError(
            f"has content of type {type(content).__name__}; give a string or a list of text parts"
        )
    return "\n".join(map(_text_of, content))


def _is_structured(content: Any) -> bool:
    if isinstance(content, list | tuple):
        return not (content and all(map(_is_only_a_part, content)))
    return isinstance(content, int | float | Mapping)


def _is_only_a_part(value: Any) -> bool:
    """A tool's records may have a `type` too. A part has its payload under that name, and nothing else."""
    return _is_part(value) and (value.keys() == {"type", str(value["type"])} or value["type"] in _MEDIA_PARTS)


def _is_part(value: Any) -> bool:
    return isinstance(value, Mapping) and "type" in value


def _text_of(part: Any) -> str:
    if _is_part(part) and part["type"] != "text":
        raise ValueError(f"has a part of type {part['type']!r:.50}, but only text is supported")
    if not _is_part(part) or not isinstance(part.get("text"), str):
        raise ValueError("has a part that is not {'type': 'text', 'text': ...}")
    return part["text"]
