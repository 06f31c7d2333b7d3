"""`embed`, `hidden`, `unembed` and `map_logits`, and scoring at a temperature."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
from checkpoints import DATA, HIDDEN_STATES, assert_close, expected, log_softmax, on_mesh

import jaxllm

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(256, size=(4, 12))
LENGTHS = np.array([12, 5, 1, 9])


def entropy(logits):
    logprobs = jax.nn.log_softmax(logits)
    return -(jnp.exp(logprobs) * logprobs).sum(-1)


@pytest.mark.parametrize("name", HIDDEN_STATES)
def test_the_three_stages_are_transformers(name):
    model, (tokens, logprobs) = on_mesh(name, (1, 2)), expected(name)
    embedded = jaxllm.embed(model, tokens[None, :16])
    states = jaxllm.hidden(model, None, embeds=embedded)
    with np.load(DATA / "hidden_states.npz") as recorded:
        assert_close(embedded, recorded[f"{name}/first"])
        assert_close(states, recorded[f"{name}/last"])
    assert_close(log_softmax(jaxllm.unembed(model, states[0])), logprobs[:16])


def test_padding_gives_zeros_whatever_it_holds():
    model, real = on_mesh("qwen3", (2, 2)), np.arange(12)[:, None] < LENGTHS[:, None, None]
    whole = np.asarray(jaxllm.hidden(model, TOKENS))
    embeds = np.where(real, jaxllm.embed(model, TOKENS), np.nan)
    for states in jaxllm.hidden(model, TOKENS, LENGTHS), jaxllm.hidden(model, None, LENGTHS, embeds=embeds):
        np.testing.assert_allclose(states, np.where(real, whole, 0), atol=1e-5)
    assert jaxllm.unembed(model, whole[0, 0]).shape == (256,)


def test_the_gradient_of_embeds_is_the_slope_of_the_score():
    model = on_mesh("qwen3", (2, 1))
    embeds = np.asarray(jaxllm.embed(model, TOKENS))
    step = 0.01 * embeds.std() * np.random.default_rng(0).normal(size=embeds.shape).astype(np.float32)

    def total(embeds):
        return jaxllm.score(model, TOKENS, LENGTHS, embeds=embeds).sum()

    np.testing.assert_allclose(total(embeds), jaxllm.score(model, TOKENS, LENGTHS).sum(), rtol=1e-6)
    slope = (total(embeds + step) - total(embeds - step)) / 2
    np.testing.assert_allclose((jax.grad(total)(embeds) * step).sum(), slope, rtol=1e-2)


@pytest.mark.parametrize("sizes", [(1, 1), (2, 2)], ids=str)
def test_map_logits_and_its_gradient_equal_those_of_all_the_logits(sizes, monkeypatch):
    monkeypatch.setattr("jaxllm.scoring.logits.LOGITS_AT_ONCE", 256 * 5)  # The last slice is not full.
    weights = np.random.default_rng(0).uniform(1, 2, TOKENS.shape).astype(np.float32)

    def measure(logits, given):
        return {"entropy": entropy(logits / given["weight"][..., None]), "best": jax.lax.top_k(logits, 3)[0]}

    def by_slices(model):
        return jaxllm.map_logits(model, jaxllm.hidden(model, TOKENS), measure, {"weight": weights})

    def at_once(model):
        return measure(jaxllm.forward(model, TOKENS), {"weight": weights})

    def with_gradient(function, model):
        results, backward = jax.vjp(function, model)
        return jax.tree.leaves((results, backward(jax.tree.map(jnp.ones_like, results))))

    run = jax.jit(with_gradient, static_argnums=0)
    for actual, desired in zip(
        run(by_slices, on_mesh("gemma3", sizes)), run(at_once, on_mesh("gemma3")), strict=True
    ):
        np.testing.assert_allclose(actual, desired, atol=1e-4 * np.abs(desired).max())


def test_map_logits_sees_its_function_as_it_is_now():
    model, scale = on_mesh("qwen3"), [1.0]
    states, logits = jaxllm.hidden(model, TOKENS), np.asarray(jaxllm.forward(model, TOKENS), np.float64)

    def scaled_entropy(logits):
        return entropy(logits * scale[0])

    for scale[0] in (1.0, 3.0):
        desired = scipy.special.entr(scipy.special.softmax(logits * scale[0], -1)).sum(-1)
        np.testing.assert_allclose(jaxllm.map_logits(model, states, scaled_entropy), desired, atol=1e-4)


def test_the_gradient_of_entropy_takes_at_most_twice_the_memory_of_scores():
    settings = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "intermediate_size": 64}
    settings |= {"vocab_size": 151936, "num_hidden_layers": 1, "max_position_embeddings": 4096}
    model = jax.eval_shape(lambda: jaxllm.init(settings, KEY, dtype="float32"))

    def memory(function):
        lowered = jax.jit(jax.grad(lambda *given: function(*given).mean())).lower(
            model, np.zeros((4, 4096), np.int32)
        )
        return lowered.compile().memory_analysis().temp_size_in_bytes

    of_entropy = memory(lambda model, tokens: jaxllm.map_logits(model, jaxllm.hidden(model, tokens), entropy))
    print(f"entropy {of_entropy / 1e9:.2f} GB, score {(of_score := memory(jaxllm.score)) / 1e9:.2f} GB")
    assert of_entropy <= 2 * of_score < 4 * 4096 * 151936 * 4 / 2


def test_at_the_samplers_temperature_scores_are_its_sampling_logprobs():
    model, temperature = on_mesh("qwen3"), np.array([0.3, 0.7, 1.0, 2.0], np.float32)
    out = jaxllm.generate(model, TOKENS, None, KEY, max_tokens=6, temperature=temperature, ignore_eos=True)
    scores = jaxllm.score(model, out.sequences, temperature=temperature)
    np.testing.assert_allclose(scores[:, -6:], out.sampling_logprobs, atol=1e-4)
    np.testing.assert_array_equal(jaxllm.score(model, out.sequences, temperature=2)[3], scores[3])
    assert np.isnan(jaxllm.score(model, TOKENS, temperature=jnp.float32(0))).all()


STATES = np.zeros((4, 12, 64), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: jaxllm.score(m, TOKENS, temperature=0), "temperature must be a positive number"),
        (lambda m: jaxllm.score(m, TOKENS, temperature=np.nan), "temperature must be a positive number"),
        (lambda m: jaxllm.score(m, TOKENS, temperature=[1, 1]), r"temperature must have shape \[4\]"),
        (lambda m: jaxllm.score(m, None, embeds=STATES), "tokens are needed with embeds too"),
        (lambda m: jaxllm.score(m, TOKENS, embeds=STATES[:, :5]), r"embeds must have shape \[4, 12, 64\]"),
        (lambda m: jaxllm.forward(m, TOKENS, embeds=STATES), "embeds take the place of tokens"),
        (lambda m: jaxllm.hidden(m, None), "tokens may be None only with embeds"),
        (lambda m: jaxllm.hidden(m, None, embeds=STATES.astype(int)), "embeds must hold floats"),
        (lambda m: jaxllm.unembed(m, STATES[..., :3]), r"hidden must have shape \[any, any, 64\]"),
        (lambda m: jaxllm.map_logits(m, STATES, jnp.sum), "must return a row for each row of logits"),
        (lambda m: jaxllm.map_logits(m, STATES, jnp.add, TOKENS[:, 1:]), r"per_token\[0\] must be an array"),
    ],
)
def test_bad_arguments_are_refused_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call(on_mesh("qwen3"))
