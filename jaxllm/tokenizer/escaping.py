"""Keeps the spelling of a special token in a user's text from becoming that token.

A template may trim, cut, join or quote what it is given, so the spellings cannot be looked for in the
messages. Instead the chat is rendered again, with stand-ins for the characters that a spelling needs. The
special tokens that are left are the template's own and the assistant's.
"""

import dataclasses
import functools
import re
from collections.abc import Mapping
from typing import Any

from jaxllm.tokenizer.messages import ASSISTANT_ROLES, Message, conversation_error
from jaxllm.tokenizer.special_tokens import special_tokens_of, stem
from jaxllm.tokenizer.template import Chat

# Stand-ins are lone surrogates, which valid text never holds. `tojson` and `repr` may write them as escapes.
_SURROGATES = range(0xD800, 0xE000)
_SURROGATE = re.compile(r"[\ud800-\udfff]")
_ESCAPED_SURROGATE = re.compile(r"\\u(d[89a-f][0-9a-f]{2})")
_PUNCTUATION = re.compile(r"[^\w\s]")


class Escaper:
    """For one tokenizer and template."""

    def __init__(self, tokenizer: Any, template: str) -> None:
        self._special = special_tokens_of(tokenizer, template)
        self._trusted_options = {"chat_template", *tokenizer.SPECIAL_TOKENS_ATTRIBUTES}
        self._parts = _Parts.of(tuple(self._special.spellings.values()), template)

    def corrected(self, chat: Chat, text: str, ids: list[int]) -> list[int]:
        """The `ids` of the chat's `text`, or others if any of their special tokens came from a user."""
        mask = _Mask(self._parts, chat.index, text)
        masked = dataclasses.replace(
            chat,
            messages=[mask.message(message) for message in chat.messages],
            options={
                name: value if name in self._trusted_options else mask.value(value)
                for name, value in chat.options.items()
            },
        )
        if mask.used:
            text = masked.render()
        genuine = self._special.find(_SURROGATE.sub("\ufffd", text))
        tokens = [each.token for each in genuine]
        if tokens == [token for token in ids if token in self._special.spellings]:
            return ids
        starts, ends = [0, *(each.end for each in genuine)], [*(each.start for each in genuine), len(text)]
        between = [mask.undo(text[start:end]) for start, end in zip(starts, ends, strict=True)]
        return self._special.encode(between, tokens)


@dataclasses.dataclass(frozen=True)
class _Parts:
    """What a user's text could contribute to a spelling."""

    delimiters: frozenset[str]  # The punctuation that spellings start or end with.
    undelimited: tuple[str, ...]  # The spellings that have none.
    stems: frozenset[str]  # A template may write the delimiters itself, as in '<' + name + '>'.
    longest: int
    keywords: frozenset[str]  # Fields and values that the template may look for, so they must stay.

    @staticmethod
    @functools.lru_cache(8)
    def of(spellings: tuple[str, ...], template: str) -> "_Parts":
        ends = {text: set(_PUNCTUATION.findall(text.strip()[0] + text.strip()[-1])) for text in spellings}
        for text in spellings:
            template = template.replace(text, " ")
        return _Parts(
            delimiters=frozenset().union(*ends.values()),
            undelimited=tuple(text.strip() for text in spellings if not ends[text]),
            stems=frozenset(map(stem, spellings)) - {""},
            longest=max(map(len, spellings), default=0),
            keywords=frozenset(re.findall(r"\w+", template)),
        )


class _Mask:
    """The stand-ins of one chat."""

    def __init__(self, parts: _Parts, conversation: int, text: str) -> None:
        self._parts, self._conversation = parts, conversation
        taken = {int(digits, 16) for digits in _ESCAPED_SURROGATE.findall(text)}
        self._free = (code for code in _SURROGATES if code not in taken)
        self._stand_ins: dict[str, str] = {}
        self._originals: dict[int, str] = {}

    @property
    def used(self) -> bool:
        return bool(self._stand_ins)

    def message(self, message: Message) -> Message:
        if message["role"] in ASSISTANT_ROLES:
            return message
        # A role may well be the stem of a token, as in '<|' + role + '|>'.
        return {
            field: self._without_delimiters(value) if field == "role" else self.value(value)
            for field, value in message.items()
        }

    def value(self, value: Any) -> Any:
        if isinstance(value, str):
            return self._text(value)
        if isinstance(value, Mapping):
            return {self.value(key): self.value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(self.value, value))
        if dataclasses.is_dataclass(value):  # Templates can read the fields of these two.
            return self.value({field.name: getattr(value, field.name) for field in dataclasses.fields(value)})
        if hasattr(value, "model_dump"):
            return self.value(dict(vars(value)))
        return value

    def undo(self, text: str) -> str:
        text = _ESCAPED_SURROGATE.sub(lambda found: self._originals.get(int(found[1], 16), found[0]), text)
        return text.translate(self._originals)

    def _text(self, text: str) -> str:
        parts = self._parts
        words = [word for word in parts.undelimited if word in text]
        if len(text.strip()) <= parts.longest and text not in parts.keywords and stem(text) in parts.stems:
            words.append(stem(text))
        for word in words:
            text = text.replace(word, self._stand_in(word[0]) + word[1:])
        return self._without_delimiters(text)

    def _without_delimiters(self, text: str) -> str:
        for delimiter in self._parts.delimiters:
            if delimiter in text:
                text = text.replace(delimiter, self._stand_in(delimiter))
        return text

    def _stand_in(self, character: str) -> str:
        if character not in self._stand_ins:
            if (code := next(self._free, None)) is None:
                raise conversation_error(
                    self._conversation, "holds the escape of almost every surrogate, \\ud800 to \\udfff"
                )
            self._stand_ins[character], self._originals[code] = chr(code), character
        return self._stand_ins[character]
