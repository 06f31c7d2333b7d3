"""What callers get back."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from jaxtyping import Float32, Int32

from jaxllm.engine.request import FinishReason
from jaxllm.engine.routes import Routes
from jaxllm.tokenizer.replies.reader import Said, ToolCall

_IMPOSSIBLE = -9999.0  # What OpenAI writes for a logprob of minus infinity.


@dataclasses.dataclass(frozen=True)
class Completion:
    """`tokens` ends with the token that stopped it; `text` leaves out a stop token or a stop string."""

    text: str
    tokens: list[int]
    logprobs: list[float]  # The model's own, before penalties, temperature and filters.
    sampling_logprobs: list[float]  # Under the distribution that each token was drawn from.
    top_logprobs: list[dict[int, float]] | None  # The likeliest tokens at each position, best first.
    prompt_tokens: list[int]
    cached_tokens: int  # How many of the prompt's tokens came from the prefix cache.
    finish_reason: FinishReason
    stop_reason: int | str | None  # The stop id or string; None for the checkpoint's EOS.
    # A chat's reply, sorted; None if it is all answer.
    said: Said | None = dataclasses.field(default=None, compare=False)
    # With `return_routes`: the experts of each token of the prompt and of `tokens`, and -1 for the last.
    routes: Routes | None = dataclasses.field(default=None, compare=False)
    # For each of `tokens`, the `LLM.version` of the weights that drew it.
    versions: list[int] = dataclasses.field(default_factory=list, compare=False)

    @property
    def content(self) -> str:
        """`text` without a chat's reasoning and tool calls."""
        return self.said.content if self.said else self.text

    @property
    def reasoning(self) -> str | None:
        return (self.said.reasoning or None) if self.said else None

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Each is `{"id", "type": "function", "function": {"name", "arguments"}}`, with a dict of those."""
        return self.said.tool_calls if self.said else []

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's turn, to append to the conversation."""
        others = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        present = {field: value for field, value in others.items() if value}
        return {"role": "assistant", "content": self.content, **present}

    def __repr__(self) -> str:
        return f"Completion({self.text!r}, {len(self.tokens)} tokens, finish_reason={self.finish_reason!r})"


@dataclasses.dataclass(frozen=True)
class Piece:
    """What a stream has added since its last piece. The text can lag behind the tokens."""

    text: str
    tokens: list[int]
    logprobs: list[float]
    top_logprobs: list[dict[int, float]] | None
    sample: int  # Which of the `n` samples this belongs to; with several prompts, its place among all.
    completion: Completion | None  # The whole result, in the sample's last piece.

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.completion.finish_reason if self.completion else None

    @property
    def content(self) -> str:
        """What a chat's answer has gained."""
        return self.text

    @property
    def reasoning(self) -> str:
        return ""

    @property
    def tool_calls(self) -> list[ToolCall]:
        """Those that this piece completes."""
        return []


@dataclasses.dataclass(frozen=True)
class SortedPiece(Piece):
    """Of a reply that may hold more than an answer. Other streams do not pay for its field."""

    said: Said

    @property
    def content(self) -> str:
        return self.said.content

    @property
    def reasoning(self) -> str:
        return self.said.reasoning

    @property
    def tool_calls(self) -> list[ToolCall]:
        return self.said.tool_calls


@dataclasses.dataclass(frozen=True)
class Scores:
    """Of every token of a prompt but the first."""

    index: int  # Of the prompt, in its call.
    logprobs: list[float]
    top_logprobs: list[dict[int, float]]  # The likeliest tokens at each position, best first.


class TopScores(NamedTuple):
    """Of every token of a prompt but the first: its logprob, and the likeliest tokens there, best first."""

    logprobs: Float32[np.ndarray, " length-1"]
    top_tokens: Int32[np.ndarray, "length-1 top"]
    top_logprobs: Float32[np.ndarray, "length-1 top"]


@dataclasses.dataclass(frozen=True)
class Embedding:
    index: int  # Of the prompt, in its call.
    embedding: Float32[np.ndarray, " hidden"]


def for_json(logprob: float) -> float:
    """JSON has no infinity."""
    return max(logprob, _IMPOSSIBLE)
