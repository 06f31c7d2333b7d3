"""Prompts, as text or as ids, to checked ids."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxllm.errors import InputError
from jaxllm.tokenizer.batches import tokenize

Prompt = str | Sequence[int] | np.ndarray
Conversation = Sequence[Mapping[str, Any]]


def encode_prompts(
    tokenizer: Any | None, prompts: str | Sequence[Prompt], vocab_size: int, max_len: int | None = None
) -> list[list[int]]:
    """The checked ids of each prompt. Text gets the tokenizer's special tokens, such as BOS."""
    if not isinstance(prompts, str) and not (
        hasattr(prompts, "__iter__") and not isinstance(prompts, Mapping)
    ):
        raise InputError.of_option(
            "prompts", f"must be a string or a list of prompts, not {type(prompts).__name__}"
        )
    listed: list[Any] = [prompts] if isinstance(prompts, str) else list(prompts)
    texts = {index: prompt for index, prompt in enumerate(listed) if isinstance(prompt, str)}
    for index, text in texts.items():
        if tokenizer is None:
            raise InputError.of_prompt(
                index, "is text, but there is no tokenizer: pass tokenizer= or token ids"
            )
        check_text(index, text)
    for index, ids in zip(texts, tokenize(tokenizer, texts, max_len), strict=True):
        listed[index] = ids
    return [_checked_ids(index, prompt, vocab_size) for index, prompt in enumerate(listed)]


def encode_pairs(
    tokenizer: Any | None, pairs: Sequence[tuple[Prompt, Prompt]], vocab_size: int, max_len: int
) -> list[tuple[list[int], list[int]]]:
    """The ids of each context and its continuation.

    Two texts are encoded as one, and cut where that departs from the context's own ids.
    """
    seconds: list[Prompt] = []
    for index, (context, continuation) in enumerate(pairs):
        if isinstance(context, str) and isinstance(continuation, str):
            if not continuation:
                raise InputError.of_prompt(index, "has an empty continuation", noun="pair")
            continuation = context + continuation
        elif isinstance(context, str) or isinstance(continuation, str):
            raise InputError.of_prompt(index, "must be two texts or two lists of token ids", noun="pair")
        seconds.append(continuation)
    contexts = encode_prompts(tokenizer, [context for context, _ in pairs], vocab_size, max_len)
    encoded = list(zip(contexts, encode_prompts(tokenizer, seconds, vocab_size, max_len), strict=True))
    for index, (own, whole) in enumerate(encoded):
        if isinstance(seconds[index], str):
            differing = (place for place, (a, b) in enumerate(zip(own, whole, strict=False)) if a != b)
            cut = min(next(differing, len(own)), len(whole) - 1)
            if cut == 0:
                complaint = "has a context that is only part of the first token, so nothing precedes that"
                raise InputError.of_prompt(index, complaint, noun="pair")
            encoded[index] = whole[:cut], whole[cut:]
    return encoded


def is_conversation(value: Any) -> bool:
    return isinstance(value, Sequence) and len(value) > 0 and isinstance(value[0], Mapping)


def check_text(index: int, text: str) -> None:
    if not text:
        raise InputError.of_prompt(index, "is empty")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError.of_prompt(index, f"is not valid Unicode: {error}") from error


def _checked_ids(index: int, prompt: Any, vocab_size: int) -> list[int]:
    try:
        ids = np.asarray(prompt)
    except ValueError:
        ids = np.asarray(None)  # Nested lists of different lengths.
    if ids.size == 0:
        raise InputError.of_prompt(index, "is empty")
    if ids.ndim != 1 or ids.dtype.kind not in "iu":
        hint = "; one prompt of ids is written [[1, 2, 3]]" if ids.dtype.kind in "iu" else ""
        if isinstance(prompt, Mapping) or is_conversation(prompt):
            hint = "; messages go to chat()"
        raise InputError.of_prompt(index, f"must be a string or a list of token ids{hint}")
    if ids.min() < 0 or ids.max() >= vocab_size:
        wrong = ids[(ids < 0) | (ids >= vocab_size)][0]
        raise InputError.of_prompt(index, f"has the token id {wrong}; ids go from 0 to {vocab_size - 1}")
    return ids.tolist()
