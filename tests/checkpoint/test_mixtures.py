"""Mixtures of experts are quantised, saved and sized."""

import functools
import json

import jax
import numpy as np
import pytest
from checkpoints import assert_same_bits, log_softmax
from mixtures import with_trained_adapters

import jaxllm
from jaxllm.model import Experts, register
from jaxllm.model.assembly import for_inference, unpack_linear
from jaxllm.model.specs import weights, with_weights

CALIBRATION = np.random.default_rng(1).integers(0, 256, (2, 256))
KEY = jax.random.key(0)
TOKENS = np.random.default_rng(0).integers(256, size=(2, 12))
SIZES = {
    "vocab_size": 256,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "num_experts": 4,
    "num_experts_per_tok": 2,
}
CONFIGS = {
    "shared": {"model_type": "qwen2_moe", "moe_intermediate_size": 96, "shared_expert_intermediate_size": 32},
    "mxfp4": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
}


def config_of(name):
    return SIZES | CONFIGS[name]


@functools.cache
def mixture(name, **options):
    return jaxllm.init(config_of(name), KEY, **options)


def encodings(model):
    """Of the quantised projections, by their paths in the layer."""
    own = {path: getattr(each, "weight", None) for path, each in weights(model.layers[0]).items()}
    return {path: each.encoding for path, each in own.items() if hasattr(each, "encoding")}


def divergence(model, source):
    ours, theirs = (log_softmax(jaxllm.forward(each, CALIBRATION[:, :64])) for each in (model, source))
    return (np.exp(theirs) * (theirs - ours)).sum(-1).mean()


def test_experts_are_rounded_within_half_a_step_and_routers_not_at_all():
    model = mixture("shared")
    rounded = jaxllm.quantize(model, "int8", group_size=32)
    before, after = model.layers[0].ffn, rounded.layers[0].ffn
    codes = unpack_linear(after.down, rounded.placement)
    error = np.abs(codes.dequantize(np.float32) - before.down.weight).reshape(4, 64, 3, 32).max(-1)
    assert (error <= 0.501 * np.asarray(codes.scales, np.float32)).all()
    assert after.router.weight is before.router.weight and not after.shared_gate.group_size
    assert 0 < divergence(rounded, model) < 1e-3


@pytest.mark.slow
def test_calibration_rounds_experts_plainly_and_improves_the_rest():
    model = mixture("shared")
    plain, calibrated = (jaxllm.quantize(model, "int4", text) for text in (None, CALIBRATION))
    assert encodings(calibrated) == encodings(plain)
    ours, theirs = (each.layers[0].replace(mixer_norm=None, mixer=None) for each in (calibrated, plain))
    ours, theirs = (each.replace(ffn=each.ffn.replace(shared=None)) for each in (ours, theirs))
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert divergence(calibrated, model) < divergence(plain, model)


@pytest.mark.parametrize("calibration", [None, pytest.param(CALIBRATION, marks=pytest.mark.slow)])
def test_what_mxfp4_leaves_in_floats_can_be_quantised(calibration):
    model = mixture("mxfp4")
    rounded = jaxllm.quantize(model, "int8", calibration)
    assert encodings(rounded) == encodings(model) | {f"mixer.{name}": "int" for name in "qkvo"}
    jax.tree.map(np.testing.assert_array_equal, rounded.layers[0].ffn, model.layers[0].ffn)
    assert 0 < divergence(rounded, model) < 1e-2
    with pytest.raises(ValueError, match="already quantised"):
        jaxllm.quantize(rounded)


def test_a_nan_in_one_expert_is_named():
    up = (model := mixture("shared")).layers[0].ffn.up
    broken = with_weights(model, {"layers.0.ffn.up": up.replace(weight=up.weight.at[3, 5, 7].set(np.nan))})
    with pytest.raises(ValueError, match=r"layers\.0\.ffn\.up has weights that are not finite"):
        jaxllm.quantize(broken)


def test_master_weights_are_rounded_but_a_router_stays_float32():
    ffn = for_inference(mixture("shared", dtype="bfloat16", param_dtype="float32")).layers[0].ffn
    assert (ffn.up.weight.dtype.name, ffn.router.weight.dtype.name) == ("bfloat16", "float32")


@pytest.mark.parametrize(("name", "quantize"), [("shared", None), ("shared", "int4"), ("mxfp4", "int8")])
def test_saving_keeps_every_bit_on_any_mesh(name, quantize, tmp_path):
    model = with_trained_adapters(mixture(name, quantize=quantize))
    jaxllm.save(model, tmp_path / "one")
    split = jaxllm.load(tmp_path / "one", mesh=jaxllm.make_mesh(model=2, expert=2))
    assert {"experts", "mlp"} <= split.placement.split_axes
    np.testing.assert_allclose(jaxllm.score(split, TOKENS), jaxllm.score(model, TOKENS), atol=1e-4)
    jaxllm.save(split, tmp_path / "four")
    assert_same_bits(jaxllm.load(tmp_path / "four"), model)


def test_saved_mxfp4_does_not_depend_on_the_kernels_layout(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.model.placement.choose_backend", lambda *_: "hopper")
        model = jaxllm.init(config_of("mxfp4"), KEY)
    assert model.layers[0].ffn.up.weight.layout == "hopper"
    jaxllm.save(model, tmp_path)
    assert_same_bits(jaxllm.load(tmp_path), mixture("mxfp4"))
    assert_same_bits(jaxllm.load(tmp_path, quantize="int4"), jaxllm.quantize(mixture("mxfp4")))


def test_an_encoding_from_a_later_release_is_refused(tmp_path):
    jaxllm.save(mixture("mxfp4"), tmp_path)
    (file := tmp_path / "jaxllm.json").write_text(file.read_text().replace("mxfp4", "nf4"))
    with pytest.raises(ValueError, match=r"layers\.0\.ffn\.down in 'nf4'"):
        jaxllm.load(tmp_path)


def test_a_stack_of_another_size_is_refused(tmp_path):
    jaxllm.save(mixture("mxfp4"), tmp_path)
    (tmp_path / "config.json").write_text(json.dumps(config_of("mxfp4") | {"intermediate_size": 128}))
    with pytest.raises(ValueError, match=r"has shape \[4, 96.*but the configuration needs \[4, 128, 64\]"):
        jaxllm.load(tmp_path)


@register("halved_experts")
class HalvedExperts(Experts):
    def __call__(self, x, context):
        return super().__call__(x, context) / 2


def test_changed_experts_are_saved(tmp_path):
    (layer,) = (model := mixture("mxfp4")).layers
    ffn = HalvedExperts(**vars(layer.ffn)).replace(router=layer.ffn.router.replace(top_k=3), limit=0.5)
    changed = model.replace(layers=[layer.replace(ffn=ffn)])
    jaxllm.save(changed, tmp_path)
    assert_same_bits(again := jaxllm.load(tmp_path), changed)
    assert divergence(again, changed) == 0 < divergence(again, model)
    with pytest.raises(ValueError, match=r"cannot hold layers\.0\.ffn"):
        jaxllm.save(changed, tmp_path / "export", format="hf")


@pytest.mark.parametrize(("name", "quantize"), [("shared", "int4"), ("mxfp4", None), ("mxfp4", "int8")])
def test_the_estimate_is_what_a_mixture_takes(name, quantize, tmp_path):
    mesh = jaxllm.make_mesh(model=2, expert=2)
    jaxllm.save(model := mixture(name, quantize=quantize, mesh=mesh), tmp_path)
    held = sum(array.addressable_shards[0].data.nbytes for array in jax.tree.leaves(model))
    assert jaxllm.info(config_of(name), mesh=mesh, quantize=quantize).model_bytes == held
    assert jaxllm.info(tmp_path, mesh=mesh).model_bytes == held


@pytest.mark.hub
@pytest.mark.slow
def test_granite_in_int4_writes_sensible_text():
    llm = jaxllm.LLM("ibm-granite/granite-3.1-1b-a400m-instruct", quantize="int4", max_len=128, max_batch=1)
    (out,) = llm.chat([{"role": "user", "content": "What is the capital of Australia?"}], temperature=0)
    assert (out.text, out.finish_reason) == ("The capital of Australia is Canberra.", "stop")
