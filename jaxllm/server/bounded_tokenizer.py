"""Tokenising takes hundreds of bytes a token, so a body of 4 MB would take over a gigabyte in one call."""

from collections.abc import Iterator
from typing import Any

from jaxllm.engine.limits import ContextLengthError

_AT_ONCE = 2**16  # Characters.


class BoundedTokenizer:
    """Stands in for a tokenizer, and gives the same ids. It sees a chat's text as the template wrote it."""

    def __init__(self, tokenizer: Any, max_len: int) -> None:
        self._tokenizer, self._max_len = tokenizer, max_len

    def __getattr__(self, name: str) -> Any:
        return getattr(self._tokenizer, name)

    def __call__(self, texts: list[str], **options: Any) -> dict[str, list[list[int]]]:
        for index, text in enumerate(texts):
            if len(text) > _AT_ONCE:
                self._refuse_if_far_too_long(index, text)
        batches = (self._tokenizer(batch, **options)["input_ids"] for batch in _batches(texts))
        return {"input_ids": [ids for batch in batches for ids in batch]}

    def _refuse_if_far_too_long(self, index: int, text: str) -> None:
        """A cut can change the tokens beside it, so the count is only trusted with a wide margin."""
        count = 0
        for start in range(0, len(text), _AT_ONCE):
            count += len(self._tokenizer([text[start : start + _AT_ONCE]], verbose=False)["input_ids"][0])
            if count > 2 * self._max_len:
                message = f"prompt {index} has about {count} tokens or more, but max_len is {self._max_len}"
                raise ContextLengthError(message, index)


def _batches(texts: list[str]) -> Iterator[list[str]]:
    first = size = 0
    for end, text in enumerate(texts, 1):
        size += len(text)
        if size >= _AT_ONCE or end == len(texts):
            yield texts[first:end]
            first, size = end, 0
