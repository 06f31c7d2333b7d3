"""Text from tokens as they arrive.

It joins the tokens' bytes and reads them as UTF-8. The `tokenizers` library's `DecodeStream` cannot serve: it
raises when byte-fallback tokens break off inside a character, cannot be flushed at the end, and takes
quadratic time over stray bytes.
"""

import codecs
from collections.abc import Sequence

from jaxllm.tokenizer.stops import Match, StopStrings
from jaxllm.tokenizer.vocabulary import TokenBytes, Vocabulary

_UNFINISHED_BYTES = 3  # The most that a character can have and still lack one.


class Detokenizer:
    """Builds the text that tokens add to a prompt's. Bytes that are no character become U+FFFD.

    A character that the prompt begins and the tokens finish is part of that text.
    """

    def __init__(
        self,
        vocabulary: Vocabulary,
        prompt: Sequence[int] = (),
        *,
        skip_special_tokens: bool = True,
        stop: Sequence[str] | None = None,
        include_stop_str_in_output: bool = False,
    ) -> None:
        self._token_bytes = vocabulary.token_bytes
        self._skips, self._includes_stop = skip_special_tokens, include_stop_str_in_output
        self._stops = StopStrings(stop) if stop else None
        self._characters: list[str] = []  # Appending to a string would copy it for each token.
        self._previous: TokenBytes | None = None
        self._unfinished = b""  # The first bytes of a character.
        ending = b""
        for token in reversed(prompt):
            if (entry := self._token_bytes(token)) and not (entry.special and self._skips):
                self._previous = self._previous or entry
                if len(ending := entry.inside + ending) >= _UNFINISHED_BYTES:
                    break
        self._read(ending)
        # If that character is never finished, its replacement is in the prompt's text already.
        self.open_ending = self._unfinished.decode(errors="replace")
        self.broken_ending = ""  # Takes its place once the tokens have shown that.

    @property
    def text(self) -> str:
        return "".join(self._characters)

    @property
    def settled(self) -> int:
        """How many characters of `text` no later stop string can remove."""
        return max(0, len(self._characters) - (self._stops.overlap if self._stops else 0))

    def between(self, start: int, end: int | None) -> str:
        """Part of `text`. One thread may read what is settled while another adds more."""
        return "".join(self._characters[start:end])

    def add(self, tokens: Sequence[int], *, last: bool = False, may_stop: bool = True) -> str | None:
        """Appends the tokens' text. If that completes a stop string, cuts the text there and returns it."""
        unread: list[bytes] = []
        for entry in filter(None, map(self._token_bytes, tokens)):
            if not (skipped := entry.special and self._skips):
                unread.append(self._previous.separator + entry.inside if self._previous else entry.first)
                self._previous = entry
            if self._stops:  # Otherwise it is quicker to read all the bytes at once.
                if skipped:
                    match = self._stops.skip(entry.first.decode(errors="replace"))
                else:
                    match = self._append(self._read(unread.pop()))
                if match and may_stop:
                    return self._cut(match, at_skipped_token=skipped)
        if unread:
            self._append(self._read(b"".join(unread)))
        match = self._flush() if last else None
        return self._cut(match) if match and may_stop else None

    def _read(self, data: bytes) -> str:
        data = self._unfinished + data
        text, used = codecs.utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def _append(self, text: str) -> Match | None:
        if not text:
            return None
        if self.open_ending:
            self.broken_ending = self.open_ending if text.startswith(self.open_ending) else ""
            text, self.open_ending = text[len(self.broken_ending) :], ""
        self._characters += text
        return self._stops.add(text) if self._stops else None

    def _flush(self) -> Match | None:
        unfinished, self._unfinished = self._unfinished, b""
        return self._append(unfinished.decode(errors="replace"))

    def _cut(self, match: Match, at_skipped_token: bool = False) -> str:
        end = match.end if self._includes_stop else match.start
        if at_skipped_token and end == len(self._characters):
            self._flush()  # Bytes that came before the token.
        else:
            del self._characters[end:]
        return match.stop


def whole_text(
    vocabulary: Vocabulary | None,
    prompt: Sequence[int],
    tokens: Sequence[int],
    skip_special_tokens: bool = True,
) -> str:
    """The text of a finished completion; empty with no tokenizer."""
    if vocabulary is None:
        return ""
    detokenizer = Detokenizer(vocabulary, prompt, skip_special_tokens=skip_special_tokens)
    detokenizer.add(tokens, last=True)
    return detokenizer.text
