"""The pure `generate`, against `forward`, which has no cache and no loop."""

import dataclasses
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.tiny import no_compilation

import jaxllm

KEY = jax.random.key(0)
PROMPTS = np.random.default_rng(0).integers(3, 256, (4, 128))
LENGTHS = np.array([128, 64, 63, 1])  # On, before and far from the ends of pages.
OPTIONS = {"max_tokens": 70, "n": 2, "ignore_eos": True, "stop_token_ids": [0]}


@pytest.fixture(scope="module")
def model():
    return jaxllm.load(Path(__file__).parent / "data" / "checkpoints" / "qwen3", dtype="float32")


def test_samples_have_the_logprobs_that_forward_gives_their_sequences(model):
    temperatures = np.array([0, 0.7, 1, 1.5])
    out = jaxllm.generate(model, PROMPTS, LENGTHS, KEY, temperature=temperatures, **OPTIONS)
    out, logits = jax.device_get((out, jaxllm.forward(model, out.sequences)))
    assert not out.failed.any() and out.lengths.max() == 70
    for row, count in enumerate(out.lengths):
        start, temperature, tokens = LENGTHS[row // 2], temperatures[row // 2], out.tokens[row, :count]
        assert out.sequences[row, : start + count].tolist() == [*PROMPTS[row // 2, :start], *tokens]
        own = logits[row, start - 1 : start - 1 + count].astype(np.float64)
        for actual, scaled in ((out.logprobs, own), (out.sampling_logprobs, own / max(temperature, 1e-9))):
            expected = scaled[np.arange(count), tokens] - np.logaddexp.reduce(scaled, axis=-1)
            np.testing.assert_allclose(actual[row, :count], expected, atol=1e-4)
    assert (out.tokens[0] == out.tokens[1]).all() and (out.tokens[2] != out.tokens[3]).any()


def test_a_row_stops_at_its_stop_token_and_is_padded(model):
    free = jaxllm.generate(model, PROMPTS, LENGTHS, KEY, temperature=np.ones(4), **OPTIONS)
    stop = int(free.tokens[5, 9])
    with no_compilation():
        out = jaxllm.generate(
            model, PROMPTS, LENGTHS, KEY, temperature=1, **OPTIONS | {"stop_token_ids": [stop]}
        )
    count = free.tokens[5].tolist().index(stop) + 1
    assert (out.lengths[5], out.stopped[5]) == (count, True)
    assert out.tokens[5].tolist() == free.tokens[5, :count].tolist() + [0] * (70 - count)
    assert not out.logprobs[5, count:].any()
    assert out.stopped.tolist() == [stop in row for row in out.tokens.tolist()]


def test_inside_a_jit_bad_rows_fail_alone_and_eos_stops(model):
    @jax.jit
    def run(model, prompts, lengths):
        return jaxllm.generate(model, prompts, lengths, KEY, max_tokens=99, temperature=50.0)

    eos = tuple(range(100, 164))  # A quarter of the vocabulary, so that a hot row soon draws one.
    model = model.replace(config=dataclasses.replace(model.config, eos_token_ids=eos))
    out = run(model, jnp.asarray(PROMPTS).at[1, 0].set(256), jnp.array([0, 5, 128, 1]))
    assert out.failed[:2].all() and not out.lengths[:2].any()
    assert out.stopped.tolist() == [False, False, True, True]
    np.testing.assert_array_equal(np.isin(out.tokens[2:], eos).argmax(1), out.lengths[2:] - 1)


@pytest.mark.parametrize("arguments", [{"key": 0}, {"key": None}, {"stop_token_ids": 5}], ids=str)
def test_a_bad_argument_is_named(model, arguments):
    with pytest.raises(ValueError, match=f"{next(iter(arguments))} must"):
        jaxllm.generate(model, PROMPTS, LENGTHS, **{"key": KEY} | arguments)


def test_a_row_fails_at_the_models_limit_and_keeps_its_tokens(model):
    lengths = jnp.array([508, 3])
    out = jaxllm.generate(model, np.ones((2, 508), int), lengths, KEY, max_tokens=8, ignore_eos=True)
    assert (out.lengths.tolist(), out.failed.tolist()) == ([4, 8], [True, False])
