"""What `chat` and `generate --chat` share."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any, cast

import click

from jaxllm.cli.generation_config import with_checkpoint_defaults
from jaxllm.engine.frontend.turns import Turns, constraint_named
from jaxllm.engine.options import MAX_TOKENS, Sampling
from jaxllm.engine.outputs import Completion
from jaxllm.errors import InputError
from jaxllm.llm import LLM
from jaxllm.tokenizer import Conversation, encode_conversations
from jaxllm.tokenizer.replies.tools import Tools
from jaxllm.tokenizer.vocabulary import Vocabulary


def checked_sampling(options: dict[str, Any], chat: bool) -> Sampling:
    """To be called before the model is loaded, which can take minutes. A chat's room is not yet known."""
    return Sampling(**{"max_tokens": MAX_TOKENS, **options} if chat else options)


def opening(system: str | None) -> list[dict[str, str]]:
    """An empty system message counts: it keeps out the one that many templates would add."""
    return [] if system is None else [{"role": "system", "content": system}]


class Chats:
    """A reply is sampled as the checkpoint recommends, and runs to its end, unless the `flags` differ."""

    def __init__(
        self,
        llm: LLM,
        flags: dict[str, Any],
        generation_config: bool,
        allow_special_tokens: bool,
        tools: Tools | None = None,
    ) -> None:
        self._llm, self._allow_special_tokens = llm, allow_special_tokens
        self._options = with_checkpoint_defaults(llm, flags) if generation_config else flags
        self._tools = tools or Tools.choose(None)
        self._source: str | None = None  # The options that a reply's grammar was made from, if any was.

    def encode(self, conversations: Sequence[Conversation]) -> list[list[int]]:
        llm, allowed = self._llm, self._allow_special_tokens
        return encode_conversations(
            llm.tokenizer,
            conversations,
            self._tools.shown,
            max_len=llm.limits.max_len,
            allow_special_tokens=allowed,
        )

    def sampling(self, prompt: list[int], **own: Any) -> Sampling:
        given = self._given(prompt, own)
        if (sampling := self._turns.constrained(given)) is not given:
            self._source = self._turns.source(given)
        return sampling

    def refusals_named(self) -> contextlib.AbstractContextManager[None]:
        """For running what `sampling` gave."""
        return constraint_named(self._source)

    def read(self, reply: Completion, sample: int, **own: Any) -> Completion:
        """With its reasoning and tool calls sorted out."""
        turn = self._turns.of(reply.prompt_tokens, self._given(reply.prompt_tokens, own))
        return turn.completion(reply, sample) if turn else reply

    def _given(self, prompt: list[int], own: dict[str, Any]) -> Sampling:
        return self._llm.limits.chat_sampling(len(prompt), self._options | own)

    @functools.cached_property
    def _turns(self) -> Turns:
        turns = Turns(self._llm.tokenizer, cast(Vocabulary, self._llm.vocabulary), self._tools, {})
        if self._tools.allowed and not turns.reads_calls:
            raise InputError.of_option("tools", "cannot be used: this model writes calls in no known format")
        return turns

    def say_if_cut(self, reply: Completion) -> None:
        if reply.finish_reason == "length":
            count = len(reply.tokens)
            limit = "--max-tokens" if count == self._options.get("max_tokens") else "--max-len"
            click.echo(f"[cut off after {count:,} tokens; see {limit}]", err=True)
