"""Conversations to token ids, for `LLM`, the command and the server."""

import inspect
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm.checks import check_flag
from jaxllm.errors import InputError
from jaxllm.tokenizer.batches import tokenize
from jaxllm.tokenizer.escaping import Escaper
from jaxllm.tokenizer.messages import plain_messages
from jaxllm.tokenizer.prompts import Conversation, check_text, is_conversation
from jaxllm.tokenizer.replies.tools import schemas
from jaxllm.tokenizer.template import Chat, check_nothing_is_lost

# The parameters of `apply_chat_template` that change its text. The others are about encoding it.
_RENDERING = {"chat_template", "documents", "add_generation_prompt", "continue_final_message"}


def encode_conversations(
    tokenizer: Any | None,
    conversations: Conversation | Sequence[Conversation],
    tools: Sequence[Any] | None = None,
    template_options: Mapping[str, Any] | None = None,
    max_len: int | None = None,
    *,
    continue_final_message: bool = False,
    allow_special_tokens: bool = False,
) -> list[list[int]]:
    """The ids of each conversation, ready for the assistant's turn. Only the template writes a BOS."""
    given = dict(template_options or {})
    if tokenizer is None or not (tokenizer.chat_template or given.get("chat_template")):
        raise ValueError("chat needs a tokenizer with a chat template; use generate() for a base model")
    check_flag("allow_special_tokens", allow_special_tokens)
    check_template_variables(tokenizer, given.keys() - _RENDERING - {*tokenizer.SPECIAL_TOKENS_ATTRIBUTES})
    continues = continue_final_message or given.get("continue_final_message", False)
    options = {"add_generation_prompt": not continues, **given, "continue_final_message": continues}
    options["tools"] = schemas(tools)
    template = tokenizer.get_chat_template(given.get("chat_template"), tools)

    single = is_conversation(conversations) or isinstance(conversations, str | Mapping)
    listed: Sequence[Any] = [conversations] if single else conversations
    chats, texts = [], []
    for index, messages in enumerate(listed):
        chats.append(chat := Chat(tokenizer, index, plain_messages(index, messages, template), options))
        texts.append(text := chat.render())
        check_nothing_is_lost(chat, text)
        check_text(index, text)
    encoded = tokenize(tokenizer, dict(enumerate(texts)), max_len, add_special_tokens=False)
    if allow_special_tokens:
        return encoded
    # Markup that only another of the model's templates writes, such as that for tools, is markup still.
    others = tokenizer.chat_template.values() if isinstance(tokenizer.chat_template, dict) else ()
    escaper = Escaper(tokenizer, "\n".join(sorted({template, *others})))
    return [escaper.corrected(*each) for each in zip(chats, texts, encoded, strict=True)]


def check_template_variables(tokenizer: Any | None, names: Iterable[str]) -> None:
    """For names from a stranger, who may set a template's variables but not, say, send a template to run."""
    if tokenizer is None:
        return
    reserved = (
        *inspect.signature(tokenizer.apply_chat_template).parameters,
        *tokenizer.SPECIAL_TOKENS_ATTRIBUTES,
    )
    for name in names:
        if name in reserved:
            raise InputError.of_option(
                "chat_template_kwargs", f"takes the template's own variables, and not {name!r}"
            )
