"""A tokenizer's special tokens: where a text has them, and its ids if only some of those count."""

import json
import re
import secrets
import threading
import weakref
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from tokenizers import AddedToken, Tokenizer, models

_ROLES = ("system", "developer", "user", "assistant", "tool")
_BYTE_TOKEN = re.compile(r"<0x[0-9A-F]{2}>")
_YI_SYLLABLES = [chr(code) for code in range(0xA000, 0xA48D)]  # Letters that no normaliser changes.

_lock = threading.Lock()
_cache: weakref.WeakKeyDictionary[Any, tuple[Any, "SpecialTokens"]] = weakref.WeakKeyDictionary()


class Occurrence(NamedTuple):
    token: int
    start: int
    end: int


def special_tokens_of(tokenizer: Any, template: str) -> "SpecialTokens":
    """Kept until the tokenizer is given other tokens or another template."""
    added = tokenizer.added_tokens_decoder
    key = template, tokenizer.split_special_tokens, [(n, t.content, t.special) for n, t in added.items()]
    with _lock:
        if tokenizer not in _cache or _cache[tokenizer][0] != key:
            _cache[tokenizer] = key, SpecialTokens(tokenizer, added, template)
        return _cache[tokenizer][1]


def stem(spelling: str) -> str:
    """Without the punctuation around it: `im_end` of `<|im_end|>`."""
    found = re.search(r"\w(.*\w)?", spelling, re.DOTALL)
    return found[0] if found else ""


class SpecialTokens:
    """The added tokens that are marked special, and those that the template uses as markup."""

    def __init__(self, tokenizer: Any, added: Mapping[int, AddedToken], template: str) -> None:
        self.spellings = {n: token.content for n, token in added.items() if _is_special(token, template)}
        self._backend = tokenizer.backend_tokenizer
        # It matches added tokens as the tokenizer does, and spends no time on the text between them.
        self._finder = Tokenizer(models.WordLevel({"": 0}, unk_token=""))
        self._finder.normalizer = self._backend.normalizer
        self._finder.add_tokens(list(added.values()))
        self._finder.encode_special_tokens = tokenizer.split_special_tokens
        self._found_ids = {self._finder.token_to_id(text): n for n, text in self.spellings.items()}
        self._renamed: _RenamedTokenizer | None = None
        self._renaming = threading.Lock()

    def find(self, text: str) -> list[Occurrence]:
        """Only exact spellings, and not what a normaliser would turn into one."""
        (encoding,) = self._finder.encode_batch([text])  # Unlike `encode`, it lets other threads run.
        occurrences = []
        for found, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            if (token := self._found_ids.get(found)) is not None:
                spelling = self.spellings[token]
                if (at := text.find(spelling, start, end)) >= 0:  # The match may include spaces.
                    occurrences.append(Occurrence(token, at, at + len(spelling)))
        return occurrences

    def encode(self, texts: Sequence[str], tokens: Sequence[int]) -> list[int]:
        """The ids of `texts`, which all stay text, with one of `tokens` between each two."""
        with self._renaming:
            if self._renamed is None:  # A large vocabulary takes seconds, and most programs never need it.
                self._renamed = _RenamedTokenizer(self._backend, self.spellings)
        return self._renamed.encode(texts, tokens)


def _is_special(token: AddedToken, template: str) -> bool:
    if token.special:
        return not token.content.isspace()
    # Words and runs of spaces or punctuation are ordinary vocabulary, even if the template has them too.
    is_mixed = stem(token.content) and re.search(r"[^\w\s]", token.content)
    if not (is_mixed or re.fullmatch(r"<.+>", token.content)):
        return False
    return token.content in template or stem(token.content) in _ROLES  # As in '<|' + role + '|>'.


class _RenamedTokenizer:
    """A copy of a tokenizer, in which the special tokens have random names that no text holds.

    So a prompt is still encoded whole, with the prefix spaces, stripping and merges that it would get.
    """

    def __init__(self, backend: Tokenizer, spellings: Mapping[int, str]) -> None:
        self._names = {n: "".join(secrets.choice(_YI_SYLLABLES) for _ in range(7)) for n in spellings}
        layout = json.loads(backend.to_str()) | dict.fromkeys(["post_processor", "padding", "truncation"])
        for token in layout["added_tokens"]:
            if token["id"] in spellings:
                token |= {"content": self._names[token["id"]], "single_word": False}
        _rename_pieces(layout["model"], {text: self._names[n] for n, text in spellings.items()})
        self._tokenizer = Tokenizer.from_str(json.dumps(layout))
        # The library numbers added tokens afresh.
        self._ids = {self._tokenizer.token_to_id(t["content"]): t["id"] for t in layout["added_tokens"]}

    def encode(self, texts: Sequence[str], tokens: Sequence[int]) -> list[int]:
        names = [*(self._names[token] for token in tokens), ""]
        whole = "".join(text + name for text, name in zip(texts, names, strict=True))
        return [self._ids.get(token, token) for token in self._tokenizer.encode_batch([whole])[0].ids]


def _rename_pieces(model: dict[str, Any], names: Mapping[str, str]) -> None:
    """Special tokens may be in the base vocabulary too, where merges would reach them."""
    names = {
        piece: name
        for piece, name in names.items()
        # Text cannot be spelled without these.
        if not _BYTE_TOKEN.fullmatch(piece) and (len(piece) > 1 or model.get("byte_fallback"))
    }
    if model["type"] == "Unigram":
        model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
        return
    model["vocab"] = {names.get(piece, piece): token for piece, token in model["vocab"].items()}
    model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    if "merges" in model:
        model["merges"] = [
            pair for pair in model["merges"] if names.keys().isdisjoint([*pair, "".join(pair)])
        ]
