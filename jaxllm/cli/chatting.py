"""What `chat` and `generate --chat` share."""

from collections.abc import Sequence
from typing import Any

import click

from jaxllm.cli.generation_config import with_checkpoint_defaults
from jaxllm.engine.options import MAX_TOKENS, Sampling
from jaxllm.engine.outputs import Completion
from jaxllm.llm import LLM
from jaxllm.tokenizer import Conversation, encode_conversations


def checked_sampling(options: dict[str, Any], chat: bool) -> Sampling:
    """To be called before the model is loaded, which can take minutes. A chat's room is not yet known."""
    return Sampling(**{"max_tokens": MAX_TOKENS, **options} if chat else options)


def opening(system: str | None) -> list[dict[str, str]]:
    """An empty system message counts: it keeps out the one that many templates would add."""
    return [] if system is None else [{"role": "system", "content": system}]


class Chats:
    """A reply is sampled as the checkpoint recommends, and runs to its end, unless the `flags` differ."""

    def __init__(
        self, llm: LLM, flags: dict[str, Any], generation_config: bool, allow_special_tokens: bool
    ) -> None:
        self._llm, self._allow_special_tokens = llm, allow_special_tokens
        self._options = with_checkpoint_defaults(llm, flags) if generation_config else flags

    def encode(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        llm, allowed = self._llm, self._allow_special_tokens
        return encode_conversations(
            llm.tokenizer, conversations, max_len=llm.limits.max_len, allow_special_tokens=allowed
        )

    def sampling(self, prompt: list[int], **own: Any) -> Sampling:
        return self._llm.limits.chat_sampling(len(prompt), self._options | own)

    def say_if_cut(self, reply: Completion) -> None:
        if reply.finish_reason == "length":
            count = len(reply.tokens)
            limit = "--max-tokens" if count == self._options.get("max_tokens") else "--max-len"
            click.echo(f"[cut off after {count:,} tokens; see {limit}]", err=True)
