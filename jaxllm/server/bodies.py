"""The bodies of requests: which fields exist, their types, and what they ask of the engine."""

from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from jaxllm.checks import suggestion
from jaxllm.engine.options import MAX_TOP_LOGPROBS, SAMPLING_NAMES
from jaxllm.server.errors import ApiError
from jaxllm.tokenizer import check_template_variables

# Below the engine's own limits: samples and biases are set up between steps, while every client waits.
MAX_N = 128
MAX_BIASES = 1024

_Item = TypeVar("_Item")
_List = Annotated[list[_Item], Field(fail_fast=True)]  # One error, and not one for each item.
_TokenId = Annotated[str, Field(pattern=r"^[0-9]{1,10}$")]
_ANY_VALUE: tuple[Any, ...] = ()


class _Fields(BaseModel):
    model_config = ConfigDict(strict=True)

    # Fields that are not implemented, and the values with which they ask for nothing.
    without_effect: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _keep_what_has_an_effect(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        for name, value in given.items():
            if value is None or name in cls.model_fields:
                continue
            if name not in cls.without_effect:
                hint = suggestion(name, cls.model_fields)
                raise ApiError(400, f"the field {name!r} is not supported{hint}", param=name[:100])
            if cls.without_effect[name] is not _ANY_VALUE and value not in cls.without_effect[name]:
                raise ApiError(400, f"the field {name!r} is not implemented; leave it out", param=name)
        return {name: given[name] for name in cls.model_fields if given.get(name) is not None}


class StreamOptions(_Fields):
    without_effect: ClassVar = {"include_obfuscation": (False,)}

    include_usage: bool = False
    continuous_usage_stats: bool = False


class Body(_Fields):
    """What both endpoints take. None leaves a sampling option to the server. `Sampling` checks the ranges."""

    without_effect: ClassVar = {
        **dict.fromkeys(["user", "safety_identifier", "metadata"], _ANY_VALUE),
        **dict.fromkeys(["prompt_cache_key", "prompt_cache_retention"], _ANY_VALUE),
        "use_beam_search": (False,),
    }

    model: str | None = None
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
    stop: _List[str] | str | None = None
    stop_token_ids: _List[int] | None = None
    include_stop_str_in_output: bool | None = None
    skip_special_tokens: bool | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None

    _size: int = 0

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

    @classmethod
    def parse(cls, text: bytes) -> Self:
        try:
            body = cls.model_validate_json(text)
        except ValidationError as invalid:
            # Of the types that a field may have, the one that was followed furthest says most.
            error = max(invalid.errors(include_url=False), key=lambda each: len(each["loc"]))
            path = [str(part) for part in error["loc"] if "[" not in str(part) and part != "str"]
            message = f"{'.'.join(path) or 'the body'}: {error['msg']}"
            raise ApiError(400, message, param=path[0] if path else None) from None
        body._size = len(text)
        return body

    @property
    def size(self) -> int:
        """In bytes, as it was sent."""
        return self._size

    def sampling(self) -> dict[str, Any]:
        """The options that the request gives. An empty one overrides the server's default too."""
        options = {name: value for name in SAMPLING_NAMES if (value := getattr(self, name, None)) is not None}
        if self.logit_bias is not None:
            options["logit_bias"] = {int(token): bias for token, bias in self.logit_bias.items()} or None
        if self.stop is not None:
            options["stop"] = self.stop or None
        return options


class CompletionBody(Body):
    without_effect: ClassVar = {**Body.without_effect, "suffix": ("",), "add_special_tokens": (True,)}

    prompt: str | _List[int] | _List[str] | _List[_List[int]]
    logprobs: int | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = False

    @property
    def prompts(self) -> list[Any]:
        several = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if several else [self.prompt]

    @property
    def only_echoes(self) -> bool:
        return self.echo and self.max_tokens == 0

    def sampling(self) -> dict[str, Any]:
        return super().sampling() | {"top_logprobs": self.logprobs}

    @model_validator(mode="after")
    def _check_echo(self) -> Self:
        if self.echo and (self.logprobs or 0) > 1:
            message = "with echo, logprobs must be 0 or 1: a prompt's tokens get one alternative at most"
            raise ApiError(400, message, param="logprobs")
        return self


class TextPart(_Fields):
    type: Literal["text"]
    text: str


class Message(_Fields):
    without_effect: ClassVar = {"tool_calls": ([],), "annotations": ([],)}

    role: Literal["system", "developer", "user", "assistant"]
    content: str | _List[TextPart]
    name: str | None = None

    def for_template(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True)


class ChatBody(Body):
    without_effect: ClassVar = {
        **Body.without_effect,
        **dict.fromkeys(["tools", "functions"], ([],)),
        **dict.fromkeys(["tool_choice", "function_call"], ("none", "auto")),
        **dict.fromkeys(["store", "echo", "add_special_tokens"], (False,)),
        "parallel_tool_calls": _ANY_VALUE,
        "modalities": (["text"],),
        "response_format": ({"type": "text"},),
        "service_tier": ("auto", "default"),
    }

    messages: _List[Message] = Field(min_length=1)
    max_completion_tokens: int | None = Field(None, ge=1)
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=MAX_TOP_LOGPROBS)
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def template_options(self, tokenizer: Any | None) -> dict[str, Any]:
        if "allow_special_tokens" in self.chat_template_kwargs:
            message = (
                "allow_special_tokens is not for a request to set; the server has --allow-special-tokens"
            )
            raise ApiError(400, message, param="chat_template_kwargs")
        check_template_variables(tokenizer, self.chat_template_kwargs)
        own = self.model_dump(include={"add_generation_prompt", "continue_final_message"}, exclude_none=True)
        return self.chat_template_kwargs | own

    @model_validator(mode="after")
    def _check_together(self) -> Self:
        if self.top_logprobs and not self.logprobs:
            raise ApiError(400, "top_logprobs needs logprobs to be true", param="top_logprobs")
        if len({self.max_tokens, self.max_completion_tokens} - {None}) > 1:
            raise ApiError(400, "max_tokens and max_completion_tokens differ; give one", param="max_tokens")
        self.max_tokens = self.max_completion_tokens or self.max_tokens
        return self
