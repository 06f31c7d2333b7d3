"""From the bytes of a request to what the engine is asked for."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from jaxllm.engine.options import Sampling
from jaxllm.errors import ContextLengthError
from jaxllm.llm import LLM
from jaxllm.server.bodies import ChatBody, CompletionBody
from jaxllm.server.errors import ApiError
from jaxllm.server.options import ServerOptions
from jaxllm.tokenizer import encode_conversations, encode_prompts

_LONG_BODY = 2**17  # Bytes.
_THREADS_FOR_SHORT_BODIES = 4
_PROMPT_MAX_TOKENS = 16  # OpenAI's default.


class Order(NamedTuple):
    body: ChatBody | CompletionBody
    prompts: list[list[int]]
    sampling: Sampling


class Intake:
    """Parsing and tokenising take far more memory than the body has bytes. So they are done in one go, on a
    few threads, and long bodies wait for each other as bytes.
    """

    def __init__(self, llm: LLM, server_options: ServerOptions) -> None:
        self._llm, self._options = llm, server_options
        self._short, self._long = ThreadPoolExecutor(_THREADS_FOR_SHORT_BODIES), ThreadPoolExecutor(1)

    def close(self) -> None:
        for threads in (self._short, self._long):
            threads.shutdown(wait=False, cancel_futures=True)

    def check_model(self, name: str | None) -> None:
        if name not in (None, served := self._options.served_model_name):
            message = f"there is no model {name!r}; this server has {served!r}"
            raise ApiError(404, message, code="model_not_found", param="model")

    async def order(self, kind: type[ChatBody | CompletionBody], raw: bytearray) -> Order:
        """Empties `raw`, to which the threads' queue would cling even after the client has hung up."""
        threads = self._long if len(raw) > _LONG_BODY else self._short
        try:
            order = await asyncio.get_running_loop().run_in_executor(threads, self._try, kind, raw)
        finally:
            raw.clear()
        if isinstance(order, ApiError):
            raise order
        return order

    def _try(self, kind: type[ChatBody | CompletionBody], raw: bytearray) -> Order | ApiError:
        """A refusal is returned as a copy: a traceback would keep the parsed body until a full collection."""
        try:
            body = kind.parse(bytes(raw))
            self.check_model(body.model)
            body.return_token_ids |= self._llm.tokenizer is None  # There is no text to give.
            return self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        except (ApiError, ValueError) as error:
            return ApiError.of(error, prompts="messages" if kind is ChatBody else "prompt")

    def _chat(self, body: ChatBody) -> Order:
        tokenizer, limits = self._llm.tokenizer, self._llm.limits
        self._check_count(body.n)
        if (count := len(body.messages)) > limits.max_len:
            raise ContextLengthError(
                f"there are {count:,} messages, but max_len is {limits.max_len}", index=0
            )
        (prompt,) = encode_conversations(
            tokenizer,
            [message.for_template() for message in body.messages],
            None,
            body.template_options(tokenizer),
            limits.max_len,
            allow_special_tokens=self._options.allow_special_tokens,
        )
        sampling = limits.chat_sampling(len(prompt), {**self._options.chat_defaults, **body.sampling()})
        limits.check_prompt(0, len(prompt), sampling.max_tokens)
        body.messages, body.chat_template_kwargs = [], {}  # Of no more use, and they can be large.
        return Order(body, [prompt], sampling)

    def _completion(self, body: CompletionBody) -> Order:
        self._check_count(body.n * len(body.prompts))
        # Copies of a prompt cost the engine nothing, so only this bounds the answer.
        if body.echo and body.n * body.size > (most := self._options.max_body_bytes):
            message = f"with echo, n times the size of the body may be at most {most:,} bytes"
            raise ApiError(400, f"{message}; see --max-body-bytes", param="n")
        options = {"max_tokens": _PROMPT_MAX_TOKENS, **self._options.completion_defaults, **body.sampling()}
        sampling = Sampling(**options | {"max_tokens": 1, "min_tokens": 0} if body.only_echoes else options)
        body.skip_special_tokens = sampling.skip_special_tokens  # The echo follows it.
        llm = self._llm
        prompts = encode_prompts(llm.tokenizer, body.prompts, llm.model.config.vocab_size, llm.limits.max_len)
        for index, prompt in enumerate(prompts):
            llm.limits.check_prompt(index, len(prompt), 0 if body.only_echoes else sampling.max_tokens)
        return Order(body, prompts, sampling)

    def _check_count(self, count: int) -> None:
        if count > (most := self._options.max_queue):
            raise ApiError(400, f"the request asks for {count:,} completions, and the queue holds {most:,}")
