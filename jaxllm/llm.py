"""`LLM`: text in and text out, through the engine."""

import inspect
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing
from typing import Any, cast, overload

import numpy as np
from jaxtyping import Float32

from jaxllm.cache.pages import PAGE_SIZE
from jaxllm.checkpoint.loading import load, load_adapter
from jaxllm.checks import check_flag, check_names, must_be
from jaxllm.engine.adapters import greatest_rank
from jaxllm.engine.core import Engine
from jaxllm.engine.frontend.beams import beam_search
from jaxllm.engine.frontend.continuations import Likelihood, Pair, likelihoods
from jaxllm.engine.frontend.generations import Generations
from jaxllm.engine.frontend.job import Job
from jaxllm.engine.frontend.prefills import Pooling, as_scores, embeddings, scorings
from jaxllm.engine.frontend.turns import Turns, constraint_named
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.engine.loop import Stats
from jaxllm.engine.options import Sampling, sampling_per_prompt
from jaxllm.engine.outputs import Completion, Embedding, Piece, Scores, TopScores
from jaxllm.engine.speculation.choosing import check_draft_exists, choose_drafter
from jaxllm.errors import attributed_to
from jaxllm.hub.eos import eos_ids
from jaxllm.model.hooks import HookFunction
from jaxllm.model.hooks.steering import steering
from jaxllm.model.transformer import Model, check_model
from jaxllm.progress import sequence_bar
from jaxllm.tokenizer import (
    Conversation,
    Prompt,
    encode_conversations,
    encode_prompts,
    is_conversation,
    load_tokenizer,
    own_tokenizer,
)
from jaxllm.tokenizer.prompts import encode_pairs
from jaxllm.tokenizer.replies.tools import Tools
from jaxllm.tokenizer.vocabulary import Vocabulary

OnResult = Callable[[int, Completion], Any]


class LLM:
    """A model with a tokenizer, a scheduler and a KV cache. Several threads may call it at once.

    `source` is a hub id or a folder, with any of `load`'s options, or a `Model`, whose weights are shared.
    docs/engine.md describes the options and their defaults.
    """

    def __init__(
        self,
        source: str | os.PathLike | Model,
        *,
        tokenizer: Any = None,
        max_len: int | None = None,
        max_batch: int | None = None,
        max_batch_tokens: int | None = None,
        cache_tokens: int | None = None,
        page_size: int = PAGE_SIZE,
        kv_dtype: str | None = None,
        prefix_cache: bool = True,
        speculate: str | os.PathLike | Model | None = None,
        adapters: Mapping[str, str | os.PathLike | Model] | None = None,
        max_adapters: int | None = None,
        max_adapter_rank: int | None = None,
        hook: HookFunction | None = None,
        hook_state: Any = None,
        progress: bool = True,
        **load_options: Any,
    ) -> None:
        options = EngineOptions(
            max_len=max_len,
            max_batch=max_batch,
            max_batch_tokens=max_batch_tokens,
            cache_tokens=cache_tokens,
            page_size=page_size,
            kv_dtype=kv_dtype,
            prefix_cache=prefix_cache,
        )
        check_names("LLM option", load_options, [*_keywords(LLM), *_keywords(load)])
        if not isinstance(adapters, Mapping | None):
            raise must_be("adapters", "a dictionary from names to adapters", adapters)
        check_draft_exists(speculate)  # Before the weights, which can take minutes.
        self.tokenizer = None if tokenizer is None else load_tokenizer(tokenizer)
        if isinstance(source, Model) and load_options:
            raise ValueError(f"{', '.join(load_options)} cannot be given with a model that is already loaded")
        model = source if isinstance(source, Model) else load(source, **load_options)
        if tokenizer is None:
            self.tokenizer = own_tokenizer(model.config)
        self.progress = progress
        self.vocabulary = None if self.tokenizer is None else Vocabulary(self.tokenizer.backend_tokenizer)
        self._vocab_size = drawable = model.config.vocab_size
        self._hidden_size, eos = model.config.hidden_size, model.config.eos_token_ids
        if self.tokenizer is not None:
            # A head is often padded beyond the tokenizer's ids.
            drawable = min(drawable, max(self.tokenizer.get_vocab().values()) + 1)
            eos = eos_ids({"eos_token_id": eos}, {"eos_token_id": self.tokenizer.eos_token_id})
        adapted = {name: _adapted(model, each) for name, each in (adapters or {}).items()}
        sizes = (
            max(8, len(adapted)) if max_adapters is None else max_adapters,
            max(16, greatest_rank(adapted)) if max_adapter_rank is None else max_adapter_rank,
        )
        steer, drafter = steering(hook, hook_state, model), choose_drafter(speculate, model, self.tokenizer)
        self._engine = Engine(model, options, drawable, eos, drafter, sizes, steer)
        for name, each in adapted.items():
            self._engine.add_adapter(name, each)

    @property
    def model(self) -> Model:
        return self._engine.model

    @property
    def version(self) -> int:
        """Of the weights: 0 at first, and one more after each `update`."""
        return self._engine.version

    @property
    def adapters(self) -> list[str]:
        """The names that a request's `adapter` may have."""
        return list(self._engine.adapters.named)

    @property
    def limits(self) -> Limits:
        """The sizes in force: `max_len`, `max_batch`, `max_batch_tokens`, `pages`, `page_size`."""
        return self._engine.limits

    @property
    def stats(self) -> Stats:
        return self._engine.stats

    def generate(
        self,
        prompts: str | Sequence[Prompt],
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        on_result: OnResult | None = None,
        **options: Any,
    ) -> list[Completion]:
        """`n` adjacent completions of each prompt, a string or a list of ids. `options` are `Sampling`'s.

        `on_result(index, completion)` is called as each one finishes, with its index in the returned list.
        """
        ids = self._encode(prompts)
        generations = Generations(self._engine, self.vocabulary, ids, sampling, options)
        results: dict[int, Completion] = {}
        bar = sequence_bar(generations.count, self.progress)
        with closing(generations.completions()) as steps, bar as advance:
            for finished in steps:
                for index, completion in finished:
                    results[index] = completion
                    if on_result:
                        on_result(index, completion)
                advance(len(finished))
        return [results[index] for index in range(len(results))]

    def chat(
        self,
        conversations: Conversation | Sequence[Conversation],
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        on_result: OnResult | None = None,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        allow_special_tokens: bool = False,
        **options: Any,
    ) -> list[Completion]:
        """The assistant's next turn in one conversation or in each of a list. `options` are `generate`'s.

        `tool_choice` is "auto", "none", "required" or a tool's name.
        Outside the assistant's turns, a special token's spelling stays text unless `allow_special_tokens`.
        """
        chosen = Tools.choose(tools, tool_choice)
        ids, turns = self._chats(
            conversations, chosen, chat_template_kwargs, continue_final_message, allow_special_tokens
        )
        per_prompt = sampling_per_prompt(len(ids), sampling, options)
        readers = [turns.of(prompt, each) for prompt, each in zip(ids, per_prompt, strict=True)]
        samples = [(turn, n) for turn, each in zip(readers, per_prompt, strict=True) for n in range(each.n)]
        results: dict[int, Completion] = {}

        def keep(index: int, completion: Completion) -> None:
            turn, sample = samples[index]
            results[index] = turn.completion(completion, sample) if turn else completion
            if on_result:
                on_result(index, results[index])

        sampling, options, source = turns.enforced(per_prompt, sampling, options)
        with constraint_named(source):
            self.generate(ids, sampling=sampling, on_result=keep, **options)
        return [results[index] for index in range(len(results))]

    def stream(
        self,
        prompt: Prompt | Conversation,
        *,
        sampling: Sampling | None = None,
        tools: Sequence[Any] | None = None,
        tool_choice: str | Mapping[str, Any] = "auto",
        chat_template_kwargs: Mapping[str, Any] | None = None,
        continue_final_message: bool = False,
        allow_special_tokens: bool = False,
        **options: Any,
    ) -> Generator[Piece, None, None]:
        """A piece for each new token of one prompt or conversation. Dropping it cancels the rest."""
        self._engine.check_not_released()
        chosen, turn, source = Tools.choose(tools, tool_choice), None, None
        prompts: Any = [prompt]
        if is_conversation(prompt):
            prompts, turns = self._chats(
                prompts, chosen, chat_template_kwargs, continue_final_message, allow_special_tokens
            )
            (given,) = sampling_per_prompt(1, sampling, options)
            turn = turns.of(prompts[0], given)
            sampling, options, source = turns.enforced([given], sampling, options)
        elif tools or chat_template_kwargs or continue_final_message:
            raise ValueError(
                "tools, chat_template_kwargs and continue_final_message need a conversation, not a prompt"
            )
        ids = self._encode(prompts)
        with constraint_named(source):
            generations = Generations(self._engine, self.vocabulary, ids, sampling, options, streamed=True)
        return turn.pieces(generations.pieces()) if turn else generations.pieces()

    @overload
    def score(
        self, prompts: str | Sequence[Prompt], *, adapter: str | None = None
    ) -> list[Float32[np.ndarray, " length-1"]]: ...

    @overload
    def score(
        self, prompts: str | Sequence[Prompt], *, top_logprobs: int, adapter: str | None = None
    ) -> list[TopScores]: ...

    def score(
        self, prompts: str | Sequence[Prompt], *, top_logprobs: int | None = None, adapter: str | None = None
    ) -> list[Any]:
        """For each prompt, an array: the logprob of every token but the first. With `top_logprobs`, a
        `TopScores`: that array, and the ids and logprobs of so many of the likeliest tokens in each place.
        """
        top = 0 if top_logprobs is None else top_logprobs
        scored = scorings(self._engine, self._encode(prompts), top, adapter).run(self.progress)
        if top_logprobs is None:
            return [each.logprobs for each in scored]
        return [TopScores(each.logprobs, each.top_tokens, each.top_logprobs) for each in scored]

    def embed(
        self, prompts: str | Sequence[Prompt], *, pooling: Pooling = "last", adapter: str | None = None
    ) -> Float32[np.ndarray, "prompts hidden"]:
        """The hidden state, after the final norm, of each prompt's "last" token, or the "mean" of all."""
        pooled = embeddings(self._engine, self._encode(prompts), pooling, adapter).run(self.progress)
        return np.array([each.embedding for each in pooled], np.float32).reshape(-1, self._hidden_size)

    def score_continuations(
        self, pairs: Sequence[Pair | tuple[str, str]], *, adapter: str | None = None
    ) -> Generator[tuple[int, Likelihood], None, None]:
        """Yields the index and likelihood of each context's continuation, as it ends.

        A pair is ids or texts. Texts are encoded as one, and a token that spans both is the continuation's.
        """
        ids = encode_pairs(self.tokenizer, pairs, self._vocab_size, self.limits.max_len)
        return likelihoods(self._engine, ids, self._engine.adapters.find(adapter))

    def beam_search(
        self,
        prompts: str | Sequence[Prompt],
        *,
        width: int = 4,
        max_tokens: int = 32,
        length_penalty: float = 1.0,
    ) -> list[list[Completion]]:
        """`width` completions a prompt, best first by `sum(logprobs) / len(tokens) ** length_penalty`."""
        ids = self._encode(prompts)
        searches = beam_search(self._engine, ids, width, max_tokens, length_penalty, self.progress)
        return [search.completions(self.vocabulary) for search in searches]

    def submit(
        self,
        prompts: str | Sequence[Prompt],
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        streamed: bool = True,
        **options: Any,
    ) -> Job[Piece]:
        """Queues a `generate` call and returns at once, for an event loop; `step` does the work.

        Unless `streamed`, each sample comes as one piece, when it ends.
        """
        self._engine.check_not_released()
        ids = self._encode(prompts)
        generations = Generations(self._engine, self.vocabulary, ids, sampling, options, streamed)
        return Job(self._engine, generations.batches, generations.count, generations.piece)

    def submit_score(
        self, prompts: str | Sequence[Prompt], *, top_logprobs: int = 1, adapter: str | None = None
    ) -> Job[Scores]:
        """Queues a `score` call likewise."""
        return scorings(self._engine, self._encode(prompts), top_logprobs, adapter).submit(as_scores)

    def submit_embed(
        self, prompts: str | Sequence[Prompt], *, pooling: Pooling = "last", adapter: str | None = None
    ) -> Job[Embedding]:
        """Queues an `embed` call likewise."""
        call = embeddings(self._engine, self._encode(prompts), pooling, adapter)
        return call.submit(lambda request: Embedding(request.index, request.embedding))

    def step(self) -> bool:
        """Takes one step for all that has been submitted, and says whether there is more to do."""
        return self._engine.step()

    def warmup(
        self,
        prompts: str | Sequence[Prompt] | None = None,
        *,
        sampling: Sampling | Sequence[Sampling] | None = None,
        **options: Any,
    ) -> None:
        """Compiles the programs for every length, batch size and sampling option, in parallel.

        Given the arguments of a `generate` call, it compiles only what that needs if nothing stops early,
        or with `speculate` what a call of that size could need.
        """
        if prompts is None:
            if sampling or options:
                raise ValueError("warmup takes sampling options only together with prompts")
            self._engine.warmup(None)
        else:
            ids = self._encode(prompts)
            self._engine.warmup(
                list(Generations(self._engine, self.vocabulary, ids, sampling, options).batches)
            )

    def update(self, model: Model, *, wait: bool = True) -> None:
        """Borrows new weights of the same structure. Nothing is recompiled; the prefix cache is emptied.

        Calls under way first finish on the old weights, or if not `wait`, go on with the new ones.
        """
        check_model(model)
        check_flag("wait", wait)
        self._engine.update(model, wait)

    def add_adapter(self, name: str, source: str | os.PathLike | Model) -> None:
        """A PEFT folder or hub id, or a model with adapters over the same base. Calls may be under way."""
        self._engine.add_adapter(name, _adapted(self.model, source))

    def remove_adapter(self, name: str) -> None:
        """Requests that have started finish with it."""
        self._engine.remove_adapter(name)

    def release(self) -> None:
        """Frees the KV cache and lets go of the weights, until the next `update`."""
        self._engine.release()

    def _chats(
        self,
        conversations: Conversation | Sequence[Conversation],
        tools: Tools,
        variables: Mapping[str, Any] | None,
        continues: bool,
        allow_special_tokens: bool,
    ) -> tuple[list[list[int]], Turns]:
        options = {**(variables or {}), **({"continue_final_message": True} if continues else {})}
        ids = encode_conversations(
            self.tokenizer,
            conversations,
            tools.shown,
            options,
            self.limits.max_len,
            allow_special_tokens=allow_special_tokens,
        )
        return ids, Turns(self.tokenizer, cast(Vocabulary, self.vocabulary), tools, options)

    def _encode(self, prompts: str | Sequence[Prompt]) -> list[list[int]]:
        return encode_prompts(self.tokenizer, prompts, self._vocab_size, self.limits.max_len)


def _adapted(model: Model, source: str | os.PathLike | Model) -> Model:
    with attributed_to("adapters"):
        return source if isinstance(source, Model) else load_adapter(model, source)


def _keywords(function: Callable) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.kind == parameter.KEYWORD_ONLY]
