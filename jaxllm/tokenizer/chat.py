"""Conversations to token ids."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm.tokenizer.prompts import Conversation, check_text, is_conversation


def encode_conversations(
    tokenizer: Any | None,
    conversations: Conversation | Sequence[Conversation],
    tools: Sequence[Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
) -> list[list[int]]:
    """The ids of each conversation, ready for the assistant's turn. Only the template writes a BOS."""
    if tokenizer is None or not (tokenizer.chat_template or "chat_template" in (template_options or {})):
        raise ValueError("chat needs a tokenizer with a chat template; use generate() for a base model")
    from jinja2 import TemplateError

    options = {"add_generation_prompt": not (template_options or {}).get("continue_final_message")}
    options.update(template_options or {})
    single = is_conversation(conversations) or isinstance(conversations, str | Mapping)
    listed: Sequence[Any] = [conversations] if single else conversations
    texts = []
    for index, messages in enumerate(listed):
        if not is_conversation(messages) or not all(isinstance(m, Mapping) and "role" in m for m in messages):
            raise ValueError(
                f"conversation {index} must be a list of {{'role': ..., 'content': ...}} messages"
            )
        try:
            texts.append(
                tokenizer.apply_chat_template(list(messages), tools=tools, tokenize=False, **options)
            )
        except (TemplateError, TypeError) as error:
            raise ValueError(f"the chat template refuses conversation {index}: {error}") from error
        check_text(index, texts[-1])
    return tokenizer(texts, add_special_tokens=False, verbose=False)["input_ids"] if texts else []


def check_template_variables(tokenizer: Any | None, names: Iterable[str]) -> None:
    """For names from a stranger, who may set a template's variables but not, say, send a template to run."""
    reserved = inspect.signature(tokenizer.apply_chat_template).parameters if tokenizer is not None else {}
    for name in names:
        if name in reserved:
            raise ValueError(f"chat_template_kwargs takes the template's own variables, and not {name!r}")
