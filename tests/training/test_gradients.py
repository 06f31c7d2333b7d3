"""`forward` and `score` under `jax.grad`: the values, the memory, and master weights."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import (
    DATA,
    GRADIENT_LENGTHS,
    assert_close,
    expected,
    gradient_tokens,
    of_next_tokens,
    on_mesh,
    probed,
    write_variant,
)

import jaxllm
from jaxllm.checkpoint.hf.slots import slots_by_path
from jaxllm.model.specs import weights
from pallas_kernels.attention import Scoring, causal_attention
from pallas_kernels.attention.xla import causal

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(256, size=(4, 12))
LENGTHS = [12, 5, 1, 9]


@jax.jit
@jax.grad
def gradients(model, tokens, lengths=None):
    return jaxllm.score(model, tokens, lengths).mean()


@pytest.mark.parametrize("name", GRADIENT_LENGTHS)
def test_gradients_equal_pytorchs(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.scoring.logits.LOGITS_AT_ONCE", 256 * 30)
    model = jaxllm.load(write_variant(tmp_path, name, {"max_position_embeddings": 2048}), dtype="float32")
    parts = weights(gradients(model, gradient_tokens(name)))
    with np.load(DATA / "gradients.npz") as recorded:
        assert len(parts) == sum(key.startswith(name) for key in recorded)
        for path, slot in slots_by_path(model).items():
            (ours,), theirs = (
                jax.tree.leaves(parts[path]),
                recorded[f"{name}/{slot.name.removesuffix('.weight')}.weight"],
            )
            assert np.abs(probed(np.asarray(ours)) - theirs).max() < 1e-4 * np.abs(theirs).max(), path


@pytest.mark.parametrize("sizes", [(1, 2), (2, 2), (2, 4), (1, 8)], ids="{0[0]}x{0[1]}".format)
def test_gradients_do_not_depend_on_the_mesh(sizes):
    """There are 2 KV heads."""
    one, many = (
        gradients(on_mesh("llama3-rope", each), TOKENS, np.array(LENGTHS)) for each in ((1, 1), sizes)
    )
    for actual, desired in zip(jax.tree.leaves(many), jax.tree.leaves(one), strict=True):
        assert np.abs(np.asarray(actual) - np.asarray(desired)).max() < 1e-4 * np.abs(desired).max()


@pytest.mark.parametrize("scoring", [Scoring(0.3), Scoring(0.3, 66, 2.0), Scoring(0.3, 5)], ids=str)
def test_attention_by_blocks_and_its_gradient_equal_the_formula_in_float64(scoring, monkeypatch):
    def formula(q, k, v):
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, axis=2)) * scoring.scale
        if scoring.soft_cap:
            logits = scoring.soft_cap * jnp.tanh(logits / scoring.soft_cap)
        distance = np.subtract.outer(np.arange(200), np.arange(200))
        weights = jax.nn.softmax(logits, where=(distance >= 0) & (distance < (scoring.window or 200)))
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, axis=2))

    monkeypatch.setattr(causal, "BLOCK", 64)
    rng = np.random.default_rng(0)
    arrays = [rng.normal(size=(2, 200, heads, 8)) for heads in (4, 4, 2, 2)]
    ours = both_ways(functools.partial(causal_attention, scoring=scoring, backend="xla"), *arrays)
    with jax.enable_x64():
        np.testing.assert_allclose(*map(flat, (ours, both_ways(formula, *arrays))), atol=2e-5)


@pytest.mark.parametrize("length", [40, 200], ids=["one block", "four blocks"])
def test_sinks_and_their_gradient_equal_one_more_column_of_logits_in_float64(length, monkeypatch):
    def formula(q, k, v, sinks):
        logits = jnp.einsum("bqhd,bkhd->bhqk", q, k.repeat(2, axis=2)) * 0.3
        distance = np.subtract.outer(np.arange(length), np.arange(length))
        logits = jnp.where((distance >= 0) & (distance < 66), logits, -np.inf)
        column = jnp.broadcast_to(sinks[:, None, None], (2, 4, length, 1))
        weights = jax.nn.softmax(jnp.concatenate([logits, column], -1))[..., :-1]
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v.repeat(2, axis=2))

    def ours(q, k, v, sinks):
        return causal_attention(q, k, v, Scoring(0.3, 66), backend="xla", sinks=sinks)

    monkeypatch.setattr(causal, "BLOCK", 64)
    rng = np.random.default_rng(0)
    q, k, v, cotangent = (rng.normal(size=(2, length, heads, 8)) for heads in (4, 2, 2, 4))
    arrays = cotangent, q, k, v, np.array([3, -np.inf, 200, 0.5])
    found = both_ways(ours, *arrays)
    with jax.enable_x64():
        np.testing.assert_allclose(flat(found), flat(both_ways(formula, *arrays)), atol=2e-5, equal_nan=False)


@functools.partial(jax.jit, static_argnums=0)
def both_ways(function, cotangent, *arrays):
    out, backward = jax.vjp(function, *arrays)
    return out, *backward(cotangent)


def flat(arrays):
    return np.concatenate([np.ravel(array) for array in jax.tree.leaves(arrays)])


def test_a_long_gradient_holds_neither_all_scores_nor_all_logits():
    length, vocab = 16384, 65536
    settings = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "vocab_size": vocab}
    settings |= {"intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": length}
    model = jaxllm.init(settings, KEY, dtype="float32")
    compiled = gradients.lower(model, jax.ShapeDtypeStruct((1, length), jnp.int32)).compile()
    shapes = set(re.findall(r"\w\[([\d,]+)\]", compiled.as_text()))
    assert max(np.prod(list(map(int, shape.split(",")))) for shape in shapes) < length * length / 2


def test_score_gives_transformers_logprobs_and_zero_on_any_padding():
    tokens, recorded = expected("qwen3")
    padded = jnp.array([tokens, [*tokens[:20], *[-7] * 28], tokens, tokens, [999] * 48])
    scores = np.asarray(jaxllm.score(on_mesh("qwen3"), padded, jnp.array([48, 20, 0, 49, 48])))
    assert_close(scores[0], of_next_tokens(recorded, tokens))
    np.testing.assert_allclose(scores[1, :19], scores[0, :19], atol=1e-5)
    assert not scores[1, 19:].any() and not scores[2].any() and np.isnan(scores[3:]).all()
    with pytest.raises(ValueError, match=r"tokens\[0, 1\] is 999"):
        jaxllm.score(on_mesh("qwen3"), [[1, 999]])


def test_an_unknown_last_token_that_starts_a_block_of_attention_gives_nan(monkeypatch):
    monkeypatch.setattr(causal, "BLOCK", 64)
    assert np.isnan(jaxllm.score(on_mesh("qwen3"), jnp.array([[*range(64), 999]]))).all()


def test_padding_does_not_change_which_frequencies_a_row_gets():
    tokens, recorded = expected("phi3-longrope")
    scores = jaxllm.score(on_mesh("phi3-longrope"), np.pad(tokens, (0, 52))[None], [48])
    assert_close(scores[0, :47], of_next_tokens(recorded, tokens))


def test_master_weights_get_float32_gradients_and_compute_as_the_narrow_model_does(tmp_path):
    narrow, master = (
        on_mesh("qwen3", dtype="bfloat16"),
        on_mesh("qwen3", dtype="bfloat16", param_dtype="float32"),
    )
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(master), jax.tree.leaves(on_mesh("qwen3")))
    ours, exact = gradients(master, TOKENS), gradients(on_mesh("qwen3"), TOKENS)
    assert {array.dtype.name for array in jax.tree.leaves(ours)} == {"float32"}
    assert 0 < np.linalg.norm(flat(ours) - flat(exact)) < 0.05 * np.linalg.norm(flat(exact))
    outs = [jaxllm.generate(model, TOKENS, None, KEY, max_tokens=3) for model in (master, narrow)]
    np.testing.assert_array_equal(outs[0].logprobs, outs[1].logprobs)
    assert jaxllm.LLM(master).model.embedding.dtype == jnp.bfloat16

    trained = jax.tree.map(lambda weight, gradient: weight + 1e-4 * gradient, master, ours)
    for format in ("orbax", "hf"):
        jaxllm.save(trained, tmp_path / format, format=format)
        again = jaxllm.load(tmp_path / format, dtype="bfloat16", param_dtype="float32")
        np.testing.assert_array_equal(flat(again), flat(trained))
    with pytest.raises(ValueError, match="param_dtype must be one of float32, not 'bfloat16'"):
        on_mesh("qwen3", param_dtype="bfloat16")
