"""A JSON schema to time, and a tokenizer for random weights: a mask's cost depends on the vocabulary."""

import random
import string
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from jaxllm.model.config import Config

_RECORD = {
    "name": {"type": "string"},
    "age": {"type": "integer"},
    "role": {"enum": ["student", "teacher", "parent"]},
    "active": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}, "maxItems": 3},
}
_SPACE = "Ġ"  # As a byte-level vocabulary spells it.
# What follows a word, and how often. Random draws then end a string after about 25 tokens.
_ENDINGS = {"": 0.93, ".": 0.02, "\\n": 0.01, '"': 0.02, '",': 0.02}


def endless_schema(tokens: int) -> dict[str, Any]:
    """A list of records that is too long to end within this many tokens."""
    record = {"type": "object", "properties": _RECORD, "required": [*_RECORD], "additionalProperties": False}
    return {"type": "array", "items": record, "minItems": tokens // len(_RECORD) + 1}


def synthetic_tokenizer(config: Config) -> Any:
    """Every byte, and then random words, up to the model's number of ids."""
    from transformers import PreTrainedTokenizerFast

    rng, names = random.Random(0), dict.fromkeys(sorted(pre_tokenizers.ByteLevel.alphabet()))
    ends = sorted(config.eos_token_ids or [config.vocab_size - 1])
    if config.vocab_size < len(names) + len(ends):
        raise ValueError(f"a schema needs an id for each byte and EOS, but there are {config.vocab_size}")
    while len(names) < config.vocab_size - len(ends):
        word = "".join(rng.choices(string.ascii_lowercase, k=rng.randint(2, 10)))
        (ending,) = rng.choices([*_ENDINGS], [*_ENDINGS.values()])
        names[rng.choice(["", _SPACE]) + word + ending] = None
    ordered, special = list(names), [f"<|end {token}|>" for token in ends]
    for token, name in zip(ends, special, strict=True):
        ordered.insert(token, name)
    backend = Tokenizer(models.BPE({name: token for token, name in enumerate(ordered)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(special)
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=special[0])
