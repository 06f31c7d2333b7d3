"""Tokenising takes hundreds of bytes a token, so 4 MB of text would take over a gigabyte in one call."""

from collections.abc import Iterator, Mapping
from typing import Any

from jaxllm.errors import ContextLengthError

_AT_ONCE = 2**16  # Characters.


def tokenize(
    tokenizer: Any, texts: Mapping[int, str], max_len: int | None, add_special_tokens: bool = True
) -> list[list[int]]:
    """The ids of each text, given by its prompt's index. One far past `max_len` is not read to its end."""

    def ids_of(batch: list[str]) -> list[list[int]]:
        return tokenizer(batch, add_special_tokens=add_special_tokens, verbose=False)["input_ids"]

    for index, text in texts.items():
        if max_len is None or len(text) <= _AT_ONCE:
            continue
        count = 0
        for start in range(0, len(text), _AT_ONCE):
            count += len(ids_of([text[start : start + _AT_ONCE]])[0])
            if count > 2 * max_len:  # A wide margin, since a cut can change the tokens beside it.
                complaint = f"has about {count} tokens or more, but max_len is {max_len}"
                raise ContextLengthError.of_prompt(index, complaint)
    return [ids for batch in _batches(list(texts.values())) for ids in ids_of(batch)]


def _batches(texts: list[str]) -> Iterator[list[str]]:
    first = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _AT_ONCE or end == len(texts):
            yield texts[first:end]
            first, size = end, 0
