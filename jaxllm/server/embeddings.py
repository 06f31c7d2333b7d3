"""From a request for embeddings to its answer, through the engine."""

import base64
import contextlib
import time

import numpy as np
from jaxtyping import Float32

from jaxllm.llm import LLM
from jaxllm.server.bodies import EmbeddingBody
from jaxllm.server.intake import EmbeddingOrder
from jaxllm.server.memory import Share
from jaxllm.server.metrics import Metrics
from jaxllm.server.options import ServerOptions
from jaxllm.server.queue import Queue
from jaxllm.server.stepper import Stepper
from jaxllm.server.wire import Writer


class Embeddings:
    def __init__(
        self, llm: LLM, server_options: ServerOptions, stepper: Stepper, queue: Queue, metrics: Metrics
    ) -> None:
        self._llm, self._options, self._stepper = llm, server_options, stepper
        self._queue, self._metrics = queue, metrics

    async def answer(self, order: EmbeddingOrder, share: Share, writer: Writer, arrived: float) -> None:
        body, prompts = order.body, order.prompts
        with self._queue.places(len(prompts)):
            share.hold_embeddings(order)
            job = self._llm.submit_embed(prompts, pooling=body.pooling, adapter=order.adapter)
            async with contextlib.aclosing(self._stepper.follow(job)) as news:
                found = {each.index: each.embedding async for some in news for each in some}
            data = (
                {"object": "embedding", "index": index, "embedding": _as_asked(found[index], body)}
                for index in range(len(prompts))
            )
            model = body.model or self._options.served_model_name
            usage = dict.fromkeys(["prompt_tokens", "total_tokens"], sum(map(len, prompts)))
            await writer.whole({"object": "list", "data": data, "model": model, "usage": usage})
        self._metrics.request_seconds.observe(time.monotonic() - arrived)


def _as_asked(embedding: Float32[np.ndarray, " hidden"], body: EmbeddingBody) -> list[float] | str:
    """Cut to `dimensions`, and then of unit length unless it is zero."""
    cut = embedding[: body.dimensions].astype(np.float64)
    unit = (cut / (np.linalg.norm(cut) or 1)).astype("<f4")
    return base64.b64encode(unit.tobytes()).decode() if body.encoding_format == "base64" else unit.tolist()
