"""RoPE far along a sequence, and RoPE that depends on a sequence's length."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import (
    CHECKPOINTS,
    LONG_TOKENS,
    assert_close,
    cached_logprobs,
    logprobs,
    of_next_tokens,
    references,
    write_variant,
)

import jaxllm
from jaxllm.model.rope import turns
from pallas_kernels.attention.preparation import rotate

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["longrope", "dynamic"])
def stretched(request, tmp_path_factory):
    """A model that was trained on at most 64 tokens, and transformers' logprobs for 100."""
    recorded = references()["variants"][request.param]
    folder = write_variant(tmp_path_factory.mktemp(request.param), **recorded["recipe"])
    return jaxllm.load(folder, dtype="float32"), recorded["logprobs"]


def test_a_cache_uses_one_set_of_frequencies_from_its_first_token(stretched):
    model, recorded = stretched
    assert_close(of_next_tokens(cached_logprobs(model, LONG_TOKENS, decoded=70), LONG_TOKENS), recorded)


def test_each_generated_row_has_its_own_frequencies():
    model, lengths = jaxllm.load(CHECKPOINTS / "phi3-longrope", dtype="float32"), [28, 80]
    prompts = [LONG_TOKENS[:80]] * 2
    out = jaxllm.generate(model, prompts, lengths, jax.random.key(0), max_tokens=20, ignore_eos=True)
    for row, length in enumerate(lengths):
        tokens = out.sequences[row, : length + 20].tolist()
        assert_close(out.logprobs[row], of_next_tokens(logprobs(model, tokens), tokens)[-20:])


def test_the_engine_shares_pages_only_within_a_set_of_frequencies(stretched):
    model, recorded = stretched
    llm = jaxllm.LLM(model, page_size=16, max_len=112, max_batch=2)
    prompt = LONG_TOKENS[:34]
    llm.generate([prompt], max_tokens=2)
    first, second = (llm.generate([prompt], max_tokens=66, ignore_eos=True, seed=0)[0] for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 32)
    tokens = prompt + second.tokens
    assert_close(second.logprobs, of_next_tokens(logprobs(model, tokens), tokens)[-66:])
    assert_close(llm.score([LONG_TOKENS])[0], recorded)


def test_angles_at_position_16000_do_not_depend_on_the_dtype():
    rope = jaxllm.read_config("qwen3-8b").layers[0].rope
    ones = jnp.ones((1, 128), jnp.bfloat16)
    turned = jax.jit(lambda positions: rotate(ones, turns(positions, None, rope)))(np.array([16001]))
    exact = (1 + 1j) * np.exp(1j * 16001 * 1e6 ** -(np.arange(64) / 64))
    assert_close(turned[0], np.concatenate([exact.real, exact.imag]))
