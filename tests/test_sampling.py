import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.tiny import no_compilation
from scipy import special, stats

from jaxllm.sampling import best_tokens, draw, sample

VOCAB = 700  # Three chunks, the last one partial.
LOGITS = (2 * np.random.default_rng(0).standard_normal(VOCAB)).astype(np.float32)
jitted_draw = jax.jit(draw)


def exact_distribution(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The filters as they are defined, by sorting, in float64."""
    order = np.argsort(-logits)
    probs = special.softmax(logits[order].astype(np.float64) / temperature)
    probs[probs < min_p * probs[0]] = 0
    if top_k > 0:
        probs[top_k:] = 0
    if top_p < 1:
        probs[np.cumsum(probs) - probs >= top_p * probs.sum()] = 0
    return (probs / probs.sum())[np.argsort(order)]


def draw_rows(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    keys = jax.random.split(jax.random.key(1), len(logits))
    options = [np.full(len(logits), value, np.float32) for value in (temperature, top_k, top_p, min_p)]
    return jax.device_get(jitted_draw(logits, keys, *options))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"temperature": 0.6},
        {"temperature": 3.0, "top_k": 25},
        {"top_k": -1},
        {"top_k": VOCAB + 1},
        {"top_p": 0.8},
        {"min_p": 0.02},
        {"temperature": 1.5, "top_k": 60, "top_p": 0.9, "min_p": 0.01},
    ],
    ids=str,
)
def test_frequencies_match_the_exact_distribution(options):
    draws = 4000
    tokens, logprobs, sampling_logprobs = draw_rows(np.tile(LOGITS, (draws, 1)), **options)
    probs = exact_distribution(LOGITS, **options)
    np.testing.assert_allclose(sampling_logprobs, np.log(probs[tokens]), atol=1e-5)
    np.testing.assert_allclose(logprobs, special.log_softmax(LOGITS)[tokens], atol=1e-5)

    observed, expected = np.bincount(tokens, minlength=VOCAB), draws * probs
    common = expected >= 5
    cells = [(observed[token], expected[token]) for token in np.flatnonzero(common)]
    if expected[~common].any():
        cells.append((observed[~common].sum(), expected[~common].sum()))
    assert stats.chisquare(*zip(*cells, strict=True)).pvalue > 1e-3


def test_each_row_is_filtered_exactly_by_its_own_values():
    rng = np.random.default_rng(2)
    rows = 64
    logits = (rng.standard_normal((rows, VOCAB)) + rng.uniform(-3, 3, (rows, 1))).astype(np.float32)
    options = {
        "temperature": rng.uniform(0.3, 2, rows),
        "top_k": rng.integers(-1, VOCAB + 50, rows),
        "top_p": rng.choice([0.1, 0.5, 0.95, 1.0], rows),
        "min_p": rng.choice([0, 0.01, 0.3], rows),
    }
    tokens, _, sampling_logprobs = draw_rows(logits, **options)
    for row, token in enumerate(tokens):
        probs = exact_distribution(logits[row], **{name: values[row] for name, values in options.items()})
        assert sampling_logprobs[row] == pytest.approx(np.log(probs[token]), abs=1e-5)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0},
        {"temperature": 1e-4},
        {"temperature": 1e-38},
        {"top_p": 1e-8},
        {"top_k": 1, "top_p": 0.8},
        {"top_k": 1, "temperature": 1e9},
        {"min_p": 1.0},
    ],
    ids=str,
)
def test_extreme_values_give_the_best_token(options):
    tokens, _, sampling_logprobs = draw_rows(np.tile(LOGITS, (64, 1)), **options)
    assert (tokens == LOGITS.argmax()).all()
    np.testing.assert_allclose(sampling_logprobs, 0, atol=1e-6)


@pytest.mark.parametrize("temperature", [0.0, 1.0])
def test_a_broken_row_gives_nan_and_touches_no_other(temperature):
    clean = np.tile(LOGITS, (64, 1))
    clean[:, ::2] = -np.inf
    broken = clean.copy()
    broken[0, 5], broken[1, 5], broken[2], broken[3] = np.nan, np.inf, -np.inf, np.nan
    tokens, logprobs, sampling_logprobs = draw_rows(broken, temperature, top_k=9, top_p=0.9)
    assert ((tokens >= 0) & (tokens < VOCAB)).all()
    assert np.isnan(logprobs[:4]).all() and np.isnan(sampling_logprobs[:4]).all()
    assert np.isfinite(logprobs[4:]).all() and (tokens[4:] % 2 == 1).all()
    np.testing.assert_array_equal(tokens[4:], draw_rows(clean, temperature, top_k=9, top_p=0.9)[0][4:])


def test_sample_is_the_same_inside_a_jit_and_with_filters_that_are_off():
    logits, key = jnp.tile(LOGITS, (3, 1)), jax.random.key(0)
    tokens = sample(logits, key, temperature=[0, 5.0, 5.0])
    assert tokens.dtype == jnp.int32 and tokens[0] == LOGITS.argmax() and tokens[1] != tokens[2]
    inside = jax.jit(lambda t, k: sample(logits, key, temperature=[0, t, t], top_k=k))(5.0, 0)
    np.testing.assert_array_equal(inside, tokens)
    with no_compilation():
        for temperature in (0, 0.7, [0.7, 0, 1], np.arange(3)):
            sample(logits, key, temperature=temperature)


@pytest.mark.parametrize(
    "options",
    [
        {"temperature": -1},
        {"temperature": float("nan")},
        {"temperature": None},
        {"temperature": [1.0, 1.0]},
        {"top_k": 2.5},
        {"top_k": -2},
        {"top_p": 0},
        {"top_p": "high"},
        {"min_p": 1.5},
    ],
    ids=str,
)
def test_bad_values_are_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        sample(jnp.zeros((3, 8)), jax.random.key(0), **options)


@pytest.mark.parametrize("vocab", [40, 9000])
def test_best_tokens_equal_a_sort(vocab):
    logits = np.random.default_rng(3).standard_normal((4, vocab)).astype(np.float32)
    logits[0, 10:30] += 10  # All of the best in one chunk.
    tokens, values = jax.jit(best_tokens, static_argnums=1)(logits, 20)
    np.testing.assert_array_equal(tokens, np.argsort(-logits)[:, :20])
    np.testing.assert_array_equal(values, -np.sort(-logits)[:, :20])


def test_the_search_that_accelerators_use_keeps_the_same_tokens(monkeypatch):
    logits, options = np.tile(LOGITS, (64, 1)), (1.5, np.arange(64.0), np.linspace(0.1, 1, 64))
    keys = jax.random.split(jax.random.key(1), 64)
    here = jitted_draw(logits, keys, *options)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda cpu, default: default())
    elsewhere = jax.jit(lambda *given: draw(*given))(logits, keys, *options)
    np.testing.assert_allclose(here, elsewhere, atol=1e-6)
