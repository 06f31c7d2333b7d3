"""Sliding layers in the pure functions, far past the length of their rings."""

import functools
import re

import described_gpus
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import DATA, assert_close, log_softmax, of_next_tokens, write_variant
from jax.sharding import AxisType, Mesh, NamedSharding, PartitionSpec
from windows import RECIPES, TOKENS

import jaxllm
from jaxllm.model import Part
from jaxllm.model.devices import total_bytes

KEY, MAX_LEN = jax.random.key(0), 1024
SHAPE = {"model_type": "llama", "hidden_size": 64, "num_attention_heads": 2, "vocab_size": 256}
SHAPE |= {"intermediate_size": 64, "max_position_embeddings": 32768}
WIDE = {"hidden_size": 512, "num_attention_heads": 4, "num_key_value_heads": 2, "intermediate_size": 1024}
MIXED = (0, 2, None, 130)  # 2 and 130 leave their rings no page to spare.


class Doubling(Part):
    """A mixer that keeps nothing."""

    def __call__(self, x, cache, context):
        return 2 * x, cache


@functools.cache
def with_windows(windows, sizes=(1, 1), wide=False, **options):
    """A layer for each window. One of 0 has no attention."""
    settings = SHAPE | (WIDE if wide else {}) | {"num_hidden_layers": len(windows)}
    model = jaxllm.init(settings, KEY, mesh=jaxllm.make_mesh(*sizes), **{"dtype": "float32"} | options)
    layers = (
        layer.replace(mixer=Doubling() if window == 0 else layer.mixer.replace(window=window))
        for layer, window in zip(model.layers, windows, strict=True)
    )
    return model.replace(layers=tuple(layers))


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    @functools.cache
    def load(name):
        return jaxllm.load(write_variant(tmp_path_factory.mktemp(name), **RECIPES[name]), dtype="float32")

    return load


def assert_same_logits(actual, desired):
    np.testing.assert_allclose(actual, desired, atol=1e-4, rtol=0, equal_nan=False)


def assert_scores(model, out, prompt_lengths, **hook):
    """Each sample's logprobs are those of a pass with no cache."""
    logits = jaxllm.forward(model, out.sequences, **hook)
    logits, out = np.asarray(logits[0] if hook else logits), jax.device_get(out)
    for row, start in enumerate(np.repeat(prompt_lengths, len(logits) // len(prompt_lengths))):
        expected = of_next_tokens(log_softmax(logits[row]), out.sequences[row])[start - 1 :]
        assert_same_logits(out.logprobs[row], expected[: out.tokens.shape[1]])


@pytest.mark.parametrize("name", ["gemma3", "mistral"])
def test_long_prefills_and_decoding_match_transformers(load, name):
    model, rows = load(name), []
    cache = jaxllm.init_cache(model, 1, 700, max_rewind=0)
    assert len(cache.pages[0].entries) == 3
    for piece in TOKENS[:480].reshape(2, 1, -1):
        logits, cache = jaxllm.prefill(model, cache, piece, all_logits=True)
        rows.append(logits[0])
    for token in TOKENS[480:]:
        logits, cache = jaxllm.decode(model, cache, [token])
        rows.append(logits)
    assert_close(
        of_next_tokens(log_softmax(np.concatenate(rows)), TOKENS), np.load(DATA / "windows.npz")[name]
    )


@pytest.mark.parametrize(
    ("sizes", "max_rewind"),
    [
        ((1, 1), 1),
        pytest.param((1, 1), 65, marks=pytest.mark.slow),
        pytest.param((2, 2), 1, marks=pytest.mark.slow),
    ],
)
def test_a_random_walk_matches_forward_and_refuses_only_rewinds_past_the_slack(sizes, max_rewind):
    model, rng, refused = with_windows(MIXED, sizes), np.random.default_rng(max_rewind), 0
    cache = jaxllm.init_cache(model, 2, MAX_LEN, max_rewind=max_rewind)
    texts, lengths, longest = np.zeros((2, MAX_LEN), int), np.zeros(2, int), np.zeros(2, int)
    for action in rng.choice(["long", "short", "decode", "take", "truncate", "truncate"], 150):
        if action == "take":
            rows = rng.integers(2, size=2)
            cache, texts, lengths, longest = cache.take(rows), texts[rows], lengths[rows], longest[rows]
        elif action == "truncate":
            marks = np.clip(
                longest - rng.choice([max_rewind, *rng.integers(250, size=3), MAX_LEN], 2), 0, lengths
            )
            try:
                cache, lengths, longest = cache.truncate(marks), marks, np.where(marks, longest, 0)
            except ValueError:
                assert ((marks > 0) & (longest - marks > max_rewind)).any()
                refused += 1
        else:
            width = {"long": 330, "short": 65, "decode": 1}[action]
            tokens = rng.integers(256, size=(2, width))
            new = np.minimum(rng.choice([0, width, width, rng.integers(width)], 2), MAX_LEN - lengths)
            if action == "decode":
                logits, cache = jaxllm.decode(model, cache, tokens[:, 0], active=new > 0)
            else:
                logits, cache = jaxllm.prefill(model, cache, tokens, new, all_logits=True)
            spans = [slice(start, start + count) for start, count in zip(lengths, new, strict=True)]
            for row, span in enumerate(spans):
                texts[row, span] = tokens[row, : new[row]]
            logits, expected = (
                np.asarray(logits).reshape(2, width, -1),
                np.asarray(jaxllm.forward(model, texts)),
            )
            for row, span in enumerate(spans):
                assert_same_logits(logits[row, : new[row]], expected[row, span])
            lengths, longest = lengths + new, np.maximum(longest, lengths + new)
        assert cache.lengths.tolist() == lengths.tolist()
    assert refused


def through_a_cache(model, **options):
    """The logits of two long prefills, of some decoding, and of a draft that is checked after a rewind."""
    rows, cache, results = (
        np.stack([TOKENS, TOKENS[::-1]]),
        jaxllm.init_cache(model, 2, MAX_LEN, **options),
        [],
    )
    for lengths in ([300, 61], [270, 300]):
        logits, cache = jaxllm.prefill(model, cache, rows[:, :300], lengths)
        results.append(logits)
    for column in rows.T[:8]:
        logits, cache = jaxllm.decode(model, cache, column)
        results.append(logits)
    return np.stack([*results, jaxllm.prefill(model, cache.truncate([570, 361]), rows[:, :5])[0]])


def assert_rings_change_no_bit(model, kv_dtype):
    kept, ring = (through_a_cache(model, kv_dtype=kv_dtype, max_rewind=each) for each in (None, 8))
    assert np.isfinite(ring).all()
    np.testing.assert_array_equal(ring, kept)


def test_int8_rings_change_no_bit():
    assert_rings_change_no_bit(with_windows((40, 40)), "int8")


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["tpu"])
def test_nor_on_a_tpu_where_a_page_of_an_odd_ring_takes_either_half_of_its_scales(
    backend, tpu_kernels_anywhere
):
    assert_rings_change_no_bit(with_windows((40,), dtype="bfloat16", kernels=backend), "int8")


def test_a_rewind_that_is_too_far_raises_or_gives_nan_in_its_row_until_that_is_emptied():
    model, rows = with_windows(MIXED), np.tile(TOKENS[:330], (2, 1))
    expected = jaxllm.forward(model, np.pad(rows, [(0, 0), (0, MAX_LEN - 330)]))[0]
    cache = jaxllm.init_cache(model, 2, MAX_LEN, max_rewind=1)
    _, cache = jaxllm.prefill(model, cache, rows, all_logits=True)
    with pytest.raises(ValueError, match=r"row 1 cannot be rewound by 320 tokens.* max_rewind of 320"):
        cache.truncate([329, 10])

    cache = jax.jit(lambda cache: cache.truncate([329, 10]))(cache)
    logits, cache = jaxllm.decode(model, cache, TOKENS[[329, 10]])
    assert_same_logits(logits[0], expected[329])
    assert np.isnan(logits[1]).all() and cache.lengths.tolist() == [330, 10]
    logits, cache = jaxllm.prefill(model, cache.truncate([330, 0]), rows, [0, 20], all_logits=True)
    logits, cache = jaxllm.decode(model, cache.truncate([330, 10]), TOKENS[[330, 10]])
    assert_same_logits(logits[1], expected[10])


def test_so_it_does_on_a_users_mesh_with_explicit_axes():
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Explicit,))
    model = jaxllm.init(
        SHAPE
        | {"model_type": "mistral", "sliding_window": 9, "num_key_value_heads": 2, "num_hidden_layers": 1},
        KEY,
        mesh=mesh,
    )
    _, cache = jaxllm.prefill(
        model, jaxllm.init_cache(model, 2, 512, max_rewind=1), [TOKENS[:300]] * 2, [9, 300]
    )
    with pytest.raises(ValueError, match="row 0 cannot be rewound by 295"):
        cache.take([1, 0]).truncate(5)


def test_a_bad_token_leaves_no_nan_once_it_is_rewound():
    model = with_windows(MIXED)
    cache = jaxllm.init_cache(model, 2, MAX_LEN, max_rewind=65)
    _, cache = jaxllm.prefill(model, cache, np.tile(TOKENS[:330], (2, 1)), [255, 256], all_logits=True)
    logits, cache = jaxllm.prefill(model, cache, jnp.full((2, 65), -1), all_logits=True)
    assert np.isnan(logits).all()
    assert np.isfinite(jaxllm.decode(model, cache.truncate([255, 256]), [1, 1])[0]).all()


@pytest.mark.parametrize("sizes", [(1, 1), pytest.param((2, 2), marks=pytest.mark.slow)])
def test_samples_share_a_prompts_ring_and_go_round_their_own(sizes):
    model, lengths = with_windows(MIXED, sizes), [448, 383, 200, 1]
    out = jaxllm.generate(
        model, np.tile(TOKENS[:448], (4, 1)), lengths, KEY, max_tokens=400, n=2, ignore_eos=True
    )
    assert_scores(model, out, lengths)


@pytest.mark.slow
@pytest.mark.parametrize("hooked", [False, True])
def test_longrope_computes_a_ring_again(load, hooked):
    """Past 600 tokens, the logprobs are those of one pass over a long sequence."""
    model, lengths = load("phi3"), np.array([590, 330])
    hook = {"hook": lambda state, layer, x, positions: (x, state), "hook_state": 0} if hooked else {}
    options = {"max_tokens": 290, "n": 2, "ignore_eos": True}
    out = jaxllm.generate(model, np.tile(TOKENS[:590], (2, 1)), lengths, KEY, **options, **hook)
    out = jax.device_get(out[0] if hooked else out)
    scores = np.asarray(jaxllm.score(model, out.sequences))
    for row, start in enumerate(lengths.repeat(2)):
        assert_close(out.logprobs[row, 601 - start :], scores[row, 600 : start + 289])

    cache = jaxllm.init_cache(model, 2, 700, max_rewind=0)
    cache = jaxllm.prefill(model, cache, np.tile(TOKENS[:590], (2, 1)), [590, 550])[1]
    logits = jaxllm.prefill(model, cache, [TOKENS[590:690], TOKENS[550:650]], all_logits=True, **hook)[0]
    for own, start in zip(log_softmax(logits), (590, 550), strict=True):
        recorded = np.load(DATA / "windows.npz")["phi3"][start : start + 100]
        assert_close(of_next_tokens(own, TOKENS[start : start + 101]), recorded)


def test_a_hook_sees_all_of_a_long_prefill_once_a_layer():
    def steer(calls, layer, x, positions):
        assert x.shape == (1, 400, 64)
        return x + jnp.cumsum(x, 1) / 400, calls + 1

    model, tokens, hook = with_windows((40, 40)), TOKENS[None, :400], {"hook": steer, "hook_state": 0}
    logits, _, calls = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 512, max_rewind=0), tokens, **hook)
    assert calls == 2
    assert_same_logits(logits, jaxllm.forward(model, tokens, **hook)[0][:, -1])


def test_a_model_may_keep_nothing():
    model = with_windows((0,))
    logits, cache = jaxllm.prefill(model, jaxllm.init_cache(model, 1, 16), [[5, 6, 7]])
    logits, cache = jaxllm.decode(model, cache.take([0]).truncate(2), [7])
    assert_same_logits(logits, jaxllm.forward(model, [[5, 6, 7]])[:, -1])
    assert_scores(model, jaxllm.generate(model, [[5, 6]], None, KEY, max_tokens=3, n=2, ignore_eos=True), [2])


@pytest.mark.parametrize("windows", [(41, 40), (None, 40), (0, 40), (40,)], ids=str)
def test_a_cache_is_refused_by_a_model_that_needs_another(windows):
    with pytest.raises(ValueError, match="made for another model"):
        jaxllm.decode(with_windows(windows), jaxllm.init_cache(with_windows((40, 40)), 1, MAX_LEN), [1])


def compiled_step(model, *shape, **options):
    cache = jax.eval_shape(lambda: jaxllm.init_cache(model, 2, 32768, **options))
    step = jax.jit(jaxllm.prefill if shape else jaxllm.decode, donate_argnums=1)
    return step.lower(model, cache, jnp.ones((2, *shape), jnp.int32)).compile(), cache


def test_decoding_in_a_ring_copies_no_pool_and_adds_no_loop_or_branch():
    (ring, cache), (plain, _) = (compiled_step(with_windows((window,))) for window in (4096, None))
    assert ring.memory_analysis().temp_size_in_bytes < total_bytes(cache.pages) / 8
    assert len({tuple(re.findall(r" (while|conditional)\(", step.as_text())) for step in (ring, plain)}) == 1


@pytest.mark.skipif(
    jax.__version_info__ < (0, 11), reason="that XLA drops barriers before it schedules, on a CPU"
)
def test_a_long_prefill_has_temporary_pages_for_one_layer_at_a_time():
    (few, _), (many, _) = (compiled_step(with_windows((40,) * layers), 4096) for layers in (2, 8))
    one_layers = 2 * 4096 * 2 * 64 * 4
    assert many.memory_analysis().temp_size_in_bytes < few.memory_analysis().temp_size_in_bytes + one_layers


def test_generates_memory_follows_the_window():
    generate = jax.jit(functools.partial(jaxllm.generate, max_tokens=30000, n=2))
    memory = generate.lower(with_windows((40, 40)), TOKENS[None, :8], None, KEY).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2 * 30000 * 2 * 64 * 4 / 8  # Of one layer's keys and values.


def test_gemma_3_12b_keeps_a_fifth_of_32768_tokens():
    settings = SHAPE | {"model_type": "gemma3_text", "num_hidden_layers": 48, "sliding_window": 1024}
    settings |= {"num_attention_heads": 16, "num_key_value_heads": 8, "head_dim": 256}
    model = jax.eval_shape(lambda: jaxllm.init(settings, KEY, dtype="bfloat16"))
    rings, everything = (
        total_bytes(
            jax.eval_shape(lambda model, o=options: jaxllm.init_cache(model, 1, 32768, **o), model).pages
        )
        for options in ({}, {"max_rewind": None})
    )
    assert everything / rings == 48 * 32768 / (8 * 32768 + 40 * (1024 + 256 + 128))


@pytest.mark.cuda_compiler
def test_on_an_h100_too_decoding_copies_no_ring_and_a_prefill_stages_one_layer_at_a_time():
    (device,) = described_gpus.devices(90)
    mesh = Mesh(np.array([[device]]), ("data", "model"))

    def temporaries(layers, *shape):
        settings = (
            SHAPE | WIDE | {"model_type": "mistral", "sliding_window": 4096, "num_hidden_layers": layers}
        )
        model = jax.eval_shape(lambda: jaxllm.init(settings, KEY, mesh=mesh, quantize="int4"))
        cache = jax.eval_shape(lambda model: jaxllm.init_cache(model, 2, 32768), model)
        like = functools.partial(jax.ShapeDtypeStruct, sharding=NamedSharding(mesh, PartitionSpec()))
        arguments = jax.tree.map(
            lambda x: like(x.shape, x.dtype), (model, cache, np.ones((2, *shape), np.int32))
        )
        with jax.default_device(device):
            step = (
                jax.jit(jaxllm.prefill if shape else jaxllm.decode, donate_argnums=1)
                .lower(*arguments)
                .compile()
            )
        return step.memory_analysis().temp_size_in_bytes

    token = 2 * 2 * 2 * 128 * 2  # Bytes, of both rows in one layer.
    assert temporaries(2) < 4096 * token / 4
    assert temporaries(8, 8192) < temporaries(2, 8192) + 8192 * token


@pytest.mark.gpu
@pytest.mark.parametrize("kv_dtype", [None, "int8"])
@pytest.mark.parametrize("kernels", ["hopper", "mma"])
def test_rings_change_no_bit_on_a_gpu(kernels, kv_dtype):
    model = with_windows((40, None, 130), wide=True, dtype="bfloat16", quantize="int4", kernels=kernels)
    assert_rings_change_no_bit(model, kv_dtype)


@pytest.mark.gpu
def test_samples_in_rings_are_as_exact_as_bfloat16_allows_on_a_gpu():
    model = functools.partial(with_windows, (40, None, 130), wide=True, quantize="int4")
    out = jaxllm.generate(
        model(dtype="bfloat16"), TOKENS[None], None, KEY, max_tokens=500, n=4, ignore_eos=True
    )
    exact, xla = (
        jaxllm.score(model(dtype=dtype, kernels="xla"), out.sequences)[:, -500:]
        for dtype in ("float32", "bfloat16")
    )
    errors, xla_errors = np.abs(out.logprobs - exact), np.abs(xla - exact)
    assert errors.mean() < 1.5 * xla_errors.mean() and errors.max() < 3 * xla_errors.max()
