"""From prompts and options to the engine's requests, and from those back to results."""

import hashlib
from collections.abc import Generator, Mapping, Sequence
from contextlib import closing
from typing import Any

from jaxllm.engine.core import Engine
from jaxllm.engine.detokenizer import Decode, Detokenizer, whole_text
from jaxllm.engine.options import Sampling, sampling_per_prompt
from jaxllm.engine.request import Generation
from jaxllm.engine.results import Completion, Piece


class Generations:
    """The samples of one call, checked and ready to run. Those of a prompt are adjacent in `requests`."""

    def __init__(
        self,
        engine: Engine,
        decode: Decode | None,
        prompts: list[list[int]],
        sampling: Sampling | Sequence[Sampling] | None,
        keywords: Mapping[str, Any],
        streamed: bool = False,
    ) -> None:
        self._engine, self._decode, self._streamed = engine, decode, streamed
        self.requests: list[Generation] = []
        self.leaders: list[Generation] = []  # Those that prefill; the others are their forks.
        per_prompt = sampling_per_prompt(len(prompts), sampling, keywords)
        own_seeds = isinstance(sampling, Sequence) and "seed" not in keywords
        for index, (prompt, options) in enumerate(zip(prompts, per_prompt, strict=True)):
            self._add(index, prompt, options, 0 if own_seeds else index)

    def _add(self, index: int, prompt: list[int], options: Sampling, fold: int) -> None:
        limits = self._engine.limits
        limits.check_prompt(index, len(prompt), options.max_tokens)
        try:
            if not self.requests or options is not self.requests[-1].sampling:  # A bias can be long.
                options.check_token_ids(self._engine.vocab)
        except ValueError as error:
            raise ValueError(f"prompt {index}: {error}") from None
        if options.stop and self._decode is None:
            raise ValueError(f"prompt {index} has stop strings, but there is no tokenizer")
        seed = self._engine.random_seed() if options.seed is None else int(options.seed)
        for sample in range(options.n):
            detokenizer = None
            if self._decode and (options.stop or self._streamed):
                detokenizer = Detokenizer(self._decode, prompt, options)
            key = int.from_bytes(hashlib.sha256(f"{seed} {fold} {sample}".encode()).digest()[:8])
            request = Generation(
                index,
                prompt,
                options,
                limits.max_len,
                key=key,
                eos=self._engine.eos,
                detokenizer=detokenizer,
                streamed=self._streamed,
            )
            self.requests.append(request)
            # Samples start together from one prefill, as many as fit in a batch.
            (self.leaders[-1].forks if sample % limits.max_batch else self.leaders).append(request)

    def completions(self) -> Generator[list[tuple[int, Completion]], None, None]:
        """After each step, the samples that it finished and their places in `requests`."""
        places = {id(request): place for place, request in enumerate(self.requests)}
        with closing(self._engine.run(self.leaders)) as steps:
            for updates in steps:
                finished = [places[id(update.request)] for update in updates]
                yield [(place, self._completion(self.requests[place])) for place in finished]

    def pieces(self) -> Generator[Piece, None, None]:
        """A piece for each token of a single prompt's samples."""
        places = {id(request): place for place, request in enumerate(self.requests)}
        sent = [(0, 0)] * len(self.requests)
        with closing(self._engine.run(self.leaders)) as steps:
            for update in (update for updates in steps for update in updates):
                sample = places[id(update.request)]
                request, (tokens, characters) = self.requests[sample], sent[sample]
                prompt = len(request.prompt)
                text = request.detokenizer.text[characters : update.characters] if request.detokenizer else ""
                sent[sample] = update.tokens - prompt, characters + len(text)
                yield Piece(
                    text=text,
                    tokens=request.tokens[prompt + tokens : update.tokens],
                    logprobs=request.logprobs[tokens : update.tokens - prompt],
                    sample=sample,
                    completion=self._completion(request) if update.characters is None else None,
                )

    def _completion(self, request: Generation) -> Completion:
        tokens = request.tokens[len(request.prompt) :]
        if request.detokenizer:
            text = request.detokenizer.text
        else:
            text = whole_text(self._decode, request.prompt, request.shown(tokens), request.sampling)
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
        )
