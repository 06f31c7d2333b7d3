"""The bytes that each token adds to a text, as the tokenizer's own decoder writes them."""

import functools
import re
from typing import Any, NamedTuple

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_BYTE_FALLBACK = re.compile(r"<0x([0-9A-Fa-f]{2})>")


class TokenBytes(NamedTuple):
    inside: bytes  # After another token.
    first: bytes  # At the start of a text, where SentencePiece drops a space.
    separator: bytes  # Added only once another token follows, as the space that "word</w>" stands for.
    special: bool


class Vocabulary:
    """`token_bytes(id)` is worked out once for each id, and is None for one that the tokenizer lacks."""

    def __init__(self, backend: Any) -> None:
        """`backend` is a `tokenizers.Tokenizer`."""
        self.backend, self._name_of = backend, backend.id_to_token
        self._decode = " ".join if backend.decoder is None else backend.decoder.decode
        self._special = {
            token for token, added in backend.get_added_tokens_decoder().items() if added.special
        }
        self.token_bytes = functools.cache(self._token_bytes)

    def _token_bytes(self, token: int) -> TokenBytes | None:
        if (name := self._name_of(token)) is None:
            return None
        # Decoders treat the two ends of a text differently, so the token is also put between two letters.
        alone, after, between, letters = map(
            self._decode, ([name], ["a", name], ["a", name, "a"], ["a", "a"])
        )
        text = after[1:]
        separator = between[len(after) :].removesuffix(letters[1:])
        inside, first = text.encode(), alone.encode()
        if "\ufffd" in text and (raw := _raw_bytes(name)):
            inside, first = raw, raw[len(text) - len(alone) :]
        return TokenBytes(inside, first, separator.encode(), token in self._special)


def _raw_bytes(name: str) -> bytes | None:
    """Of a token that holds part of a character, which the decoder would replace."""
    if match := _BYTE_FALLBACK.fullmatch(name):
        return bytes.fromhex(match[1])
    return bytes(map(_BYTE_OF.__getitem__, name)) if set(name) <= _BYTE_OF.keys() else None
