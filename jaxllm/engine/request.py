"""One sequence on its way through the engine."""

import copy
import dataclasses
import hashlib
from array import array
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from jaxtyping import Float32

from jaxllm.engine.adapters import LoadedAdapter
from jaxllm.engine.constraints import Constraint
from jaxllm.engine.options import Features, Sampling
from jaxllm.engine.routes import RouteLog
from jaxllm.errors import InputError
from jaxllm.model.rope import Stretch
from jaxllm.tokenizer.detokenizer import Detokenizer

FinishReason = Literal["stop", "length"]

_UNHEARD: "deque[Update]" = deque(maxlen=0)


@dataclasses.dataclass(slots=True)
class PageTable:
    """A sequence's pages in one cache group, from its `first` page's worth of tokens on.

    If the group has several tables, their pages are interleaved.
    """

    first: int
    pages: "array[int]"


@dataclasses.dataclass(slots=True)
class StateSlot:
    """Where a sequence's recurrent states are."""

    slot: int
    since: int  # The position of its start or its last snapshot.
    stops: tuple[int, ...] = ()  # The positions in its prompt at which snapshots are wanted.
    newest: bytes | None = None  # The name of its last snapshot, unless that was at one of those.


class Request:
    """What the scheduler knows of a sequence: its tokens, and how many of them are in its pages."""

    def __init__(self, index: int, prompt: list[int], max_length: int) -> None:
        self.index = index  # Of the prompt, in its call.
        self.prompt = prompt
        self.max_length = max_length
        self.stretch: Stretch | None = None
        self.rope_length = len(prompt)  # By which some kinds of RoPE choose their frequencies.
        self.pause_length = max_length  # Here it ends, or must be computed again with other frequencies.
        self.salt = b""  # Names those frequencies, since keys rotated by others cannot be shared.
        self.adapter: LoadedAdapter | None = None
        self.routes: RouteLog | None = None  # If it wants them.
        self.tokens = list(prompt)  # Those that the host knows.
        self.length = len(prompt)  # Also counts drawn tokens that are still on the device.
        self.cached = 0  # Tokens computed once the steps launched so far have run.
        self.unconfirmed: list[int] = []  # Drafts on the device. The accepted ones will add to both.
        self.replica = 0  # Whose pool its pages are in.
        self.tables: list[PageTable] = []  # One for each cache group, while it has pages.
        self.state: StateSlot | None = None  # Likewise, in a recurrent model.
        self.settled_until = 0  # Steps that end by this position need no change to them.
        self.published = 0  # Pages already offered to the prefix cache, or not to be.
        self.version = 0  # Of the weights that it last ran on.
        self.reused: int | None = None  # Prompt tokens found in the prefix cache.
        self.forks: list[Request] = []  # Other samples, or continuations, to start from this one's prefill.
        self.finished = False
        self.error: Exception | None = None
        self.outbox = _UNHEARD  # The engine gives all the requests of a call the same one.
        self._digests: list[bytes] = []

    def __deepcopy__(self, memo: dict[int, Any]) -> "Request":
        """A stand-in for a rehearsal. Scheduling it leaves this one alone, and no caller hears of it."""
        other = copy.copy(self)
        other.tokens, other._digests, other.outbox = self.tokens[:], self._digests[:], _UNHEARD
        other.tables, other.forks = copy.deepcopy(self.tables, memo), copy.deepcopy(self.forks, memo)
        other.state = copy.copy(self.state)
        return other

    @property
    def occupied(self) -> int:
        """The positions that may hold a token."""
        return self.cached + len(self.unconfirmed)

    @property
    def reusable(self) -> int:
        """The tokens that may come from the prefix cache. The last is always computed, for its logits."""
        return self.length - 1

    @property
    def in_prompt(self) -> bool:
        """Whether some of its prompt is still to be computed."""
        return self.cached < len(self.prompt)

    def use_weights(self, version: int) -> None:
        """From its next step on. The host must know every token that other weights drew."""
        self.version = version

    def choose_frequencies(self, stretch: Stretch | None) -> None:
        """For its present length, while it has no pages."""
        self.stretch, self.pause_length = stretch, self.max_length
        if stretch is None:
            return
        if stretch.recomputes:
            self.rope_length = max(self.rope_length, self.length)
            if self.rope_length <= stretch.trained_len:
                self.pause_length = min(self.max_length, stretch.trained_len + 1)
        self.salt, self._digests = str(stretch.frequency_set(self.rope_length)).encode(), []

    def digest(self, page: int, page_size: int) -> bytes:
        """A name for everything that decides the keys and values in a full page."""
        while (known := len(self._digests)) <= page:
            previous = self._digests[-1] if known else self._root()
            tokens = array("i", self.tokens[known * page_size : (known + 1) * page_size])
            self._digests.append(hashlib.sha256(previous + tokens.tobytes()).digest())
        return self._digests[page]

    def _root(self) -> bytes:
        """Only the pages of requests that want routes come with theirs."""
        return self.salt + (self.adapter.salt if self.adapter else b"") + (b" routes" if self.routes else b"")

    def finish(self, error: Exception | None = None) -> None:
        self.finished, self.error = True, error
        self.outbox.append(Update(self, len(self.tokens), None))


class Update(NamedTuple):
    """How far a request had got. Its caller may read that much of it while another thread adds more."""

    request: Request
    tokens: int
    characters: int | None  # None in the last update: all of the text.


class PrefillRequest(Request):
    """Wants something of the hidden states of its prompt from position `first` on, and draws nothing."""

    def __init__(self, index: int, prompt: list[int], first: int) -> None:
        super().__init__(index, prompt, len(prompt) + 1)
        self.first = first

    @property
    def reusable(self) -> int:
        return self.first

    def accept(self, start: int, size: int, results: Float32[np.ndarray, "rows columns"]) -> None:
        """Of `size` positions from `start`. After a preemption they come again from the `first`."""
        raise NotImplementedError


class ScoreRequest(PrefillRequest):
    """Wants the logprob of the token after each position, and the `top` likeliest tokens in its place.

    `last` is the token after the prompt, if there is one. It is scored without passing through the layers.
    """

    def __init__(
        self, index: int, prompt: list[int], first: int = 0, last: int | None = None, top: int = 1
    ) -> None:
        super().__init__(index, prompt, first)
        self.last, self.top = last, top
        count = len(prompt) - first - (last is None)
        self.logprobs = np.empty(count, np.float32)
        self.top_tokens = np.empty((count, top), np.int32)
        self.top_logprobs = np.empty((count, top), np.float32)

    def targets(self, start: int, size: int) -> list[int]:
        following = self.prompt[start + 1 : start + size + 1]
        return following if len(following) == size else [*following, self.last or 0]

    def accept(self, start: int, size: int, results: Float32[np.ndarray, "size 1+2*top"]) -> None:
        """The step may have ranked more tokens than this request wants."""
        own = slice(start - self.first, start - self.first + size)
        results = results[: len(self.logprobs[own])]
        tokens, logprobs = np.hsplit(results[:, 1:], 2)
        self.logprobs[own] = results[:, 0]
        self.top_tokens[own], self.top_logprobs[own] = tokens[:, : self.top], logprobs[:, : self.top]
        if start + size == len(self.prompt):
            self.finish()


class EmbedRequest(PrefillRequest):
    """Wants the mean of the hidden states, after the final norm."""

    embedding: Float32[np.ndarray, " hidden"]

    def accept(self, start: int, size: int, results: Float32[np.ndarray, "1 hidden"]) -> None:
        """The `results` are their sum."""
        share = results[0] / np.float32(len(self.prompt) - self.first)
        self.embedding = share if start == self.first else self.embedding + share
        if start + size == len(self.prompt):
            self.finish()


class GenerationRequest(Request):
    """Draws tokens until something stops it."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        max_len: int,
        *,
        place: int = 0,
        key: int = 0,
        eos: Collection[int] = (),
        detokenizer: Detokenizer | None = None,
        streamed: bool = False,
        constraint: Constraint | None = None,
    ) -> None:
        super().__init__(index, prompt, min(len(prompt) + sampling.max_tokens, max_len))
        self.sampling = sampling
        self.place = place  # Among all the samples of its call.
        self.key = key  # 64 bits; with the position, all that a draw depends on.
        self.detokenizer = detokenizer  # Only where the text is needed before the end.
        self.streamed = streamed
        heeds_eos = not sampling.ignore_eos or bool(constraint and constraint.matcher)  # It ends a grammar.
        self.stop_ids = (*(sampling.stop_token_ids or ()), *(eos if heeds_eos else ()))
        self.constraint = constraint and constraint.after(prompt, self.stop_ids)
        self.features = sampling.features
        self.top_count = sampling.top_logprobs or 0
        self.logprobs: list[float] = []
        self.sampling_logprobs: list[float] = []
        self.top_logprobs: list[dict[int, float]] = []
        self.finish_reason: FinishReason = "length"
        self.stop_reason: int | str | None = None
        self._earlier_versions: Sequence[int] = ()  # Of the tokens drawn before the last change of weights.

    @property
    def versions(self) -> list[int]:
        """Of the weights that drew each token."""
        earlier = self._earlier_versions
        return [*earlier, *[self.version] * (len(self.logprobs) - len(earlier))]

    def use_weights(self, version: int) -> None:
        if version != self.version:
            self._earlier_versions, self.version = self.versions, version

    @property
    def may_stop(self) -> bool:
        """Before its greatest length."""
        return bool(self.stop_ids or self.sampling.stop or self.constraint)

    def accept(self, token: int, logprob: float, sampling_logprob: float) -> None:
        if constraint := self.constraint:
            constraint.advance(token)
            if constraint.error:
                reason = f"{constraint.field} cannot be enforced any further: {constraint.error:.600}"
                return self.finish(InputError.in_prompt(self.index, reason, constraint.field))
            if constraint.complete:
                self.finish_reason = "stop"
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.sampling_logprobs.append(sampling_logprob)
        if token in self.stop_ids:
            self.finish_reason = "stop"
            self.stop_reason = token if token in (self.sampling.stop_token_ids or ()) else None
        last = self.finish_reason == "stop" or len(self.tokens) == self.max_length
        if self.detokenizer:
            may_stop = len(self.logprobs) > self.sampling.min_tokens
            if stop := self.detokenizer.add(self.shown([token]), last=last, may_stop=may_stop):
                self.finish_reason, self.stop_reason, last = "stop", stop, True
        if last:
            self.finish()
        elif self.streamed:
            self.outbox.append(
                Update(self, len(self.tokens), self.detokenizer.settled if self.detokenizer else 0)
            )

    def confirm(self, draft: int) -> bool:
        """Whether the newest token is `draft`. Then it is in the pages, and the draw after it counts."""
        if accepted := not self.finished and self.tokens[-1] == draft:
            self.cached += bool(self.tables)  # Unless it has been preempted since.
            self.length += 1
        return accepted

    def shown(self, tokens: list[int]) -> list[int]:
        """The newest `tokens` without a stop token, which is left out of the text."""
        hidden = tokens[-1] in self.stop_ids and not self.sampling.include_stop_str_in_output
        return tokens[:-1] if hidden else tokens


class Beam(GenerationRequest):
    """Wants the likeliest next tokens. It keeps its pages afterwards, for the beams that extend it."""

    def __init__(
        self, index: int, prompt: list[int], tokens: list[int], top_count: int, parent: "Beam | None"
    ) -> None:
        super().__init__(index, prompt, _ONE_TOKEN, len(prompt) + 1)
        self.tokens += tokens
        self.length += len(tokens)
        self.pause_length = self.max_length = self.length + 1
        self.features, self.top_count = Features.ALL, top_count
        self.parent = parent

    def accept(self, token: int, logprob: float, sampling_logprob: float) -> None:
        self.finish()  # The search chooses from `top_logprobs`; the drawn token is of no use.


_ONE_TOKEN = Sampling(max_tokens=1, temperature=0)
