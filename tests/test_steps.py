"""The pure functions, against transformers' logprobs for a tiny checkpoint."""

import functools
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from engine.tiny import no_compilation

import jaxllm

FOLDER = Path(__file__).parent / "data" / "checkpoints" / "llama3-rope"
TOKENS, LOGPROBS = (np.load(FOLDER / "expected.npz")[name] for name in ("tokens", "logprobs"))
ROWS = np.tile(TOKENS, (3, 1))
KEY = jax.random.key(0)


@pytest.fixture(scope="module")
def model():
    return jaxllm.load(FOLDER, dtype="float32")


def assert_logits_after(logits, counts):
    np.testing.assert_allclose(jax.nn.log_softmax(logits), LOGPROBS[np.array(counts) - 1], atol=2e-3)


def prefilled(model, lengths):
    return jaxllm.prefill(model, jaxllm.init_cache(model, 3, 48), ROWS[:, :20], lengths)


def test_prefill_appends_to_each_row_and_decode_skips_inactive_ones(model):
    logits, cache = prefilled(model, [20, 5, 1])
    assert_logits_after(logits, [20, 5, 1])
    logits, cache = jaxllm.prefill(model, cache, [TOKENS[20:40], [-1] * 20, TOKENS[1:21]], [7, 0, 20])
    assert_logits_after(logits[::2], [27, 21])
    logits, cache = jaxllm.decode(model, cache, [-1, TOKENS[5], TOKENS[21]], active=[False, True, True])
    assert_logits_after(logits[1:], [6, 22])
    assert cache.lengths.tolist() == [27, 6, 22]


def test_all_logits_gives_every_position(model):
    cache = jaxllm.init_cache(model, 3, 48)
    logits, _ = jaxllm.prefill(model, cache, ROWS[:, :20], [20, 5, 0], all_logits=True)
    assert_logits_after(logits[0], range(1, 21))
    assert_logits_after(logits[1, :5], range(1, 6))
    assert not logits[1, 5:].any() and not logits[2].any()


def test_take_forks_and_truncate_rewinds(model):
    _, cache = prefilled(model, [20, 5, 1])
    forked = cache.take([1, 0, 0]).truncate([48, 20, 9])
    logits, forked = jaxllm.decode(model, forked, TOKENS[[5, 20, 9]])
    assert_logits_after(logits, [6, 21, 10])
    mark = cache.lengths
    for _ in range(2):
        logits, cache = jaxllm.decode(model, cache, TOKENS[[20, 5, 1]])
        assert_logits_after(logits, [21, 6, 2])
        cache = cache.truncate(mark)


@pytest.mark.parametrize(("kv_heads", "kv_dtype"), [(1, None), (2, "int8")])
@pytest.mark.parametrize("shape", [(), (16,)], ids=["decode", "prefill"])
def test_a_step_copies_no_part_of_the_cache(shape, kv_heads, kv_dtype):
    settings = {"model_type": "llama", "hidden_size": 128, "num_attention_heads": 2, "vocab_size": 256}
    settings |= {"num_hidden_layers": 2, "intermediate_size": 128, "max_position_embeddings": 32768}
    settings["num_key_value_heads"] = kv_heads
    model, step = jaxllm.init(settings, KEY, dtype="bfloat16"), jaxllm.prefill if shape else jaxllm.decode
    cache, tokens = jaxllm.init_cache(model, 2, 32768, kv_dtype=kv_dtype), jnp.ones((2, *shape), jnp.int32)
    pools = jax.tree.leaves(cache.pages)
    memory = jax.jit(step, donate_argnums=1).lower(model, cache, tokens).compile().memory_analysis()
    assert memory.temp_size_in_bytes < pools[0].nbytes / 8

    addresses = [pool.unsafe_buffer_pointer() for pool in pools]
    _, cache = step(model, cache, tokens)
    assert all(pool.is_deleted() for pool in pools)
    assert [pool.unsafe_buffer_pointer() for pool in jax.tree.leaves(cache.pages)] == addresses


def test_the_steps_run_inside_a_callers_scan(model):
    @functools.partial(jax.jit, donate_argnums=1)
    def run(model, cache, tokens):
        _, cache = jaxllm.prefill(model, cache, tokens[:, :40], jnp.full(3, 40))
        return jax.lax.scan(lambda c, t: jaxllm.decode(model, c, t)[::-1], cache, tokens[:, 40:].T)

    _, logits = run(model, jaxllm.init_cache(model, 3, 48), ROWS)
    assert_logits_after(logits[:, 2], range(41, 49))


def test_bad_device_values_give_nan_in_their_own_row(model):
    _, cache = prefilled(model, [20, 20, 20])
    logits, cache = jaxllm.decode(model, cache, jnp.array([256, TOKENS[20], -1]))
    assert np.isnan(logits[::2]).all()
    assert_logits_after(logits[1:2], [21])

    _, cache = prefilled(model, [20, 20, 1])
    _, cache = jaxllm.prefill(model, cache, ROWS[:, 20:40], [20, 0, 0])
    logits, cache = jaxllm.prefill(model, cache, ROWS[:, 20:40], jnp.array([9, 20, 21]))
    assert np.isnan(logits[::2]).all()
    assert_logits_after(logits[1:2], [40])
    assert cache.lengths.tolist() == [40, 40, 1]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda m, c: jaxllm.prefill(m, c, [[1, 256]]), r"tokens\[0, 1\] is 256, but must be from 0 to 255"),
        (lambda m, c: jaxllm.prefill(m, c, [[]]), "tokens is empty"),
        (lambda m, c: jaxllm.prefill(m, c, [[1.5]]), "tokens must hold integers"),
        (lambda m, c: jaxllm.prefill(m, c, [[1], [2]]), r"tokens must have shape \[1, any\]"),
        (lambda m, c: jaxllm.prefill(m, c, [[1]], [2]), r"lengths\[0\] is 2"),
        (lambda m, c: jaxllm.prefill(m, c, [[1] * 9]), "prompt 0 has 9 tokens, but the cache's max_len is 8"),
        (lambda m, c: jaxllm.decode(m, c, [-1]), "is -1"),
        (lambda m, c: c.take([1]), r"rows\[0\] is 1"),
        (lambda m, c: c.truncate(-1), r"lengths\[0\] is -1"),
        (lambda m, c: jaxllm.forward(m, [[1, 2], [3]]), "rows of tokens differ in length"),
        (lambda m, c: jaxllm.forward(m, [[1] * 513]), "513, more than the model's limit of 512"),
        (lambda m, c: jaxllm.init_cache(m, 0, 8), "batch must be a positive integer"),
        (lambda m, c: jaxllm.init_cache(m, True, 8), "batch must be a positive integer"),
        (lambda m, c: jaxllm.init_cache(m, 1, 8, kv_dtype="fp8"), "kv_dtype must be"),
        (lambda m, c: jaxllm.init_cache(m, 1, 8, max_rewind=-1), "max_rewind must be"),
        (lambda m, c: jaxllm.make_mesh(1.0), "data must be a positive integer, not 1.0"),
        (lambda m, c: jaxllm.init("qwen3-8b", KEY, dtype=3), "dtype must be one of .*, not 3"),
        (lambda m, c: jaxllm.sample([0.5, 1.0], KEY), r"logits must have shape \[batch, vocabulary\]"),
        (lambda m, c: jaxllm.generate(m, [[1], [2]], [1, 0], KEY), "prompt 1 is empty"),
        (lambda m, c: jaxllm.generate(m, [[1] * 300], None, KEY), "prompt 0 has 300 tokens; with max_tokens"),
        (lambda m, c: jaxllm.generate(m, [[1]], None, KEY, top_p=2), "top_p must be"),
    ],
)
def test_bad_host_values_raise_and_leave_the_cache_alone(model, call, cause):
    cache = jaxllm.init_cache(model, 1, 8)
    with pytest.raises(ValueError, match=cause):
        call(model, cache)
    assert not cache.pages[0].entries.is_deleted()


def test_decode_compiles_once_for_tokens_from_the_host_and_from_sample(model):
    logits, cache = jaxllm.decode(model, jaxllm.init_cache(model, 2, 16), [1, 2])
    tokens = jaxllm.sample(logits, jax.random.key(0))
    with no_compilation():
        jaxllm.decode(model, cache, tokens)
