"""A real checkpoint against what transformers generates from it."""

import jax
import numpy as np
import pytest

import jaxllm
from engine import tiny

pytestmark = pytest.mark.hub

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES, TEXTS, CONVERSATION = (tiny.RECORDED[key] for key in ("smollm2_greedy", "texts", "conversation"))
SIZES = {"max_batch": 4, "max_batch_tokens": 32, "cache_tokens": 1024}


@pytest.fixture(scope="module")
def llm():
    return jaxllm.LLM(NAME, dtype="float32", **SIZES)


def test_greedy_through_llm(llm):
    completions = llm.generate(TEXTS, max_tokens=24, temperature=0) + llm.chat(
        CONVERSATION, max_tokens=24, temperature=0
    )
    for completion, case in zip(completions, CASES, strict=True):
        assert (completion.prompt_tokens, completion.tokens) == (case["prompt"], case["tokens"])
        assert completion.text == llm.tokenizer.decode(case["tokens"], skip_special_tokens=True)
        np.testing.assert_allclose(completion.logprobs, case["logprobs"], atol=2e-3)


def test_greedy_through_the_pure_functions(llm):
    lengths = np.array([len(case["prompt"]) for case in CASES])
    prompts = np.stack([np.pad(case["prompt"], (0, lengths.max() - len(case["prompt"]))) for case in CASES])
    out = jax.device_get(
        jaxllm.generate(llm.model, prompts, lengths, jax.random.key(0), max_tokens=24, temperature=0)
    )
    for row, case in enumerate(CASES):
        assert out.tokens[row, : out.lengths[row]].tolist() == case["tokens"]
        np.testing.assert_allclose(out.logprobs[row, : out.lengths[row]], case["logprobs"], atol=2e-3)


def test_beam_search(llm):
    cases = tiny.RECORDED["smollm2_beams"]
    results = llm.beam_search([case["prompt"] for case in cases], **cases[0]["options"])
    for beams, case in zip(results, cases, strict=True):
        tiny.assert_beams(beams, case)


def test_int4_still_writes_sensible_text(llm):
    question = [{"role": "user", "content": "What is the capital of France?"}]
    (answer,) = jaxllm.LLM(NAME, quantize="int4", **SIZES).chat(question, max_tokens=12, temperature=0)
    assert "Paris" in answer.text
    (judged,) = llm.score([answer.prompt_tokens + answer.tokens])
    assert judged[-len(answer.tokens) :].mean() > -1.5  # The float model finds it likely too.
