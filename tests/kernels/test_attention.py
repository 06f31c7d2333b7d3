import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from kernel_cases import APPENDS, BACKENDS, SEQUENCES, WHOLE_SEQUENCES

from pallas_kernels.attention import (
    KVPages,
    Preparation,
    RaggedBatch,
    Scoring,
    append_and_attend,
    causal_attention,
    empty_pages,
    paged_attention,
    write,
)
from pallas_kernels.attention.gpu.cascade import group_by_prefix


def attention_in_float64(q, keys, values, scoring, sinks=None):
    """The last `len(q)` tokens of one sequence."""
    q, keys, values = (a.astype(np.float64).swapaxes(0, 1) for a in (q, keys, values))
    keys, values = (a.repeat(len(q) // len(a), axis=0) for a in (keys, values))
    logits = q @ keys.swapaxes(1, 2) * scoring.scale
    if scoring.soft_cap:
        logits = scoring.soft_cap * np.tanh(logits / scoring.soft_cap)
    key = np.arange(keys.shape[1], dtype=np.int32)
    query = key[len(key) - q.shape[1] :, None]
    distance = query - key
    weights = np.exp(logits) * (distance >= 0) * (distance < (scoring.window or np.inf))
    if scoring.mask:
        weights *= np.asarray(scoring.mask(query, key)) | (distance == 0)
    unseen = 0 if sinks is None else np.exp(np.float64(sinks))[:, None, None]
    return (weights / (weights.sum(-1, keepdims=True) + unseen) @ values).swapaxes(0, 1)


def assert_close(actual, expected, case):
    errors = np.linalg.norm(np.asarray(actual, np.float64) - expected, axis=-1) / np.linalg.norm(
        expected, axis=-1
    )
    # int8 steps are 1/127 of a head's largest entry, and the softmax magnifies the keys' error.
    assert errors.max() < (6e-2 if case.kv_dtype == "int8" else 8e-3)


def poisoned(pages):
    return jax.tree.map(lambda a: jnp.full_like(a, 127 if a.dtype == jnp.int8 else jnp.nan), pages)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("name", SEQUENCES)
def test_attention_over_a_pool_of_nan_matches_float64(name, backend):
    case, rng = SEQUENCES[name], np.random.default_rng(1)
    pages, batch, tokens = case.layout(backend)
    totals = batch.cached + batch.new
    history = RaggedBatch(batch.page_table, np.cumsum(totals) - totals, 0 * totals, totals, int(totals.max()))
    q = rng.normal(size=(tokens, case.heads, case.dim)).astype(jnp.bfloat16)
    keys, values = rng.normal(size=(2, totals.sum() + 3, case.kv_heads, case.dim)).astype(jnp.bfloat16)

    @jax.jit
    def run(q, keys, values, pages, history, batch):
        pages = write(poisoned(pages), keys, values, history)
        return paged_attention(q, pages, batch, case.scoring, backend=backend, sinks=case.sinks)

    out, again = (np.asarray(run(q, keys, values, pages, history, batch), np.float64) for _ in range(2))
    for row, new, first, total in zip(batch.starts, batch.new, history.starts, totals, strict=True):
        if new:
            rows, own = slice(row, row + new), slice(first, first + total)
            expected = attention_in_float64(q[rows], keys[own], values[own], case.scoring, case.sinks)
            assert_close(out[rows], expected, case)
            np.testing.assert_array_equal(out[rows], again[rows])


def prepared_in_float64(x, scale, angles):
    x = x.astype(np.float64)
    if scale is not None:
        x = x / np.sqrt((x**2).mean(-1, keepdims=True) + 1e-6) * scale
    first, second = np.split(x, 2, axis=-1)
    turned = (first + 1j * second) * np.exp(1j * angles[:, None])
    return np.concatenate([turned.real, turned.imag], -1).astype(jnp.bfloat16)


@pytest.mark.parametrize("backend", [each for each in BACKENDS if "tpu" not in str(each)])
@pytest.mark.parametrize("name", APPENDS)
def test_appending_prepares_stores_and_attends(name, backend):
    case, rng = APPENDS[name], np.random.default_rng(1)
    pages, batch, tokens = case.layout(backend)
    stored = rng.normal(size=(2, batch.page_table.size, case.page_size, case.kv_heads, case.dim)).astype(
        jnp.bfloat16
    )
    old = [
        stored[:, ids].reshape(2, -1, case.kv_heads, case.dim)[:, :n]
        for ids, n in zip(batch.page_table, batch.cached, strict=True)
    ]
    starts = np.cumsum(batch.cached) - batch.cached
    history = RaggedBatch(batch.page_table, starts, 0 * starts, batch.cached, int(batch.cached.max()))
    q, k, v = (
        rng.normal(size=(tokens, n, case.dim)).astype(jnp.bfloat16)
        for n in (case.heads, case.kv_heads, case.kv_heads)
    )
    norms = tuple(rng.uniform(0.5, 1.5, (2, case.dim)).astype(np.float32)) if case.normed else None
    angles = rng.uniform(0, 7, (tokens, case.dim // 2))
    preparation = Preparation(norms, np.hstack([np.cos(angles), np.sin(angles)]).astype(np.float32))

    @jax.jit
    def run(q, k, v, preparation, pages, old, history, batch):
        before = write(poisoned(pages), *old, history)
        out, after = append_and_attend(
            q, k, v, preparation, before, batch, case.scoring, backend=backend, sinks=case.sinks
        )
        # Without the barrier, XLA may skip rounding the keys to bfloat16.
        return out, after, write(before, jax.lax.optimization_barrier(preparation.apply(q, k)[1]), v, batch)

    arguments = q, k, v, preparation, pages, np.concatenate(old, 1), history, batch
    (out, after, written), (again, _, _) = (jax.device_get(run(*arguments)) for _ in range(2))
    for actual, expected in zip(jax.tree.leaves(after), jax.tree.leaves(written), strict=True):
        np.testing.assert_allclose(np.float32(actual), np.float32(expected), rtol=2**-7, atol=1e-6)
    q, k = (
        prepared_in_float64(x, scale, angles) for x, scale in zip((q, k), norms or (None, None), strict=True)
    )
    for row, new, (keys, values) in zip(batch.starts, batch.new, old, strict=True):
        if new:
            rows = slice(row, row + new)
            keys, values = np.concatenate([keys, k[rows]]), np.concatenate([values, v[rows]])
            assert_close(
                out[rows], attention_in_float64(q[rows], keys, values, case.scoring, case.sinks), case
            )
            np.testing.assert_array_equal(out[rows], again[rows])


@pytest.mark.parametrize("backend", [each for each in BACKENDS if "tpu" not in str(each)])
@pytest.mark.parametrize("name", WHOLE_SEQUENCES)
def test_whole_sequences_match_float64_and_have_float32s_gradient(name, backend):
    case, rng = WHOLE_SEQUENCES[name], np.random.default_rng(1)
    ((_, length),) = case.lengths
    heads = case.heads, case.kv_heads, case.kv_heads, case.heads
    *arrays, cotangent = (
        rng.normal(size=(2, length, count, case.dim)).astype(jnp.bfloat16) for count in heads
    )

    def run(q, k, v, sinks, backend=backend):
        return causal_attention(q, k, v, case.scoring, backend=backend, sinks=sinks)

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(backend, arrays, cotangent):
        return jax.tree.leaves(
            jax.vjp(functools.partial(run, backend=backend), *arrays, case.sinks)[1](cotangent)
        )

    for out, *own in zip(jax.jit(run)(*arrays, case.sinks), *arrays, strict=True):
        assert_close(out, attention_in_float64(*own, case.scoring, case.sinks), case)
    with jax.default_matmul_precision("highest"):
        expected = gradients("xla", *jax.tree.map(np.float32, (arrays, cotangent)))
    found, repeated = (gradients(backend, arrays, cotangent) for _ in range(2))
    for ours, again, exact in zip(found, repeated, expected, strict=True):
        np.testing.assert_array_equal(ours, again)
        assert np.linalg.norm(np.float32(ours) - exact) < 8e-3 * np.linalg.norm(exact)


@pytest.mark.gpu
def test_whole_sequences_have_float32s_second_derivative():
    rng = np.random.default_rng(1)
    q, k, v = (rng.normal(size=(1, 600, heads, 64)).astype(jnp.bfloat16) for heads in (4, 2, 2))

    @functools.partial(jax.jit, static_argnums=0)
    def second(backend, q, k, v):
        def loss(k):
            return jnp.square(causal_attention(q, k, v, Scoring(0.1), backend=backend)).sum()

        return jax.grad(lambda k: jnp.square(jax.grad(loss)(k)).sum())(k)

    with jax.default_matmul_precision("highest"):
        exact = second("xla", *map(np.float32, (q, k, v)))
    assert np.linalg.norm(np.float32(second("hopper", q, k, v)) - exact) < 0.02 * np.linalg.norm(exact)


def test_sinks_of_another_shape_are_refused():
    q, k = jnp.zeros((1, 3, 4, 8)), jnp.zeros((1, 3, 2, 8))
    with pytest.raises(ValueError, match=r"each of 4 query heads, not the shape \(2,\)"):
        causal_attention(q, k, k, Scoring(1.0), backend="xla", sinks=jnp.zeros(2))


def test_neighbours_are_grouped_by_their_longest_common_prefixes():
    table = [
        [1, 2, 3, 4],
        [1, 2, 3, 5],
        [1, 6, 7, 8],
        [1, 6, 7, 9],
        [1, 6, 0, 0],
        [10, 0, 0, 0],
        [10, 0, 0, 0],
    ]
    batch = RaggedBatch(*map(jnp.array, (table, np.arange(7), [13, 13, 13, 13, 9, 3, 3], [1] * 7)), max_new=1)
    groups, shared = group_by_prefix(batch, page_size=4, multiple=4)
    assert (groups.new.tolist(), shared.tolist()) == ([2, 0, 3, 0, 0, 0, 0], [12, 12, 8, 8, 8, 0, 0])


def test_write_touches_only_the_new_tokens_slots():
    batch = RaggedBatch(*map(jnp.array, ([[2, 0], [1, 1]], [1, 0], [3, 2], [2, 0])), max_new=2)
    keys = jnp.arange(1.0, 5.0).reshape(4, 1, 1)
    entries = write(empty_pages(3, 1, 4, 1, jnp.float32, "xla"), keys, -keys, batch).entries[:, 0, :, :, 0]
    np.testing.assert_array_equal(entries[:, 0], [[3, 0, 0, 0], [0, 0, 0, 0], [0, 0, 0, 2]])
    np.testing.assert_array_equal(entries[:, 1], -entries[:, 0])


@pytest.mark.parametrize(("page_size", "dtype"), [(8, jnp.bfloat16), (48, jnp.bfloat16), (16, jnp.int8)])
def test_page_sizes_that_the_kernel_cannot_copy_are_refused(page_size, dtype):
    with pytest.raises(ValueError, match=f"power of two from .*, not {page_size}"):
        empty_pages(1, 1, page_size, 64, dtype, "hopper")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["xla", "hopper"])
def test_the_last_page_of_a_pool_of_more_than_two_to_the_31_elements(backend):
    count, scoring = 2**31 // (8 * 2 * 64 * 128) + 9, Scoring(0.1)
    q, keys, values = np.random.default_rng(0).normal(size=(3, 70, 8, 128)).astype(jnp.bfloat16)
    batch = RaggedBatch(*map(jnp.array, ([[3, count - 1]], [0], [0], [70])), max_new=70)

    @functools.partial(jax.jit, donate_argnums=0)
    def run(q, pages, batch):
        pages = write(pages, keys, values, batch)
        return paged_attention(q, pages, batch, scoring, backend=backend), pages

    out, pages = run(q, empty_pages(count, 8, 64, 128, jnp.bfloat16, backend), batch)
    assert pages.entries.size > 2**31
    np.testing.assert_array_equal(pages.entries[-1, :, 0, 5], keys[69])
    np.testing.assert_allclose(np.float64(out), attention_in_float64(q, keys, values, scoring), atol=2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["hopper", "mma"])
def test_more_tiles_than_most_axes_of_a_grid_can_hold(backend):
    rows, entries = np.arange(66000), np.random.default_rng(0).normal(size=(7, 2, 2, 16, 64))
    pages = KVPages(jnp.asarray(entries, jnp.bfloat16))
    batch = RaggedBatch(*map(jnp.array, (rows[:, None] % 7, rows, 0 * rows, 0 * rows + 1)), max_new=1)
    out = paged_attention(jnp.ones((66000, 2, 64), jnp.bfloat16), pages, batch, Scoring(0.1), backend=backend)
    np.testing.assert_allclose(np.float32(out), entries[rows % 7, :, 1, 0], rtol=2**-6)  # The only value.
