"""From the constraints among the sampling options to llguidance's matchers."""

import functools
import json
import re
import subprocess
import sys
import weakref
from collections.abc import Mapping
from typing import Any

from jaxllm.engine.constraints import Constraint, Thinking, mask_of
from jaxllm.engine.options import Sampling
from jaxllm.errors import InputError
from jaxllm.tokenizer.replies.grammar import json_rule
from jaxllm.tokenizer.vocabulary import Vocabulary
from pallas_kernels.padding import cdiv

_THINKING = (("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>", "<channel|>"))
_KEPT = 16  # Compiled grammars, since a server's clients send the same few again and again.
_HARMLESS_CHARACTERS, _MOST_SECONDS = 4000, 5
# Its stack is smaller than any that the grammar meets later.
_TRIAL = """
import sys, threading, llguidance
threading.stack_size(2**21)
grammar = sys.stdin.buffer.read().decode()
threading.Thread(target=llguidance.LLMatcher.validate_grammar, args=[grammar]).start()
"""


class Grammars:
    """For one tokenizer, and a model that draws ids below `vocab` and ends with any of `eos`.

    Without a `backend`, there can only be sets of ids.
    """

    def __init__(self, backend: Any, vocab: int, eos: tuple[int, ...]) -> None:
        self._backend, self._vocab, self._eos = backend, vocab, [token for token in eos if token < vocab]
        self._matcher = functools.lru_cache(_KEPT)(self._compile)

    def constraint(self, sampling: Sampling) -> Constraint:
        """It raises if the constraint cannot be enforced."""
        field = sampling.constraint
        assert field
        if sampling.allowed_token_ids:
            allowed = mask_of(sampling.allowed_token_ids, cdiv(self._vocab, 32))
            return Constraint(field, None, allowed, self._thinking)
        if self._backend is None:
            raise InputError.of_option(field, "needs a tokenizer")
        try:
            return Constraint(field, self._matcher(_grammar(sampling)), None, self._thinking)
        except ValueError as error:
            raise InputError.of_option(field, f"cannot be enforced: {str(error).strip():.600}") from None

    @functools.cached_property
    def _thinking(self) -> Thinking | None:
        for names in _THINKING if self._backend else ():
            start, end = map(self._backend.token_to_id, names)
            if start is not None and end is not None and max(start, end) < self._vocab:
                breaks = (self._backend.encode(text, add_special_tokens=False).ids for text in ("\n", "\n\n"))
                return Thinking(start, end, tuple(ids[0] for ids in breaks if len(ids) == 1))
        return None

    @functools.cached_property
    def _tokenizer(self) -> Any:
        """It takes about a second, so it is made when first needed."""
        from llguidance import LLTokenizer

        assert self._backend
        if not self._eos:
            raise ValueError("the model has no EOS token")
        description = json.loads(self._backend.to_str()) | {"padding": None, "truncation": None}
        # A model may lack some added tokens, as Gemma 3's text models do an image's.
        description["added_tokens"] = [
            each for each in description["added_tokens"] if each["id"] < self._vocab
        ]
        return LLTokenizer(json.dumps(description), n_vocab=self._vocab, eos_token=self._eos)

    def _compile(self, grammar: str) -> Any:
        from llguidance import LLMatcher, LLParserLimits

        if len(grammar) > _HARMLESS_CHARACTERS:
            _try_in_another_process(grammar)
        matcher = LLMatcher(
            self._tokenizer, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False)
        )
        matcher.compute_bitmask()  # It shows a grammar that is too slow, or that allows nothing.
        if complaint := matcher.get_error() or "; ".join(matcher.get_grammar_warnings()):
            raise ValueError(complaint)
        return matcher


_BY_VOCABULARY: "weakref.WeakKeyDictionary[Vocabulary, Grammars]" = weakref.WeakKeyDictionary()


def grammars_for(vocabulary: Vocabulary | None, vocab: int, eos: tuple[int, ...]) -> Grammars:
    """The same for all the calls of one `LLM`, which has a vocabulary of its own."""
    if vocabulary is None:
        return Grammars(None, vocab, eos)
    if vocabulary not in _BY_VOCABULARY:
        _BY_VOCABULARY[vocabulary] = Grammars(vocabulary.backend, vocab, eos)
    return _BY_VOCABULARY[vocabulary]


def _try_in_another_process(grammar: str) -> None:
    """A long chain of references overflows llguidance's stack, and nothing can interrupt a slow one."""
    command = [sys.executable, "-P", "-c", _TRIAL]
    try:
        trial = subprocess.run(command, input=grammar.encode(), capture_output=True, timeout=_MOST_SECONDS)
    except subprocess.TimeoutExpired:
        raise ValueError(f"compiling it takes over {_MOST_SECONDS} s") from None
    if trial.returncode:
        raise ValueError("it is too large, or its rules or references are nested too deeply")


def _between_slashes(regex: str) -> str:
    """llguidance's `regex_to_lark` escapes line breaks and tabs, which changes their meaning under `(?x)`."""
    escapes = {"/": r"\/", "\\\n": r"\n"}
    return re.sub(r"(?s)\\.|/", lambda found: escapes.get(found[0], found[0]), regex)


def _grammar(sampling: Sampling) -> str:
    if isinstance(schema := sampling.json_schema, Mapping):
        lark = f"start: {json_rule(schema)}"
    elif sampling.regex is not None:
        lark = f"start: /{_between_slashes(sampling.regex)}/"
    elif sampling.choices:
        literals = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in sampling.choices)
        lark = "start: CHOICE\nCHOICE: " + literals.replace("\x7f", r"\u007f")  # Lark takes no bare DEL.
    else:
        lark = sampling.grammar or ""
    # Otherwise the tokenizer would encode fixed text: normalising it, and finding special tokens in it.
    return json.dumps({"grammars": [{"lark_grammar": lark + '\n%llguidance {"no_forcing": true}'}]})
