"""From prompts and options to the engine's requests, and from those back to results."""

import hashlib
import itertools
from collections.abc import Collection, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, cast

from jaxllm.engine.adapters import LoadedAdapter
from jaxllm.engine.constraints import Constraint
from jaxllm.engine.core import Engine
from jaxllm.engine.frontend.grammars import grammars_for
from jaxllm.engine.limits import Limits
from jaxllm.engine.options import Sampling, sampling_per_prompt
from jaxllm.engine.outputs import Completion, Piece
from jaxllm.engine.request import GenerationRequest, Update
from jaxllm.engine.routes import RouteLog
from jaxllm.errors import InputError
from jaxllm.tokenizer.detokenizer import Detokenizer, whole_text
from jaxllm.tokenizer.vocabulary import Vocabulary

Resolved = tuple[LoadedAdapter | None, Constraint | None, RouteLog | None]


class Generations:
    """The samples of one call, checked and ready to run. Those of a prompt have adjacent places."""

    def __init__(
        self,
        engine: Engine,
        vocabulary: Vocabulary | None,
        prompts: list[list[int]],
        sampling: Sampling | Sequence[Sampling] | None,
        keywords: Mapping[str, Any],
        streamed: bool = False,
    ) -> None:
        engine.check_predicts_tokens()
        self._engine, self._vocabulary = engine, vocabulary
        per_prompt = sampling_per_prompt(len(prompts), sampling, keywords)
        self._check(prompts, per_prompt)
        resolved = self._resolved(per_prompt)
        own_seeds = isinstance(sampling, Sequence) and "seed" not in keywords
        seeds = [
            engine.random_seed() if options.seed is None else int(options.seed) for options in per_prompt
        ]
        folded = [f"{seed} {0 if own_seeds else index}" for index, seed in enumerate(seeds)]
        self.count = sum(options.n for options in per_prompt)
        work = zip(prompts, per_prompt, resolved, folded, strict=True)
        self.batches = _batches(work, engine.limits, engine.eos, vocabulary, streamed)
        self._sent: dict[int, tuple[int, int]] = {}  # The tokens and characters in each place's pieces.

    def _check(self, prompts: list[list[int]], per_prompt: Sequence[Sampling]) -> None:
        limits = self._engine.limits
        for index, (prompt, options) in enumerate(zip(prompts, per_prompt, strict=True)):
            limits.check_prompt(index, len(prompt), options.max_tokens)
            try:
                if index == 0 or options is not per_prompt[index - 1]:  # A bias can be long.
                    options.check_token_ids(self._engine.vocab)
            except InputError as error:
                raise InputError.in_prompt(index, str(error), error.field) from None
            if options.stop and self._vocabulary is None:
                raise InputError.of_prompt(index, "has stop strings, but there is no tokenizer", field="stop")

    def _resolved(self, per_prompt: Sequence[Sampling]) -> list[Resolved]:
        """Once for each distinct `Sampling`, and in the caller's thread, so no step waits for a grammar."""
        engine = self._engine
        found: dict[int, Resolved] = {}
        for index, options in enumerate(per_prompt):
            if id(options) not in found:
                try:
                    adapter, constraint = engine.adapters.find(options.adapter), None
                    if options.constraint:
                        grammars = grammars_for(self._vocabulary, engine.vocab, engine.eos)
                        constraint = grammars.constraint(options)
                    routes = RouteLog(engine.routes_shape()) if options.return_routes else None
                except InputError as error:
                    raise InputError.in_prompt(index, str(error), error.field) from None
                found[id(options)] = adapter, constraint, routes
        return [found[id(options)] for options in per_prompt]

    def completions(self) -> Generator[list[tuple[int, Completion]], None, None]:
        """After each step, the samples that it finished and their places."""
        with closing(self._engine.run(self.batches, self.count)) as steps:
            for updates in steps:
                finished = [cast(GenerationRequest, update.request) for update in updates]
                yield [(request.place, self._completion(request)) for request in finished]

    def pieces(self) -> Generator[Piece, None, None]:
        """A piece for each token of a single prompt's samples."""
        with closing(self._engine.run(self.batches, self.count)) as steps:
            for updates in steps:
                yield from map(self.piece, updates)

    def piece(self, update: Update) -> Piece:
        """What a sample has gained between its last piece and this update."""
        request = cast(GenerationRequest, update.request)
        first, characters = self._sent.get(request.place, (0, 0))
        prompt = len(request.prompt)
        completion = self._completion(request) if update.characters is None else None
        if completion:
            text = completion.text[characters:]
        else:
            text = request.detokenizer.between(characters, update.characters) if request.detokenizer else ""
        end = update.tokens - prompt
        self._sent[request.place] = end, characters + len(text)
        return Piece(
            text=text,
            tokens=request.tokens[prompt + first : update.tokens],
            logprobs=request.logprobs[first:end],
            top_logprobs=request.top_logprobs[first:end] if request.top_count else None,
            sample=request.place,
            completion=completion,
        )

    def _completion(self, request: GenerationRequest) -> Completion:
        tokens = request.tokens[len(request.prompt) :]
        if request.detokenizer:
            text = request.detokenizer.text
        else:
            skips = request.sampling.skip_special_tokens
            text = whole_text(self._vocabulary, request.prompt, request.shown(tokens), skips)
        return Completion(
            text=text,
            tokens=tokens,
            logprobs=request.logprobs,
            sampling_logprobs=request.sampling_logprobs,
            top_logprobs=request.top_logprobs if request.top_count else None,
            prompt_tokens=list(request.prompt),  # The prompt's other samples may still be reading it.
            cached_tokens=request.reused or 0,
            finish_reason=request.finish_reason,
            stop_reason=request.stop_reason,
            routes=request.routes.gather(len(request.tokens)) if request.routes else None,
            versions=request.versions,
        )


def _batches(
    work: Iterable[tuple[list[int], Sampling, Resolved, str]],
    limits: Limits,
    eos: Collection[int],
    vocabulary: Vocabulary | None,
    streamed: bool,
) -> Iterator[list[GenerationRequest]]:
    """The samples that prefill; the others are their forks. No engine is held here, to make no cycle."""
    batch: list[GenerationRequest] = []
    places = itertools.count()
    for index, (prompt, options, (adapter, constraint, routes), seed) in enumerate(work):
        if len(batch) >= limits.prompts_at_once:
            yield batch
            batch = []
        for sample in range(options.n):
            request = GenerationRequest(
                index,
                prompt,
                options,
                limits.max_len,
                place=next(places),
                key=int.from_bytes(hashlib.sha256(f"{seed} {sample}".encode()).digest()[:8]),
                eos=eos,
                detokenizer=_detokenizer(vocabulary, prompt, options) if options.stop or streamed else None,
                streamed=streamed,
                constraint=constraint,
            )
            request.adapter, request.routes = adapter, routes
            # Samples start together from one prefill, as many as fit in a batch.
            (batch[-1].forks if sample % limits.max_batch else batch).append(request)
    yield batch


def _detokenizer(vocabulary: Vocabulary | None, prompt: list[int], options: Sampling) -> Detokenizer | None:
    if vocabulary is None:
        return None
    return Detokenizer(
        vocabulary,
        prompt,
        skip_special_tokens=options.skip_special_tokens,
        stop=options.stop,
        include_stop_str_in_output=options.include_stop_str_in_output,
    )
