"""Recurrent layers and shared caches in the engine, judged by the pass that has no cache."""

import numpy as np
import pytest
from checkpoints import GEMMA4, RECURRENT, assert_close, expected, of_next_tokens, on_mesh

import jaxllm
from engine import tiny
from engine.test_multi_step import launched_together
from engine.test_speculation import NARROW, assert_drafted, cheap_drafts, make_waiting_dear, noisy  # noqa: F401
from jaxllm.checkpoint.configuration import read_blueprint
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.model.placement import place

SAMPLED = {"seed": 0, "ignore_eos": True}
UNUSUAL = ["qwen3_5", "gemma4-shared"]
slow = pytest.mark.slow


def assert_right(llm, completions):
    tiny.assert_right(completions, greedy=False, source=llm.model)
    assert not llm.stats.pages_in_use
    for cache in (each.cache for each in llm._engine._started().replicas.schedulers):
        assert not (cache.states and any(cache.states.pool.references))


@slow
@pytest.mark.parametrize(
    ("name", "sizes"),
    [*((name, (1, 1)) for name in RECURRENT + GEMMA4), *((n, (2, 2)) for n in UNUSUAL)],
    ids=str,
)
def test_scores_are_transformers(name, sizes):
    tokens, recorded = expected(name)
    llm = tiny.engine(on_mesh(name, sizes))
    for scores in llm.score([tokens.tolist()] * 2):
        assert_close(scores, of_next_tokens(recorded, tokens))


@pytest.mark.parametrize("name", ["qwen3_5", pytest.param("gemma4-shared", marks=slow)])
def test_samples_chunks_and_preemption(name):
    llm = tiny.engine(on_mesh(name), cache_tokens=160, max_len=128)
    assert_right(llm, llm.generate(tiny.prompts(70, 1, 32, 17), n=2, max_tokens=40, **SAMPLED))
    assert llm.stats.preemptions


@slow
def test_a_next_turn_and_a_system_prompt_are_resumed():
    llm, (system, *questions) = tiny.engine(on_mesh("qwen3_5")), tiny.prompts(40, *[20] * 6)
    first = llm.generate([system + each for each in questions[:4]], max_tokens=25, **SAMPLED)
    # The second prompt shows where they part, and the others wait for its snapshot.
    assert llm.stats.tokens_reused == 2 * 32
    history = first[3].prompt_tokens + first[3].tokens
    for prompt, reused in [
        (history + questions[4], 80),
        (system + questions[5], 32),
        (system + questions[5], 48),
    ]:
        before = llm.stats.tokens_reused
        first += llm.generate([prompt], max_tokens=2, **SAMPLED)
        assert llm.stats.tokens_reused - before == reused
    assert_right(llm, first)
    llm.update(other := noisy(llm.model, 0.1))
    tiny.assert_right(llm.generate([history], max_tokens=2, **SAMPLED), greedy=False, source=other)


@slow
def test_beams_and_continuations():
    llm, (prompt, *endings) = tiny.engine(on_mesh("qwen3_5")), tiny.prompts(30, 1, 40, 5)
    assert_right(llm, llm.beam_search([prompt], width=3, max_tokens=6)[0])
    likelihoods = dict(llm.score_continuations([(prompt, ending) for ending in endings]))
    for index, ending in enumerate(endings):
        (scores,) = jaxllm.score(llm.model, np.array([prompt + ending]))
        assert likelihoods[index].logprob == pytest.approx(float(scores[-len(ending) :].sum()), abs=1e-3)


@slow
@pytest.mark.parametrize(
    ("name", "drafter"),
    [*(("qwen3_5", each) for each in ("ngram", "ahead", "model")), ("gemma4-shared", "ngram")],
)
def test_a_rejected_draft_leaves_no_trace(name, drafter, monkeypatch):
    if drafter == "ahead":
        make_waiting_dear(monkeypatch)
    model = on_mesh(name)
    speculate, options = (noisy(model, 0.03), {}) if drafter == "model" else ("ngram", NARROW)
    llm, options = tiny.engine(model, speculate=speculate), {"max_tokens": 60, **options, **SAMPLED}
    completions = llm.generate(prompts := tiny.prompts(40, 3, 17), **options)
    assert_right(llm, completions)
    assert_drafted(llm)
    assert [each.tokens for each in completions] == [
        c.tokens for c in tiny.engine(model).generate(prompts, **options)
    ]


@slow
def test_steps_that_share_a_launch_still_leave_a_snapshot(monkeypatch):
    monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: True)
    monkeypatch.setattr("jaxllm.engine.scheduling.multi_step._SECONDS", 1e9)
    llm = tiny.engine(on_mesh("qwen3_5"))
    completions = llm.generate(tiny.prompts(7, 20), max_tokens=50, **SAMPLED)
    completions += llm.generate(
        [completions[0].prompt_tokens + completions[0].tokens], max_tokens=2, **SAMPLED
    )
    assert_right(llm, completions)
    assert launched_together(llm) and llm.stats.tokens_reused == 48


@pytest.mark.parametrize(
    "options", [{}, {"max_batch": 256}, {"max_batch": 8}, {"prefix_cache": False}], ids=str
)
def test_memory_is_divided_between_states_and_pages(options):
    # Not bfloat16, whose cache is float32 on CPU under jax 0.10.
    model = place(read_blueprint(jaxllm.read_config("qwen3.6-27b")), dtype="float16")
    limits = Limits.choose(model, EngineOptions(**options), (80e9, 60e9))
    used = limits.state_slots * 48 * 48 * 128 * 128 * 4 + limits.cache_tokens * 16 * 4 * 2 * 256 * 2
    assert 40e9 < used < 54e9 and limits.max_len >= 131072
    assert 64 <= limits.max_batch <= limits.state_slots or limits.max_batch == options["max_batch"]
    assert (limits.state_slots > limits.max_batch) == limits.prefix_cache
