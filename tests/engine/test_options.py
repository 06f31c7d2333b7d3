"""Sampling options, stopping and text, through `LLM`."""

import copy
import json
import shutil

import numpy as np
import pytest
from scipy import special, stats

import jaxllm
from engine import tiny
from engine.tiny import BOS, EOS, TOKENIZER_IDS, VOCAB, spelling

PENALTIES = {"repetition_penalty": 1.2, "presence_penalty": -1.5, "frequency_penalty": 0.4}


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tiny.tokenizer())


def test_frequencies_match_the_softmax_beside_a_greedy_row(llm):
    prompt, draws = tiny.prompts(3), 300
    sampling = [
        jaxllm.Sampling(top_k=k, n=draws, seed=seed) for seed, k in enumerate([None, 0, -1, VOCAB + 1])
    ]
    greedy, *drawn = llm.generate(
        prompt * 5, sampling=[jaxllm.Sampling(temperature=0), *sampling], max_tokens=1
    )
    probs = special.softmax(tiny.logits(prompt[0])[-1, :TOKENIZER_IDS])
    tokens = np.array([completion.tokens[0] for completion in drawn])
    assert greedy.tokens == [probs.argmax()]
    np.testing.assert_allclose([c.sampling_logprobs[0] for c in drawn], np.log(probs[tokens]), atol=1e-4)
    cells = np.where(probs * len(tokens) >= 5, np.arange(TOKENIZER_IDS), probs.argmin())
    observed, expected = np.bincount(cells[tokens], minlength=VOCAB), np.bincount(cells, probs, VOCAB)
    assert stats.chisquare(observed[expected > 0], expected[expected > 0] * len(tokens)).pvalue > 1e-3


def test_each_request_gets_its_own_filter(llm):
    options = [
        {"top_p": 1e-8},
        {"top_k": 1, "top_p": 0.8},
        {"temperature": 1e-4},
        {"min_p": 1.0},
        {"temperature": 0},
    ]
    for sampling in ([jaxllm.Sampling(**each)] for each in options):
        best, free = llm.generate(
            tiny.prompts(6) * 2, sampling=[*sampling, jaxllm.Sampling(seed=0)], max_tokens=8
        )
        assert best.tokens == tiny.logprobs(best)[:, :TOKENIZER_IDS].argmax(-1).tolist() != free.tokens
        np.testing.assert_allclose(best.sampling_logprobs, 0, atol=1e-4)


def assert_adjusted(completion, options):
    prompt, tokens, penalty = completion.prompt_tokens, completion.tokens, options.repetition_penalty
    rows = tiny.logits(prompt + tokens)[len(prompt) - 1 : -1, :TOKENIZER_IDS]
    for step, row in enumerate(rows):
        row[list(options.logit_bias)] += list(options.logit_bias.values())
        seen = list({*prompt, *tokens[:step]})
        row[seen] = np.where(row[seen] > 0, row[seen] / penalty, row[seen] * penalty)
        counts = np.bincount(tokens[:step], minlength=TOKENIZER_IDS)
        row -= options.presence_penalty * (counts > 0) + options.frequency_penalty * counts
    expected = special.log_softmax(rows / options.temperature, -1)[np.arange(len(tokens)), tokens]
    np.testing.assert_allclose(completion.sampling_logprobs, expected, atol=1e-4)
    tiny.assert_right([completion], greedy=False)


def test_penalties_and_bias_follow_their_definitions(llm):
    bias = {50: 6.0, 60: 5.0, 70: -np.inf}
    options = jaxllm.Sampling(max_tokens=40, temperature=0.7, n=3, seed=0, logit_bias=bias, **PENALTIES)
    for completion in llm.generate(tiny.prompts(30, 4), sampling=options):
        assert_adjusted(completion, options)


def test_penalties_hold_for_many_requests_that_start_together_or_take_over_a_slot():
    llm = tiny.engine(tokenizer=tiny.tokenizer(), max_batch=24, max_batch_tokens=256)
    rng = np.random.default_rng(0)
    prompts = tiny.prompts(*rng.integers(2, 9, 30).tolist())
    biases = [{token: rng.normal(0, 2) for token in rng.choice(TOKENIZER_IDS, 400).tolist()} for _ in prompts]
    sampling = [
        jaxllm.Sampling(max_tokens=3 + seed % 4, seed=seed, logit_bias=bias, **PENALTIES)
        for seed, bias in enumerate(biases)
    ]
    for completion, options in zip(llm.generate(prompts, sampling=sampling), sampling, strict=True):
        assert_adjusted(completion, options)


def test_top_logprobs_are_the_models_own(llm):
    sampling = [jaxllm.Sampling(top_logprobs=count, temperature=2.0, max_tokens=5) for count in (3, 20, None)]
    *asked, plain = llm.generate(tiny.prompts(4, 9, 2), sampling=sampling)
    assert plain.top_logprobs is None
    for completion, count in zip(asked, (3, 20), strict=True):
        for top, row in zip(completion.top_logprobs, tiny.logprobs(completion), strict=True):
            assert list(top) == np.argsort(-row[:TOKENIZER_IDS])[:count].tolist()
            np.testing.assert_allclose(list(top.values()), row[list(top)], atol=1e-4)


def test_rows_of_the_head_beyond_the_tokenizer_are_never_drawn(llm):
    def highest(llm):
        completions = llm.generate(
            tiny.prompts(2), n=4, max_tokens=100, temperature=100.0, ignore_eos=True, seed=0
        )
        return max(max(completion.tokens) for completion in completions)

    assert highest(llm) < TOKENIZER_IDS <= highest(tiny.engine())


def test_either_eos_stops_and_ignore_eos_leaves_the_users_ids(tmp_path):
    folder = shutil.copytree(tiny.CHECKPOINT, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [2, 7]}))
    tiny.tokenizer().save_pretrained(folder)
    llm = tiny.engine(folder, dtype="float32")

    def outcome(tokens, **options):
        (completion,) = llm.generate("?", **spelling(tokens), **options)
        return completion.tokens, completion.text, completion.finish_reason, completion.stop_reason

    assert outcome([65, 2, 66]) == ([65, 2], "A", "stop", None)
    assert outcome([65, 7, 66]) == ([65, 7], "A", "stop", None)
    assert outcome([65, 2, 66], ignore_eos=True) == ([65, 2, 66], "AB", "length", None)
    assert outcome([2, 65, 66, 67], ignore_eos=True, stop_token_ids=[66]) == ([2, 65, 66], "A", "stop", 66)
    assert outcome([65, 66, 67], stop_token_ids=[66], include_stop_str_in_output=True)[1] == "AB"
    assert outcome([65, 2, 66], ignore_eos=True, skip_special_tokens=False)[1] == "A</s>B"


def test_min_tokens_holds_back_every_kind_of_stop(llm):
    (completion,) = llm.generate(
        "?", logit_bias={EOS: 200.0, 65: 100.0, 66: 50.0}, stop_token_ids=[65], min_tokens=3
    )
    assert completion.tokens == [66, 66, 66, EOS]
    (completion,) = llm.generate("?", logit_bias={66: 100.0}, stop="B", min_tokens=2)
    assert (completion.text, completion.tokens) == ("BB", [66] * 3)


@pytest.mark.parametrize(
    "options, text, written, reason",
    [
        ({"stop": "STOP"}, "ab", "abSTOP", "STOP"),
        ({"stop": ["Pcd", "TOP", "STOP"]}, "ab", "abSTOP", "STOP"),
        ({"stop": "STOP", "include_stop_str_in_output": True}, "abSTOP", "abSTOP", "STOP"),
        ({"stop": "cde"}, "abSTOPcd", "abSTOPcd", None),
        ({"stop": "cd"}, "abSTOP", "abSTOPcd", "cd"),
        ({"stop": "?a"}, "abSTOPcd", "abSTOPcd", None),
    ],
)
def test_no_part_of_a_stop_string_is_streamed(llm, options, text, written, reason):
    options = {**spelling(b"abSTOPcd"), **options}
    pieces = list(llm.stream("?", **options))
    (completion,) = llm.generate("?", **options)
    assert "".join(piece.text for piece in pieces) == completion.text == text
    assert (
        [token for piece in pieces for token in piece.tokens] == completion.tokens == list(written.encode())
    )
    assert [logprob for piece in pieces for logprob in piece.logprobs] == completion.logprobs
    assert [piece.finish_reason for piece in pieces] == [None] * (len(written) - 1) + [
        "stop" if reason else "length"
    ]
    assert pieces[-1].completion == completion and completion.stop_reason == reason


def test_a_character_of_four_tokens_is_streamed_whole(llm):
    tokens = "a😀b".encode()
    assert [piece.text for piece in llm.stream("?", **spelling(tokens))] == ["a", "", "", "", "😀", "b"]
    assert "".join(piece.text for piece in llm.stream("?", **spelling(tokens[:3]))) == "a\ufffd"


def test_random_bytes_stream_to_their_full_decode(llm):
    pieces = list(llm.stream("?", n=4, max_tokens=100, temperature=3.0, seed=0, ignore_eos=True))
    for last in (piece for piece in pieces if piece.completion):
        expected = llm.tokenizer.decode(last.completion.tokens, skip_special_tokens=True)
        assert "".join(piece.text for piece in pieces if piece.sample == last.sample) == expected


def test_chat_writes_one_bos_and_passes_tools_and_template_options(llm):
    talk = [{"role": "user", "content": "hi"}]
    (one,), (first, second) = llm.chat(talk, max_tokens=1), llm.chat([talk, talk * 2], max_tokens=1)
    assert one.prompt_tokens == first.prompt_tokens == [BOS, *b"u:hi;a:"]
    assert (
        second.prompt_tokens
        == llm.tokenizer.apply_chat_template(talk * 2, add_generation_prompt=True)["input_ids"]
    )
    (piece,) = llm.stream(talk, tools=[{"name": "f"}], chat_template_kwargs={"prefix": "!"}, max_tokens=1)
    assert piece.completion.prompt_tokens == [BOS, *b"![f]u:hi;a:"]
    assert llm.generate("hi", max_tokens=1)[0].prompt_tokens == [BOS, *b"hi"]


def test_on_result_hears_of_each_completion_as_it_ends(llm):
    heard = []
    sampling = [jaxllm.Sampling(max_tokens=count, ignore_eos=True, n=n) for count, n in ((9, 1), (2, 2))]
    completions = llm.generate(
        ["a", [5, 6]], sampling=sampling, on_result=lambda *result: heard.append(result)
    )
    assert heard == [(index, completions[index]) for index in (1, 2, 0)]
    assert llm.generate([]) == llm.score([]) == llm.beam_search([]) == llm.chat([]) == []


def test_a_loaded_model_brings_the_tokenizer_of_its_checkpoint(tmp_path):
    folder = shutil.copytree(tiny.CHECKPOINT, tmp_path / "model")
    tiny.tokenizer().save_pretrained(folder)
    llm = tiny.engine(jaxllm.load(folder, dtype="float32"))
    assert llm.generate("hi", **tiny.spelling(b"abc"))[0].text == "abc"


def test_the_eos_of_a_given_tokenizer_stops_a_completion():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.eos_token = "b"
    llm = tiny.engine(tokenizer=tokenizer)
    for end in (ord("b"), tiny.EOS):
        (completion,) = llm.generate("hi", **tiny.spelling([ord("a"), end, ord("c")]))
        assert (completion.text, completion.finish_reason, completion.stop_reason) == ("a", "stop", None)
