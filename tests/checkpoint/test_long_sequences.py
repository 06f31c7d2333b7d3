"""RoPE far along a sequence, and RoPE that depends on a sequence's length."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import (
    LONG_TOKENS,
    assert_close,
    blueprint_of,
    log_softmax,
    logprobs,
    references,
    write_variant,
)
from engine import tiny

import jaxllm
from pallas_kernels.attention.preparation import rotate

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
GREEDY = {"temperature": 0, "ignore_eos": True}


@pytest.fixture(scope="module", params=["longrope", "dynamic"])
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def load(variant, tmp_path_factory):
    """Of a model that was trained on at most 64 tokens."""
    folder = write_variant(tmp_path_factory.mktemp(variant), **references()["variants"][variant]["recipe"])
    return functools.cache(functools.partial(jaxllm.load, folder, dtype="float32"))


@pytest.fixture
def cases(variant):
    """What transformers generates after prompts that end before the trained length, at it and after it."""
    return tiny.RECORDED[variant]["greedy"]


def padded(cases):
    lengths = [len(case["prompt"]) for case in cases]
    return np.array([LONG_TOKENS[: max(lengths)]] * len(cases)), np.array(lengths)


def assert_continues(case, tokens, logprobs):
    assert list(tokens) == case["tokens"][: len(tokens)]
    assert_close(logprobs, case["logprobs"][: len(tokens)])


@pytest.mark.parametrize("max_tokens", [4, 48])
def test_generate_goes_on_as_transformers_does_whatever_its_room(load, cases, max_tokens):
    out = jaxllm.generate(load(), *padded(cases), KEY, max_tokens=max_tokens, n=2, **GREEDY)
    for row, tokens in enumerate(out.tokens.tolist()):
        assert_continues(cases[row // 2], tokens, out.logprobs[row])


@pytest.mark.parametrize("sizes", [(1, 1), (3, 2)], ids="{0[0]}x{0[1]}".format)
def test_decode_does_too(load, cases, sizes):
    model, tokens = load(mesh=jaxllm.make_mesh(*sizes)), np.array([case["tokens"] for case in cases])
    logits, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 3, 120), *padded(cases[::-1]))
    rows, cache = [np.asarray(logits)[::-1]], cache.take([2, 1, 0])
    for column in tokens.T[:-1]:
        logits, cache = jaxllm.decode(model, cache, column)
        rows.append(logits)
    for case, own in zip(cases, log_softmax(np.stack(rows, 1)), strict=True):
        assert_continues(case, own.argmax(-1), own.max(-1))


@pytest.mark.parametrize("options", [{}, {"speculate": "ngram"}, {"cache_tokens": 128}], ids=str)
def test_so_does_the_engine(variant, load, cases, options):
    llm = tiny.engine(load(), max_len=120, **options)
    for max_tokens in (4, 48, 4):  # Each call finds the pages of those before it.
        outs = llm.generate([case["prompt"] for case in cases], max_tokens=max_tokens, n=2, **GREEDY)
        for place, out in enumerate(outs):
            assert len(out.tokens) == max_tokens
            assert_continues(cases[place // 2], out.tokens, out.logprobs)
    beams = tiny.RECORDED[variant]["beams"]
    tiny.assert_beams(llm.beam_search([beams["prompt"]], **beams["options"])[0], beams)
    assert_close(llm.score([LONG_TOKENS])[0], references()["variants"][variant]["logprobs"])
    assert llm.stats.pages_in_use == 0


@pytest.mark.parametrize("variant", ["longrope"], indirect=True)
def test_longrope_follows_a_row_across_the_trained_length_and_back(load):
    model, tokens = load(), np.array([LONG_TOKENS])
    cache = jaxllm.init_cache(model, 1, 120)
    for start, end in ((0, 50), (50, 100), (10, 60)):
        logits, cache = jaxllm.prefill(model, cache.truncate(start), tokens[:, start:end])
        assert_close(logits, jaxllm.forward(model, tokens[:, :end])[:, -1])


def steer_the_prompt(seen, layer, x, positions):
    return x + np.cos(np.arange(50))[:, None] if x.shape[1] > 1 else x, seen + (positions >= 0).sum()


@pytest.mark.parametrize("variant", ["longrope"], indirect=True)
def test_generate_repeats_a_hooks_calls_when_a_row_crosses(load):
    def by_position(state, layer, x, positions):
        return x + jnp.where(positions < 50, jnp.cos(positions), 0)[..., None], state

    model, prompts = load(mesh=jaxllm.make_mesh(data=2)), np.array([LONG_TOKENS[:50]] * 2)
    hook = {"hook": steer_the_prompt, "hook_state": 0}
    out, seen = jaxllm.generate(model, prompts, [50, 3], KEY, max_tokens=24, n=2, ignore_eos=True, **hook)
    assert seen == 2 * (53 + 4 * 23)
    for length, drawn in ((65, np.s_[:15]), (74, np.s_[15:])):  # The last token's logits need one fewer.
        logits, _ = jaxllm.forward(model, out.sequences[:2, : length - 1], hook=by_position)
        chosen = np.take_along_axis(log_softmax(logits), np.asarray(out.sequences)[:2, 1:length, None], -1)
        assert_close(out.logprobs[:2, drawn], chosen[:, 49:, 0][:, drawn])


@pytest.mark.parametrize("variant", ["longrope"], indirect=True)
def test_prefill_says_why_it_cannot_take_a_steered_row_across(load):
    model, tokens, hook = load(), np.array([LONG_TOKENS]), {"hook": steer_the_prompt, "hook_state": 0}
    logits, cache, _ = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 120), tokens[:, :50], **hook)
    assert_close(logits, jaxllm.forward(model, tokens[:, :50], **hook)[0][:, -1])
    with pytest.raises(ValueError, match="row 0 would cross LongRoPE's trained length"):
        jaxllm.prefill(model, cache, tokens[:, 50:], **hook)
    logits, cache = jaxllm.prefill(model, cache, tokens[:, 50:])
    assert np.isnan(logits).all() and cache.lengths == 50
    _, cache = jaxllm.prefill(model, cache.truncate(0), tokens[:, :50])
    assert_close(jaxllm.prefill(model, cache, tokens[:, 50:])[0], jaxllm.forward(model, tokens)[:, -1])


def test_qwen_1_keeps_the_frequencies_of_its_prompt():
    """Its makers' code chooses them once, so a short prompt goes on as if they never changed."""
    sizes = {"hidden_size": 64, "num_attention_heads": 2, "kv_channels": 32, "intermediate_size": 128}
    settings = {"model_type": "qwen", "vocab_size": 256, "num_hidden_layers": 1, "seq_length": 16, **sizes}
    model, plain = (jaxllm.init(settings | {"use_dynamic_ntk": each}, KEY) for each in (True, False))
    prompt = LONG_TOKENS[:10]
    tiny.assert_right(outs := tiny.engine(model).generate([prompt], max_tokens=30, **GREEDY), source=plain)
    assert_close(
        jaxllm.generate(model, [prompt], None, KEY, max_tokens=30, **GREEDY).logprobs[0], outs[0].logprobs
    )
    _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 64), [prompt])
    for token in LONG_TOKENS[10:40]:
        logits, cache = jaxllm.decode(model, cache, [token])
    assert_close(log_softmax(logits[0]), logprobs(plain, LONG_TOKENS[:40])[-1])


def test_angles_at_position_16000_do_not_depend_on_the_dtype():
    rope = blueprint_of("qwen3-8b").layers[0].mixer.rope
    ones = jnp.ones((1, 128), jnp.bfloat16)
    turned = jax.jit(lambda positions: rotate(ones, rope.cos_sin(positions, None)))(np.array([16001]))
    exact = (1 + 1j) * np.exp(1j * 16001 * 1e6 ** -(np.arange(64) / 64))
    assert_close(turned[0], np.concatenate([exact.real, exact.imag]))
