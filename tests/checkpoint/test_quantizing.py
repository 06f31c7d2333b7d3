"""Round-to-nearest and AWQ."""

import tracemalloc

import jax
import numpy as np
import pytest
from checkpoints import (
    CHECKPOINTS,
    DATA,
    expected,
    logprobs,
    settings_of,
    tensors_of,
)
from click.testing import CliRunner

import jaxllm
from jaxllm.cli.quantize import quantize as command
from jaxllm.quantization import quantizing
from jaxllm.quantization.rounding import Rounding

pytestmark = pytest.mark.slow

CALIBRATION = np.random.default_rng(0).integers(0, 256, (4, 256))


def load(name, **options):
    return jaxllm.load(CHECKPOINTS / name, dtype="float32", **options)


def divergence(model, name):
    """Of the model's predictions from those of the float checkpoint."""
    tokens, recorded = expected(name)
    return (np.exp(recorded) * (recorded - logprobs(model, tokens))).sum(-1).mean()


@pytest.mark.parametrize(("bits", "group"), [(4, 32), (4, 128), (8, -1)])
def test_rounding_is_within_half_a_step(bits, group):
    weight = np.random.default_rng(0).normal(size=(8, 192)).astype(np.float32)
    weight[0], weight[1] = 0, np.abs(weight[1]) + 3
    restored = np.asarray(Rounding(bits, group)(weight).dequantize(np.float32))
    for start in range(0, 192, size := 192 if group == -1 else group):
        part = weight[:, start : start + size]
        span = part.max(1, initial=0) - part.min(1, initial=0)
        assert (
            np.abs(restored[:, start : start + size] - part).max(1) <= span / (2**bits - 1) / 2 * 1.01
        ).all()


def test_quantising_during_load_or_afterwards_is_the_same(tmp_path):
    model = load("qwen3")
    jaxllm.save(model, tmp_path)
    afterwards = jaxllm.quantize(model, "int8", group_size=32)
    for source in (CHECKPOINTS / "qwen3", tmp_path):
        during = jaxllm.load(source, dtype="float32", quantize="int8", group_size=32)
        jax.tree.map(np.testing.assert_array_equal, during, afterwards)
    assert 0 < divergence(afterwards, "qwen3") < 1e-3


def test_a_tied_head_gets_a_quantised_copy(tmp_path):
    jaxllm.save(jaxllm.quantize(load("qwen3"), "int8", group_size=32, head=True), tmp_path)
    model = jaxllm.load(tmp_path, dtype="float32")
    assert model.head.weight.bits == 8
    assert divergence(model, "qwen3") < 1e-3


def test_awq_protects_the_inputs_that_matter():
    """The checkpoint's own function, with a few inputs of every projection made 16 times larger."""
    tensors = {name: np.array(tensor, np.float32) for name, tensor in tensors_of("qwen3").items()}
    feeds = {
        "input_layernorm": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
        "self_attn.v_proj": ["self_attn.o_proj"],
        "post_attention_layernorm": ["mlp.gate_proj", "mlp.up_proj"],
        "mlp.up_proj": ["mlp.down_proj"],
    }
    for layer in ("model.layers.0", "model.layers.1"):
        for source, readers in feeds.items():
            tensors[f"{layer}.{source}.weight"][::16] *= 16
            for reader in readers:
                tensors[f"{layer}.{reader}.weight"][:, ::16] /= 16
    mesh = jaxllm.make_mesh(model=min(jax.device_count(), 2))
    model = jaxllm.load(tensors, config=settings_of("qwen3"), mesh=mesh, dtype="float32")
    rounded, awq = (jaxllm.quantize(model, "int4", text, group_size=32) for text in (None, CALIBRATION))
    assert jax.tree.structure(awq) == jax.tree.structure(rounded)
    assert divergence(awq, "qwen3") < 0.4 * divergence(rounded, "qwen3")


def test_awq_keeps_the_function_of_layer_norms_biases_and_an_ungated_mlp():
    assert divergence(jaxllm.quantize(load("gpt2"), "int8", CALIBRATION, head=True), "gpt2") < 1e-3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"to": "int3"}, "one of int4, int8, fp8, nvfp4, not 'int3'"),
        ({"to": "nvfp4", "group_size": 32}, "16 in NVFP4"),
        ({"to": "fp8", "calibration": CALIBRATION}, "is for int4 and int8"),
        ({"group_size": 24}, "multiple of 16"),
        ({"calibration": [[1, 2, 3]]}, "has 3 tokens"),
        ({"calibration": DATA / "sample.txt"}, "not a file"),
        ({"calibration": "Some text."}, "no tokenizer"),
        ({"calibration": [[256] * 600]}, "token id 256"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        jaxllm.quantize(load("qwen3"), **options)


def test_nothing_is_quantised_twice():
    for folder in (CHECKPOINTS / "awq-gemm-g64", DATA / "format-1"):
        with pytest.raises(ValueError, match="already quantised"):
            jaxllm.load(folder, quantize="int4")
    with pytest.raises(ValueError, match="already quantised"):
        jaxllm.quantize(load("awq-gemm-g64"))


def test_init_gives_the_same_weights_on_every_mesh():
    meshes = (jaxllm.make_mesh(model=min(jax.device_count(), devices)) for devices in (1, 2))
    one, two = (jaxllm.init(CHECKPOINTS / "gpt2", jax.random.key(3), mesh=mesh) for mesh in meshes)
    jax.tree.map(np.testing.assert_array_equal, jax.tree.leaves(one), jax.tree.leaves(two))
    assert not np.array_equal(one.layers[0].mixer.q.weight, one.layers[1].mixer.q.weight)


def test_the_head_of_a_quantised_checkpoint_can_follow():
    model = jaxllm.quantize(load("awq-gemm-g64"), "int8", head=True)
    assert (model.head.weight.bits, model.layers[0].mixer.q.weight.bits) == (8, 4)
    assert divergence(model, "awq-gemm-g64") < 1e-3


def edited(changes, **options):
    """The qwen3 checkpoint, with `tensor[index] = value` in its first layer."""
    tensors = {name: np.array(tensor, np.float32) for name, tensor in tensors_of("qwen3").items()}
    for name, (index, value) in changes.items():
        tensors[f"model.layers.0.{name}.weight"][index] = value
    return jaxllm.load(tensors, config=settings_of("qwen3"), **{"dtype": "float32"} | options)


@pytest.mark.parametrize(
    "changes",
    [
        {"self_attn.v_proj": (..., 0)},
        {"input_layernorm": (..., 0), "mlp.up_proj": (..., 0)},
        {"input_layernorm": (np.s_[::2], 0), "mlp.gate_proj": (np.s_[1:], 0)},
        {"self_attn.v_proj": (..., 1e-25), "mlp.down_proj": (..., 0.01)},
        {"self_attn.v_proj": (..., 1e20), "self_attn.o_proj": (..., 0)},
    ],
    ids=["no values", "no inputs", "dead channels", "tiny and constant", "squares overflow"],
)
def test_awq_of_a_degenerate_layer_is_about_as_good_as_rounding(changes):
    model, tokens = edited(changes), expected("qwen3")[0]
    exact = logprobs(model, tokens)
    rounded, awq = (
        (np.exp(exact) * (exact - logprobs(jaxllm.quantize(model, "int4", text), tokens))).sum(-1).mean()
        for text in (None, CALIBRATION)
    )
    assert awq < 1.5 * rounded


@pytest.mark.parametrize(
    ("name", "value", "dtype", "path"),
    [
        ("mlp.up_proj", [np.nan, 0], "float32", "ffn.up"),
        ("mlp.up_proj", [-np.inf, 0], "float32", "ffn.up"),
        ("mlp.up_proj", [3e38, -3e38], "float32", "ffn.up"),
        ("mlp.up_proj", [65504, 0], "float16", "ffn.up"),
        ("input_layernorm", [np.nan, 0], "float32", "mixer_norm.scale"),
    ],
)
def test_no_quantised_weight_is_ever_not_finite(name, value, dtype, path):
    changes = {name: (np.s_[..., 5:7], value)}
    with pytest.raises(ValueError, match=rf"layers\.0\.{path} has weights that are not finite"):
        jaxllm.quantize(edited(changes, dtype=dtype))
    with pytest.raises(ValueError, match=rf"layers\.0\.{path} has weights that are not finite"):
        edited(changes, dtype=dtype, quantize="int4")


@pytest.mark.parametrize("to", ["fp8", "nvfp4"])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_nor_is_a_small_float(to, value):
    with pytest.raises(ValueError, match=r"layers\.0\.ffn\.up has weights that are not finite"):
        edited({"mlp.up_proj": (np.s_[..., 5:6], value)}, quantize=to)


def test_weights_beyond_float16_are_not_exported_as_awq(tmp_path):
    model = edited({"mlp.up_proj": (np.s_[0, 0], 5e5)}, quantize="int4")  # Its scale alone would fit.
    with pytest.raises(ValueError, match="overflow the float16"):
        jaxllm.save(model, tmp_path / "out", format="hf")


class Bytes:
    """A tokenizer that counts what it is given."""

    backend_tokenizer, characters = None, 0

    def __call__(self, texts, **_):
        self.characters += sum(map(len, texts))
        assert self.characters < 1_000_000
        return {"input_ids": [list(text.encode()) for text in texts]}


@pytest.fixture
def rows(monkeypatch):
    """What AWQ is given, in place of running it."""
    given = []
    monkeypatch.setattr(quantizing, "calibrate", lambda model, rows, *_: given.append(rows) or model)
    return given


def letters():
    """20 MB in lines: first a's, and last t's."""
    return (letter * 999 + "\n" for letter in "abcdefghijklmnopqrst" for _ in range(1000))


def assert_evenly_spread(rows):
    assert rows.shape[0] == 128 and (np.diff(middles := np.median(rows, axis=1)) >= 0).all()
    assert set(np.bincount(middles.astype(int))[ord("a") :]) <= {5, 6, 7, 8} and middles[-1] == ord("t")


@pytest.mark.parametrize("form", ["".join, list, iter, lambda lines: (list(x.encode()) for x in lines)])
def test_only_what_is_used_of_a_large_calibration_is_tokenised(form, rows):
    jaxllm.quantize(load("qwen3"), calibration=form(letters()), tokenizer=Bytes())
    assert_evenly_spread(rows[0])


def test_a_small_calibration_is_used_whole(rows):
    ids = np.random.default_rng(0).integers(32, 127, 16384)
    text = bytes(ids.tolist()).decode()
    jaxllm.quantize(load("qwen3"), calibration=[text[:9000], "", ids[9000:]], tokenizer=Bytes())
    np.testing.assert_array_equal(rows[0].ravel(), ids)


def test_the_command_does_not_hold_a_large_calibration_file(tmp_path, monkeypatch):
    (tmp_path / "text").write_text("".join(letters()))
    seen = []
    monkeypatch.setattr("jaxllm.cli.quantize.load", lambda *_, **__: None)
    monkeypatch.setattr("jaxllm.cli.quantize.save", lambda *_, **__: None)
    monkeypatch.setattr(quantizing, "quantize", lambda _, to, text, **__: seen.append("".join(text)))
    tracemalloc.start()
    try:
        result = CliRunner().invoke(command, [str(tmp_path / "out"), f"--calibration={tmp_path / 'text'}"])
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert result.exit_code == 0 and peak < 5_000_000
    assert set(seen[0]) == set("abcdefghijklmnopqrst\n")
