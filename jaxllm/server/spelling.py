"""Single tokens as bytes and as text, for logprobs."""

import functools
import re
from typing import Any

# Byte-level vocabularies write a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + place): byte for place, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}


class Spelling:
    def __init__(self, tokenizer: Any | None) -> None:
        self._backend = None if tokenizer is None else tokenizer.backend_tokenizer
        # SentencePiece drops the space that starts a text, so a token is decoded after a letter.
        self._letter = [] if tokenizer is None else tokenizer.encode("a", add_special_tokens=False)
        self.bytes = functools.cache(self._bytes)

    def text(self, token: int) -> str:
        """Part of a character is written in escapes, such as `\\xe2\\x80`."""
        return self.bytes(token).decode(errors="backslashreplace")

    def characters(self, token: int) -> int:
        """How many start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes(token))

    def _bytes(self, token: int) -> bytes:
        if self._backend is None:
            return f"token_id:{token}".encode()
        before, after = (self._backend.decode(self._letter + more, False) for more in ([], [token]))
        if "\ufffd" in (text := after[len(before) :]):
            name = self._backend.id_to_token(token)
            if match := re.fullmatch(r"<0x([0-9A-F]{2})>", name):
                return bytes.fromhex(match[1])
            if set(name) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in name)
        return text.encode()
