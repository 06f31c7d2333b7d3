"""The routes, and the HTTP around them: access, the size of a body, errors, and clients that hang up."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Coroutine
from typing import Any

from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from jaxllm.llm import LLM
from jaxllm.server import access
from jaxllm.server.bodies import ChatBody, CompletionBody
from jaxllm.server.completions import Completions
from jaxllm.server.errors import ApiError
from jaxllm.server.metrics import Metrics
from jaxllm.server.settings import Settings
from jaxllm.server.stepper import Stepper
from jaxllm.server.wire import EventStream, json_response

_HUNG_UP = 499  # The status that nginx logs for it.

_log = logging.getLogger(__name__)


def create_app(llm: LLM, settings: Settings) -> FastAPI:
    stepper, metrics = Stepper(llm), Metrics(llm)
    completions = Completions(llm, settings, stepper, metrics)
    card = {
        "id": settings.served_model_name,
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxllm",
        "max_model_len": llm.limits.max_len,
    }

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        with stepper.running():
            yield

    async def check_access(request: Request) -> None:
        if request.scope["path"] == "/health":
            return
        if settings.api_key:
            access.check_key(request.headers, settings.api_key)
        else:
            access.check_not_from_a_web_page(request.headers, access.is_loopback(settings.host))

    async def refuse(_: Request, error: Exception) -> Response:
        return ApiError.of(error).response

    app = FastAPI(
        openapi_url=None,
        lifespan=lifespan,
        dependencies=[Depends(check_access)],
        exception_handlers=dict.fromkeys([ApiError, HTTPException, Exception], refuse),
    )

    @app.get("/health")
    async def health() -> Response:
        return json_response({"status": "ok"})

    @app.get("/metrics")
    async def report() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    @app.get("/v1/models")
    async def models() -> Response:
        return json_response({"object": "list", "data": [card]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        completions.check_model(name)
        return json_response(card)

    @app.post("/v1/completions")
    async def complete() -> Response:
        return _Exchange(CompletionBody, completions, metrics, settings.max_body_bytes)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return _Exchange(ChatBody, completions, metrics, settings.max_body_bytes)

    return app


class _Exchange(Response):
    """Reads a request and answers it, for as long as the client stays."""

    def __init__(
        self, kind: type[ChatBody | CompletionBody], completions: Completions, metrics: Metrics, limit: int
    ) -> None:
        super().__init__()
        self._kind, self._completions, self._metrics, self._limit = kind, completions, metrics, limit

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        events, status, response = EventStream(send), 200, None
        try:
            body = self._kind.parse(await _read_body(Request(scope, receive), self._limit))
            response = await _while_connected(self._completions.answer(body, events), receive)
        except ClientDisconnect:
            status = _HUNG_UP
        except (Exception, asyncio.CancelledError) as error:
            refusal = ApiError.of(error)
            if (status := refusal.status) == 500:
                _log.exception("a request failed")
            if events.started:
                await events.write([refusal.body], last=True)
            else:
                response = refusal.response
        self._metrics.requests.labels(status).inc()
        if response:
            await response(scope, receive, send)


async def _read_body(request: Request, limit: int) -> bytes:
    """Counted as it arrives, since a chunked body declares no length."""
    body = bytearray()
    if (size := int(request.headers.get("content-length", 0))) <= limit:
        async for chunk in request.stream():
            body += chunk
            if (size := len(body)) > limit:
                break
    if size > limit:
        raise ApiError(413, f"the body is larger than {limit:,} bytes; see --max-body-bytes")
    return bytes(body)


async def _while_connected(work: Coroutine[Any, Any, Response | None], receive: Receive) -> Response | None:
    """After the body, all that can be received is that the client has gone."""
    working, gone = asyncio.create_task(work), asyncio.ensure_future(receive())
    try:
        await asyncio.wait([working, gone], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        gone.cancel()
