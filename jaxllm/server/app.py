"""The routes, and who may use them."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from fastapi import Depends, FastAPI, Request
from fastapi.responses import Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException

from jaxllm.llm import LLM
from jaxllm.server import access
from jaxllm.server.bodies import ChatBody, CompletionBody, DetokenizeBody, EmbeddingBody, TokenizeBody
from jaxllm.server.completions import Completions
from jaxllm.server.embeddings import Embeddings
from jaxllm.server.errors import ApiError
from jaxllm.server.exchange import Exchange, Services
from jaxllm.server.intake import Intake
from jaxllm.server.memory import Memory
from jaxllm.server.metrics import Metrics
from jaxllm.server.options import ServerOptions
from jaxllm.server.queue import Queue
from jaxllm.server.stepper import Stepper
from jaxllm.server.wire import json_response


def create_app(llm: LLM, server_options: ServerOptions) -> FastAPI:
    stepper, queue, metrics = Stepper(llm), Queue(server_options.max_queue), Metrics(llm)
    intake, memory = Intake(llm, server_options), Memory(server_options.max_memory_bytes)
    completions = Completions(llm, server_options, stepper, queue, metrics)
    embeddings = Embeddings(llm, server_options, stepper, queue, metrics)
    services = Services(server_options, intake, completions, embeddings, memory, metrics)
    metrics.queued.set_function(lambda: queue.taken)
    metrics.memory.set_function(memory.in_use)
    card = {
        "object": "model",
        "created": int(time.time()),
        "owned_by": "jaxllm",
        "max_model_len": llm.limits.max_len,
    }

    @contextlib.asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        watch = asyncio.create_task(memory.keep_within_limit())
        with stepper.running(), contextlib.closing(intake), contextlib.closing(completions):
            yield
        watch.cancel()

    async def check_access(request: Request) -> None:
        if request.scope["path"] == "/health":
            return
        if server_options.api_key:
            access.check_key(request.headers, server_options.api_key)
        else:
            access.check_not_from_a_web_page(request.headers, access.is_loopback(server_options.host))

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
        return json_response({"object": "list", "data": [{"id": name, **card} for name in intake.models]})

    @app.get("/v1/models/{name:path}")
    async def model(name: str) -> Response:
        intake.check_model(name)
        return json_response({"id": name, **card})

    @app.post("/v1/completions")
    async def complete() -> Response:
        return Exchange(CompletionBody, services)

    @app.post("/v1/chat/completions")
    async def chat() -> Response:
        return Exchange(ChatBody, services)

    @app.post("/v1/embeddings")
    async def embed() -> Response:
        return Exchange(EmbeddingBody, services)

    @app.post("/tokenize")
    async def tokenize() -> Response:
        return Exchange(TokenizeBody, services)

    @app.post("/detokenize")
    async def detokenize() -> Response:
        return Exchange(DetokenizeBody, services)

    return app
