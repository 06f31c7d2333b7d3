"""Layers with a window free the pages behind it, and the engine still gives the forward pass's results."""

import dataclasses
import functools
import json
import random

import jax
import numpy as np
import pytest
from checkpoints import CHECKPOINTS

import jaxllm
from engine import tiny
from engine.tiny import PAGE
from jaxllm.cache.groups import CacheGroup, choose_groups, place_layers
from jaxllm.engine.execution import compiler, layer_groups
from jaxllm.engine.limits import MAX_DRAFTS, EngineOptions, Limits
from jaxllm.engine.options import Sampling
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.engine.speculation import speculator
from jaxllm.engine.speculation.draft_model import DraftModel
from jaxllm.model.attention import KVSpec
from jaxllm.model.part import Part

KEY = jax.random.key(0)
GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"seed": 0, "ignore_eos": True}
H100_BYTES = int(0.75 * 85e9)
SHAPE = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 64, "vocab_size": tiny.VOCAB}
NAMES = ["gemma3", "mistral-window", "mixed"]


class KeepsNothing(Part):
    def __call__(self, x, cache, context):
        return 0.1 * x, cache


def with_windows(layers, windows):
    return tuple(
        layer.replace(mixer=layer.mixer.replace(window=window))
        for layer, window in zip(layers, windows, strict=True)
    )


@functools.cache
def model(name, mesh=None):
    """The mixed one has three windows, two shapes of head, and a layer with no cache."""
    if name != "mixed":
        return jaxllm.load(CHECKPOINTS / name, dtype="float32", mesh=mesh)
    wide, narrow = (
        jaxllm.init(
            {**SHAPE, "num_hidden_layers": 3, "num_attention_heads": heads}, KEY, dtype="float32", mesh=mesh
        )
        for heads in (2, 4)
    )
    layers = with_windows(wide.layers + narrow.layers, (7, None, 40, 33, 5, None))
    return wide.replace(layers=(*layers[:2], layers[0].replace(mixer=KeepsNothing()), *layers[2:]))


def specs(*windows, heads=8):
    return [KVSpec(heads, 128, window) for window in windows]


def gemma(layers):
    return specs(*[1024 if (index + 1) % 6 else None for index in range(layers)])


@pytest.mark.parametrize(
    ("layers", "max_len", "expected"),
    [
        (specs(*[None] * 32), 8192, [(None, 1)]),
        (specs(*[4096] * 32), 32768, [(4096, 1)]),
        (specs(*[4096] * 32), 4096, [(None, 1)]),
        (gemma(48), 131072, [(None, 1), (1024, 5)]),
        (gemma(48), 2048, [(None, 1), (1024, 5)]),
        (gemma(48), 1024, [(None, 1)]),
        (gemma(62), 131072, [(None, 5), (1024, 26)]),
        (gemma(34), 131072, [(None, 3), (1024, 14)]),
        ([None, *specs(8, 512, None)], 1024, [(None, 1), (512, 1), (8, 1)]),
        ([None], 64, [(None, 1)]),
    ],
)
def test_groups(layers, max_len, expected):
    assert list(choose_groups(layers, max_len)) == expected


def test_every_layer_has_a_place_of_its_own_that_keeps_enough_and_no_place_is_unused():
    rng = random.Random(0)
    for _ in range(300):
        kinds = [None, *(KVSpec(rng.choice([1, 2]), 8, rng.choice([None, 4, 9, 99])) for _ in range(3))]
        layers = rng.choices(kinds, k=rng.randint(1, 6)) * rng.randint(1, 4)
        groups = choose_groups(layers, 64)
        kept = [window or 64 for window, tables in groups for _ in range(tables)]
        placed = [
            (spec, place) for spec, place in zip(layers, place_layers(layers, groups), strict=True) if spec
        ]
        shapes = {(place.pool, spec.kv_heads) for spec, place in placed}
        assert sorted(place for _, place in placed) == list(np.ndindex(len(shapes), len(kept)))
        assert all(kept[place.table] >= min(spec.window or 64, 64) for spec, place in placed)


@functools.cache
def gemma_12b():
    """As large as in bfloat16, whose cache a CPU widens under jax 0.10."""
    return jax.eval_shape(lambda: jaxllm.init("gemma-3-12b", KEY, quantize="int4", dtype="float16"))


def decoding_together(limits, length, offered):
    """The sequences in the step that brings the first of them to `length` tokens."""
    scheduler = Scheduler(limits)
    prompt = length - min(length // 2, 200)
    for index in range(offered):
        scheduler.add(
            GenerationRequest(index, [index] * prompt, Sampling(max_tokens=length - prompt), length)
        )
    while all(len(request.tokens) < length for request in scheduler.running):
        for request in (plan := scheduler.schedule()).draws:
            request.tokens.append(0)
    return len(plan.draws)


def test_gemma_3_12b_holds_four_times_the_long_sequences_and_as_many_short_ones():
    free = H100_BYTES - sum(array.size * array.dtype.itemsize for array in jax.tree.leaves(gemma_12b()))
    limits = Limits.choose(gemma_12b(), EngineOptions(), (H100_BYTES, free))
    every_page = dataclasses.replace(limits, groups=(CacheGroup(),))
    assert 0.75 * free < limits.cache_tokens * 48 * 8 * 256 * 2 * 2 < 0.9 * free and limits.max_len == 131072
    before, after = (decoding_together(each, 32768, 30) for each in (every_page, limits))
    print(f"{limits}: {before} sequences, and now {after}")
    assert before == limits.cache_tokens // 32768 and after >= 4 * before
    assert decoding_together(limits, 512, 400) == decoding_together(every_page, 512, 400) > 200


def test_on_a_tpu_an_int8_table_starts_at_a_whole_row_of_scales():
    on_tpu = gemma_12b().replace(placement=dataclasses.replace(gemma_12b().placement, kernels="tpu"))
    sizes = {"max_len": 8192, "max_batch": 1, "max_batch_tokens": 1, "pages": 1}
    cases = [(32, "int8"), (256, "int8"), (32, None)]
    strides = [
        Limits(**sizes, page_size=size, kv_dtype=kv).for_model(on_tpu).window_stride for size, kv in cases
    ]
    assert strides == [4, 1, 1]


@pytest.mark.parametrize("name", NAMES)
def test_chunks_samples_prefix_hits_and_scores_far_past_the_windows(name):
    llm, (long, short) = tiny.engine(model(name)), tiny.prompts(85, 3)
    completions = llm.generate([long, short], n=2, max_tokens=30, **SAMPLED)
    assert llm.limits.groups[-1].window
    turn = long + completions[1].tokens + short
    again = llm.generate([turn, long[:70] + short], max_tokens=9, **SAMPLED)
    assert [completion.cached_tokens for completion in again] == [7 * PAGE, 4 * PAGE]
    tiny.assert_right(completions + again, greedy=False, source=model(name))
    (scores,) = llm.score([turn])
    np.testing.assert_allclose(scores[84:114], completions[1].logprobs, atol=1e-4)
    assert llm.stats.pages_in_use == 0


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_preemption_and_beams_in_a_pool_full_of_nan(name):
    llm = tiny.engine(model(name))
    loop = llm._engine._started()
    loop.runner._pages = tuple(pool * np.nan for pool in loop.runner._pages)
    loop.replicas.__init__(dataclasses.replace(llm.limits, pages=7))  # The programs stay the same.
    completions = llm.generate(tiny.prompts(9), n=4, max_tokens=100, **SAMPLED)
    (beams,) = llm.beam_search(tiny.prompts(60), width=2, max_tokens=24)
    tiny.assert_right(completions + beams, greedy=False, source=model(name))
    assert llm.stats.preemptions


@pytest.mark.parametrize(
    ("name", "draft"),
    [("gemma3", "ngram"), ("gemma3", "mistral-window"), ("mistral-window", "mixed"), ("mixed", "mixed")],
)
@pytest.mark.slow
def test_drafts_past_the_windows(name, draft, monkeypatch):
    monkeypatch.setattr(speculator, "_LEAST_SPEEDUP", 0.0)
    monkeypatch.setattr(speculator, "_MOST_WAIT", 0.0)  # N-grams then draft past those still on the device.
    monkeypatch.setattr(DraftModel, "prices", lambda *_: {MAX_DRAFTS: 0.0})
    llm = tiny.engine(model(name), speculate=draft if draft == "ngram" else model(draft), max_batch=1)
    options = {"max_tokens": 60, "logit_bias": {7: 50.0, 9: 50.0}} if draft == "ngram" else {"max_tokens": 60}
    completions = llm.generate(tiny.prompts(60), **options, **SAMPLED)
    tiny.assert_right(completions, greedy=False, source=model(name))
    assert llm.stats.drafts_accepted > (45 if draft == name else 0) and llm.stats.pages_in_use == 0


@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
@pytest.mark.parametrize("name", NAMES)
@pytest.mark.slow
def test_a_mesh(name):
    sharded = model(name, jaxllm.make_mesh(data=2, model=2))
    completions = tiny.engine(sharded).generate(tiny.prompts(70, 41), n=2, max_tokens=40, **SAMPLED)
    tiny.assert_right(completions, greedy=False, source=model(name))


@pytest.mark.slow
def test_an_int8_cache_gives_what_it_does_when_every_page_is_kept(monkeypatch):
    def logprobs():
        llm = tiny.engine(model("gemma3"), kv_dtype="int8")
        return [each.logprobs for each in llm.generate(tiny.prompts(70), n=2, max_tokens=30, **SAMPLED)]

    sliding = logprobs()
    monkeypatch.setattr("jaxllm.engine.limits.choose_groups", lambda *_: (CacheGroup(),))
    np.testing.assert_allclose(sliding, logprobs(), atol=0.02)


def test_layer_groups_take_their_own_pools(monkeypatch):
    monkeypatch.setattr(
        compiler, "count_layer_groups", lambda *arguments: layer_groups.most_alike(*arguments, 2)
    )
    source = jaxllm.init({**SHAPE, "num_hidden_layers": 6, "num_attention_heads": 2}, KEY, dtype="float32")
    source = source.replace(layers=with_windows(source.layers, (9, 9, None) * 2))
    llm = tiny.engine(source)
    tiny.assert_right(llm.generate(tiny.prompts(90, 5), max_tokens=9, **GREEDY), source=source)
    programs = llm._engine._started().runner.compiler.compiled.values()
    assert llm.limits.tables == 3 and any(isinstance(each, layer_groups.GroupedLayers) for each in programs)


def test_a_model_that_keeps_nothing():
    source = model("mixed").replace(layers=model("mixed").layers[2:3])
    llm = tiny.engine(source, cache_tokens=None)
    tiny.assert_right(llm.generate(tiny.prompts(40), n=2, max_tokens=4, **GREEDY), source=source)


def test_a_sequence_may_be_longer_than_cache_tokens():
    sizes = {**tiny.SIZES, "max_len": None, "cache_tokens": 6 * PAGE}
    llm = jaxllm.LLM(model("gemma3"), **sizes)
    # Of 36 pages, five tables take at most 5 each: the window, a chunk, drafts and a page's rounding.
    assert llm.limits.max_len == 11 * PAGE and llm.limits.cache_tokens == 6 * PAGE
    assert llm.limits.chat_sampling(100, {}).max_tokens == 11 * PAGE - 100
    found = jaxllm.info(CHECKPOINTS / "gemma3", dtype="float32", **sizes)
    assert found.limits == llm.limits and "83% of the layers keep only the last 16 tokens" in repr(found)
    assert found.cache_bytes == sum(pool.nbytes for pool in llm._engine._started().runner._pages)
    (completion,) = llm.generate(tiny.prompts(120), max_tokens=999, **GREEDY)
    assert len(completion.tokens) == 11 * PAGE - 120 and not llm.stats.preemptions
    expected = jaxllm.score(model("gemma3"), [completion.prompt_tokens + completion.tokens])
    np.testing.assert_allclose(completion.logprobs, expected[0, -len(completion.tokens) :], atol=1e-4)
    with pytest.raises(ValueError, match=f"need 200 tokens, but the cache holds {11 * PAGE}"):
        jaxllm.LLM(model("gemma3"), **{**sizes, "max_len": 512}).generate(tiny.prompts(100), max_tokens=100)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_the_kernels_slide_in_a_pool_of_over_four_billion_values(kv_dtype, monkeypatch):
    config = json.loads((tiny.DATA.parents[1] / "configs" / "gemma-3-12b.json").read_text())
    source = jaxllm.init({**config, "num_hidden_layers": 6}, KEY, quantize="int4")
    prompt = tiny.prompts(5000)

    def engine(cache_tokens):
        return jaxllm.LLM(
            source, cache_tokens=cache_tokens, max_batch_tokens=2048, kv_dtype=kv_dtype, progress=False
        )

    llm = engine(200_000)
    loop = llm._engine._started()
    assert loop.runner._pages[0].size > 2**32
    loop.replicas.schedulers[0].cache.pool._empty.reverse()  # The pages at the far end go first.
    completions = llm.generate(prompt, n=2, max_tokens=200, **SAMPLED)
    llm.release()
    monkeypatch.setattr("jaxllm.engine.limits.choose_groups", lambda *_: (CacheGroup(),))
    scores = engine(16384).score([prompt[0] + completion.tokens for completion in completions])
    for completion, expected in zip(completions, scores, strict=True):
        assert np.abs(completion.logprobs - expected[-200:]).mean() < 0.05


@pytest.mark.gpu
def test_gemma_3_12b_decodes_four_times_the_long_sequences_together():
    source = jaxllm.init("gemma-3-12b", KEY, quantize="int4")
    llm = jaxllm.LLM(source, progress=False)
    count, most = 4 * (llm.limits.cache_tokens // 32768), 0
    job = llm.submit(tiny.prompts(*[32768 - 128] * count), max_tokens=128, streamed=False, **GREEDY)
    while llm.step():
        most = max(most, llm.stats.running)
    assert most == count > 0 and not llm.stats.preemptions
    assert all(np.isfinite(piece.logprobs).all() for piece in job.take()) and job.done
