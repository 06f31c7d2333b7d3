"""Bounds the host memory that requests hold.

Room is not reserved for all that a request might draw: a chat may take the whole context, and few do. So
arrivals may fill half of the limit, and if what is drawn then fills the rest, the largest request is ended.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable, Iterator

from jaxllm.server.bodies import CompletionBody
from jaxllm.server.errors import ApiError
from jaxllm.server.intake import Answer, EmbeddingOrder, Order

# Upper bounds on what Python's objects take, in bytes.
_CONNECTION = 2**17  # With its buffers.
_SEQUENCE = 2**12
_BIAS = 256
_SCHEMA_CHARACTER = 48  # JSON as objects; nested empty lists take the most.
_MATCHER, _MATCHER_CHARACTER = 2**18, 32  # Each sample has a copy of its compiled grammar.
_READER, _READ_TOKEN = 2**13, 160  # For sorting a reply into answer, reasoning and calls.
_PROMPT_TOKEN, _COPIED_TOKEN = 96, 20  # Each sample has its own lists of the prompt's ids.
_SCORED_TOKEN, _SCORED_ALTERNATIVE = 512, 144  # The first alternative comes with the token.
_DRAWN_TOKEN, _ALTERNATIVES, _ALTERNATIVE = 320, 256, 96

_SECONDS_BETWEEN_CHECKS = 0.1


class Share:
    """What one request holds."""

    def __init__(self, memory: "Memory") -> None:
        self._memory = memory
        self.admitted = 0  # Bytes that are known before anything is drawn.
        self.eviction: asyncio.Future[ApiError] = asyncio.get_running_loop().create_future()
        self.tokens_held: Callable[[], int] = lambda: 0
        self._token_bytes = 0

    @property
    def size(self) -> int:
        return self.admitted + self.tokens_held() * self._token_bytes

    def hold_body(self, size: int) -> None:
        self._memory.admit(self, _CONNECTION + size)

    def hold_answer(self, answer: Answer) -> None:
        self.hold_body(answer.tokens * _PROMPT_TOKEN)

    def hold_embeddings(self, order: EmbeddingOrder) -> None:
        """In place of the body. Each embedding is kept in float32 until it is written."""
        each = _SEQUENCE + 4 * order.hidden_size
        self.hold_body(sum(len(prompt) * (_PROMPT_TOKEN + _COPIED_TOKEN) + each for prompt in order.prompts))

    def hold_prompts(self, order: Order) -> None:
        """In place of the body. A chat's messages are gone by now, and a prompt's text is kept for `echo`."""
        body, prompts, sampling = order.body, order.prompts, order.sampling
        texts, scored = list(sampling.stop or ()), 0
        if isinstance(body, CompletionBody):
            texts += [prompt for prompt in body.prompts if isinstance(prompt, str)]
            if body.echo and body.logprobs is not None:
                scored = _SCORED_TOKEN + _SCORED_ALTERNATIVE * max(body.logprobs - 1, 0)
        each_token = _PROMPT_TOKEN + _COPIED_TOKEN * sampling.n + scored
        sequences = sum(len(prompt) * each_token + _SEQUENCE * sampling.n for prompt in prompts)
        options = _BIAS * len(sampling.logit_bias or ())
        options += _SCHEMA_CHARACTER * (order.constraint_characters + order.tool_characters)
        if sampling.constraint and not sampling.allowed_token_ids:
            options += (
                (_MATCHER + _MATCHER_CHARACTER * order.constraint_characters) * sampling.n * len(prompts)
            )
        readers = _READER * sampling.n if order.turn else 0
        self.hold_body(sum(map(sys.getsizeof, texts)) + options + sequences + readers)
        top = sampling.top_logprobs
        self._token_bytes = _DRAWN_TOKEN + (_ALTERNATIVES + _ALTERNATIVE * top if top else 0)
        self._token_bytes += _READ_TOKEN if order.turn else 0


class Memory:
    def __init__(self, limit: int) -> None:
        self._limit, self._admitted = limit, 0
        self._shares: set[Share] = set()

    def in_use(self) -> int:
        return sum(share.size for share in self._shares)

    @contextlib.contextmanager
    def share(self) -> Iterator[Share]:
        self._shares.add(share := Share(self))
        try:
            yield share
        finally:
            self._shares.remove(share)
            self._admitted -= share.admitted
            share.tokens_held = lambda: 0  # Lets go of the job.

    def admit(self, share: Share, size: int) -> None:
        if self._admitted + size - share.admitted > (most := self._limit // 2):
            raise _refusal(size, most)
        self._admitted += size - share.admitted
        share.admitted = size

    async def keep_within_limit(self) -> None:
        while True:
            await asyncio.sleep(_SECONDS_BETWEEN_CHECKS)
            sizes = {share: share.size for share in self._shares if not share.eviction.done()}
            while sum(sizes.values()) > self._limit:
                largest = max(sizes, key=sizes.__getitem__)
                largest.eviction.set_result(_refusal(sizes.pop(largest), self._limit))


def _refusal(size: int, most: int) -> ApiError:
    if size > most:
        message = "the request takes more memory than the server allows; see --max-memory-bytes"
        return ApiError(400, f"{message}, or ask for fewer completions, tokens or logprobs", code="too_large")
    message = "the server's memory for requests is full; try again later, or see --max-memory-bytes"
    return ApiError(429, message, code="memory_full", headers={"retry-after": "1"})
