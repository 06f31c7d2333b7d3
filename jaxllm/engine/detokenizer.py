"""Text from tokens as they arrive, and the stop strings in it."""

from collections.abc import Callable, Sequence

from jaxllm.engine.options import Sampling

Decode = Callable[[list[int], bool], str]
"""Token ids and whether to skip special tokens, to text."""

_UNFINISHED = "\ufffd"  # What the first bytes of a character decode to.
_CHARACTER_TOKENS = 4  # The most that one character takes.
_TAIL = 16  # Tokens that show whether a long run with no finished text has ended.


class Detokenizer:
    """Builds the text that continues a prompt.

    A token's text can depend on its neighbours (a leading space, part of a character), so new tokens are
    decoded together with the previous ones, whose text is then cut off.
    """

    def __init__(self, decode: Decode, prompt: list[int], sampling: Sampling) -> None:
        self.text = ""
        self._decode = decode
        self._sampling = sampling
        self._stops = sampling.stop or ()
        self._overlap = max(map(len, self._stops), default=1) - 1
        self._unread: list[int] = []
        # SentencePiece spoils a whole run of byte tokens if it starts inside a character.
        for length in range(_CHARACTER_TOKENS, 2 * _CHARACTER_TOKENS):
            self._set_context(prompt[-length:])
            if self._context:
                break

    @property
    def settled(self) -> int:
        """How many characters of `text` no later stop string can remove."""
        return max(0, len(self.text) - self._overlap)

    def add(self, tokens: Sequence[int], *, last: bool = False, may_stop: bool = True) -> str | None:
        """Append the tokens' text. If that completes a stop string, cut the text there and return it."""
        self._unread += tokens
        if len(self._unread) > _TAIL and not last and _needs_more(self._text_of(self._unread[-_TAIL:])):
            return None
        new = self._text_of(self._context + self._unread)[self._context_length :]
        if _needs_more(new) and not last:
            return None
        self._set_context(self._unread)
        self._unread = []
        old_length = len(self.text)
        self.text += new
        return self._cut_at_stop(old_length) if may_stop else None

    def _text_of(self, tokens: list[int]) -> str:
        return self._decode(tokens, self._sampling.skip_special_tokens)

    def _set_context(self, tokens: list[int]) -> None:
        text = self._text_of(tokens)
        self._context, self._context_length = ([], 0) if text.endswith(_UNFINISHED) else (tokens, len(text))

    def _cut_at_stop(self, old_length: int) -> str | None:
        starts = ((self.text.find(stop, max(0, old_length - len(stop) + 1)), stop) for stop in self._stops)
        found = [(start + len(stop), start, stop) for start, stop in starts if start >= 0]
        if not found:
            return None
        end, start, stop = min(found)
        self.text = self.text[: end if self._sampling.include_stop_str_in_output else start]
        return stop


def _needs_more(text: str) -> bool:
    return not text or text.endswith(_UNFINISHED)


def whole_text(decode: Decode | None, prompt: list[int], tokens: list[int], sampling: Sampling) -> str:
    """The text of a finished completion; empty with no tokenizer."""
    if decode is None:
        return ""
    detokenizer = Detokenizer(decode, prompt, sampling)
    detokenizer.add(tokens, last=True)
    return detokenizer.text
