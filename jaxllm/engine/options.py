"""The sampling options of a request."""

import dataclasses
import enum
import functools
import itertools
import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllm.checks import check_flag, check_integer, check_names, check_number, check_size, must_be
from jaxllm.errors import InputError
from jaxllm.sampling import FILTERS, check_filter

MAX_TOP_LOGPROBS = 20
MAX_TOKENS = 2**24  # More than any model's context.
MAX_SAMPLES = 2**16
MAX_STOPS = 256  # Strings, and ids. Each is looked for after every token.
MAX_STOP_CHARACTERS = 1024
MAX_BIASES = 2**19  # More than any model's vocabulary.
MAX_CHOICES, MAX_CONSTRAINT_CHARACTERS = 10_000, 2**18
CONSTRAINTS = ("choices", "regex", "json_schema", "grammar", "allowed_token_ids")
_SURROGATE = re.compile("[\ud800-\udfff]")


class Features(enum.IntEnum):
    """What a compiled draw can do, with all below it. A branch on the device would stall on the host."""

    PLAIN = 0  # Temperature and min_p.
    TOP_P = 1
    ALL = 2  # top_k, penalties, bias, min_tokens and top logprobs.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Sampling:
    """How to draw a completion and when to end it. The names and meanings are vLLM's; see docs/engine.md."""

    max_tokens: int = 256
    temperature: float = 1.0
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    n: int = 1
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    min_tokens: int = 0
    ignore_eos: bool = False
    top_logprobs: int | None = None
    choices: Sequence[str] | None = None
    regex: str | None = None
    json_schema: Mapping[str, Any] | type | None = None
    grammar: str | None = None
    allowed_token_ids: Sequence[int] | None = None
    adapter: str | None = None
    return_routes: bool = False

    def __post_init__(self) -> None:
        check_integer("max_tokens", self.max_tokens, 1, MAX_TOKENS)
        check_integer("min_tokens", self.min_tokens, 0, self.max_tokens)
        check_integer("n", self.n, 1, MAX_SAMPLES)
        if self.top_logprobs is not None:
            check_integer("top_logprobs", self.top_logprobs, 0, MAX_TOP_LOGPROBS)
        if self.seed is not None:
            check_integer("seed", self.seed)
        for name in FILTERS:
            check_filter(name, getattr(self, name))
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        for name in ("include_stop_str_in_output", "skip_special_tokens", "ignore_eos", "return_routes"):
            check_flag(name, getattr(self, name))

        # Copies, so that a caller who reuses a list cannot change a running request.
        object.__setattr__(
            self, "stop", _listed("stop", [self.stop] if isinstance(self.stop, str) else self.stop)
        )
        object.__setattr__(self, "stop_token_ids", _listed("stop_token_ids", self.stop_token_ids))
        for text in self.stop or ():
            if not (isinstance(text, str) and text):
                raise InputError.of_option("stop", f"must hold strings that are not empty, not {text!r:.200}")
            check_size("a string in stop", len(text), MAX_STOP_CHARACTERS, "characters", field="stop")
        if self.logit_bias is not None:
            if not isinstance(self.logit_bias, Mapping):
                raise must_be("logit_bias", "a mapping of token ids to numbers", self.logit_bias)
            check_size("logit_bias", len(self.logit_bias), MAX_BIASES)
            for bias in self.logit_bias.values():
                check_number("a value of logit_bias", bias, -math.inf, 1e30, field="logit_bias")
            # What would overflow float32, in the middle of a step, is a ban.
            biases = {token: bias if bias > -1e38 else -math.inf for token, bias in self.logit_bias.items()}
            object.__setattr__(self, "logit_bias", biases)
        if not isinstance(self.adapter, str | None):
            raise must_be("adapter", "None or a name", self.adapter)
        self._check_constraint()
        self.check_token_ids(math.inf)

    def _check_constraint(self) -> None:
        """Its type and size. Whether it can be enforced depends on the tokenizer."""
        given = [name for name in CONSTRAINTS if getattr(self, name) is not None]
        if len(given) > 1:
            raise InputError.of_option(given[1], f"cannot be given together with {given[0]}")
        for name in given:
            object.__setattr__(self, name, _checked_constraint(name, getattr(self, name)))

    @functools.cached_property
    def constraint(self) -> str | None:
        """The name of the one that is given."""
        return next((name for name in CONSTRAINTS if getattr(self, name) is not None), None)

    def check_token_ids(self, vocab_size: float) -> None:
        for name in ("stop_token_ids", "logit_bias", "allowed_token_ids"):
            for token in getattr(self, name) or ():
                check_integer(f"a token id in {name}", token, 0, vocab_size - 1, field=name)

    @property
    def adjusts_logits(self) -> bool:
        """Whether a draw depends on more than the logits, the temperature and the filters."""
        penalised = self.repetition_penalty != 1 or self.presence_penalty or self.frequency_penalty
        return bool(penalised or self.logit_bias or self.min_tokens)

    @property
    def features(self) -> Features:
        random = self.temperature > 0
        if self.adjusts_logits or self.top_logprobs or (random and (self.top_k or 0) > 0):
            return Features.ALL
        return Features.TOP_P if random and (self.top_p or 1) < 1 else Features.PLAIN


SAMPLING_NAMES = [field.name for field in dataclasses.fields(Sampling)]


def _listed(name: str, values: Any, most: int = MAX_STOPS) -> tuple[Any, ...] | None:
    if values is None:
        return None
    if not isinstance(values, Iterable):
        raise must_be(name, "a list", values)
    listed = tuple(itertools.islice(values, most + 1))
    check_size(name, len(listed), most)
    return listed


def _checked_constraint(name: str, value: Any) -> Any:
    """A copy, so that a caller cannot change a running request."""
    if name in ("choices", "allowed_token_ids"):
        most = MAX_CHOICES if name == "choices" else MAX_BIASES
        if isinstance(value, str | bytes | Mapping) or not (value := _listed(name, value, most)):
            raise must_be(name, "a list that is not empty", value)
        if name == "allowed_token_ids":
            return value
    texts = value if name == "choices" else [_schema_text(value) if name == "json_schema" else value]
    for text in texts:
        if not (isinstance(text, str) and text) or _SURROGATE.search(text):
            raise must_be(name, "text that is not empty, with no lone surrogate", text)
    check_size(name, sum(map(len, texts)), MAX_CONSTRAINT_CHARACTERS, "characters")
    return json.loads(texts[0]) if name == "json_schema" else value


def _schema_text(schema: Any) -> str:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise must_be("json_schema", "a dictionary or a pydantic class", schema)
    try:
        return json.dumps(dict(schema), ensure_ascii=False, allow_nan=False)
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError.of_option("json_schema", f"is not JSON: {error}") from None


def sampling_per_prompt(
    count: int, sampling: Sampling | Sequence[Sampling] | None, keywords: Mapping[str, Any]
) -> list[Sampling]:
    """One `Sampling` for each of `count` prompts. Keywords override the fields of `sampling`."""
    check_names("sampling option", keywords, SAMPLING_NAMES)
    if sampling is None:
        return [Sampling(**keywords)] * count
    if isinstance(sampling, Sampling):
        return [dataclasses.replace(sampling, **keywords)] * count
    if not isinstance(sampling, Sequence) or not all(isinstance(each, Sampling) for each in sampling):
        raise InputError.of_option("sampling", "must be a jaxllm.Sampling or a list with one for each prompt")
    if len(sampling) != count:
        raise InputError.of_option("sampling", f"has {len(sampling)} entries for {count} prompts")
    return [dataclasses.replace(each, **keywords) if keywords else each for each in sampling]
