"""The variants of each quantised format, made by changing what its own tool wrote."""

import json
import re

import jax
import numpy as np
import pytest
from checkpoints import (
    NAMES,
    assert_close,
    expected,
    logprobs,
    settings_of,
    tensors_of,
    write_variant,
)

import jaxllm
from pallas_kernels.matmul import PackedWeight

AWQ, GPTQ, CT = "awq-gemm-g64", "gptq-v1-sym-g128", "ct-w4-asym-g64"
ACT_ORDER = "gptq-v1-asym-actorder-g64"
K = "model.layers.0.self_attn.k_proj"


def load(name, tensors=None, **quantization):
    settings = settings_of(name)
    settings["quantization_config"] |= quantization
    return jaxllm.load(tensors or tensors_of(name), config=settings, dtype="float32")


def assert_same_weights(first, second):
    jax.tree.map(np.testing.assert_array_equal, first, second)


def lanes(words):
    return np.stack([words >> shift & 15 for shift in range(0, 32, 4)], -1).reshape(len(words), -1)


@pytest.mark.parametrize(
    "name", [name for name in NAMES if name.startswith(("awq", "gptq", "ct", "fp8", "modelopt", "autoround"))]
)
def test_weights_stay_packed(name):
    layer, bits = load(name).layers[0], 8 if re.search("fp8|w8|8bit", name) else 4
    for linear in (
        layer.mixer.q,
        layer.mixer.k,
        layer.mixer.v,
        layer.mixer.o,
        layer.ffn.gate,
        layer.ffn.up,
        layer.ffn.down,
    ):
        assert isinstance(linear.weight, PackedWeight)
        assert sum(array.nbytes for array in linear.weight.arrays) * 8 <= np.prod(linear.weight.shape) * (
            bits + 1
        )


def test_gptq_v1_and_v2_are_the_same_model():
    tensors = tensors_of("gptq-v2-asym-g32")
    assert (lanes(tensors[f"{K}.qzeros"]) == 0).any()
    v1 = {
        name: tensor - 0x11111111 if name.endswith("qzeros") else tensor for name, tensor in tensors.items()
    }
    assert_same_weights(
        load("gptq-v2-asym-g32", v1, format="gptq", checkpoint_format="gptq"), load("gptq-v2-asym-g32")
    )


def test_symmetric_gptq_with_the_wrong_version_label():
    assert_same_weights(load(GPTQ, format="gptq_v2", checkpoint_format="gptq_v2"), load(GPTQ))


def test_an_early_autogptq_folder(tmp_path):
    zero_bias = {f"{K}.bias": np.zeros(128, np.float16)}
    write_variant(
        tmp_path, GPTQ, tensors=zero_bias, drop_settings=["quantization_config"], drop_tensors="g_idx"
    )
    (tmp_path / "quantize_config.json").write_text('{"bits": 4, "group_size": 128, "desc_act": false}')
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-128g.safetensors")
    assert_same_weights(jaxllm.load(tmp_path, dtype="float32"), load(GPTQ))


def test_an_early_autoawq_folder(tmp_path):
    write_variant(tmp_path, AWQ, drop_settings=["quantization_config"])
    (tmp_path / "quant_config.json").write_text(
        json.dumps({"w_bit": 4, "q_group_size": 64, "zero_point": True, "version": "GEMM"})
    )
    assert_same_weights(jaxllm.load(tmp_path, dtype="float32"), load(AWQ))


def test_symmetric_awq_still_has_its_zero_points():
    assert_same_weights(load(AWQ, zero_point=False), load(AWQ))
    tensors = {name: tensor for name, tensor in tensors_of(AWQ).items() if not name.endswith("qzeros")}
    with pytest.raises(ValueError, match=r"no tensor .*qzeros"):
        load(AWQ, tensors, zero_point=False)


def test_compressed_tensors_with_unpacked_zero_points():
    tensors = tensors_of(CT)
    tensors[f"{K}.weight_zero_point"] = (lanes(tensors[f"{K}.weight_zero_point"].T).T - 8).astype(np.int8)
    assert_same_weights(load(CT, tensors), load(CT))


def test_compressed_tensors_that_only_notes_its_share_of_zeros():
    sparsity = {"format": "dense", "global_sparsity": 0.14, "sparsity_structure": "unstructured"}
    assert_same_weights(load(CT, sparsity_config=sparsity), load(CT))


def test_compressed_tensors_in_act_order():
    tensors = tensors_of(ACT_ORDER)
    for module in [name.removesuffix(".qweight") for name in tensors if name.endswith(".qweight")]:
        tensors |= {
            f"{module}.weight_packed": tensors.pop(f"{module}.qweight").T,
            f"{module}.weight_scale": tensors.pop(f"{module}.scales").T,
            f"{module}.weight_zero_point": tensors.pop(f"{module}.qzeros").T + 0x11111111,
            f"{module}.weight_g_idx": tensors.pop(f"{module}.g_idx"),
        }
    quantization = settings_of(CT)["quantization_config"] | scheme(weights={"actorder": "group"})
    assert_same_weights(load(ACT_ORDER, tensors, **quantization), load(ACT_ORDER))


def gptq_module(module, outputs, inputs, bits, group, random):
    """The tensors of a random GPTQ v2 module, and the float weight that they mean."""
    groups = np.arange(inputs) // group
    values, zeros = (random.integers(0, 2**bits, (rows, outputs)) for rows in (inputs, groups[-1] + 1))
    scales = (random.uniform(0.1, 0.2, zeros.shape) / 2**bits).astype(np.float16)

    def words(array):
        return sum(array[:, lane :: 32 // bits] << lane * bits for lane in range(32 // bits)).astype(np.int32)

    tensors = {
        "qweight": words(values.T).T,
        "qzeros": words(zeros),
        "scales": scales,
        "g_idx": groups.astype(np.int32),
    }
    weight = ((values - zeros[groups]) * scales[groups].astype(np.float64)).T
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}, weight


def test_widths_groups_floats_and_a_quantised_head_in_one_checkpoint():
    random, floats, mixed = np.random.default_rng(0), tensors_of("qwen3"), tensors_of("qwen3")
    floats["lm_head.weight"] = mixed["lm_head.weight"] = floats["model.embed_tokens.weight"]
    recipes = {
        "self_attn.q_proj": (8, 32),
        "self_attn.k_proj": (4, 64),
        "mlp.gate_proj": (4, 32),
        "mlp.down_proj": (4, 128),
    }
    for module, recipe in {
        "lm_head": (8, 64),
        **{f"model.layers.0.{m}": r for m, r in recipes.items()},
    }.items():
        tensors, floats[f"{module}.weight"] = gptq_module(
            module, *mixed.pop(f"{module}.weight").shape, *recipe, random
        )
        mixed |= tensors
    dynamic = {
        "+:.*q_proj": {"bits": 8, "group_size": 32},
        "+:.*k_proj": {"group_size": -1},
        "-:.*v_proj": {},
    }
    gptq = {
        "quant_method": "gptq",
        "format": "gptq_v2",
        "bits": 4,
        "group_size": 128,
        "sym": False,
        "dynamic": dynamic,
    }
    options = {"dtype": "float32", "mesh": jaxllm.make_mesh(model=min(jax.device_count(), 2))}
    model = jaxllm.load(mixed, config=settings_of("qwen3") | {"quantization_config": gptq}, **options)
    tokens, _ = expected("qwen3")
    assert_close(
        logprobs(model, tokens),
        logprobs(jaxllm.load(floats, config=settings_of("qwen3"), dtype="float32"), tokens),
    )


def scheme(**changes):
    group = settings_of(CT)["quantization_config"]["config_groups"]["group_0"]
    return {
        "config_groups": {
            "group_0": group | changes | {"weights": group["weights"] | changes.get("weights", {})}
        }
    }


@pytest.mark.parametrize(
    ("name", "quantization", "message"),
    [
        (AWQ, {"quant_method": "bitsandbytes"}, "'bitsandbytes' is not supported"),
        (CT, {"quant_method": None, "load_in_8bit": True}, "with the settings .*load_in_8bit"),
        (CT, {"config_groups": {"W4A16": ["Linear"]}}, "preset W4A16"),
        (AWQ, {"group_size": None}, "group_size must be a positive integer"),
        (AWQ, {"version": "gemv_fast"}, "version='gemv_fast'"),
        (AWQ, {"version": "Marlin"}, "version='marlin'"),
        (AWQ, {"backend": "llm-awq"}, "llm-awq"),
        (AWQ, {"version": "gemv"}, "q_proj.qzeros has shape"),
        (AWQ, {"group_size": 128}, "q_proj.qzeros has shape"),
        (GPTQ, {"bits": 3}, "bits=3"),
        (GPTQ, {"dynamic": {"+:.*": {"bits": 2}}}, "bits=2"),
        (GPTQ, {"format": "marlin"}, "format='marlin'"),
        (GPTQ, {"format": "gptq_v2"}, "disagree"),
        (GPTQ, {"pack_dtype": "int16"}, "pack_dtype='int16'"),
        (GPTQ, {"rotation": "hadamard"}, "rotation='hadamard'"),
        (GPTQ, {"group_size": 32}, "fits no configured group_size"),
        (CT, scheme(format="float-quantized"), "float-quantized with type='int'"),
        (CT, scheme(format="int-quantized"), "format='int-quantized'"),
        (CT, scheme(input_activations={"num_bits": 8}), "input_activations"),
        (CT, scheme(weights={"strategy": "block"}), "strategy='block'"),
        (CT, scheme(weights={"actorder": "group"}), "no tensor .*weight_g_idx"),
        (CT, {"transform_config": {"config_groups": {"u": {}}}}, "transform_config"),
        (CT, {"sparsity_config": {"format": "sparse-24-bitmask"}}, "sparse-24-bitmask"),
    ],
)
def test_other_formats_are_refused_by_name(name, quantization, message):
    with pytest.raises(ValueError, match=message):
        load(name, **quantization)


@pytest.mark.parametrize(
    ("name", "tensor"), [(CT, "weight_zero_point"), (ACT_ORDER, "g_idx"), (AWQ, "scales")]
)
def test_a_missing_tensor_is_not_guessed(name, tensor):
    tensors = tensors_of(name)
    del tensors[f"{K}.{tensor}"]
    with pytest.raises(ValueError, match=f"no tensor {K}.{tensor}"):
        load(name, tensors)


def test_damaged_gptq_tensors():
    with pytest.raises(ValueError, match=r"g_idx of .*k_proj"):
        load(GPTQ, tensors_of(GPTQ) | {f"{K}.g_idx": np.zeros(256, np.int32)})
    overwritten = np.full((2, 16), 0xFFFFFFF2, np.uint32).view(np.int32)
    with pytest.raises(ValueError, match="AutoGPTQ overwrites"):
        load(GPTQ, tensors_of(GPTQ) | {f"{K}.qzeros": overwritten}, sym=False, meta=None)
