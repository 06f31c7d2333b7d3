"""Whole generations on the GPU kernels, judged by float32 XLA's logprobs for the tokens that they drew."""

import functools

import jax
import numpy as np
import pytest

import jaxllm

SHAPE = {
    "model_type": "qwen3",
    "hidden_size": 512,
    "num_attention_heads": 16,
    "num_key_value_heads": 8,
    "head_dim": 64,
    "intermediate_size": 1024,
    "num_hidden_layers": 2,
    "vocab_size": 1024,
    "max_position_embeddings": 2048,
}
KEY, NEW_TOKENS, RNG = jax.random.key(0), 70, np.random.default_rng
PROMPTS = np.random.default_rng(0).integers(0, 1024, (2, 300))


def through_the_engine(model, n):
    llm = jaxllm.LLM(model, cache_tokens=16384, progress=False)
    completions = llm.generate(PROMPTS.tolist(), n=n, max_tokens=NEW_TOKENS, ignore_eos=True, seed=0)
    sequences = np.array([each.prompt_tokens + each.tokens for each in completions])
    return sequences, np.array([each.logprobs for each in completions])


def through_the_pure_function(model, n):
    out = jaxllm.generate(model, PROMPTS, None, KEY, n=n, max_tokens=NEW_TOKENS, ignore_eos=True)
    return np.asarray(out.sequences), np.asarray(out.logprobs)


def assert_exact_and_repeated(make, generate, n, kernels):
    def forward_logprobs(dtype):
        logits = jaxllm.forward(make(dtype=dtype, kernels="xla"), sequences)
        logprobs = np.asarray(jax.nn.log_softmax(logits))[:, -NEW_TOKENS - 1 : -1]
        return np.take_along_axis(logprobs, sequences[:, -NEW_TOKENS:, None], -1)[..., 0]

    model = make(dtype="bfloat16", kernels=kernels)
    sequences, logprobs = generate(model, n)
    exact = forward_logprobs("float32")
    errors, xla_errors = np.abs(logprobs - exact), np.abs(forward_logprobs("bfloat16") - exact)
    # The two round in different places, so their errors are two samples of the same noise.
    assert errors.mean() < 1.5 * xla_errors.mean() and errors.max() < 3 * xla_errors.max()
    np.testing.assert_array_equal(generate(model, n)[1], logprobs)


@pytest.mark.gpu
@pytest.mark.parametrize("kernels", ["hopper", "mma", "xla"])
@pytest.mark.parametrize("n", [1, 16], ids=["split keys", "shared pages"])
@pytest.mark.parametrize("generate", [through_the_engine, through_the_pure_function])
def test_generation_is_as_exact_as_bfloat16_allows_and_repeats_its_bits(generate, n, kernels):
    assert_exact_and_repeated(
        functools.partial(jaxllm.init, SHAPE, KEY, quantize="int4"), generate, n, kernels
    )


@pytest.mark.gpu
@pytest.mark.parametrize("generate", [through_the_engine, through_the_pure_function])
@pytest.mark.parametrize(
    "settings",
    [
        {"model_type": "qwen3_5_text", "full_attention_interval": 2, "head_dim": 256},
        {
            "model_type": "gemma4_text",
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "sliding_window": 100,
            "vocab_size_per_layer_input": 1024,
        },
    ],
    ids=["recurrent", "shared"],
)
def test_so_are_recurrent_layers_and_shared_caches(settings, generate):
    make = functools.partial(jaxllm.init, SHAPE | settings, KEY, quantize="int4")
    assert_exact_and_repeated(make, generate, 2, "hopper")


def with_floats(**options):
    return jaxllm.init(SHAPE, KEY, **options)


def with_branch_norms(**options):
    model, rng = jaxllm.init(SHAPE | {"model_type": "gemma3_text"}, KEY, quantize="int4", **options), RNG(0)
    return jax.tree.map(lambda a: a + rng.normal(0, 0.2, a.shape) if a.ndim == 1 else a, model)


def with_adapters(**options):
    model, rng = jaxllm.init(SHAPE, KEY, quantize="int4", **options), RNG(0)
    trainable, frozen = jaxllm.split(
        jaxllm.add_lora(model, KEY, 12, alpha=30, targets=["q", "v", "up", "down"])
    )
    return jaxllm.combine(jax.tree.map(lambda a: a + rng.normal(0, 0.03, a.shape), trainable), frozen)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("make", "generate", "n"),
    [
        (with_floats, through_the_engine, 1),
        (with_branch_norms, through_the_engine, 1),
        (with_adapters, through_the_engine, 1),
        (with_adapters, through_the_pure_function, 20),
    ],
)
def test_so_is_each_kind_of_chain(make, generate, n):
    assert_exact_and_repeated(make, generate, n, "hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("batch", [1, 16])
def test_a_whole_8b_model_is_as_exact_as_bfloat16_allows_and_repeats_its_bits(batch):
    tokens = np.random.default_rng(0).integers(0, 128256, (batch, 68))

    def decoded_logits(model):
        _, cache = jaxllm.prefill(model, jaxllm.init_cache(model, batch, 128), tokens[:, :64])
        steps = []
        for column in tokens[:, 64:].T:
            logits, cache = jaxllm.decode(model, cache, column)
            steps.append(logits)
        return np.stack(steps, 1)

    def llama(dtype, kernels):
        return jaxllm.init("llama-3.1-8b", KEY, quantize="int4", dtype=dtype, kernels=kernels)

    exact, xla = (
        np.asarray(jaxllm.forward(llama(dtype, "xla"), tokens)[:, 64:]) for dtype in ("float32", "bfloat16")
    )
    model = llama("bfloat16", "hopper")
    logits = decoded_logits(model)
    assert np.abs(logits - exact).mean() < 1.25 * np.abs(xla - exact).mean()
    np.testing.assert_array_equal(decoded_logits(model), logits)


@pytest.mark.gpu
def test_64_bit_types_in_the_callers_program_change_no_logit():
    model = jaxllm.init(SHAPE, KEY, quantize="int4", dtype="bfloat16")

    def logits():
        first, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 2, 512), PROMPTS)
        return np.stack([first, jaxllm.decode(model, cache, PROMPTS[:, 0])[0]])

    usual = logits()
    with jax.enable_x64():
        np.testing.assert_array_equal(logits(), usual, strict=True)


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
def test_checked_drafts_have_the_logprobs_that_scoring_gives(kv_dtype):
    model = jaxllm.init(SHAPE, KEY, quantize="int4", dtype="bfloat16")
    llm = jaxllm.LLM(model, cache_tokens=4096, kv_dtype=kv_dtype, speculate="ngram", progress=False)
    # So few tokens are allowed that the text repeats, and drafts are accepted.
    options = {"logit_bias": {5: 100, 7: 100}, "temperature": 0, "max_tokens": 200, "ignore_eos": True}
    (completion,) = llm.generate([PROMPTS[0].tolist()], **options)
    (scores,) = llm.score([completion.prompt_tokens + completion.tokens])
    assert llm.stats.drafts_accepted > 20
    assert np.abs(scores[-200:] - completion.logprobs).mean() < 0.02


@pytest.mark.gpu
def test_adapters_and_a_hook_sample_and_train_as_in_float32():
    def steer(state, layer, x, positions):
        return x + 0.5 * (layer == 0), state

    def adapted(dtype):
        model = jaxllm.add_lora(jaxllm.init(SHAPE, KEY, quantize="int4", dtype=dtype), KEY)
        trainable, frozen = jaxllm.split(model)
        rng = np.random.default_rng(0)
        return jax.tree.map(lambda array: array + rng.normal(0, 0.03, array.shape), trainable), frozen

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradients(trainable, frozen, sequences):
        logprobs, _ = jaxllm.score(jaxllm.combine(trainable, frozen), sequences, hook=steer)
        return logprobs.mean(), logprobs[:, -NEW_TOKENS:]

    model, prompts = jaxllm.combine(*adapted("bfloat16")), np.tile(PROMPTS, 2)
    out, _ = jaxllm.generate(model, prompts, None, KEY, max_tokens=NEW_TOKENS, ignore_eos=True, hook=steer)
    (exact, scores), (ours, narrow_scores) = (
        gradients(*adapted(dtype), out.sequences) for dtype in ("float32", "bfloat16")
    )
    assert np.abs(out.logprobs - scores).mean() < 1.5 * np.abs(narrow_scores - scores).mean()
    exact, ours = (np.concatenate([np.ravel(x) for x in jax.tree.leaves(each)]) for each in (exact, ours))
    assert np.linalg.norm(ours - exact) < 0.05 * np.linalg.norm(exact)


@pytest.mark.gpu
def test_each_long_examples_gradient_is_as_in_float32():
    tokens = np.random.default_rng(0).integers(100, size=(2, 1, 700))
    gradient = jax.grad(lambda model, tokens, length: jaxllm.score(model, tokens, length).mean())
    each = jax.jit(jax.vmap(gradient, (None, 0, 0)))
    exact, ours = (
        jax.tree.leaves(each(jaxllm.init(SHAPE, KEY, dtype=dtype), tokens, np.array([[700], [333]])).layers)
        for dtype in ("float32", "bfloat16")
    )
    for actual, desired in zip(ours, exact, strict=True):
        assert np.linalg.norm(np.float32(actual) - desired) < 0.05 * np.linalg.norm(desired)


@pytest.mark.gpu
def test_the_entropy_of_packed_rows_and_its_gradient_are_as_in_float32():
    tokens, segment_ids = RNG(0).integers(1024, size=(2, 1100)), np.arange(1100) // np.array([[300], [550]])

    def entropy(logits):
        return jax.scipy.special.entr(jax.nn.softmax(logits)).sum(1)

    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def gradients(model):
        entropies = jaxllm.map_logits(model, jaxllm.hidden(model, tokens, segment_ids=segment_ids), entropy)
        return entropies.mean(), entropies

    exact, ours = (gradients(jaxllm.init(SHAPE, KEY, dtype=dtype)) for dtype in ("float32", "bfloat16"))
    for actual, desired in zip(jax.tree.leaves(ours), jax.tree.leaves(exact), strict=True):
        assert np.linalg.norm(np.float32(actual) - desired) < 0.05 * np.linalg.norm(desired)
