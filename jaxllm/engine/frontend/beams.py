"""Beam search, with the rules of transformers' default: `early_stopping=False`."""

import dataclasses
import heapq
from collections.abc import Collection
from typing import NamedTuple

from jaxllm.checks import check_integer, check_number
from jaxllm.engine.core import Engine
from jaxllm.engine.options import MAX_TOKENS
from jaxllm.engine.outputs import Completion
from jaxllm.engine.request import Beam
from jaxllm.progress import sequence_bar
from jaxllm.tokenizer.detokenizer import whole_text
from jaxllm.tokenizer.vocabulary import Vocabulary


class Hypothesis(NamedTuple):
    total: float
    tokens: list[int]
    logprobs: list[float]
    versions: list[int]


@dataclasses.dataclass
class Search:
    """The search from one prompt."""

    index: int
    prompt: list[int]
    width: int
    max_tokens: int
    length_penalty: float
    eos: Collection[int]
    finished: list[Hypothesis] = dataclasses.field(default_factory=list)  # Best first.
    reused: int | None = None

    def __post_init__(self) -> None:
        self.beams = {self._beam([], None): Hypothesis(0.0, [], [], [])}

    def advance(self) -> None:
        """Replaces the beams, whose next tokens are now known, by their best extensions."""
        if self.reused is None:
            self.reused = next(iter(self.beams)).reused
        extensions = [
            (hypothesis.total + logprob, token, logprob, beam)
            for beam, hypothesis in self.beams.items()
            for token, logprob in beam.top_logprobs[0].items()
        ]
        extensions.sort(key=lambda extension: -extension[0])
        beams: dict[Beam, Hypothesis] = {}
        for rank, (total, token, logprob, beam) in enumerate(extensions):
            if len(beams) == self.width:
                break
            _, tokens, logprobs, versions = self.beams[beam]
            longer = Hypothesis(total, [*tokens, token], [*logprobs, logprob], [*versions, beam.version])
            if token not in self.eos and len(longer.tokens) < self.max_tokens:
                beams[self._beam(longer.tokens, beam)] = longer
            elif rank < self.width:
                self.finished.append(longer)
        self.finished = heapq.nlargest(self.width, self.finished, key=self._score)
        full = len(self.finished) == self.width
        hopeless = full and all(
            self._score(each) <= self._score(self.finished[-1]) for each in beams.values()
        )
        self.beams = {} if hopeless else beams

    def completions(self, vocabulary: Vocabulary | None) -> list[Completion]:
        return [
            Completion(
                text=whole_text(vocabulary, self.prompt, [t for t in tokens if t not in self.eos]),
                tokens=tokens,
                logprobs=logprobs,
                sampling_logprobs=[0.0] * len(tokens),
                top_logprobs=None,
                prompt_tokens=list(self.prompt),
                cached_tokens=self.reused or 0,
                finish_reason="stop" if tokens[-1] in self.eos else "length",
                stop_reason=None,
                versions=versions,
            )
            for _, tokens, logprobs, versions in self.finished
        ]

    def _score(self, hypothesis: Hypothesis) -> float:
        return hypothesis.total / len(hypothesis.tokens) ** self.length_penalty

    def _beam(self, tokens: list[int], parent: Beam | None) -> Beam:
        # Enough that `width` extensions go on even if every EOS is among the best.
        top_count = self.width + len(self.eos)
        return Beam(self.index, self.prompt, tokens, top_count, parent)


def beam_search(
    engine: Engine,
    prompts: list[list[int]],
    width: int,
    max_tokens: int,
    length_penalty: float,
    progress: bool,
) -> list[Search]:
    """A finished search from each prompt."""
    engine.check_predicts_tokens()
    check_integer("width", width, 1, engine.vocab)
    check_integer("max_tokens", max_tokens, 1, MAX_TOKENS)
    check_number("length_penalty", length_penalty, -10, 10)
    limits, searches = engine.limits, []
    for index, ids in enumerate(prompts):
        limits.check_prompt(index, len(ids), max_tokens)
        most = min(max_tokens, limits.max_len - len(ids))
        searches.append(Search(index, ids, width, most, length_penalty, engine.eos))
    together = max(1, limits.max_batch // width)
    with engine.same_weights() as version, sequence_bar(len(searches), progress) as advance:
        for first in range(0, len(searches), together):
            _run_searches(engine, group := searches[first : first + together], version)
            advance(len(group))
    return searches


def _run_searches(engine: Engine, searches: list[Search], version: int) -> None:
    """Advances the searches together, a token at a time, until each has its `finished` hypotheses."""
    parents: list[Beam] = []
    try:
        while beams := [beam for search in searches for beam in search.beams]:
            replaced, parents = parents, parents + beams
            for _ in engine.run([beams], len(beams), replaced, version):
                pass
            parents = beams
            for search in searches:
                if search.beams:
                    search.advance()
    finally:
        engine.cancel(parents)
