"""New weights: which are refused, and what becomes of the requests under way."""

import dataclasses
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from checkpoints import on_mesh
from scipy import special

import jaxllm
from engine import tiny
from engine.tiny import PAGE
from jaxllm.engine.execution.launched import Launched
from jaxllm.engine.frontend.beams import Search
from jaxllm.engine.scheduling import costs
from jaxllm.engine.speculation.draft_model import DraftModel

GREEDY = {"temperature": 0, "ignore_eos": True}


def scaled(model, factor):
    return jax.tree.map(lambda array: array * factor, model)


@functools.cache
def weights(version):
    return scaled(tiny.model(), 1 - 0.03 * (version % 4))


def with_last_mlp_scaled(model, factor):
    """Its keys and values are those of `model`, so its tokens do not depend on who computed the cache."""
    *layers, last = model.layers
    return model.replace(layers=(*layers, last.replace(ffn=scaled(last.ffn, factor))))


def finish(llm, job):
    while llm.step():
        pass
    return job.take()


def with_config(model, **fields):
    return model.replace(config=dataclasses.replace(model.config, **fields))


def with_lora(model, rank=2, **options):
    return jaxllm.add_lora(model, jax.random.key(0), rank, targets=["v"], **options)


def test_a_refusal_names_what_differs():
    model = tiny.model()
    int8, norm = jaxllm.quantize(model, "int8"), model.final_norm
    cases = [
        (model, with_config(model, logit_cap=5.0), r"model\.config\.logit_cap must be None, .* not 5\.0"),
        (model, on_mesh("llama3-rope", dtype="bfloat16"), r"model\.dtype must be float32, .* not bfloat16"),
        (model, model.replace(layers=model.layers[:1]), r"model\.layers must be of length 2, .* length 1"),
        (model, model.replace(final_norm=norm.replace(eps=0.5)), r"model\.final_norm\.eps must .* not 0\.5"),
        (model, model.replace(embedding=model.embedding[:, :-1]), r"model\.embedding must be an array of"),
        (model, int8, r"model\.layers\[0\]\.mixer\.q\.weight must be an array .* not quantised to int8"),
        (int8, jaxllm.quantize(model, "int4"), r"q\.weight must be quantised to int8, .* to int4"),
        (model, with_lora(model), r"layers\[0\]\.mixer\.v\.lora must be None, .* not an adapter of rank 2"),
        (with_lora(model), with_lora(model, 4), r"v\.lora must be an adapter of rank 2, .* of rank 4"),
        (with_lora(model), with_lora(model, alpha=7), r"v\.lora\.scale must be .* not 3\.5"),
    ]
    for held, given, message in cases:
        llm = tiny.engine(held)
        with pytest.raises(ValueError, match=message):
            llm.update(given)
        assert llm.model is held and llm.version == 0
    with pytest.raises(ValueError, match="wait must be True or False"):
        llm.update(held, wait="no")


def on(sizes, **options):
    if jax.device_count() < np.prod([*sizes.values()]):
        pytest.skip("needs more devices")
    return jaxllm.load(tiny.CHECKPOINT, mesh=jaxllm.make_mesh(**sizes), **{"dtype": "float32"} | options)


def trained(model):
    trainable, frozen = jaxllm.split(model)
    return jaxllm.combine(jax.tree.map(lambda array: array + 0.02, trainable), frozen)


@pytest.mark.parametrize("quantize", [None, "int4"])
@pytest.mark.parametrize(
    ("engines", "trainers"),
    [
        ({}, {"data": 2, "fsdp": 2, "model": 2}),
        ({"data": 2, "model": 2}, {"fsdp": 8}),
        ({"fsdp": 2}, {"fsdp": 2}),
        ({"fsdp": 2}, {"model": 2}),
    ],
    ids=str,
)
def test_a_model_may_come_from_a_trainers_mesh(engines, trainers, quantize):
    llm, prompts = tiny.engine(with_lora(on(engines, quantize=quantize))), tiny.prompts(20, 5)
    before = llm.generate(prompts, max_tokens=3, **GREEDY)
    llm.update(trained(with_lora(on(trainers, quantize=quantize))))
    with tiny.no_compilation():
        after = llm.generate(prompts, max_tokens=3, **GREEDY)
    tiny.assert_right(after, source=trained(with_lora(on({}, quantize=quantize))))
    assert after != before and llm.model.mesh == jaxllm.make_mesh(**engines)
    assert not any("fsdp" in str(array.sharding.spec) for array in jax.tree.leaves(llm.model))


def test_master_weights_are_rounded_on_their_way_from_another_mesh():
    expected = on({"model": 2}, dtype="bfloat16")
    llm = tiny.engine(jax.tree.map(lambda array: array * 0, expected))
    llm.update(on({"fsdp": 4}, dtype="bfloat16", param_dtype="float32"), wait=False)
    assert llm.model.placement == expected.placement
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), llm.model, expected)


def test_weights_packed_for_other_kernels_are_packed_again(tpu_kernels_anywhere):
    expected, given = (on({}, dtype="bfloat16", quantize="int4", kernels=name) for name in ("xla", "tpu"))
    llm = tiny.engine(jax.tree.map(lambda array: array * 0, expected))
    llm.update(given)
    jax.tree.map(np.testing.assert_array_equal, llm.model, expected)


def test_a_sequence_goes_on_from_its_old_keys_as_the_pure_functions_would():
    llm, (prompt,) = tiny.engine(), tiny.prompts(20)
    stream = llm.stream(prompt, max_tokens=12, **GREEDY)
    list(itertools.islice(stream, 4))
    new = weights(1)
    with tiny.no_compilation():
        llm.update(new, wait=False)
        completion = list(stream)[-1].completion
    assert completion.versions == [0] * 5 + [1] * 7  # The fifth was on the device.
    assert llm.version == 1 and llm.model is new
    logits, cache = jaxllm.prefill(weights(0), jaxllm.init_cache(weights(0), 1, 32), [prompt])
    for place, (token, logprob) in enumerate(zip(completion.tokens, completion.logprobs, strict=True)):
        expected = special.log_softmax(np.asarray(logits[0], np.float64))
        assert token == expected.argmax() and logprob == pytest.approx(expected[token], abs=1e-4)
        logits, cache = jaxllm.decode(weights(int(place >= 4)), cache, [token])


@pytest.fixture(params=["plain", "preempted", "multi-step", "ngram", "ngram ahead", "draft", "replicas"])
def busy_engine(request, monkeypatch):
    """An engine, and a check that it did what it is named for."""
    kind = request.param
    if kind == "multi-step":
        monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: True)
    if kind in ("ngram", "ngram ahead", "draft"):
        monkeypatch.setattr(costs, "_CPU", costs.Chip(1e18, 1e18, 0.0, 1.0, 0.6 if "ahead" in kind else 0.1))
        monkeypatch.setattr(DraftModel, "prices", lambda *_: {depth: 0.1 * depth for depth in range(1, 8)})
    speculate = {"ngram": "ngram", "ngram ahead": "ngram", "draft": tiny.model()}.get(kind)
    model = on_mesh("llama3-rope", (2, 1)) if kind == "replicas" else tiny.model()
    llm = tiny.engine(model, speculate=speculate, cache_tokens=8 * PAGE if kind == "preempted" else 512)
    steps, deliver = [], Launched.deliver
    monkeypatch.setattr(Launched, "deliver", lambda own: (steps.append(own.step[0].steps), deliver(own))[1])
    yield llm, {"logit_bias": dict.fromkeys(b"ab", 30.0)} if "ngram" in kind else {}
    assert (max(steps) > 1) == (kind == "multi-step") and llm.stats.pages_in_use == 0
    assert (llm.stats.preemptions > 0) == (kind == "preempted")
    assert (llm.stats.drafts_accepted > 0) == (speculate is not None)


def test_each_token_has_the_version_that_drew_it(busy_engine):
    llm, options = busy_engine
    models = [with_last_mlp_scaled(llm.model, factor) for factor in (1.0, 1.1, 0.9)]
    job = llm.submit(tiny.prompts(40, 5, 21), n=2, max_tokens=50, seed=0, ignore_eos=True, **options)
    while llm.step() and llm.step() and llm.step():
        llm.update(models[(llm.version + 1) % 3], wait=False)
    completions = [piece.completion for piece in job.take()]
    assert len(completions) == 6
    for completion in completions:
        assert completion.versions == sorted(completion.versions) and len(set(completion.versions)) > 1
        by_model = np.stack([tiny.logprobs(completion, model) for model in models])
        expected = by_model[np.array(completion.versions) % 3, np.arange(50), completion.tokens]
        np.testing.assert_allclose(completion.logprobs, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", ["llama3-rope", "gemma3"])
def test_no_page_that_old_weights_had_a_part_in_is_reused(name):
    old = on_mesh(name)
    llm, new, (prompt, idle) = tiny.engine(old), scaled(old, 0.9), tiny.prompts(2 * PAGE + 3, 3 * PAGE)
    llm.generate([idle], max_tokens=1)
    job = llm.submit([prompt], n=2, max_tokens=3 * PAGE, seed=0, ignore_eos=True)
    assert all(llm.step() for _ in range(5))
    llm.update(new, wait=False)
    # This publishes the prompt's pages anew, so any later ones of the mixed sequences could be reached.
    during = llm.generate([prompt, idle], max_tokens=2, **GREEDY)
    assert [each.cached_tokens for each in during] == [0, 0] and not job.done
    mixed = [prompt + piece.completion.tokens for piece in finish(llm, job)]
    after = llm.generate(mixed, max_tokens=2, **GREEDY)
    assert all(each.cached_tokens <= 2 * PAGE and each.versions == [1, 1] for each in after)
    tiny.assert_right(during + after, source=new)
    assert llm.generate(mixed[:1], max_tokens=1)[0].cached_tokens == 5 * PAGE


def test_one_version_computes_each_prompt_however_often_the_weights_change():
    llm, prompts = tiny.engine(), tiny.prompts(100, 90, 80)
    drawing, scoring = llm.submit(prompts, max_tokens=1, **GREEDY), llm.submit_score(prompts)
    while llm.step():
        llm.update(weights(llm.version + 1), wait=False)
    for version, piece in enumerate(drawing.take()):
        assert piece.completion.versions == [version]
        tiny.assert_right([piece.completion], source=weights(version))
    for version, (scores, prompt) in enumerate(zip(scoring.take(), prompts, strict=True), 3):
        expected = jaxllm.score(weights(version), [prompt + [0] * (100 - len(prompt))])[0, : len(prompt) - 1]
        np.testing.assert_allclose(scores.logprobs, expected, atol=1e-4, rtol=0)


def test_a_prompt_starts_again_if_the_old_weights_were_donated():
    old = scaled(tiny.model(), 1.0)
    llm = tiny.engine(old)
    job = llm.submit(tiny.prompts(100), n=2, max_tokens=3, **GREEDY)
    llm.step()
    jax.jit(lambda model: scaled(model, 0.5), donate_argnums=0)(old)
    assert old.embedding.is_deleted()
    llm.update(weights(1), wait=False)
    completions = [piece.completion for piece in finish(llm, job)]
    assert [each.versions for each in completions] == [[1] * 3] * 2
    tiny.assert_right(completions, source=weights(1))


def test_beams_go_on_with_the_new_weights(monkeypatch):
    models = [with_last_mlp_scaled(tiny.model(), factor) for factor in (1.0, 1.2)]
    llm, advance, count = tiny.engine(), Search.advance, itertools.count(1)

    def advance_then_update(search):
        advance(search)
        if next(count) == 3:
            llm.update(models[1], wait=False)

    monkeypatch.setattr(Search, "advance", advance_then_update)
    (beams,) = llm.beam_search(tiny.prompts(2 * PAGE - 4), width=3, max_tokens=7)
    for beam in beams:
        assert beam.versions == [0] * 3 + [1] * 4
        by_model = np.stack([tiny.logprobs(beam, model) for model in models])
        expected = by_model[beam.versions, np.arange(7), beam.tokens]
        np.testing.assert_allclose(beam.logprobs, expected, atol=1e-4, rtol=0)
    assert llm.stats.pages_cached == llm.stats.pages_in_use == 0


def test_another_thread_updates_while_a_call_runs():
    llm, started, updated = tiny.engine(), threading.Event(), threading.Event()
    sampling = [jaxllm.Sampling(max_tokens=count, **GREEDY) for count in (2, 20)]

    def on_result(*_):
        started.set()
        assert updated.wait(60)

    with ThreadPoolExecutor(1) as thread:
        call = thread.submit(llm.generate, tiny.prompts(5, 6), sampling=sampling, on_result=on_result)
        assert started.wait(60)
        llm.update(weights(1), wait=False)
        updated.set()
    assert [set(each.versions) for each in call.result()] == [{0}, {0, 1}]


@pytest.mark.parametrize("wait", [True, False])
def test_versions_count_updates_before_first_use_and_after_a_release(wait):
    llm = tiny.engine()
    for version in (1, 2):
        llm.update(weights(version), wait=wait)
        (completion,) = llm.generate(tiny.prompts(40), max_tokens=2, **GREEDY)
        tiny.assert_right([completion], source=weights(version))
        llm.release()
        assert completion.versions == [llm.version] * 2 == [version] * 2


def test_a_step_that_fails_as_it_is_read_ends_the_calls_and_changes_no_weights(monkeypatch):
    llm = tiny.engine()
    next(stream := llm.stream([5], **GREEDY))
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Launched, "deliver", lambda _: 1 / 0)
        llm.update(weights(1), wait=False)
    with pytest.raises(RuntimeError, match="a step failed in another call"):
        list(stream)
    tiny.assert_right(llm.generate([[5]], max_tokens=2, **GREEDY))
    assert llm.version == 0
