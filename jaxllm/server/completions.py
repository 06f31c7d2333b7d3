"""From the body of a request to its answer, through the engine."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from fastapi.responses import Response

from jaxllm.engine.options import Sampling
from jaxllm.engine.results import Scores
from jaxllm.llm import LLM
from jaxllm.server.bodies import Body, ChatBody, CompletionBody
from jaxllm.server.errors import ApiError
from jaxllm.server.metrics import Metrics
from jaxllm.server.replies import ChatReply, CompletionReply, Part, Reply
from jaxllm.server.settings import Settings
from jaxllm.server.spelling import Spelling
from jaxllm.server.stepper import Stepper
from jaxllm.server.wire import EventStream, json_response
from jaxllm.tokenizer import encode_conversations, encode_prompts

Parts = AsyncGenerator[list[Part], None]

_LONG_BODY = 2**17  # Bytes.


class Completions:
    def __init__(self, llm: LLM, settings: Settings, stepper: Stepper, metrics: Metrics) -> None:
        self._llm, self._settings, self._stepper, self._metrics = llm, settings, stepper, metrics
        self._spelling = Spelling(llm.tokenizer)
        self._thread_for_long_texts = ThreadPoolExecutor(1)
        self._queued = 0
        metrics.queued.set_function(lambda: self._queued)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._settings.served_model_name):
            message = f"there is no model {name!r}; this server has {served!r}"
            raise ApiError(404, message, code="model_not_found", param="model")

    async def answer(self, body: ChatBody | CompletionBody, events: EventStream) -> Response | None:
        """The whole response, or None once it has been streamed."""
        arrived = time.monotonic()
        self.check_model(body.model)
        body.return_token_ids |= self._llm.tokenizer is None  # There is no text to give.
        with self._places_in_queue(body.n * (1 if isinstance(body, ChatBody) else len(body.prompts))):
            reply, parts = await (self._chat(body) if isinstance(body, ChatBody) else self._complete(body))
            async with contextlib.aclosing(parts):
                if body.stream:
                    await self._stream(reply, parts, events, arrived)
                    response = None
                else:
                    gathered = [part async for some in parts for part in some]
                    response = await asyncio.to_thread(lambda: json_response(reply.whole(gathered)))
        self._metrics.request_seconds.observe(time.monotonic() - arrived)
        return response

    @contextlib.contextmanager
    def _places_in_queue(self, count: int) -> Iterator[None]:
        most = self._settings.max_queue
        if count > most:
            raise ApiError(400, f"the request asks for {count:,} completions, and the queue holds {most:,}")
        if self._queued + count > most:
            message = f"the queue of {most:,} completions is full; try again later"
            raise ApiError(429, message, code="queue_full", headers={"retry-after": "1"})
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count

    async def _chat(self, body: ChatBody) -> tuple[Reply, Parts]:
        tokenizer, limits = self._llm.tokenizer, self._llm.limits
        messages = [message.for_template() for message in body.messages]
        options = body.template_options(tokenizer)
        prompts = await self._encode(body, lambda: encode_conversations(tokenizer, messages, None, options))
        room = max(1, min(limits.max_len, limits.cache_tokens) - len(prompts[0]))
        sampling = body.sampling(room if body.max_tokens is None else body.max_tokens, body.top_logprobs)
        reply = ChatReply(body, self._settings.served_model_name, self._spelling, prompts)
        return reply, self._generate(body, reply, prompts, sampling)

    async def _complete(self, body: CompletionBody) -> tuple[Reply, Parts]:
        # Copies of a prompt cost the engine nothing, so only this bounds the answer.
        if body.echo and body.n * body.size > (most := self._settings.max_body_bytes):
            message = f"with echo, n times the size of the body may be at most {most:,} bytes"
            raise ApiError(400, f"{message}; see --max-body-bytes", param="n")
        only_echoes = body.echo and body.max_tokens == 0
        sampling = body.sampling(1 if only_echoes else body.max_tokens, body.logprobs)
        vocab_size = self._llm.model.config.vocab_size
        prompts = await self._encode(
            body, lambda: encode_prompts(self._llm.tokenizer, body.prompts, vocab_size)
        )
        reply = CompletionReply(body, self._settings.served_model_name, self._spelling, prompts)
        rest = None if only_echoes else self._generate(body, reply, prompts, sampling)
        return reply, self._echo(body, prompts, rest) if body.echo or rest is None else rest

    async def _encode(self, body: Body, encode: Callable[[], list[list[int]]]) -> list[list[int]]:
        """A megabyte of text takes a second and 250 MB, so long ones wait for each other."""
        threads = self._thread_for_long_texts if body.size > _LONG_BODY else None
        return await asyncio.get_running_loop().run_in_executor(threads, encode)

    async def _generate(
        self, body: Body, reply: Reply, prompts: list[list[int]], sampling: Sampling
    ) -> Parts:
        job = self._llm.submit(prompts, sampling=sampling, streamed=body.stream)
        async with contextlib.aclosing(self._stepper.follow(job)) as news:
            async for pieces in news:
                yield [reply.part(piece) for piece in pieces]

    async def _echo(self, body: CompletionBody, prompts: list[list[int]], rest: Parts | None) -> Parts:
        """Each choice's prompt, and then the `rest`."""
        scores: dict[int, Scores] = {}
        if body.logprobs is not None:
            async with contextlib.aclosing(self._stepper.follow(self._llm.submit_score(prompts))) as news:
                scores = {each.index: each async for some in news for each in some}
        echoes = []
        for index, (given, ids) in enumerate(zip(body.prompts, prompts, strict=True)):
            own = scores.get(index, Scores(index, [], []))
            tops = [{}, *own.top_logprobs] if body.logprobs else None
            echoed = self._text_of(given, rest is not None), ids, [None, *own.logprobs], tops
            for place in range(index * body.n, (index + 1) * body.n):
                echoes.append(Part(place, *echoed, finish_reason=None if rest else "length"))
        if rest is None:
            yield echoes
            return
        async with contextlib.aclosing(rest):
            yield echoes + await anext(rest)  # Together, so that a refusal comes before the stream starts.
            async for parts in rest:
                yield parts

    def _text_of(self, prompt: Any, continued: bool) -> str:
        if isinstance(prompt, str):
            return prompt
        return self._spelling.echo(prompt, continued)

    async def _stream(self, reply: Reply, parts: Parts, events: EventStream, arrived: float) -> None:
        """The status is sent with the first token, so that all that fails before it has the right one."""
        first = await anext(parts)
        self._metrics.first_token_seconds.observe(time.monotonic() - arrived)
        await events.start()
        await events.write(reply.first_chunks() + reply.chunks(first))
        async for some in parts:
            await events.write(reply.chunks(some))
        await events.write(reply.last_chunks(), last=True)
