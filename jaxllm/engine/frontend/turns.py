"""A chat's replies: enforces their tool calls, and reads those and their reasoning."""

import dataclasses
import functools
import hashlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from typing import Any, cast

from jaxllm.engine.options import Sampling
from jaxllm.engine.outputs import Completion, Piece, SortedPiece
from jaxllm.errors import InputError
from jaxllm.tokenizer.detokenizer import whole_text
from jaxllm.tokenizer.replies.formats import format_of
from jaxllm.tokenizer.replies.grammar import turn_grammar
from jaxllm.tokenizer.replies.markup import MarkedText
from jaxllm.tokenizer.replies.reader import Reader, Regions, Start
from jaxllm.tokenizer.replies.tools import Tools
from jaxllm.tokenizer.vocabulary import Vocabulary

_HEADER_TOKENS = 64  # More than a template writes to start the assistant's turn.


class Turns:
    """What is expected of the replies in one call. `template_options` are those that made its prompts."""

    def __init__(
        self, tokenizer: Any, vocabulary: Vocabulary, tools: Tools, template_options: Mapping[str, Any]
    ) -> None:
        self._tokenizer, self._vocabulary, self._tools = tokenizer, vocabulary, tools
        template = tokenizer.get_chat_template(template_options.get("chat_template"), tools.shown)
        self._format = form = format_of(tokenizer, template, bool(template_options.get("thinking")))
        self._continues = template_options.get("continue_final_message", False)
        self.reads_calls = bool(form.calls and tools.allowed)
        has_markup = self.reads_calls or form.reasoning or not form.only_thinks_first
        self._regions = Regions(tokenizer, form, tools.allowed) if has_markup else None

    def constrained(self, sampling: Sampling) -> Sampling:
        """With a grammar where the tools take one, or where a `json_schema` is for only part of the turn."""
        tools, syntax = self._tools, self._format.syntax
        schema = cast(Mapping[str, Any] | None, sampling.json_schema)
        if not (tools.enforced or (schema is not None and syntax and (tools.allowed or syntax.answer))):
            return sampling
        if syntax is None:
            complaint = "cannot be enforced: it is not known how this model writes calls"
            raise InputError.of_option("tool_choice" if tools.required else "tools", complaint)
        if sampling.constraint and schema is None:
            raise InputError.of_option(sampling.constraint, "cannot be given with tools that are enforced")
        grammar = turn_grammar(syntax, tools, self._tokenizer.get_added_vocab(), schema)
        with constraint_named(self.source(sampling)):
            return dataclasses.replace(sampling, json_schema=None, grammar=grammar)

    def enforced(
        self, per_prompt: Sequence[Sampling], sampling: Any, options: dict[str, Any]
    ) -> tuple[Any, dict[str, Any], str | None]:
        """A call's `sampling` and `options`, which gave `per_prompt`, constrained; and the `source`."""
        # One that several prompts share is made once.
        made = {key: self.constrained(each) for key, each in {id(each): each for each in per_prompt}.items()}
        source = next((self.source(each) for each in per_prompt if made[id(each)] is not each), None)
        if not source:
            return sampling, options, source
        listed = [made[id(each)] for each in per_prompt]
        seed = {name: options[name] for name in options.keys() & {"seed"}}  # It changes the draws.
        return listed if isinstance(sampling, Sequence) else listed[0], seed, source

    def source(self, sampling: Sampling, schema_name: str = "json_schema") -> str:
        """The options that the grammar of `constrained` is made from."""
        has_schema = sampling.json_schema is not None and not self._tools.required
        return " or ".join(["tools"] * bool(self._tools.allowed) + [schema_name] * has_schema)

    def of(self, prompt: Sequence[int], sampling: Sampling) -> "Turn | None":
        """None if the replies to this prompt are all answer. `sampling` is as it was before `constrained`."""
        regions = self._regions if sampling.json_schema is None else self._regions_beside_schema
        if regions is None:
            return None
        ending = prompt if self._continues else prompt[-_HEADER_TOKENS:]
        prefix = whole_text(self._vocabulary, (), ending, skip_special_tokens=False)
        if (start := regions.start(prefix)) is None:
            return None
        return Turn(regions, self._vocabulary, prompt, start, sampling.skip_special_tokens)

    @functools.cached_property
    def _regions_beside_schema(self) -> Regions | None:
        """Where calls look like answers, the grammar puts a tag before calls. Other JSON is an answer."""
        form, tools = self._format, self._tools
        tag = form.syntax.tag if form.syntax and self.reads_calls and not tools.required else ""
        if tag not in self._tokenizer.get_added_vocab():
            return self._regions
        return Regions(self._tokenizer, form.opened_by(tag), tools.allowed)


@contextmanager
def constraint_named(name: str | None) -> Iterator[None]:
    """Refusals of a constraint name the option that the caller gave, and not the one made from it."""
    try:
        yield
    except InputError as error:
        if not name or error.field not in ("grammar", "json_schema"):
            raise
        raise InputError.of_option(name, error.unnumbered.removeprefix(f"{error.field} ")) from None


class Turn:
    """The replies to one prompt."""

    def __init__(
        self, regions: Regions, vocabulary: Vocabulary, prompt: Sequence[int], start: Start, skips: bool
    ) -> None:
        self._regions, self._vocabulary, self._skips = regions, vocabulary, skips
        self._prompt, self._beginning = prompt, start
        # Calls' ids differ from turn to turn, and yet the same call gives the same result.
        self._seed = hashlib.sha256(str(prompt).encode()).hexdigest() if regions.calls else ""
        self._samples: dict[int, tuple[MarkedText, Reader]] = {}
        self._passed: dict[int, list[str]] = {}  # The answers that have gone on without being read.

    def completion(self, completion: Completion, sample: int) -> Completion:
        marked, reader = self._start(sample)
        said = reader.add(marked.add(completion.tokens, completion.text, last=True), last=True)
        return dataclasses.replace(completion, said=said)

    def pieces(self, pieces: Generator[Piece, None, None]) -> Generator[Piece, None, None]:
        with closing(pieces):
            yield from map(self.piece, pieces)

    def piece(self, piece: Piece) -> Piece:
        sample, completion = piece.sample, piece.completion
        if (passed := self._passed.get(sample)) is not None:
            passed.append(piece.text)
            if completion is None:
                return piece
            said = self._samples.pop(sample)[1].whole
            said = said._replace(content=said.content + "".join(self._passed.pop(sample)))
            return dataclasses.replace(piece, completion=dataclasses.replace(completion, said=said))
        if sample not in self._samples:
            self._samples[sample] = self._start(sample)
        (marked, reader), last = self._samples[sample], completion is not None
        said = reader.add(marked.add(piece.tokens, piece.text, last), last)
        if completion:
            completion = dataclasses.replace(completion, said=reader.whole)
            del self._samples[sample]
        elif reader.rest_is_answer and marked.is_level:
            self._passed[sample] = []
        return SortedPiece(
            piece.text, piece.tokens, piece.logprobs, piece.top_logprobs, sample, completion, said
        )

    def _start(self, sample: int) -> tuple[MarkedText, Reader]:
        marked = MarkedText(self._vocabulary, self._regions.markers, self._prompt, self._skips)
        return marked, Reader(self._regions, self._beginning, f"{self._seed} {sample}")
