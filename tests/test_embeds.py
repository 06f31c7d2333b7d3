"""Prompts that are given to `prefill` and `generate` as embeddings."""

import jax
import numpy as np
import pytest
from checkpoints import LONG_TOKENS, assert_close, on_mesh, references, write_variant

import jaxllm

KEY = jax.random.key(0)
TOKENS, LENGTHS = np.random.default_rng(0).integers(256, size=(2, 10)), np.array([10, 4])
REAL = np.arange(10) < LENGTHS[:, None]


@pytest.mark.parametrize("name", ["gpt2", pytest.param("gemma3", marks=pytest.mark.slow)])
def test_prefill_reads_vectors_that_are_no_tokens(name):
    model = on_mesh(name, (2, 2))
    embeds = np.array(jaxllm.embed(model, TOKENS))
    embeds[:, :3] = np.random.default_rng(1).normal(0, embeds.std(), embeds[:, :3].shape)
    desired = np.asarray(jaxllm.forward(model, None, embeds=embeds))
    given, cache = np.where(REAL[..., None], embeds, np.nan), jaxllm.init_cache(model, 2, 16)
    logits, cache = jaxllm.prefill(model, cache, None, LENGTHS - 1, embeds=given)
    assert_close(logits, desired[[0, 1], LENGTHS - 2])
    assert_close(jaxllm.decode(model, cache, TOKENS[[0, 1], LENGTHS - 1])[0], desired[[0, 1], LENGTHS - 1])


@pytest.mark.slow
def test_generate_continues_embeds_as_it_does_their_tokens():
    model, options = on_mesh("qwen3", (2, 2)), {"max_tokens": 5, "n": 2}
    desired = jaxllm.generate(model, TOKENS, LENGTHS, KEY, **options)
    out = jaxllm.generate(model, None, LENGTHS, KEY, embeds=jaxllm.embed(model, TOKENS), **options)
    assert out.tokens.tolist() == desired.tokens.tolist()
    assert_close(out.logprobs, desired.logprobs)
    assert out.sequences[2, :9].tolist() == [0] * 4 + out.tokens[2].tolist()


@pytest.mark.slow
def test_across_longropes_trained_length_generate_goes_on_and_prefill_refuses(tmp_path):
    folder = write_variant(tmp_path, **references()["variants"]["longrope"]["recipe"])
    model, tokens = jaxllm.load(folder, dtype="float32"), np.array([LONG_TOKENS])
    embeds, options = jaxllm.embed(model, tokens), {"max_tokens": 10, "n": 2, "ignore_eos": True}
    out = jaxllm.generate(model, None, None, KEY, embeds=embeds[:, :60], **options)
    assert_close(out.logprobs, jaxllm.generate(model, tokens[:, :60], None, KEY, **options).logprobs)

    _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 120), None, embeds=embeds[:, :50])
    with pytest.raises(ValueError, match="came as embeds"):
        jaxllm.prefill(model, cache, None, embeds=embeds[:, 50:])
    logits, cache = jaxllm.prefill(model, cache, tokens[:, 50:])
    assert np.isnan(logits).all() and cache.lengths == 50
    _, cache = jaxllm.prefill(model, cache.truncate(0), tokens[:, :50])
    logits, _ = jaxllm.prefill(model, cache, None, embeds=embeds[:, 50:])
    assert_close(logits, jaxllm.forward(model, tokens)[:, -1])


def test_bad_embeds_are_named():
    model = on_mesh("gpt2", (2, 2))
    embeds, cache = np.zeros((2, 10, model.config.hidden_size)), jaxllm.init_cache(model, 2, 16)
    for tokens, given, message in (
        (TOKENS, embeds, "embeds take the place of tokens"),
        (None, None, "tokens may be None only with embeds"),
        (None, embeds[..., :3], "embeds must have shape"),
    ):
        with pytest.raises(ValueError, match=message):
            jaxllm.prefill(model, cache, tokens, embeds=given)
        with pytest.raises(ValueError, match=message):
            jaxllm.generate(model, tokens, None, KEY, max_tokens=2, embeds=given)
