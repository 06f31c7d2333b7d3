"""One request with a body over HTTP: its body, its errors, and a client that hangs up."""

import asyncio
import logging
import time
from collections.abc import Coroutine
from typing import Any, NamedTuple

from fastapi import Request
from fastapi.responses import Response
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm.server.completions import Completions
from jaxllm.server.embeddings import Embeddings
from jaxllm.server.errors import ApiError
from jaxllm.server.intake import Answer, EmbeddingOrder, Intake, Kind
from jaxllm.server.memory import Memory, Share
from jaxllm.server.metrics import Metrics
from jaxllm.server.options import ServerOptions
from jaxllm.server.wire import Writer

_HUNG_UP = 499  # The status that nginx logs for it.

_log = logging.getLogger(__name__)


class Services(NamedTuple):
    """What all exchanges share."""

    server_options: ServerOptions
    intake: Intake
    completions: Completions
    embeddings: Embeddings
    memory: Memory
    metrics: Metrics


class Exchange(Response):
    """Reads a request and answers it, for as long as the client stays."""

    def __init__(self, kind: Kind, services: Services) -> None:
        super().__init__()
        self._kind, self._services = kind, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        writer, status, refusal = Writer(send), 200, None
        try:
            with self._services.memory.share() as share:
                body = await _read_body(Request(scope, receive), self._services.server_options, share)
                await _while_wanted(self._answer(body, share, writer), receive, share)
        except ClientDisconnect:
            status = _HUNG_UP
        except (Exception, asyncio.CancelledError) as error:
            refusal = ApiError.of(error)
            if (status := refusal.status) == 500:
                _log.exception("a request failed")
            error.__traceback__ = None  # Or it and its task keep each other, and all that the request held.
        self._services.metrics.requests.labels(status).inc()
        if refusal and not writer.started:
            await refusal.response(scope, receive, send)
        elif refusal and writer.streams:
            await writer.events([refusal.body], last=True)

    async def _answer(self, body: bytearray, share: Share, writer: Writer) -> None:
        arrived = time.monotonic()
        order = await self._services.intake.order(self._kind, body)
        if isinstance(order, Answer):
            share.hold_answer(order)
            await writer.whole(order.content)
        elif isinstance(order, EmbeddingOrder):
            await self._services.embeddings.answer(order, share, writer, arrived)
        else:
            await self._services.completions.answer(order, share, writer, arrived)


async def _read_body(request: Request, server_options: ServerOptions, share: Share) -> bytearray:
    """Counted as it arrives, since a chunked body declares no length."""
    _check_size(int(request.headers.get("content-length", 0)), server_options.max_body_bytes)
    share.hold_body(0)
    body, seconds = bytearray(), server_options.client_timeout
    try:
        async with asyncio.timeout(seconds) as deadline:
            async for chunk in request.stream():
                body += chunk
                _check_size(len(body), server_options.max_body_bytes)
                share.hold_body(len(body))
                deadline.reschedule(asyncio.get_running_loop().time() + seconds)
    except TimeoutError:
        message = f"no more of the body came for {seconds:g} seconds; see --client-timeout"
        raise ApiError(408, message, headers={"connection": "close"}) from None
    return body


def _check_size(size: int, limit: int) -> None:
    if size > limit:
        raise ApiError(413, f"the body is larger than {limit:,} bytes; see --max-body-bytes")


async def _while_wanted(work: Coroutine[Any, Any, None], receive: Receive, share: Share) -> None:
    """After the body, all that can be received is that the client has gone."""
    working, gone = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        endings: list[asyncio.Future[Any]] = [working, gone, share.eviction]
        await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise share.eviction.result() if share.eviction.done() else ClientDisconnect
        working.result()
    finally:
        working.cancel()
        gone.cancel()
