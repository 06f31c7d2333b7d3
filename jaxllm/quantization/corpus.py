"""From calibration text of any size to rows of tokens, with memory only for what is used."""

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any

import numpy as np
from jaxtyping import Int32

from jaxllm.errors import InputError
from jaxllm.model.config import Config
from jaxllm.tokenizer import Prompt, encode_prompts, load_tokenizer, own_tokenizer

ROW_TOKENS = 512
MOST_ROWS = 128
FEWEST_TOKENS = 512  # With fewer, the searches fit the text and not the model.
# In characters, or ids. Half of the most blocks fill every row at six characters a token.
BLOCK_LENGTH = 4096
MOST_BLOCKS = 192


def calibration_rows(
    calibration: str | Iterable[Prompt], tokenizer: Any, config: Config
) -> Int32[np.ndarray, "rows length"]:
    """The text, joined and cut into equal rows, of which an even sample is kept."""
    if isinstance(calibration, os.PathLike):
        raise InputError.of_option("calibration", "is the text itself, not a file: pass its read_text()")
    prompts = excerpts(enumerate([calibration] if isinstance(calibration, str) else calibration))
    if any(isinstance(prompt, str) for prompt in prompts):
        tokenizer = own_tokenizer(config) if tokenizer is None else load_tokenizer(tokenizer)
    encoded = encode_prompts(tokenizer, prompts, config.vocab_size)
    tokens = np.fromiter(itertools.chain.from_iterable(encoded), np.int32)
    if len(tokens) < FEWEST_TOKENS:
        raise InputError.of_option(
            "calibration",
            f"has {len(tokens)} tokens, but needs at least {FEWEST_TOKENS}: "
            "give the text itself, not a file's name",
        )
    length = min(ROW_TOKENS, config.max_len)
    rows = tokens[: len(tokens) // length * length].reshape(-1, length)
    return rows[np.linspace(0, len(rows) - 1, min(len(rows), MOST_ROWS)).astype(int)]


def excerpts(pieces: Iterable[tuple[int, Any]]) -> list[Prompt]:
    """Evenly spread parts of numbered prompts, in one pass; all of them, if they are short enough.

    Neighbouring pieces with the same number are one prompt.
    """
    kept: list[tuple[int, int, Any]] = []
    stride = 1
    for block, number, piece in _in_blocks(pieces):
        if block >= stride * MOST_BLOCKS:
            stride *= 2
            kept = [each for each in kept if each[0] % stride == 0]
        if block % stride == 0:
            kept.append((block, number, piece))
    runs = itertools.groupby(kept, lambda each: (each[1], each[0] if stride > 1 else None))
    return [_joined([piece for _, _, piece in run]) for _, run in runs]


def _in_blocks(pieces: Iterable[tuple[int, Any]]) -> Iterator[tuple[int, int, Any]]:
    """The pieces, cut where a block ends, each after the number of its block."""
    position = 0
    for number, piece in pieces:
        if not isinstance(piece, Sized) or isinstance(piece, Mapping) or getattr(piece, "ndim", 1) != 1:
            raise ValueError(
                f"calibration's prompt {number} must be a string or a list of token ids; "
                "one prompt of ids is written [[1, 2, 3]]"
            )
        start = 0
        while start < len(piece):
            stop = min(start + BLOCK_LENGTH - position % BLOCK_LENGTH, len(piece))
            yield position // BLOCK_LENGTH, number, piece[start:stop]  # type: ignore[index]
            position, start = position + stop - start, stop


def _joined(pieces: list[Any]) -> Prompt:
    return "".join(pieces) if isinstance(pieces[0], str) else np.concatenate(pieces)
