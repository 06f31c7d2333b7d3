"""Single tokens as bytes and as text, for logprobs, and a prompt's ids as text, for `echo`."""

from collections.abc import Mapping, Sequence

from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.vocabulary import Vocabulary


class TokenStrings:
    def __init__(self, vocabulary: Vocabulary | None) -> None:
        self._vocabulary = vocabulary

    def bytes(self, token: int) -> bytes:
        """As after another token, so with the space that SentencePiece drops at the start of a text."""
        if self._vocabulary is None:
            return f"token_id:{token}".encode()
        entry = self._vocabulary.token_bytes(token)
        return entry.inside if entry else b""

    def text(self, token: int) -> str:
        """Part of a character is written in escapes, such as `\\xe2\\x80`."""
        return self.bytes(token).decode(errors="backslashreplace")

    def characters(self, token: int) -> int:
        """How many start in this token."""
        return sum(byte & 0xC0 != 0x80 for byte in self.bytes(token))

    def by_text(self, logprobs: Mapping[int, float]) -> dict[str, float]:
        """Tokens that read alike, as `A` and `<0x41>`, share a key, with the best of their logprobs."""
        best: dict[str, float] = {}
        for token, logprob in logprobs.items():
            text = self.text(token)
            best[text] = max(logprob, best.get(text, logprob))
        return best

    def echo(self, prompt: Sequence[int], continued: bool) -> str:
        """If a `continued` prompt ends inside a character, that is left out: see `open_ending`."""
        if self._vocabulary is None:
            return ""
        detokenizer = Detokenizer(self._vocabulary, skip_special_tokens=False)
        detokenizer.add(prompt, last=not continued)
        return detokenizer.text

    def open_ending(self, prompt: Sequence[int], skip_special_tokens: bool) -> Detokenizer | None:
        """For a prompt that ends inside a character, what tells whether its completion finishes that."""
        if self._vocabulary and Detokenizer(self._vocabulary, prompt, skip_special_tokens=False).open_ending:
            return Detokenizer(self._vocabulary, prompt, skip_special_tokens=skip_special_tokens)
        return None
