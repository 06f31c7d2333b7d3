"""Bad input gets one error that names the cause, before any work."""

import functools
import reprlib

import jax
import numpy as np
import pytest

import jaxllm
from engine import tiny
from engine.tiny import PAGE, VOCAB

MAX_LEN = tiny.SIZES["max_len"]


@pytest.mark.parametrize(
    "prompt, cause",
    [
        ("", "is empty"),
        ([], "is empty"),
        ([3, -1], "token id -1"),
        ([VOCAB], f"token id {VOCAB}"),
        ([1.5], "list of token ids"),
        ([[1], [2, 3]], "list of token ids"),
        (None, "list of token ids"),
        (7, r"is written \[\["),
        ("\ud800", "Unicode"),
        ([3] * (MAX_LEN + 1), f"max_len is {MAX_LEN}"),
    ],
    ids=lambda value: ascii(value)[:20],
)
def test_a_bad_prompt_is_named_by_its_index(prompt, cause):
    llm = tiny.engine(tokenizer=tiny.tokenizer())
    for call in (llm.generate, llm.score, llm.beam_search):
        with pytest.raises(ValueError, match=f"prompt 1 .*{cause}"):
            call(["fine", prompt])
    with pytest.raises(ValueError, match=cause):
        llm.stream(prompt)
    assert llm.stats.steps == 0


@pytest.mark.parametrize(
    "options",
    [
        {"max_tokens": 0},
        {"max_tokens": 2.5},
        {"min_tokens": 300},
        {"max_tokens": 10**400},
        {"n": 0},
        {"n": 10**9},
        {"stop_token_ids": range(10**12)},
        {"logit_bias": dict.fromkeys(range(2**19 + 1), 0)},
        {"temperature": -1},
        {"temperature": [1.0]},
        {"top_p": 1.1},
        {"top_logprobs": 10**6},
        {"repetition_penalty": 0},
        {"presence_penalty": float("nan")},
        {"logit_bias": {VOCAB: 1.0}},
        {"logit_bias": {"5": 1.0}},
        {"logit_bias": {5: float("inf")}},
        {"stop_token_ids": [VOCAB]},
        {"stop_token_ids": 5},
        {"stop": [""]},
        {"stop": "needs a tokenizer"},
        {"seed": "a"},
        {"ignore_eos": "no"},
        {"max_new_tokens": 5},
        {"sampling": [jaxllm.Sampling()] * 2},
        {"sampling": {"n": 2}},
    ],
    ids=lambda options: reprlib.repr(options)[:30],
)
def test_a_bad_sampling_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tiny.engine().generate([[5]], **options)


def test_stop_strings_are_limited_in_number_and_length():
    assert len(jaxllm.Sampling(stop=["x" * 1024] * 256).stop) == 256
    for stop, cause in [(["x"] * 257, "256 entries"), ("x" * 1025, "1,024 characters")]:
        with pytest.raises(ValueError, match=f"stop may have at most {cause}"):
            jaxllm.Sampling(stop=stop)


@pytest.mark.parametrize(
    "options",
    [
        {"max_len": 513},
        {"max_batch": 0},
        {"page_size": 1.5},
        {"kv_dtype": "int3"},
        {"quantize": "int4"},
        {"tokenizer": 5},
    ],
    ids=str,
)
def test_a_bad_engine_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        tiny.engine(**options)


def test_options_and_the_tokenizer_are_checked_before_the_model_is_loaded():
    with pytest.raises(ValueError, match=r"unknown LLM option 'max_model_len'.* max_len, .* quantize"):
        jaxllm.LLM("./absent", max_model_len=64)
    with pytest.raises(ValueError, match="tokenizer must be"):
        jaxllm.LLM("./absent", tokenizer=5)


def test_text_and_chat_need_a_tokenizer(tmp_path):
    with pytest.raises(ValueError, match="prompt 0 is text, but there is no tokenizer"):
        tiny.engine(tiny.CHECKPOINT).generate("hello")
    with pytest.raises(ValueError, match="messages go to chat"):
        tiny.engine().generate([{"role": "user", "content": "hello"}])
    with pytest.raises(ValueError, match="chat template"):
        tiny.engine().chat([{"role": "user", "content": "hello"}])
    with pytest.raises(ValueError, match="conversation 0 must be a list"):
        tiny.engine(tokenizer=tiny.tokenizer()).chat("hello")
    with pytest.raises(FileNotFoundError, match="absent"):
        tiny.engine(tokenizer=tmp_path / "absent")
    (tmp_path / "tokenizer.json").write_text("{")
    with pytest.raises(ValueError, match="cannot load the tokenizer"):
        tiny.engine(tokenizer=tmp_path)


def test_prompts_around_max_len():
    llm = tiny.engine()
    (completion,) = llm.generate(tiny.prompts(MAX_LEN - 1), ignore_eos=True)
    assert (len(completion.tokens), completion.finish_reason) == (1, "length")
    with pytest.raises(ValueError, match=f"prompt 0 has {MAX_LEN} tokens"):
        llm.generate(tiny.prompts(MAX_LEN))
    assert llm.score(tiny.prompts(MAX_LEN))[0].shape == (MAX_LEN - 1,)


def test_a_request_that_can_never_fit_is_refused_and_one_that_just_fits_runs():
    llm, prompts = tiny.engine(cache_tokens=4 * PAGE), tiny.prompts(3 * PAGE - 2)
    with pytest.raises(ValueError, match=f"need {4 * PAGE + 1} tokens, but the cache holds {4 * PAGE}"):
        llm.generate(prompts, max_tokens=PAGE + 3)
    completions = llm.generate(prompts, max_tokens=PAGE + 2, n=3, ignore_eos=True)
    tiny.assert_right(completions, greedy=False)
    assert [len(completion.tokens) for completion in completions] == [PAGE + 2] * 3
    with pytest.raises(ValueError, match=f"max_len is {4 * PAGE}.* cache_tokens"):
        tiny.engine(cache_tokens=4 * PAGE, max_len=None).generate(tiny.prompts(4 * PAGE))


def test_logits_that_are_not_finite_fail_only_their_own_call():
    model = tiny.model()
    embedding = jax.device_put(model.embedding.at[0].set(np.nan), model.embedding.sharding)
    llm = tiny.engine(model.replace(embedding=embedding))
    bystander = llm.stream([5, 6], temperature=0, max_tokens=12)
    next(bystander)
    for call in (llm.generate, llm.score, functools.partial(llm.beam_search, width=2)):
        with pytest.raises(FloatingPointError, match=r"prompt 1: .* not finite"):
            call([[5, 6], [5, 0, 6]])
    tiny.assert_right([list(bystander)[-1].completion])
    with pytest.raises(ValueError, match="no token to draw"):
        llm.generate([[5]], logit_bias={**dict.fromkeys(range(VOCAB), -np.inf), 5: -(10**400)})
    assert llm.stats.pages_in_use == 0
