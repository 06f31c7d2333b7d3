"""A completion's text with its markup put back, since the text may skip special tokens."""

import re
from collections import deque
from collections.abc import Mapping, Sequence

from jaxllm.tokenizer.detokenizer import Detokenizer
from jaxllm.tokenizer.vocabulary import Vocabulary

# Goes into a marker's spelling that ordinary tokens make, as when the model quotes a user, so that it opens
# and closes nothing. It is a lone surrogate, which no decoded text holds.
BREAK = "\udc00"


class MarkedText:
    """Follows the engine's text character for character, and so ends where a stop string cut that."""

    def __init__(
        self, vocabulary: Vocabulary, markers: Mapping[int, str], prompt: Sequence[int], skips: bool
    ) -> None:
        self._markers, self._detokenizer = markers, Detokenizer(vocabulary, prompt, skip_special_tokens=skips)
        self._spelling = re.compile("|".join(map(re.escape, markers.values())) or "(?!)")
        self._longest = max(map(len, markers.values()), default=1)
        self._waiting: deque[tuple[int, int, str]] = deque()  # Markers, with their spans in the text.
        self._read = self._given = 0
        self._tail = ""  # The end of the ordinary text since the last marker.

    @property
    def is_level(self) -> bool:
        """Whether all the text that it was given has been passed on."""
        return self._read == self._given

    def add(self, tokens: Sequence[int], text: str, last: bool) -> str:
        """`tokens` and `text` are what the completion has gained. The text may lag behind."""
        detokenizer, first = self._detokenizer, 0
        for place, token in enumerate(tokens):
            if token in self._markers:
                detokenizer.add(tokens[first:place])
                start, first = detokenizer.settled, place + 1
                detokenizer.add([token])
                spelling, end = self._markers[token], detokenizer.settled
                self._waiting.append((max(start, end - len(spelling)), end, spelling))
        detokenizer.add(tokens[first:], last=last)
        self._given += len(text)

        marked = ""
        while self._waiting and self._waiting[0][1] <= self._given:
            start, end, spelling = self._waiting.popleft()
            marked += self._ordinary(start) + spelling
            self._read, self._tail = end, ""
        half_given = self._waiting and not last and self._waiting[0][0] < self._given
        return marked + self._ordinary(self._waiting[0][0] if half_given else self._given)

    def _ordinary(self, end: int) -> str:
        old, text = len(self._tail), self._tail + self._detokenizer.between(self._read, end)
        text = self._spelling.sub(lambda found: found[0][:-1] + BREAK + found[0][-1], text)
        self._read, self._tail = end, text[-self._longest :]
        return text[old:]
