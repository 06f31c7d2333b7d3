"""The engine's pieces as OpenAI's objects. They are plain dictionaries, since one is made for each event."""

import abc
import dataclasses
import itertools
import time
import uuid
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxllm.engine.results import Piece, for_json
from jaxllm.server.bodies import Body, ChatBody, CompletionBody
from jaxllm.server.spelling import Spelling

Json = dict[str, Any]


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

    def then(self, later: "Part") -> "Part":
        tops = (self.top_logprobs or []) + (later.top_logprobs or [])
        joined = self.text + later.text, self.tokens + later.tokens, [*self.logprobs, *later.logprobs], tops
        return Part(self.index, *joined, later.finish_reason, later.stop_reason)

    def positions(self) -> Iterator[Position]:
        for token, logprob, top in zip(
            self.tokens, self.logprobs, self.top_logprobs or itertools.repeat({}), strict=False
        ):
            finite = {other: for_json(value) for other, value in top.items()}
            yield Position(token, logprob and for_json(logprob), finite)


class Reply(abc.ABC):
    """One response, whole or in chunks."""

    _has_logprobs: bool

    def __init__(
        self, body: Body, model: str, spelling: Spelling, prompts: list[list[int]], prefix: str, kind: str
    ) -> None:
        self._body, self._spelling = body, spelling
        self._envelope = {
            "id": f"{prefix}-{uuid.uuid4().hex}",
            "object": kind,
            "created": int(time.time()),
            "model": model,
        }
        self._prompt_tokens = sum(map(len, prompts))
        self._completion_tokens = self._cached_tokens = 0

    def part(self, piece: Piece) -> Part:
        """Also counts the piece towards the usage."""
        part = Part(piece.sample, piece.text, piece.tokens, piece.logprobs, piece.top_logprobs)
        if completion := piece.completion:
            part.finish_reason, part.stop_reason = completion.finish_reason, completion.stop_reason
            self._completion_tokens += len(completion.tokens)
            self._cached_tokens += 0 if piece.sample % self._body.n else completion.cached_tokens
        return part

    def whole(self, parts: Iterable[Part]) -> Json:
        """A choice has one part, or its prompt and then one."""
        choices: dict[int, Part] = {}
        for part in parts:
            choices[part.index] = choices[part.index].then(part) if part.index in choices else part
        listed = [self._choice(choices[index]) for index in sorted(choices)]
        return {**self._envelope, "choices": listed, "usage": self._usage()}

    def chunks(self, parts: Iterable[Part]) -> list[Json]:
        always = self._body.return_token_ids or self._has_logprobs
        return [
            self._chunk(self._choice(part)) for part in parts if part.text or part.finish_reason or always
        ]

    def first_chunks(self) -> list[Json]:
        return []

    def last_chunks(self) -> list[Json]:
        wanted = self._body.stream_options.include_usage
        return [{**self._envelope, "choices": [], "usage": self._usage()}] if wanted else []

    def _chunk(self, choice: Json) -> Json:
        usage = {"usage": None} if self._body.stream_options.include_usage else {}
        return {**self._envelope, "choices": [choice], **usage}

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
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    @abc.abstractmethod
    def _content(self, part: Part) -> Json: ...

    @abc.abstractmethod
    def _logprobs(self, part: Part) -> Json: ...


class CompletionReply(Reply):
    def __init__(
        self, body: CompletionBody, model: str, spelling: Spelling, prompts: list[list[int]]
    ) -> None:
        super().__init__(body, model, spelling, prompts, "cmpl", "text_completion")
        self._has_logprobs = body.logprobs is not None
        self._offsets: Counter[int] = Counter()
        echoed = (prompt for prompt in prompts for _ in range(body.n) if body.echo)
        self._endings = [
            spelling.open_ending(prompt, body.skip_special_tokens is not False) for prompt in echoed
        ]

    def part(self, piece: Piece) -> Part:
        part = super().part(piece)
        if self._endings and (ending := self._endings[piece.sample]) and ending.open_ending:
            ending.add(piece.tokens, last=piece.completion is not None)
            part.text = ending.broken_ending + part.text
        return part

    def _content(self, part: Part) -> Json:
        return {"text": part.text}

    def _logprobs(self, part: Part) -> Json:
        text = self._spelling.text
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        for token, logprob, likeliest in part.positions():
            top = None if logprob is None else self._spelling.by_text(likeliest | {token: logprob})
            columns["tokens"].append(text(token))
            columns["token_logprobs"].append(logprob)
            columns["top_logprobs"].append(top)
            columns["text_offset"].append(self._offsets[part.index])
            self._offsets[part.index] += self._spelling.characters(token)
        return columns


class ChatReply(Reply):
    def __init__(self, body: ChatBody, model: str, spelling: Spelling, prompts: list[list[int]]) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__(body, model, spelling, prompts, "chatcmpl", kind)
        self._has_logprobs = body.logprobs

    def first_chunks(self) -> list[Json]:
        """They hold no token: the official client counts the logprobs of a choice's first chunk twice."""
        opening = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return [self._chunk({"index": index, **opening}) for index in range(self._body.n)]

    def _content(self, part: Part) -> Json:
        if self._body.stream:
            return {"delta": {"content": part.text}}
        return {"message": {"role": "assistant", "content": part.text}}

    def _logprobs(self, part: Part) -> Json:
        def entry(token: int, logprob: float | None) -> Json:
            spelling = self._spelling
            return {"token": spelling.text(token), "logprob": logprob, "bytes": list(spelling.bytes(token))}

        return {
            "content": [
                {**entry(token, logprob), "top_logprobs": [entry(*pair) for pair in likeliest.items()]}
                for token, logprob, likeliest in part.positions()
            ]
        }
