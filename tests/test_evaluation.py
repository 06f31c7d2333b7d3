import functools
import json
import os
import subprocess
import sys

import numpy as np
import pytest
from engine import tiny, tiny_sentencepiece

import jaxllm

pytest.importorskip("lm_eval", reason="needs the `eval` extra")

from evaluations import RECORD, RUNS, SMOLLM2, TASKS, evaluate, odd_answers, requests, tiny_tokenizer

from jaxllm.evaluation import HarnessModel

pytestmark = pytest.mark.xdist_group("evaluation")  # They share compiled programs.

HF = json.loads(RECORD.read_text())


@functools.cache
def llm(name="tiny"):
    if name == "tiny":
        return tiny.engine(tokenizer=tiny_tokenizer())
    if name == "sentencepiece":
        return tiny.engine(tokenizer=tiny_sentencepiece.tokenizer())
    return jaxllm.LLM(SMOLLM2, dtype="float32", max_batch=8, max_batch_tokens=64)


def assert_same(results, expected):
    assert results.keys() == expected.keys()
    assert results["local_generation"] == expected["local_generation"]
    for task in ("local_choice", "local_perplexity"):
        # The second column of a choice's answer is whether it is greedy.
        np.testing.assert_allclose(results[task]["answers"], expected[task]["answers"], rtol=1e-5, atol=1e-4)
        assert results[task]["scores"] == pytest.approx(expected[task]["scores"], rel=1e-4)


@pytest.mark.parametrize(
    "run", [pytest.param(run, marks=[pytest.mark.hub] * run.startswith("smollm2")) for run in RUNS]
)
def test_scores_and_answers_are_those_of_the_hf_model(run):
    source, model_options, options = RUNS[run]
    assert_same(evaluate(HarnessModel(llm(source), **model_options), **options), HF[run])


def test_a_loaded_model_goes_by_the_registered_name():
    options = {"pretrained": tiny.model(), "tokenizer": tiny_tokenizer(), **tiny.SIZES}
    assert_same(evaluate("jaxllm", model_args=options, batch_size="auto"), HF["tiny"])


def test_the_command_line_is_the_harnesses(tmp_path):
    tiny_tokenizer().save_pretrained(tmp_path / "tokenizer")
    model = f"pretrained={tiny.CHECKPOINT},tokenizer={tmp_path / 'tokenizer'},dtype=float32,max_length=128"
    command = [sys.executable, "-m", "jaxllm.evaluation", "--model", "jaxllm", "--model_args", model]
    command += ["--tasks", TASKS / "perplexity.yaml", "--output_path", tmp_path]
    subprocess.run(command, check=True, env={**os.environ, "XDG_CACHE_HOME": str(tmp_path)})
    (written,) = (json.loads(path.read_text()) for path in tmp_path.rglob("results*.json"))
    for name, expected in HF["tiny"]["local_perplexity"]["scores"].items():
        assert written["results"]["local_perplexity"][name] == pytest.approx(expected, rel=1e-4)
    assert written["config"]["max_length"] == 128 and (tmp_path / "jaxllm").is_dir()


def test_repeated_samples_differ_and_follow_the_harnesses_seed():
    def draw(seed):
        np.random.seed(seed)
        options = {"do_sample": True, "temperature": 1.0, "max_gen_toks": 12}
        return HarnessModel(llm()).generate_until(requests(*[("a", options)] * 2))

    first, again, other = map(draw, (0, 0, 1))
    assert first == again != other and first[0] != first[1]


@pytest.mark.parametrize(("think_end_token", "answer"), [(None, "a"), ("]", "b")])
def test_stop_strings_apply_after_the_thinking(think_end_token, answer):
    options = {**tiny.spelling(list(b"a.]b,c")), "until": [".", ","]}
    model = HarnessModel(llm(), think_end_token=think_end_token)
    assert model.generate_until(requests(("x", options))) == [answer]


def test_a_special_token_can_be_a_stop_string():
    options = {**tiny.spelling([ord("a"), tiny.BOS, ord("b")]), "until": ["<s>"]}
    assert HarnessModel(llm(), add_bos_token=False).generate_until(requests(("x", options))) == ["a"]


def test_odd_stop_strings_end_sentencepiece_answers_where_the_hf_model_does():
    assert odd_answers(HarnessModel(llm("sentencepiece"))) == HF["odd-until"]


def test_the_eos_spelled_in_plain_tokens_ends_an_answer():
    options = {**tiny.spelling(list(b"a</s>b")), "until": []}
    assert HarnessModel(llm()).generate_until(requests(("x", options))) == ["a"]


def test_a_special_token_can_end_the_thinking():
    options = {**tiny.spelling([*b"a.", tiny_sentencepiece.SPECIAL, *b"b,c"]), "until": [".", ","]}
    model = HarnessModel(llm("sentencepiece"), think_end_token="<|a|>")
    assert model.generate_until(requests(("x", options))) == ["b"]


def test_another_prefix_token_brings_no_second_bos():
    assert HarnessModel(llm(), prefix_token_id=5).tok_encode("<s>a") == [tiny.BOS, ord("a")]


def test_an_empty_continuation_is_certain(caplog):
    pairs = ("a", ""), ("a ", ""), ("", ""), ("a", " ")
    empty, moved, both_empty, space = HarnessModel(llm()).loglikelihood(requests(*pairs))
    assert empty == both_empty == (0.0, True) and moved == pytest.approx(space) and space[0] < 0
    assert "2 of 4 continuations are empty" in caplog.text


def test_a_blank_context_and_an_empty_document_have_a_score():
    model = HarnessModel(llm(), add_bos_token=False)
    blank, empty = model.loglikelihood(requests((" ", "a"), ("", " a")))
    assert blank == pytest.approx(empty) and model.loglikelihood_rolling(requests(("",))) == [0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_length": 129}, "more than the LLM's max_len of 128"),
        ({"max_length": "long"}, "max_length must be an integer"),
        ({"dtype": "float16"}, "dtype cannot be given with an LLM"),
        ({"prefix_token_id": 999}, "prefix_token_id must be between"),
        ({"think_end_token": 5}, "think_end_token must be text"),
        ({"pretrained": tiny.CHECKPOINT}, "needs a tokenizer"),
        ({"pretrained": tiny.CHECKPOINT, "parallelize": True}, "unknown LLM option 'parallelize'"),
    ],
)
def test_bad_options_are_named(options, message):
    with pytest.raises(ValueError, match=message):
        HarnessModel(**{"pretrained": llm(), **options})


@pytest.mark.parametrize(
    ("method", "arguments", "message"),
    [
        ("loglikelihood", ("<25", "0>"), "has 0 tokens"),
        ("loglikelihood", ("a", "b" * 129), "has 129 tokens"),
        ("generate_until", ("a", {"max_gen_toks": 128}), "no prompt fits"),
        ("generate_until", ("a", {"max_gen_toks": 8, "num_beams": 4}), "num_beams and n must be 1"),
        ("generate_until", ("a", {"max_gen_toks": 8, "stop": ["."]}), "cannot set stop"),
        (
            "generate_until",
            ("a", {"max_gen_toks": 8, "typical_p": 0.5}),
            "unknown sampling option 'typical_p'",
        ),
    ],
)
def test_bad_requests_are_named(method, arguments, message):
    with pytest.raises(ValueError, match=message):
        getattr(HarnessModel(llm()), method)(requests(arguments))
