"""The model `jaxllm` of lm-evaluation-harness. Importing this registers it.

The harness has no plug-ins, so `python -m jaxllm.evaluation` runs its command line with the model added.
"""

import dataclasses
import hashlib
import logging
import os
from collections import defaultdict
from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from jaxllm import cli
from jaxllm.checks import check_integer, must_be
from jaxllm.engine.options import MAX_STOP_CHARACTERS, MAX_STOPS, Sampling, sampling_per_prompt
from jaxllm.engine.outputs import Completion
from jaxllm.llm import LLM
from jaxllm.model.transformer import Model
from jaxllm.progress import sequence_bar

try:
    from lm_eval.__main__ import cli_evaluate
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import handle_stop_sequences, normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(f"evaluation needs jaxllm's `eval` extra: {error}") from error

_log = logging.getLogger("lm_eval.models.jaxllm")  # The harness shows only its own loggers.

_SET_BY_THE_HARNESS = ("batch_size", "max_batch_size", "device")  # Always passed, and meant for PyTorch.


@register_model("jaxllm")
class HarnessModel(TemplateLM):
    """`pretrained` is an `LLM`, or what `LLM` takes, with its options. docs/evaluation.md has the others."""

    def __init__(
        self,
        pretrained: str | os.PathLike | Model | LLM,
        *,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        chat_template_args: Mapping[str, Any] | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        options = {name: value for name, value in options.items() if name not in _SET_BY_THE_HARNESS}
        if max_length is not None:
            check_integer("max_length", max_length, 2)
        if think_end_token is not None and not isinstance(think_end_token, str):
            raise must_be("think_end_token", "text, such as '</think>'", think_end_token)
        if not isinstance(pretrained, LLM):
            pretrained = LLM(pretrained, **{"max_len": max_length, **options})
        elif options:
            raise ValueError(f"{', '.join(options)} cannot be given with an LLM that is already made")
        self.llm = pretrained
        if self.llm.tokenizer is None:
            raise ValueError("evaluation needs a tokenizer, and the model has none: pass tokenizer=")
        self.tokenizer: Any = self.llm.tokenizer
        self.max_length = self._checked_length(max_length)
        self._add_bos_token, self._think_end_token = add_bos_token, think_end_token
        self._chat_template_args = dict(chat_template_args or {})
        candidates = prefix_token_id, self.tokenizer.bos_token_id, self.eot_token_id
        self._prefix_token_id: Any = next((token for token in candidates if token is not None), None)
        check_integer("prefix_token_id", self._prefix_token_id, 0, len(self.tokenizer) - 1)
        starts = self.tokenizer.decode(self._prefix_token_id), self.tokenizer.bos_token
        self._starts = tuple(filter(None, starts))
        self._think_end_id = self.tokenizer.get_added_vocab().get(think_end_token)

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        return self._prefix_token_id

    @property
    def tokenizer_name(self) -> str:
        """Names the harness's cached prompts, so it changes with whatever changes their text."""
        layout = repr(
            (self.tokenizer.chat_template, self.tokenizer.special_tokens_map, self._chat_template_args)
        )
        return hashlib.sha256(layout.encode()).hexdigest()[:16]

    def get_model_info(self) -> dict[str, Any]:
        """Joins the configuration in the harness's results."""
        return {"model_dtype": self.llm.model.dtype.name, "max_length": self.max_length}

    def tok_encode(self, string: str, add_special_tokens: bool | None = None, **_: Any) -> list[int]:
        if add_special_tokens is None:
            # A chat template writes its own BOS.
            add_special_tokens = self._add_bos_token is not False and not string.startswith(self._starts)
        return self.tokenizer.encode(string, add_special_tokens=add_special_tokens, verbose=False)

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self._chat_template_args,
        )

    def loglikelihood(self, requests: list[Instance], disable_tqdm: bool = False) -> list[tuple[float, bool]]:
        # The harness moves the spaces that end a context into its continuation.
        empty = [not each.args[1] and not each.args[0][-1:].isspace() for each in requests]
        if any(empty):
            _log.warning(f"{sum(empty)} of {len(empty)} continuations are empty, and so have a logprob of 0")
        others = [request for request, is_empty in zip(requests, empty, strict=True) if not is_empty]
        scores = iter(super().loglikelihood(others, disable_tqdm))
        return [(0.0, True) if is_empty else next(scores) for is_empty in empty]

    def loglikelihood_rolling(self, requests: list[Instance], disable_tqdm: bool = False) -> list[float]:
        owners, windows = [], []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length, 1):
                owners.append(index)
                context, continuation = make_disjoint_window(window)
                windows.append((None, context, continuation))
        totals = [0.0] * len(requests)
        for owner, (logprob, _) in zip(
            owners, self._loglikelihood_tokens(windows, disable_tqdm), strict=True
        ):
            totals[owner] += logprob
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        settings = [normalize_gen_kwargs(request.args[1], Sampling.max_tokens) for request in requests]
        for each in settings:
            eos = None if each.get("ignore_eos") else self.tokenizer.eos_token
            each["until"] = handle_stop_sequences(each["until"], eos)
        seed = np.random.randint(2**31)  # The harness seeds NumPy's global generator.
        pending = {index: self._sampling(each, seed * 2**32 + index) for index, each in enumerate(settings)}
        contexts = [self.tok_encode(request.args[0]) or [self.prefix_token_id] for request in requests]
        prompts = self._fitted(contexts, [self.max_length - each.max_tokens for each in pending.values()])
        texts = [""] * len(requests)

        def keep(place: int, completion: Completion) -> None:
            index = indices[place]
            until, sampling = settings[index]["until"], pending.pop(index)
            end = None if self._think_end_token else self._end_under_hf(completion.tokens, until)
            if end is None and isinstance(completion.stop_reason, str):
                # Only the engine saw it, as with the space that starts a SentencePiece word. Draw again.
                others = [stop for stop in sampling.stop or () if stop != completion.stop_reason]
                pending[index] = dataclasses.replace(sampling, stop=others)
                return
            texts[index] = self._answer(completion.tokens[:end], until)
            self.cache_hook.add_partial("generate_until", requests[index].args, texts[index])

        while indices := list(pending):
            batch = [prompts[index] for index in indices]
            self.llm.generate(batch, sampling=list(pending.values()), on_result=keep)
        return texts

    def _end_under_hf(self, tokens: list[int], until: list[str]) -> int | None:
        """After how many tokens the harness's `hf` model would stop, if it would.

        It looks for a string in the text of the last few tokens, decoded alone: two more than spell it.
        """
        by_window = defaultdict(list)
        for stop in until:
            by_window[len(self.tok_encode(stop, add_special_tokens=False)) + 2].append(stop)
        for end in range(1, len(tokens) + 1):
            for window, stops in by_window.items():
                text = self.tokenizer.decode(tokens[max(0, end - window) : end])
                if any(stop in text for stop in stops):
                    return end
        return None

    def _answer(self, tokens: list[int], until: list[str]) -> str:
        if self._think_end_id in tokens:  # A special token would not be in the text.
            tokens = tokens[len(tokens) - tokens[::-1].index(self._think_end_id) :]
        # Decoded without the prompt, as the harness's other models do: that can drop a leading space.
        text = self.tokenizer.decode(tokens, skip_special_tokens=True)
        return postprocess_generated_text(text, until, self._think_end_token)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        for texts, _, continuation in requests:
            if not 0 < len(continuation) <= self.max_length:
                raise ValueError(
                    f"the continuation {texts[1][:80]!r} has {len(continuation)} tokens; "
                    f"it needs from 1 to max_length, which is {self.max_length}"
                )
        contexts = [context or [self.prefix_token_id] for _, context, _ in requests]
        continuations = [continuation for _, _, continuation in requests]
        contexts = self._fitted(contexts, [self.max_length + 1 - len(each) for each in continuations])
        pairs = list(zip(contexts, continuations, strict=True))
        results: dict[int, tuple[float, bool]] = {}
        bar = sequence_bar(len(pairs), self.llm.progress and not disable_tqdm)
        with closing(self.llm.score_continuations(pairs)) as scores, bar as advance:
            for index, (logprob, is_greedy) in scores:
                results[index] = logprob, is_greedy
                if texts := requests[index][0]:
                    self.cache_hook.add_partial("loglikelihood", texts, results[index])
                advance(1)
        return [results[index] for index in range(len(pairs))]

    def _checked_length(self, wanted: int | None) -> int:
        held, limit = self.llm.limits.max_len, self.llm.model.config.max_len
        if wanted is not None and wanted > held:
            raise ValueError(f"max_length is {wanted}, more than the LLM's max_len of {held}")
        if wanted is None and held < limit:
            _log.warning(f"max_length is {held}, the LLM's max_len; the model's own limit is {limit}")
        return wanted or held

    def _sampling(self, settings: Mapping[str, Any], seed: int) -> Sampling:
        options = dict(settings)
        max_tokens, until = options.pop("max_gen_toks"), options.pop("until")
        if max_tokens >= self.max_length:
            raise ValueError(f"max_gen_toks is {max_tokens}: no prompt fits in max_length, {self.max_length}")
        if options.pop("num_beams", 1) != 1 or options.pop("n", 1) != 1:
            raise ValueError("evaluation draws one sequence a request: num_beams and n must be 1")
        if not options.pop("do_sample"):
            options["temperature"] = 0
        # These only save work: `_end_under_hf` decides. A string must not stop a model that is thinking.
        usable = [text for text in until if 0 < len(text) <= MAX_STOP_CHARACTERS]
        stop = None if self._think_end_token else usable[:MAX_STOPS]
        if taken := sorted(options.keys() & {"seed", "stop", "skip_special_tokens"}):
            raise ValueError(f"generation_kwargs cannot set {taken[0]}: the harness decides that")
        options |= {"max_tokens": max_tokens, "seed": seed, "stop": stop, "skip_special_tokens": False}
        return sampling_per_prompt(1, None, options)[0]

    def _fitted(self, contexts: list[list[int]], rooms: list[int]) -> list[list[int]]:
        """The end of each context that its room holds."""
        pairs = list(zip(contexts, rooms, strict=True))
        if cut := sum(len(context) > room for context, room in pairs):
            _log.warning(f"{cut} of {len(pairs)} contexts lose their start to max_length, {self.max_length}")
        return [context[-room:] for context, room in pairs]


if __name__ == "__main__":
    cli.main.callback()  # type: ignore[misc]  # Sets the process up as for any `jaxllm` command.
    cli_evaluate()
