"""Several sequences in a row, each of which must come out as it does alone."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import NAMES, SPARSE, on_mesh

import jaxllm
from pallas_kernels.attention.xla import causal

# In blocks of 64: the second row has pairs that no sequence spans, and the first has none.
SIZES = [[100, 1, 70, 21], [30, 34, 64, 5, 40]]
WIDTH = 192
TOKENS = np.random.default_rng(0).integers(256, size=(2, WIDTH))
LENGTHS = np.array([sum(sizes) for sizes in SIZES])
# Ids may come again, and padding may continue the last.
SEGMENTS = np.array(
    [np.pad(np.repeat(np.arange(len(own)) % 2, own), (0, WIDTH - sum(own)), "edge") for own in SIZES]
)
SPANS = [(row, *span) for row, own in enumerate(SIZES) for span in itertools.pairwise(np.cumsum([0, *own]))]
APART = np.array([np.pad(TOKENS[row, start:end], (0, 100 - (end - start))) for row, start, end in SPANS])
APART_LENGTHS = np.concatenate(SIZES)
QUICK = ["gpt2", "phi3-longrope", "gpt-oss"]  # Learned positions; RoPE by length; a window and sinks.
FLOATS = [
    name
    for name in NAMES + SPARSE
    if not name.startswith(("awq", "ct-", "gptq", "fp8", "modelopt", "autoround"))
]


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(causal, "BLOCK", 64)


def packed(model):
    return jaxllm.score(model, TOKENS, LENGTHS, segment_ids=SEGMENTS)


def apart(model):
    """In the places that they have in the packed rows."""
    scores, result = jaxllm.score(model, APART, APART_LENGTHS), jnp.zeros((2, WIDTH - 1))
    for own, (row, start, end) in zip(scores, SPANS, strict=True):
        result = result.at[row, start : end - 1].set(own[: end - start - 1])
    return result


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=[pytest.mark.slow] * (n not in QUICK)) for n in FLOATS]
)
def test_packed_scores_equal_separate_ones(name):
    np.testing.assert_allclose(packed(on_mesh(name)), apart(on_mesh(name)), atol=1e-4, equal_nan=False)


def test_a_mask_goes_by_positions_in_the_segment():
    def sinks_and_chunks(query, key):
        return (key < 2) | (query // 16 == key // 16)

    model = on_mesh("qwen3")
    model = model.replace(
        layers=[each.replace(mixer=each.mixer.replace(mask=sinks_and_chunks)) for each in model.layers]
    )
    np.testing.assert_allclose(packed(model), apart(model), atol=1e-4, equal_nan=False)


@pytest.mark.slow
@pytest.mark.parametrize("sizes", [(1, 1), (2, 2)], ids=str)
def test_packed_gradients_equal_separate_ones(sizes):
    ours = jax.jit(jax.grad(lambda model: packed(model).mean()))(on_mesh("gpt-oss", sizes))
    desired = jax.jit(jax.grad(lambda model: apart(model).mean()))(on_mesh("gpt-oss"))
    for actual, each in zip(jax.tree.leaves(ours), jax.tree.leaves(desired), strict=True):
        np.testing.assert_allclose(actual, each, atol=1e-4 * max(np.abs(each).max(), 1e-3), equal_nan=False)


def test_short_rows_pack_in_one_block_and_embeddings_restart():
    model, tokens, ids = on_mesh("gpt2"), TOKENS[:1, :20], np.arange(20)[None] // 10
    embeds = jaxllm.embed(model, tokens, segment_ids=ids)
    logits = jaxllm.forward(model, None, embeds=embeds, segment_ids=ids)
    np.testing.assert_allclose(
        logits.reshape(2, 10, -1), jaxllm.forward(model, tokens.reshape(2, 10)), atol=1e-4
    )


def test_the_models_limit_is_on_a_segment_and_not_on_the_row():
    model = on_mesh("gpt2")
    limit = model.config.max_len
    tokens, ids = np.ones((2, limit + 8), np.int32), np.arange(limit + 8) // np.array([[limit], [limit + 1]])
    with pytest.raises(ValueError, match=f"row 1 has a segment of {limit + 1} tokens"):
        jaxllm.score(model, tokens, segment_ids=ids)
    scores = np.asarray(jaxllm.score(model, tokens, segment_ids=jnp.asarray(ids)))
    assert np.isfinite(scores[0]).all() and np.isnan(scores[1, :limit]).all()
