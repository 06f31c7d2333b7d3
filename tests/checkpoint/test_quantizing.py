"""Round-to-nearest and AWQ."""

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

import jaxllm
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
        ({"to": "int3"}, "'int4' or 'int8', not 'int3'"),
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
    assert not np.array_equal(one.layers[0].q.weight, one.layers[1].q.weight)


def test_the_head_of_a_quantised_checkpoint_can_follow():
    model = jaxllm.quantize(load("awq-gemm-g64"), "int8", head=True)
    assert (model.head.weight.bits, model.layers[0].q.weight.bits) == (8, 4)
    assert divergence(model, "awq-gemm-g64") < 1e-3
