"""From the bytes of a request to what the engine is asked for."""

import asyncio
import json
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, cast

from jaxllm.engine.frontend.turns import Turn, Turns, constraint_named
from jaxllm.engine.options import Sampling
from jaxllm.errors import ContextLengthError
from jaxllm.llm import LLM
from jaxllm.server.bodies import ChatBody, CompletionBody, DetokenizeBody, EmbeddingBody, TokenizeBody
from jaxllm.server.conversations import Conversation
from jaxllm.server.errors import ApiError
from jaxllm.server.options import ServerOptions
from jaxllm.tokenizer import encode_conversations, encode_prompts
from jaxllm.tokenizer.batches import tokenize
from jaxllm.tokenizer.detokenizer import whole_text
from jaxllm.tokenizer.replies.tools import Tools
from jaxllm.tokenizer.vocabulary import Vocabulary

_LONG_BODY = 2**17  # Bytes.
_THREADS_FOR_SHORT_BODIES = 4
_PROMPT_MAX_TOKENS = 16  # OpenAI's default.
_DETOKENIZED = 2**16  # Tokens, or max_len if that is more.

Kind = type[ChatBody | CompletionBody | EmbeddingBody | TokenizeBody | DetokenizeBody]

_PROMPT_FIELDS: dict[Kind, str] = {
    ChatBody: "messages",
    CompletionBody: "prompt",
    EmbeddingBody: "input",
    DetokenizeBody: "tokens",
}


class Order(NamedTuple):
    body: ChatBody | CompletionBody
    prompts: list[list[int]]
    sampling: Sampling
    constraint_source: str | None  # The fields that its constraint was made from, if others.
    constraint_characters: int  # As JSON.
    tool_characters: int = 0
    turn: Turn | None = None  # Reads a chat's reasoning and tool calls.


class EmbeddingOrder(NamedTuple):
    body: EmbeddingBody
    prompts: list[list[int]]
    adapter: str | None
    hidden_size: int


class Answer(NamedTuple):
    """To a request that needs only the tokenizer."""

    content: dict[str, Any]
    tokens: int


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

    @property
    def models(self) -> list[str]:
        return [self._options.served_model_name, *self._llm.adapters]

    def check_model(self, name: str | None) -> None:
        if name not in (None, *self.models):
            message = f"there is no model {name!r}; this server has {', '.join(map(repr, self.models))}"
            raise ApiError(404, message, code="model_not_found", param="model")

    def _adapter_of(self, body: ChatBody | CompletionBody | EmbeddingBody) -> dict[str, Any]:
        return {} if body.model in (None, self._options.served_model_name) else {"adapter": body.model}

    async def order(self, kind: Kind, raw: bytearray) -> Order | EmbeddingOrder | Answer:
        """Empties `raw`, to which the threads' queue would cling even after the client has hung up."""
        threads = self._long if len(raw) > _LONG_BODY else self._short
        try:
            order = await asyncio.get_running_loop().run_in_executor(threads, self._try, kind, raw)
        finally:
            raw.clear()
        if isinstance(order, ApiError):
            raise order
        return order

    def _try(self, kind: Kind, raw: bytearray) -> Order | EmbeddingOrder | Answer | ApiError:
        """A refusal is returned as a copy: a traceback would keep the parsed body until a full collection."""
        try:
            body = kind.parse(bytes(raw))
            self.check_model(body.model)
            if isinstance(body, TokenizeBody | DetokenizeBody):
                if self._llm.tokenizer is None:
                    raise ApiError(400, "this model has no tokenizer; see --tokenizer")
                return self._tokenize(body) if isinstance(body, TokenizeBody) else self._detokenize(body)
            if isinstance(body, EmbeddingBody):
                return self._embedding(body)
            body.return_token_ids |= self._llm.tokenizer is None  # There is no text to give.
            return self._chat(body) if isinstance(body, ChatBody) else self._completion(body)
        except (ApiError, ValueError) as error:
            return ApiError.of(error, prompts=_PROMPT_FIELDS.get(kind))

    def _chat(self, body: ChatBody) -> Order:
        limits, tools = self._llm.limits, body.chosen_tools()
        self._check_count(body.n)
        prompt, options = self._encode(body, tools)
        turns = Turns(self._llm.tokenizer, cast(Vocabulary, self._llm.vocabulary), tools, options)
        if tools.allowed and not turns.reads_calls:
            message = "this model writes calls in no known format; give its tokenizer a response_template"
            raise ApiError(400, message, param="tools")
        with constraint_named(source := body.schema_field):
            given = limits.chat_sampling(
                len(prompt), {**self._options.chat_defaults, **body.sampling(), **self._adapter_of(body)}
            )
        limits.check_prompt(0, len(prompt), given.max_tokens)
        if (sampling := turns.constrained(given)) is not given:
            source = turns.source(given, source or "json_schema")
        # Of no more use, and they can be large.
        body.messages, body.tools, body.chat_template_kwargs = [], [], {}
        body.forget_constraint()
        sizes = _characters(sampling), len(json.dumps(tools.allowed)) if tools.allowed else 0
        return Order(body, [prompt], sampling, source, *sizes, turns.of(prompt, given))

    def _encode(self, body: Conversation, tools: Tools) -> tuple[list[int], dict[str, Any]]:
        """The prompt, and the template's options."""
        tokenizer, max_len = self._llm.tokenizer, self._llm.limits.max_len
        if (count := len(body.messages)) > max_len:
            raise ContextLengthError(f"there are {count:,} messages, but max_len is {max_len}", index=0)
        options = body.template_options(tokenizer)
        (prompt,) = encode_conversations(
            tokenizer,
            [message.for_template() for message in body.messages],
            tools.shown,
            options,
            max_len,
            allow_special_tokens=self._options.allow_special_tokens,
        )
        return prompt, options

    def _tokenize(self, body: TokenizeBody) -> Answer:
        max_len = self._llm.limits.max_len
        if body.prompt is None:
            tokens, _ = self._encode(body, body.chosen_tools())
        else:
            (tokens,) = tokenize(self._llm.tokenizer, {0: body.prompt}, max_len, body.add_special_tokens)
        return Answer({"count": len(tokens), "max_model_len": max_len, "tokens": tokens}, len(tokens))

    def _detokenize(self, body: DetokenizeBody) -> Answer:
        tokens, llm = body.tokens, self._llm
        if len(tokens) > (most := max(llm.limits.max_len, _DETOKENIZED)):
            raise ApiError(400, f"tokens may have at most {most:,} entries", param="tokens")
        if tokens:
            encode_prompts(None, [tokens], llm.model.config.vocab_size)
        text = whole_text(llm.vocabulary, (), tokens, skip_special_tokens=False)
        return Answer({"prompt": text}, len(tokens))

    def _completion(self, body: CompletionBody) -> Order:
        self._check_count(body.n * len(body.prompts))
        # Copies of a prompt cost the engine nothing, so only this bounds the answer.
        if body.echo and body.n * body.size > (most := self._options.max_body_bytes):
            message = f"with echo, n times the size of the body may be at most {most:,} bytes"
            raise ApiError(400, f"{message}; see --max-body-bytes", param="n")
        options = {"max_tokens": _PROMPT_MAX_TOKENS, **self._options.completion_defaults, **body.sampling()}
        options |= {"max_tokens": 1, "min_tokens": 0} if body.only_echoes else {}
        with constraint_named(source := body.schema_field):
            sampling = Sampling(**options | self._adapter_of(body))
        body.forget_constraint()
        body.skip_special_tokens = sampling.skip_special_tokens  # The echo follows it.
        prompts = self._checked(body.prompts, 0 if body.only_echoes else sampling.max_tokens)
        return Order(body, prompts, sampling, source, _characters(sampling))

    def _embedding(self, body: EmbeddingBody) -> EmbeddingOrder:
        self._check_count(len(body.prompts), "embeddings")
        if (body.dimensions or 0) > (size := self._llm.model.config.hidden_size):
            raise ApiError(400, f"dimensions may be at most {size}, the model's own", param="dimensions")
        prompts = self._checked(body.prompts, 0)
        body.input = []  # Of no more use, and it can be large.
        return EmbeddingOrder(body, prompts, self._adapter_of(body).get("adapter"), size)

    def _checked(self, given: list[Any], new_tokens: int) -> list[list[int]]:
        llm = self._llm
        prompts = encode_prompts(llm.tokenizer, given, llm.model.config.vocab_size, llm.limits.max_len)
        for index, prompt in enumerate(prompts):
            llm.limits.check_prompt(index, len(prompt), new_tokens)
        return prompts

    def _check_count(self, count: int, noun: str = "completions") -> None:
        if count > (most := self._options.max_queue):
            raise ApiError(400, f"the request asks for {count:,} {noun}, and the queue holds {most:,}")


def _characters(sampling: Sampling) -> int:
    return len(json.dumps(getattr(sampling, sampling.constraint))) if sampling.constraint else 0
