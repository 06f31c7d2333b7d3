"""The engine's pieces as OpenAI's objects. They are plain dictionaries, since one is made for each event."""

import abc
import dataclasses
import functools
import itertools
import json
import operator
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxllm.engine.frontend.turns import Turn
from jaxllm.engine.outputs import Piece, for_json
from jaxllm.server.bodies import Body, ChatBody, CompletionBody
from jaxllm.server.token_strings import TokenStrings

Json = dict[str, Any]

_LOGPROBS_IN_AN_EVENT = 32  # With their alternatives, each can take two kilobytes.


class Position(NamedTuple):
    token: int
    logprob: float | None  # None for the first token of a prompt.
    likeliest: dict[int, float]


@dataclasses.dataclass(slots=True)
class Part:
    """A stretch of one choice: some of its completion, or its prompt."""

    index: int
    text: str
    tokens: list[int]
    logprobs: Sequence[float | None]
    top_logprobs: list[dict[int, float]] | None = None
    finish_reason: str | None = None
    stop_reason: int | str | None = None
    drawn: int = 0  # The tokens of the completion, up to the end of this part.
    beside_text: Json | None = None  # A chat's reasoning and tool calls.

    def then(self, later: "Part") -> "Part":
        tops = (self.top_logprobs or []) + (later.top_logprobs or [])
        joined = self.text + later.text, self.tokens + later.tokens, [*self.logprobs, *later.logprobs], tops
        return Part(self.index, *joined, later.finish_reason, later.stop_reason)

    def split(self, size: int) -> Iterator["Part"]:
        """Into parts of at most `size` tokens. The last has the text, as text may lag behind its tokens."""
        for start in range(0, len(self.tokens) or 1, size):
            own, later = slice(start, start + size), len(self.tokens) - start - size
            tops = self.top_logprobs and self.top_logprobs[own]
            part = Part(self.index, "", self.tokens[own], self.logprobs[own], tops)
            part.drawn = max(self.drawn - max(later, 0), 0)
            if later <= 0:
                part.beside_text = self.beside_text
                part.text, part.finish_reason, part.stop_reason = (
                    self.text,
                    self.finish_reason,
                    self.stop_reason,
                )
            yield part

    def positions(self) -> Iterator[Position]:
        for token, logprob, top in zip(
            self.tokens, self.logprobs, self.top_logprobs or itertools.repeat({}), strict=False
        ):
            finite = {other: for_json(value) for other, value in top.items()}
            yield Position(token, logprob and for_json(logprob), finite)


class Reply(abc.ABC):
    """One response, whole or in chunks. Its long lists are iterators, to be read as it is written."""

    _has_logprobs: bool

    def __init__(
        self,
        body: Body,
        model: str,
        token_strings: TokenStrings,
        prompts: list[list[int]],
        prefix: str,
        kind: str,
    ) -> None:
        self._body, self._token_strings = body, token_strings
        self._envelope = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._prompts = prompts
        self._prompt_tokens = [len(prompt) for prompt in prompts]
        self._drawn: Counter[int] = Counter()
        self._cached_tokens = 0
        self.unsent_tokens = 0  # Of finished completions, which the engine no longer holds.

    def part(self, piece: Piece) -> Part:
        """Also counts the piece towards the usage."""
        part = Part(piece.sample, piece.text, piece.tokens, piece.logprobs, piece.top_logprobs)
        part.drawn = self._drawn[piece.sample] = self._drawn[piece.sample] + len(piece.tokens)
        if completion := piece.completion:
            part.finish_reason, part.stop_reason = completion.finish_reason, completion.stop_reason
            self.unsent_tokens += part.drawn
            self._cached_tokens += 0 if piece.sample % self._body.n else completion.cached_tokens
        return part

    def whole(self, parts: Iterable[Part]) -> Json:
        """A choice has one part, or its prompt and then one."""
        index = operator.attrgetter("index")
        choices = itertools.groupby(sorted(parts, key=index), index)
        listed = (self._choice(functools.reduce(Part.then, own)) for _, own in choices)
        return {**self._envelope, "choices": listed, "usage": self._usage()}

    def chunks(self, parts: Iterable[Part]) -> Iterator[Json]:
        always = self._body.return_token_ids or self._has_logprobs
        for part in parts:
            if part.text or part.finish_reason or always or part.beside_text:
                for some in part.split(_LOGPROBS_IN_AN_EVENT) if self._has_logprobs else [part]:
                    yield self._chunk(self._choice(some), some.drawn)
        self.unsent_tokens = 0

    def first_chunks(self) -> list[Json]:
        return []

    def last_chunks(self) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [{**self._envelope, "choices": [], "usage": self._usage()}] if wanted else []

    def _chunk(self, choice: Json, drawn: int) -> Json:
        chunk: Json = {**self._envelope, "choices": [choice]}
        if self._body.stream_options.continuous_usage_stats:  # As in vLLM, of this choice alone.
            chunk["usage"] = _counts(self._prompt_tokens[choice["index"] // self._body.n], drawn)
        elif self._body.stream_options.include_usage:
            chunk["usage"] = None
        return chunk

    def _choice(self, part: Part) -> Json:
        choice = {
            "index": part.index,
            **self._content(part),
            "logprobs": self._logprobs(part) if self._has_logprobs else None,
            "finish_reason": part.finish_reason,
        }
        if part.finish_reason:
            choice["stop_reason"] = part.stop_reason
        if self._body.return_token_ids:
            choice["token_ids"] = part.tokens
        return choice

    def _usage(self) -> Json:
        counts = _counts(sum(self._prompt_tokens), self._drawn.total())
        return {**counts, "prompt_tokens_details": {"cached_tokens": self._cached_tokens}}

    @abc.abstractmethod
    def _content(self, part: Part) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, part: Part) -> Json: ...


def _counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class CompletionReply(Reply):
    def __init__(
        self, body: CompletionBody, model: str, token_strings: TokenStrings, prompts: list[list[int]]
    ) -> None:
        super().__init__(body, model, token_strings, prompts, "cmpl", "text_completion")
        self._has_logprobs = body.logprobs is not None
        self._offsets: Counter[int] = Counter()
        self._begun: set[int] = set()
        echoed = (prompt for prompt in prompts for _ in range(body.n) if body.echo)
        self._endings = [
            token_strings.open_ending(prompt, body.skip_special_tokens is not False) for prompt in echoed
        ]

    def part(self, piece: Piece) -> Part:
        part = super().part(piece)
        if self._endings and (ending := self._endings[piece.sample]) and ending.open_ending:
            ending.add(piece.tokens, last=piece.completion is not None)
            part.text = ending.broken_ending + part.text
        return part

    def _content(self, part: Part) -> Json:
        if self._body.return_token_ids and part.index not in self._begun:
            self._begun.add(part.index)
            return {"text": part.text, "prompt_token_ids": self._prompts[part.index // self._body.n]}
        return {"text": part.text}

    def _logprobs(self, part: Part) -> Json:
        lengths = map(self._token_strings.characters, part.tokens)
        *offsets, self._offsets[part.index] = itertools.accumulate(lengths, initial=self._offsets[part.index])
        tops = (
            None if logprob is None else self._token_strings.by_text(likeliest | {token: logprob})
            for token, logprob, likeliest in part.positions()
        )
        return {
            "tokens": [self._token_strings.text(token) for token in part.tokens],
            "token_logprobs": [logprob and for_json(logprob) for logprob in part.logprobs],
            "top_logprobs": tops,
            "text_offset": offsets,
        }


class ChatReply(Reply):
    def __init__(
        self,
        body: ChatBody,
        model: str,
        token_strings: TokenStrings,
        prompts: list[list[int]],
        turn: Turn | None = None,
    ) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, model, token_strings, prompts, "chatcmpl", kind)
        self._has_logprobs, self._turn = body.logprobs, turn
        self._calls: Counter[int] = Counter()
        self._prompt_ids = {"prompt_token_ids": prompts[0]} if body.return_token_ids else {}

    def part(self, piece: Piece) -> Part:
        if self._turn is None:
            return super().part(piece)
        piece = self._turn.piece(piece)
        part = super().part(piece)
        beside: Json = {}
        if piece.reasoning:
            beside["reasoning_content"] = piece.reasoning
        if piece.tool_calls:
            beside["tool_calls"] = [self._call(call, piece.sample) for call in piece.tool_calls]
        part.text, part.beside_text = piece.content, beside
        if part.finish_reason == "stop" and self._calls[piece.sample]:
            part.finish_reason = "tool_calls"
        return part

    def whole(self, parts: Iterable[Part]) -> Json:
        return super().whole(parts) | self._prompt_ids

    def _call(self, call: Json, sample: int) -> Json:
        arguments = json.dumps(call["function"]["arguments"], ensure_ascii=False)
        place = {"index": self._calls[sample]} if self._body.stream else {}
        self._calls[sample] += 1
        return {**place, **call, "function": {**call["function"], "arguments": arguments}}

    def first_chunks(self) -> list[Json]:
        """They hold no token: the official client counts the logprobs of a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        first, *others = (self._chunk({"index": index, **opening}, 0) for index in range(self._body.n))
        return [first | self._prompt_ids, *others]

    def _content(self, part: Part) -> Json:
        beside = part.beside_text or {}
        # As OpenAI has it. Anywhere else, clients join or print the content as it comes.
        only_calls = not (part.text or self._body.stream) and "tool_calls" in beside
        said = {"content": None if only_calls else part.text, **beside}
        return {"delta": said} if self._body.stream else {"message": {"role": "assistant", **said}}

    def _logprobs(self, part: Part) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            token_strings = self._token_strings
            return {
                "token": token_strings.text(token),
                "logprob": logprob,
                "bytes": list(token_strings.bytes(token)),
            }

        return {
            "content": (
                {**entry(token, logprob), "top_logprobs": [entry(*pair) for pair in likeliest.items()]}
                for token, logprob, likeliest in part.positions()
            )
        }
