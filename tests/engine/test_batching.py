"""However work is batched, chunked, shared or preempted, the results are those of a plain forward pass."""

import dataclasses
import json

import jax
import numpy as np
import pytest
from scipy import special

import jaxllm
from engine import tiny
from engine.tiny import PAGE

GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.mark.parametrize(
    "name, options", [("tiny_greedy", {}), ("tiny_repetition_penalty", {"repetition_penalty": 1.7})]
)
def test_greedy_output_is_that_of_transformers(name, options):
    cases = tiny.RECORDED[name]
    completions = tiny.engine().generate(
        [case["prompt"] for case in cases], max_tokens=24, temperature=0, **options
    )
    for completion, case in zip(completions, cases, strict=True):
        assert (completion.prompt_tokens, completion.tokens, completion.text) == (
            case["prompt"],
            case["tokens"],
            "",
        )
        np.testing.assert_allclose(completion.logprobs, case["logprobs"], atol=1e-4)


def test_sharing_chunking_and_preemption_change_no_output():
    stem, *tails = tiny.prompts(2 * PAGE + 3, 1, 7, 20, 30)
    prompts = [stem + tail for tail in tails] + [stem, stem, tails[0], tails[1]]
    alone = tiny.engine(prefix_cache=False, max_batch=1, max_batch_tokens=128)
    expected = alone.generate(prompts, max_tokens=50, **GREEDY)
    tiny.assert_right(expected)
    unshared, shared, cramped = (
        tiny.engine(prefix_cache=False),
        tiny.engine(),
        tiny.engine(cache_tokens=9 * PAGE),
    )
    for llm in (unshared, shared, cramped):
        for got, want in zip(llm.generate(prompts, max_tokens=50, **GREEDY), expected, strict=True):
            assert got.tokens == want.tokens
            np.testing.assert_allclose(got.logprobs, want.logprobs, atol=1e-4, rtol=0)
        assert llm.stats.pages_in_use == 0
    assert unshared.stats.tokens_prefilled == sum(map(len, prompts))
    assert shared.stats.tokens_prefilled == sum(map(len, prompts)) - 5 * 2 * PAGE
    assert shared.stats.tokens_generated == 50 * len(prompts)
    assert cramped.stats.preemptions > 0 == shared.stats.preemptions


def test_equal_prompts_in_one_step_are_computed_once():
    llm = tiny.engine()
    completions = llm.generate(tiny.prompts(PAGE + 2) * 3, max_tokens=1, **GREEDY)
    tiny.assert_right(completions)
    assert [completion.cached_tokens for completion in completions] == [0, PAGE, PAGE]
    assert (llm.stats.steps, llm.stats.tokens_prefilled) == (1, PAGE + 3 * 2)


def test_a_prompt_of_exactly_two_pages_twice():
    llm, prompts = tiny.engine(), tiny.prompts(2 * PAGE)
    first, second = (llm.generate(prompts, max_tokens=4, **GREEDY)[0] for _ in range(2))
    (longer,) = llm.generate([prompts[0] + [9]], max_tokens=4, **GREEDY)
    tiny.assert_right([first, second, longer])
    assert (first.cached_tokens, second.cached_tokens, longer.cached_tokens) == (0, PAGE, 2 * PAGE)


def test_the_next_turn_reuses_the_generated_pages():
    llm = tiny.engine()
    (first,) = llm.generate(tiny.prompts(5), max_tokens=3 * PAGE, seed=0, ignore_eos=True)
    (second,) = llm.generate([[*first.prompt_tokens, *first.tokens, 7]], max_tokens=4, **GREEDY)
    tiny.assert_right([second])
    assert second.cached_tokens == 3 * PAGE


@pytest.mark.parametrize("length", [2 * PAGE, 2 * PAGE + 5])
def test_samples_share_one_prefill_and_its_pages(length):
    llm = tiny.engine(prefix_cache=False)
    stream = llm.stream(tiny.prompts(length)[0], n=4, max_tokens=8, seed=0, ignore_eos=True)
    next(stream)
    assert llm.stats.pages_in_use == 2 + 4
    completions = [piece.completion for piece in stream if piece.completion]
    tiny.assert_right(completions, greedy=False)
    assert len({tuple(completion.tokens) for completion in completions}) == 4
    assert llm.stats.tokens_prefilled == length
    completions[0].prompt_tokens.extend(completions[0].tokens)
    assert len(completions[1].prompt_tokens) == length


def test_seeded_draws_do_not_depend_on_the_company():
    prompts = tiny.prompts(3, 20, 40, 9)
    base = jaxllm.Sampling(max_tokens=60, ignore_eos=True)
    extras = [
        {"n": 6},
        {"top_p": 0.9},
        {"top_k": 20, "frequency_penalty": 1.0},
        {"presence_penalty": 2.0, "n": 2},
    ]
    sampling = [dataclasses.replace(base, seed=seed, **extra) for seed, extra in enumerate(extras)]
    llm, cramped = tiny.engine(), tiny.engine(cache_tokens=9 * PAGE)
    alone = [
        [c.tokens for c in llm.generate([p], sampling=[s])] for p, s in zip(prompts, sampling, strict=True)
    ]
    assert len({tuple(tokens) for tokens in alone[0]}) == 6
    for step in (1, -1):
        together = cramped.generate(prompts[::step], sampling=sampling[::step])
        assert [c.tokens for c in together] == [tokens for samples in alone[::step] for tokens in samples]
    assert cramped.stats.preemptions > 0


def test_a_seed_for_the_call_is_folded_with_each_index():
    llm, prompts = tiny.engine(), tiny.prompts(4) * 2
    first, again, unseeded = (
        llm.generate(prompts, max_tokens=12, ignore_eos=True, seed=s) for s in (5, 5, None)
    )
    assert first == again and first[0].tokens not in (first[1].tokens, unseeded[0].tokens)
    own = llm.generate(prompts, sampling=[jaxllm.Sampling(seed=5)] * 2, max_tokens=12, ignore_eos=True)
    assert own[0].tokens == own[1].tokens == first[0].tokens


def test_pages_are_not_shared_between_sets_of_rope_frequencies():
    rope = {"rope_type": "longrope", "original_max_position_embeddings": 48}
    rope |= {"short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    config = json.loads((tiny.CHECKPOINT / "config.json").read_text()) | {"rope_scaling": rope}
    model = jaxllm.init(config, jax.random.key(0), dtype="float32")
    llm, (prompt,) = tiny.engine(model), tiny.prompts(50)
    outs = [llm.generate([prompt[:length]], max_tokens=8, **GREEDY)[0] for length in (40, 49, 50, 39)]
    assert [out.cached_tokens for out in outs] == [0, 0, 3 * PAGE, 2 * PAGE]
    tiny.assert_right(outs[1:3], source=model)
    for short in outs[::3]:
        logits = jaxllm.forward(model, [short.prompt_tokens + short.tokens])[0, -9:-1]
        np.testing.assert_allclose(short.logprobs, special.log_softmax(logits, -1).max(-1), atol=1e-4)


def test_a_pool_full_of_nan_does_no_harm():
    llm = tiny.engine()
    runner = llm._engine._started().runner
    runner._pages = tuple(pool * np.nan for pool in runner._pages)
    tiny.assert_right(llm.generate(tiny.prompts(PAGE + 1, 1), max_tokens=3, n=2, **GREEDY))


def test_score_is_that_of_transformers_cached_or_not():
    expected = np.load(tiny.CHECKPOINT / "expected.npz")
    tokens = expected["tokens"]
    llm = tiny.engine()
    llm.generate([tokens], max_tokens=1)
    for _ in range(2):
        whole, one, two = llm.score([tokens, tokens[:1], tokens[:2]])
        np.testing.assert_allclose(whole, expected["logprobs"][np.arange(47), tokens[1:]], atol=1e-4)
        np.testing.assert_allclose(two, whole[:1], atol=1e-4)
        assert one.shape == (0,) and llm.stats.pages_in_use == 0


def test_score_never_holds_all_the_logits():
    tokens, vocab = 2048, 8192
    shape = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = {"model_type": "llama", "vocab_size": vocab, "max_position_embeddings": tokens, **shape}
    model = jaxllm.init(config, jax.random.key(0), dtype="float32")
    llm = jaxllm.LLM(model, max_batch=1, max_batch_tokens=tokens)
    ids = np.random.default_rng(0).integers(vocab, size=tokens)
    (scores,) = llm.score([ids])
    expected = special.log_softmax(np.asarray(jaxllm.forward(model, ids[None, :300]))[0], -1)
    np.testing.assert_allclose(scores[:300], expected[np.arange(300), ids[1:301]], atol=1e-4)
    assert scores.shape == (tokens - 1,)
    compiled = llm._engine._started().runner.compiler.compiled
    (scorer,) = (program for shape, program in compiled.items() if type(shape).__name__ == "ScoreShape")
    assert scorer.memory_analysis().temp_size_in_bytes < tokens * vocab * 4


@pytest.mark.parametrize("cache_tokens", [512, 4 * PAGE])
def test_beams_are_those_of_transformers(cache_tokens):
    cases = tiny.RECORDED["tiny_beams"]
    model = tiny.model()
    model = model.replace(config=dataclasses.replace(model.config, eos_token_ids=tuple(cases[0]["eos"])))
    llm = tiny.engine(model, max_batch=8, cache_tokens=cache_tokens, prefix_cache=cache_tokens < 512)
    for first in range(0, len(cases), 3):
        group = cases[first : first + 3]
        results = llm.beam_search([case["prompt"] for case in group], **group[0]["options"])
        for beams, case in zip(results, group, strict=True):
            tiny.assert_beams(beams, case)
    assert llm.stats.pages_in_use == 0
    if cache_tokens == 512:  # With room, beams inherit their parents' pages and nothing is computed twice.
        assert llm.stats.tokens_prefilled == sum(len(case["prompt"]) for case in cases)


@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_the_default_kernels_in_bfloat16_with_each_kind_of_cache(kv_dtype):
    model = jaxllm.load(tiny.CHECKPOINT, dtype="bfloat16")
    llm = tiny.engine(model, page_size=32, kv_dtype=kv_dtype)
    completions = llm.generate(tiny.prompts(45, 3), n=2, max_tokens=24, seed=0, ignore_eos=True)
    errors = [c.logprobs - tiny.logprobs(c)[np.arange(24), c.tokens] for c in completions]
    # transformers in bfloat16 is off by up to 0.22 on these checkpoints, and by 0.03 on average.
    assert np.abs(errors).max() < 0.25 and np.abs(errors).mean() < 0.04
    floats = "float32" if jax.__version_info__ < (0, 11) and jax.default_backend() == "cpu" else "bfloat16"
    assert llm._engine._started().runner._pages[0].dtype == (kv_dtype or floats)
