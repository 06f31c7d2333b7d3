"""The bodies of requests: which fields exist, their types, and what they ask of the engine."""

from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from jaxllm.engine.frontend.prefills import Pooling
from jaxllm.engine.options import CONSTRAINTS, MAX_TOP_LOGPROBS, SAMPLING_NAMES
from jaxllm.server.conversations import Conversation, Message
from jaxllm.server.errors import ApiError
from jaxllm.server.fields import ANY_VALUE, Fields, Items, Request

# Below the engine's own limits: samples and biases are set up between steps, while every client waits.
MAX_N = 128
MAX_BIASES = 1024

_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_Prompts = str | Items[int] | Items[str] | Items[Items[int]]


def _listed(prompts: _Prompts) -> list[Any]:
    several = isinstance(prompts, list) and prompts and not isinstance(prompts[0], int)
    return list(prompts) if several else [prompts]


class StreamOptions(Fields):
    without_effect: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Schema(Fields):
    # It is always enforced, and never shown to the model.
    without_effect: ClassVar = dict.fromkeys(["name", "description", "strict"], ANY_VALUE)

    schema_: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: Schema | None = None

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            message = "response_format has a json_schema if, and only if, that is its type"
            raise ApiError(400, message, param="response_format")
        return self


class Body(Request):
    """For a completion or a chat. None leaves a sampling option to the server; `Sampling` checks ranges."""

    without_effect: ClassVar = {
        **dict.fromkeys(["user", "safety_identifier", "metadata"], ANY_VALUE),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention"], ANY_VALUE),
        "use_beam_search": (False,),
    }

    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    n: int = Field(1, ge=1, le=MAX_N)
    best_of: int = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: dict[_TokenId, float] | None = None
    seed: int | None = None
    stop: Items[str] | str | None = None
    stop_token_ids: Items[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    choices: Items[str] | None = None
    regex: str | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None
    allowed_token_ids: Items[int] | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")

    @model_validator(mode="before")
    @classmethod
    def _count_biases(cls, given: Any) -> Any:
        """Before they are looked at, one by one."""
        biases = given.get("logit_bias") if isinstance(given, dict) else None
        if isinstance(biases, dict) and len(biases) > MAX_BIASES:
            raise ApiError(400, f"logit_bias may have at most {MAX_BIASES:,} entries", param="logit_bias")
        return given

    @model_validator(mode="after")
    def _check_best_of(self) -> Self:
        if self.best_of not in (1, self.n):
            raise ApiError(400, "best_of is implemented only where it equals n", param="best_of")
        return self

    def sampling(self) -> dict[str, Any]:
        """The options that the request gives. An empty one overrides the server's default too."""
        options = {name: value for name in SAMPLING_NAMES if (value := getattr(self, name, None)) is not None}
        if self.logit_bias is not None:
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()} or None
        if self.stop is not None:
            options["stop"] = self.stop or None
        if self.response_format.type != "text":
            if other := next(filter(options.__contains__, CONSTRAINTS), None):
                raise ApiError(400, f"{other} cannot be given together with response_format", param=other)
            schema = self.response_format.json_schema
            options["json_schema"] = schema.schema_ if schema else {"type": "object"}
        # Any constraint takes the place of the server's default one.
        return dict.fromkeys(CONSTRAINTS) | options if options.keys() & CONSTRAINTS else options

    @property
    def schema_field(self) -> str | None:
        """Where the sampling's `json_schema` came from, if not from the field of that name."""
        return None if self.response_format.type == "text" else "response_format"

    def forget_constraint(self) -> None:
        """`Sampling` has a copy, and it can be large."""
        self.choices = self.regex = self.json_schema = self.grammar = self.allowed_token_ids = None
        self.response_format = ResponseFormat(type="text")


class CompletionBody(Body):
    without_effect: ClassVar = {**Body.without_effect, "suffix": ("",), "add_special_tokens": (True,)}

    prompt: _Prompts
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        return _listed(self.prompt)

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"top_logprobs": self.logprobs}


class ChatBody(Body, Conversation):
    without_effect: ClassVar = {
        **Body.without_effect,
        "functions": ([],),
        "function_call": ("none", "auto"),
        **dict.fromkeys(["store", "echo", "add_special_tokens"], (False,)),
        "modalities": (["text"],),
        "service_tier": ("auto", "default"),
    }

    messages: Items[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ; give one", param="max_tokens")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self


class EmbeddingBody(Request):
    without_effect: ClassVar = {"user": ANY_VALUE, "add_special_tokens": (True,)}

    input: _Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = Field(None, ge=1)
    pooling: Pooling = "last"

    @property
    def prompts(self) -> list[Any]:
        return _listed(self.input)


class TokenizeBody(Request, Conversation):
    prompt: str | None = None
    add_special_tokens: bool = True

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if (self.prompt is None) == (not self.messages):
            raise ApiError(400, "give either prompt or messages")
        if self.messages and self.add_special_tokens and "add_special_tokens" in self.model_fields_set:
            message = "add_special_tokens is for a prompt; the chat template writes those of messages"
            raise ApiError(400, message, param="add_special_tokens")
        return self


class DetokenizeBody(Request):
    tokens: Items[int]
