"""From a request to its answer, through the engine."""

import asyncio
import contextlib
import functools
import itertools
import time
from collections.abc import AsyncGenerator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

from jaxllm.engine.frontend.job import Job
from jaxllm.engine.frontend.turns import constraint_named
from jaxllm.engine.outputs import Piece, Scores
from jaxllm.llm import LLM
from jaxllm.server.bodies import ChatBody, CompletionBody
from jaxllm.server.intake import Order
from jaxllm.server.memory import Share
from jaxllm.server.metrics import Metrics
from jaxllm.server.options import ServerOptions
from jaxllm.server.queue import Queue
from jaxllm.server.replies import ChatReply, CompletionReply, Part, Reply
from jaxllm.server.stepper import Stepper
from jaxllm.server.token_strings import TokenStrings
from jaxllm.server.wire import Writer

Parts = AsyncGenerator[list[Part], None]

_THREADS_FOR_GRAMMARS = 2


class Completions:
    def __init__(
        self, llm: LLM, server_options: ServerOptions, stepper: Stepper, queue: Queue, metrics: Metrics
    ) -> None:
        self._llm, self._options, self._stepper, self._metrics = llm, server_options, stepper, metrics
        self._token_strings = TokenStrings(llm.vocabulary)
        self._compilers = ThreadPoolExecutor(_THREADS_FOR_GRAMMARS)
        self._queue = queue

    def close(self) -> None:
        self._compilers.shutdown(wait=False, cancel_futures=True)

    async def answer(self, order: Order, share: Share, writer: Writer, arrived: float) -> None:
        body, prompts = order.body, order.prompts
        with self._queue.places(body.n * len(prompts)):
            share.hold_prompts(order)
            reply, parts = self._start(order, share)
            async with contextlib.aclosing(parts):
                if body.stream:
                    await self._stream(reply, parts, writer, arrived)
                else:
                    await writer.whole(reply.whole([part async for some in parts for part in some]))
        self._metrics.request_seconds.observe(time.monotonic() - arrived)

    def _start(self, order: Order, share: Share) -> tuple[Reply, Parts]:
        body, prompts, model = order.body, order.prompts, order.body.model or self._options.served_model_name
        reply: Reply
        if isinstance(body, ChatBody):
            reply = ChatReply(body, model, self._token_strings, prompts, order.turn)
            return reply, self._generate(order, reply, share)
        reply = CompletionReply(body, model, self._token_strings, prompts)
        rest = None if body.only_echoes else self._generate(order, reply, share)
        if body.echo or rest is None:
            return reply, self._echo(body, prompts, order.sampling.adapter, rest)
        return reply, rest

    async def _generate(self, order: Order, reply: Reply, share: Share) -> Parts:
        with constraint_named(order.constraint_source):
            job = await self._submit(order)
            share.tokens_held = lambda: job.tokens_held + reply.unsent_tokens
            async with contextlib.aclosing(self._stepper.follow(job)) as news:
                async for pieces in news:
                    yield [reply.part(piece) for piece in pieces]

    async def _submit(self, order: Order) -> Job[Piece]:
        """A grammar can take seconds to compile, so that has threads for which no other request waits."""
        submit = functools.partial(
            self._llm.submit, order.prompts, sampling=order.sampling, streamed=order.body.stream
        )
        if not order.sampling.constraint:
            return submit()
        submitted = self._compilers.submit(submit)
        try:
            return await asyncio.wrap_future(submitted)
        except asyncio.CancelledError:
            submitted.add_done_callback(_abandon)
            raise

    async def _echo(
        self, body: CompletionBody, prompts: list[list[int]], adapter: str | None, rest: Parts | None
    ) -> Parts:
        """Each choice's prompt, and then the `rest`."""
        scores: dict[int, Scores] = {}
        if body.logprobs is not None:
            job = self._llm.submit_score(prompts, top_logprobs=body.logprobs, adapter=adapter)
            async with contextlib.aclosing(self._stepper.follow(job)) as news:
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
        return self._token_strings.echo(prompt, continued)

    async def _stream(self, reply: Reply, parts: Parts, writer: Writer, arrived: float) -> None:
        """The status is sent with the first token, so that all that fails before it has the right one."""
        some = await anext(parts)
        self._metrics.first_token_seconds.observe(time.monotonic() - arrived)
        await writer.start_events()
        await writer.events(itertools.chain(reply.first_chunks(), reply.chunks(some)))
        async for some in parts:
            await writer.events(reply.chunks(some))
        await writer.events(reply.last_chunks(), last=True)


def _abandon(submitted: Future[Job[Piece]]) -> None:
    if not submitted.cancelled() and not submitted.exception():
        submitted.result().close()
