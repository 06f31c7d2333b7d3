"""The engine on a mixture of experts: its results, the routes that it returns, and its costs."""

import json

import jax
import mixtures
import numpy as np
import pytest
from servers import complete, in_a_thread

import jaxllm
from engine import tiny
from jaxllm.cli.batch import all_fields
from jaxllm.engine.execution import compiler, layer_groups
from jaxllm.engine.execution.shapes import MultiStepShape
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.engine.routes import RouteLog, Span
from jaxllm.engine.scheduling import costs
from jaxllm.engine.speculation.draft_model import DraftModel
from jaxllm.engine.speculation.ngrams import Ngrams
from jaxllm.model.replay import RoutesShape

WANTED = {"return_routes": True, "seed": 0}
NARROW = {"logit_bias": dict.fromkeys(b"abc", 30.0)}  # So that n-grams repeat.
STEM = tiny.prompts(40)[0]
PROMPTS = [STEM + tail for tail in tiny.prompts(1, 9, 30, seed=1)] + tiny.prompts(3, 1, seed=2)


def assert_right(completions, model=None):
    tiny.assert_right(completions, greedy=False, source=model or mixtures.model())
    for each in completions:
        tokens = each.prompt_tokens + each.tokens
        assert len(each.routes) == len(tokens)
        mixtures.assert_routes(each.routes, tokens, model)


def programs(llm):
    return llm._engine._started().runner.compiler.compiled


def test_routes_cover_chunked_prompts_shared_prefixes_and_samples():
    llm = tiny.engine(mixtures.model())
    plain = llm.generate(PROMPTS, max_tokens=20, n=3, seed=0)  # Its pages have no routes to share.
    completions = llm.generate(PROMPTS, max_tokens=20, n=3, **WANTED)
    assert [each.tokens for each in completions] == [each.tokens for each in plain]
    assert plain[0].routes is None and [each.cached_tokens for each in completions[:4:3]] == [0, 32]
    (later,) = llm.generate([PROMPTS[0] + completions[1].tokens + [5]], max_tokens=3, **WANTED)
    assert later.cached_tokens == 48
    assert_right([*completions, later])


def test_a_prefix_has_its_routes_though_its_request_was_cancelled_before_the_step_was_read():
    llm = tiny.engine(mixtures.model())
    job = llm.submit([STEM], **WANTED)
    llm.step()
    job.close()
    (completion,) = llm.generate([STEM], max_tokens=2, **WANTED)
    assert completion.cached_tokens == 32
    assert_right([completion])


@pytest.mark.parametrize("prefix_cache", [True, False])
def test_routes_survive_preemption_beside_requests_that_want_none(prefix_cache):
    llm = tiny.engine(mixtures.model(), cache_tokens=128, prefix_cache=prefix_cache)
    sampling = [jaxllm.Sampling(max_tokens=50, seed=seed, return_routes=seed > 0) for seed in range(5)]
    first, *others = llm.generate(PROMPTS, sampling=sampling)
    assert llm.stats.preemptions and first.routes is None
    assert_right(others)


def test_the_routes_that_gave_the_logprobs_outlast_those_of_computing_them_again():
    def span(previous, start, *experts):
        return Span(previous, (start, np.array(experts).reshape(-1, 1, 1)))

    log = RouteLog(RoutesShape(1, 1, 8), span(span(None, 0, 1, 1), 2, 2, 7)).restarted(None, 4)
    assert log._replace(last=span(None, 0, 3, 3, 3, 3)).gather(5).ravel().tolist() == [1, 1, 2, 3, -1]


@pytest.mark.slow
def test_a_prefix_of_which_a_window_keeps_only_the_end_has_all_its_routes():
    model = mixtures.model()
    model = model.replace(layers=[each.replace(mixer=each.mixer.replace(window=8)) for each in model.layers])
    llm, prompt = tiny.engine(model), tiny.prompts(70)[0]
    completions = [llm.generate([[*prompt, last]], max_tokens=4, **WANTED)[0] for last in (5, 6)]
    assert completions[1].cached_tokens == 64 and all(group.window for group in llm.limits.groups)
    assert_right(completions, model)


@pytest.mark.slow
@pytest.mark.parametrize("drafter", ["ngram", "ngram ahead", "model"])
def test_speculation_changes_neither_tokens_nor_routes(drafter, monkeypatch):
    monkeypatch.setattr(costs, "_CPU", costs.Chip(1e18, 1e18, 0.0, 1.0, 0.6 if "ahead" in drafter else 0.1))
    monkeypatch.setattr(DraftModel, "prices", lambda *_: {depth: 0.1 * depth for depth in range(1, 8)})
    model, options = mixtures.model(), {"max_tokens": 40, **WANTED, **({} if drafter == "model" else NARROW)}
    draft = jax.tree.map(lambda array: array * 1.03, model)
    llm = tiny.engine(model, speculate=draft if drafter == "model" else "ngram", cache_tokens=160)
    llm.warmup(PROMPTS, **options)
    compiled = set(programs(llm))
    completions = llm.generate(PROMPTS, **options)
    assert set(programs(llm)) == compiled
    assert 0 < llm.stats.drafts_accepted < llm.stats.tokens_drafted and llm.stats.preemptions
    assert completions[0].tokens == tiny.engine(model).generate(PROMPTS[:1], **options)[0].tokens
    assert_right(completions)


@pytest.mark.slow
@pytest.mark.parametrize("replicas", [1, 2])
def test_routes_come_from_steps_that_share_a_launch(replicas, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: True)
    llm = tiny.engine(mixtures.model(jaxllm.make_mesh(data=2, model=2) if replicas > 1 else None))
    options = {"max_tokens": 37, "stop_token_ids": [7], "logit_bias": {7: 2.5}, **WANTED}
    llm.warmup(PROMPTS, **options)
    assert any(isinstance(shape, MultiStepShape) and shape.forward.routes for shape in programs(llm))
    completions = llm.generate(PROMPTS, **options)
    assert {each.finish_reason for each in completions} == {"stop", "length"}
    assert_right(completions)


@pytest.mark.slow
def test_routes_come_from_layer_groups_and_with_a_constraint(monkeypatch):
    monkeypatch.setattr(compiler, "count_layer_groups", lambda *_: 2)
    llm = tiny.engine(model := mixtures.model(num_hidden_layers=4, decoder_sparse_step=2))
    assert_right(llm.generate(PROMPTS, max_tokens=5, allowed_token_ids=range(9, 99), **WANTED), model)
    assert any(isinstance(program, layer_groups.GroupedLayers) for program in programs(llm).values())


def test_a_stream_ends_with_routes_that_score_takes_and_json_holds():
    model = mixtures.model()
    *_, last = tiny.engine(model).stream(STEM, max_tokens=6, **WANTED)
    completion = last.completion
    scores = jaxllm.score(model, [STEM + completion.tokens], routes=completion.routes[None])
    np.testing.assert_allclose(scores[0, -6:], completion.logprobs, atol=1e-4)
    assert json.loads(json.dumps(all_fields(completion)))["routes"] == completion.routes.tolist()


def test_a_dense_model_refuses_to_return_routes():
    with pytest.raises(ValueError, match="return_routes needs a mixture of experts"):
        tiny.engine().generate([STEM], return_routes=True)


def test_the_server_gives_the_logprobs_of_the_forward_pass():
    llm = tiny.engine(mixtures.model(), tokenizer=tiny.tokenizer())
    with in_a_thread(llm) as server, server.client() as client:
        (choice,) = complete(client, STEM, max_tokens=8, temperature=0, logprobs=0).choices
    (expected,) = llm.generate([STEM], max_tokens=8, temperature=0)
    tiny.assert_right([expected], greedy=False, source=mixtures.model())
    assert choice.text == expected.text
    np.testing.assert_allclose(choice.logprobs.token_logprobs, expected.logprobs, atol=1e-4)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_a_step_costs_the_experts_that_its_tokens_choose(quantize, monkeypatch):
    model = jaxllm.init(mixtures.CONFIG, jax.random.key(0), dtype="float32", quantize=quantize)
    limits = Limits.choose(model, EngineOptions(), None)
    weights = mixtures.LAYERS * mixtures.EXPERTS * 3 * 64 * 32
    monkeypatch.setattr(costs, "_CPU", costs.Chip(np.inf, 1, 0, 0, 0))
    assert costs.Costs(model, limits).experts(10) == pytest.approx(10 * weights / 4)
    if quantize is None:
        monkeypatch.setattr(costs, "_CPU", costs.Chip(1, np.inf, 0, 0, 0))
        step, stored = costs.Costs(model, limits).step, 4 * weights
        everything = sum(array.nbytes for array in jax.tree.leaves((model.layers, model.head)))
        assert step(1000, 0) == pytest.approx(everything)
        assert step(1, 0) == step(8, 0, real=1) == pytest.approx(everything - 0.75 * stored)
        assert step(2, 0) == pytest.approx(everything - 0.75**2 * stored)


def test_drafts_that_would_pay_in_a_dense_model_do_not_repay_their_experts(monkeypatch):
    monkeypatch.setattr(costs, "_CPU", costs.Chip(1, np.inf, 0, 0, 0))
    chances = Ngrams.chances
    monkeypatch.setattr(Ngrams, "chances", lambda *given: [0.1][: len(chances(*given))])
    dense, mixture = (tiny.engine(each, speculate="ngram") for each in (tiny.model(), mixtures.model()))
    for llm in dense, mixture:
        llm.generate([STEM], max_tokens=20, seed=0, **NARROW)
    assert dense.stats.tokens_drafted > mixture.stats.tokens_drafted == 0


def test_the_cache_leaves_room_for_the_experts_activations():
    config = mixtures.CONFIG | {"num_experts": 64, "num_experts_per_tok": 32}
    model = jax.eval_shape(lambda: jaxllm.init(config, jax.random.key(0), dtype="bfloat16"))
    options, free = EngineOptions(max_batch_tokens=8192, max_batch=512), 130_000_000
    cache = Limits.choose(model, options, (free, free)).cache_tokens * mixtures.LAYERS * 2 * 2 * 16 * 2
    assert 0 < cache < free - 1.3 * 8192 * 32 * (2 * 64 + 32) * 2
