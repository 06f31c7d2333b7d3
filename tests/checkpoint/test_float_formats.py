"""FP8, FP4 and AutoRound as their own tools write them, and `quantize=` to small floats."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from checkpoints import (
    CHECKPOINTS,
    RECIPES,
    assert_close,
    assert_is_checkpoint,
    assert_same_bits,
    cached_logprobs,
    expected,
    log_softmax,
    logprobs,
    of_next_tokens,
    settings_of,
    tensors_of,
    write_variant,
)

import jaxllm
from jaxllm.model.assembly import unpack_linear
from jaxllm.model.specs import weights, with_weights
from jaxllm.quantization.rounding import FP8, MXFP4, NVFP4

BLOCKS, CHANNELS, CT_FP4, MODELOPT = "fp8-block", "ct-fp8-dynamic", "ct-nvfp4", "modelopt-nvfp4"
SHARED = [BLOCKS, CHANNELS, CT_FP4, MODELOPT, "autoround"]
ENCODINGS = {
    "autoround-awq": "int4",
    "autoround-mixed": "int4, int8",
    "ct-fp8-block": "fp8",
    "ct-fp8-static": "fp8",
    "ct-mixed-moe": "fp8, int4, nvfp4",
    "ct-mx": "fp8, mxfp4",
    "modelopt-fp8": "fp8",
    "modelopt-mixed-moe": "fp8, nvfp4",
}
K = "model.layers.0.self_attn.k_proj"
E4M3 = jnp.float8_e4m3fn
slow = pytest.mark.slow


def load(folder, devices=1, **options):
    mesh = jaxllm.make_mesh(model=min(devices, jax.device_count()))
    return jaxllm.load(folder, **{"mesh": mesh, "dtype": "float32"} | options)


def changed(name, tensors=None, **quantization):
    """A tensor that is None is left out."""
    settings = settings_of(name)
    settings["quantization_config"] |= quantization
    stored = {key: each for key, each in (tensors_of(name) | (tensors or {})).items() if each is not None}
    return load(stored, config=settings)


def recorded(name):
    with np.load(RECIPES / name / "expected.npz") as file:
        return file["tokens"], file["logprobs"]


def in_floats(model):
    packed = {path: each for path, each in weights(model).items() if getattr(each, "group_size", None)}
    floats = {
        path: each.replace(
            weight=unpack_linear(each, model.placement).dequantize(np.float32), group_size=None
        )
        for path, each in packed.items()
    }
    return with_weights(model, floats)


@pytest.mark.parametrize(
    ("name", "devices"),
    [(name, 2) for name in ENCODINGS] + [pytest.param(name, 1, marks=slow) for name in ENCODINGS],
)
def test_recipes_stay_packed_and_match_transformers(name, devices):
    (tokens, wanted), model = recorded(name), load(RECIPES / name, devices)
    assert f"float32, {ENCODINGS[name]}, " in repr(model)
    assert_close(of_next_tokens(logprobs(model, tokens), tokens), wanted)


@slow
@pytest.mark.parametrize("name", SHARED)
@pytest.mark.parametrize("devices", [1, 2])
def test_prefill_and_decode(name, devices):
    tokens, wanted = expected(name)
    assert_close(cached_logprobs(load(CHECKPOINTS / name, devices), tokens), wanted)


@slow
@pytest.mark.parametrize("name", ["ct-mixed-moe", "modelopt-mixed-moe"])
def test_mixed_experts_run_in_the_engine_on_a_mesh_of_experts(name):
    (tokens, wanted), mesh = recorded(name), jaxllm.make_mesh(expert=min(jax.device_count(), 2))
    llm = jaxllm.LLM(load(RECIPES / name, mesh=mesh), max_len=64, cache_tokens=256)
    assert_close(llm.score([tokens.tolist()])[0][-len(wanted) :], wanted)


@slow
def test_gradients_are_those_of_the_unpacked_weights():
    model, tokens = load(RECIPES / "ct-mixed-moe"), recorded("ct-mixed-moe")[0][None]

    @jax.jit
    def gradient(model):
        return jax.grad(lambda table: jaxllm.score(model.replace(embedding=table), tokens).sum())(
            model.embedding
        )

    np.testing.assert_allclose(gradient(model), gradient(in_floats(model)), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize(
    ("folder", "layout"),
    [(CHECKPOINTS / MODELOPT, "hopper")]
    + [pytest.param(CHECKPOINTS / name, "xla", marks=slow) for name in SHARED]
    + [pytest.param(RECIPES / "ct-mixed-moe", layout, marks=slow) for layout in ("hopper", "tpu")]
    + [pytest.param(RECIPES / name, "hopper", marks=slow) for name in ("ct-mx", "ct-fp8-block")],
    ids=lambda each: getattr(each, "name", each),
)
def test_saving_keeps_every_bit_on_any_mesh_and_chip(folder, layout, tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.model.placement.choose_backend", lambda *_: layout)
        jaxllm.save(load(folder, 2), tmp_path)
    assert_same_bits(load(tmp_path), load(folder))
    with pytest.raises(ValueError, match="already quantised"):
        load(tmp_path, quantize="int4")


def test_a_mesh_can_change():
    model = jaxllm.reshard(load(CHECKPOINTS / CT_FP4, 4), jaxllm.make_mesh())
    assert_same_bits(model, load(CHECKPOINTS / CT_FP4))


@pytest.mark.parametrize("name", [BLOCKS, CHANNELS, CT_FP4, MODELOPT])
def test_info_knows_what_the_weights_take(name):
    held = sum(array.nbytes for array in jax.tree.leaves(load(CHECKPOINTS / name)))
    assert jaxllm.info(CHECKPOINTS / name, dtype="float32").model_bytes == held


@slow
def test_a_saved_mlp_in_mxfp4_is_not_taken_for_experts(tmp_path):
    jaxllm.save(load(RECIPES / "ct-mx"), tmp_path)
    held = sum(array.nbytes for array in jax.tree.leaves(load(tmp_path)))
    assert 0.5 * held < jaxllm.info(tmp_path, dtype="float32").model_bytes <= held


@pytest.mark.parametrize("packing", ["auto", "auto_round:gptq", None])
def test_other_spellings_of_autorounds_packing(packing):
    settings = settings_of("autoround")
    assert settings["quantization_config"].pop("packing_format") == "auto_round:auto_gptq"
    settings["quantization_config"] |= {"packing_format": packing} if packing else {}
    assert_same_bits(load(tensors_of("autoround"), config=settings), load(CHECKPOINTS / "autoround"))


def test_an_early_modelopt_folder(tmp_path):
    write_variant(tmp_path, MODELOPT, drop_settings=["quantization_config"])
    with pytest.raises(ValueError, match=r"q_proj.weight has shape"):
        load(tmp_path)
    (tmp_path / "hf_quant_config.json").write_bytes(
        (CHECKPOINTS / MODELOPT / "hf_quant_config.json").read_bytes()
    )
    assert_same_bits(load(tmp_path), load(CHECKPOINTS / MODELOPT))


def test_floats_beside_a_quantised_cache(tmp_path):
    write_variant(tmp_path, "qwen3", tensors={f"{K}.k_scale": np.ones(1, np.float32)})
    settings = {"quantization": {"quant_algo": None, "kv_cache_quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(settings))
    assert_is_checkpoint(load(tmp_path), "qwen3")


def test_other_spellings_of_one_scale():
    name = f"{K}.weight_scale_inv"
    wanted = changed(BLOCKS, {name: np.full((1, 1), 2**-9, jnp.bfloat16)})
    for spelling in (
        {name: np.full((1, 1), 127 - 9, np.uint8)},
        {name: np.array(2**-9, jnp.bfloat16), f"{K}.activation_scale": np.array(3.0)},
        {name: None, f"{K}.weight_scale": np.full(1, 2**-9, jnp.bfloat16), f"{K}.input_scale": np.ones(1)},
    ):
        assert_same_bits(changed(BLOCKS, spelling), wanted)


def nans(name, tensor):
    stored = tensors_of(name)[f"{K}.{tensor}"]
    stored.flat[-1] = np.nan
    return {f"{K}.{tensor}": stored}


@pytest.mark.parametrize(
    ("name", "tensors", "quantization", "message"),
    [
        (
            BLOCKS,
            {f"{K}.weight_scale_inv": None},
            {},
            "k_proj.weight holds float8_e4m3fn, .* with its scales",
        ),
        (BLOCKS, {f"{K}.weight": np.zeros((64, 256), np.float32)}, {}, "holds float32, not float8_e4m3fn"),
        (BLOCKS, {f"{K}.weight_scale_inv": np.ones((3, 2))}, {}, "3 groups for 64 outputs"),
        (BLOCKS, {f"{K}.weight_scale_inv": np.ones((1, 2, 1))}, {}, "no grid of scales"),
        (BLOCKS, nans(BLOCKS, "weight"), {}, "k_proj.weight is damaged"),
        (BLOCKS, nans(BLOCKS, "weight_scale_inv"), {}, "weight_scale_inv is damaged"),
        (BLOCKS, {}, {"weight_block_size": [64, 64]}, "fits no configured group_size"),
        (BLOCKS, {}, {"weight_block_size": 128}, "weight_block_size must be two integers"),
        (BLOCKS, {}, {"fmt": "e5m2"}, "fmt='e5m2'"),
        (CT_FP4, {f"{K}.weight_global_scale": None}, {}, "no tensor .*weight_global_scale"),
        (CT_FP4, {f"{K}.weight_global_scale": np.zeros(1)}, {}, "weight_global_scale is damaged"),
        (CT_FP4, {f"{K}.weight_global_scale": np.ones(3)}, {}, "3 values, but NVFP4 has one"),
        (CT_FP4, nans(CT_FP4, "weight_scale"), {}, "weight_scale is damaged"),
        (MODELOPT, {}, {"quant_algo": "W4A8_AWQ"}, "quant_algo='W4A8_AWQ'"),
        (MODELOPT, {}, {"quant_algo": "MIXED_PRECISION"}, "needs quantized_layers"),
        (MODELOPT, {f"{K}.pre_quant_scale": np.ones(128)}, {}, "no place: .*pre_quant_scale"),
        ("autoround", {}, {"packing_format": "mlx"}, "packing_format='mlx'"),
        ("autoround", {}, {"extra_config": {K: {"bits": 2}}}, "bits=2"),
        ("autoround", {}, {"rotation_config": {"block_size": 32}}, "rotation_config"),
    ],
)
def test_what_cannot_be_read_rightly_is_refused(name, tensors, quantization, message):
    with pytest.raises(ValueError, match=message):
        changed(name, tensors, **quantization)


@pytest.mark.parametrize("rounding", [FP8, NVFP4, MXFP4], ids=lambda each: each.encoding)
def test_rounding_takes_the_nearest_float_and_uses_their_range(rounding):
    weight = np.random.default_rng(0).normal(size=(8, 200)) * np.geomspace(0.01, 1, 8)[:, None]
    weight[0] = 0
    codes = jax.jit(rounding)(weight.astype(np.float32))
    small = np.arange(2**codes.bits, dtype=np.uint8).view(E4M3 if codes.bits == 8 else jnp.float4_e2m1fn)
    steps = np.asarray(codes.scales, np.float64) * (1 if codes.row_scales is None else codes.row_scales)
    choices = steps.repeat(codes.group_size, 1)[:, :200, None] * small.astype(np.float64)
    error = np.abs(codes.dequantize(np.float32) - weight)
    np.testing.assert_allclose(error, np.nanmin(np.abs(choices - weight[..., None]), -1), atol=1e-6)
    assert np.linalg.norm(error) < (0.03 if codes.bits == 8 else 0.13) * np.linalg.norm(weight)


@pytest.mark.parametrize(
    "name", ["qwen3", *(pytest.param(n, marks=slow) for n in ("phi3-longrope", "qwen2-moe"))]
)
def test_an_export_of_fp8_loads_as_it_was(name, tmp_path):
    jaxllm.save(load(CHECKPOINTS / name, 2, quantize="fp8"), tmp_path, format="hf")
    assert_same_bits(load(tmp_path), jaxllm.quantize(load(CHECKPOINTS / name), "fp8"))


@pytest.mark.parametrize("name", ["qwen3", "phi3-longrope", "gpt-neox", "qwen2-moe", "mixtral", "qwen3_5"])
def test_transformers_reads_an_export_of_fp8(name, tmp_path):
    torch, transformers, _ = map(pytest.importorskip, ("torch", "transformers", "compressed_tensors"))
    model, tokens = load(CHECKPOINTS / name, quantize="fp8"), expected(name)[0]
    jaxllm.save(model, tmp_path, format="hf")
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    logits = theirs(torch.tensor(tokens)[None].long()).logits[0].detach().numpy()
    assert_close(log_softmax(logits), logprobs(model, tokens))


@pytest.mark.parametrize(
    ("folder", "message"),
    [(CHECKPOINTS / BLOCKS, "several scales in a row"), (CHECKPOINTS / CT_FP4, "is in NVFP4")],
)
def test_what_the_export_cannot_hold_is_refused(folder, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}; use format='orbax'"):
        jaxllm.save(load(folder), tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


def test_a_fused_projection_that_is_partly_floats_is_not_exported(tmp_path):
    model = load(CHECKPOINTS / "phi3-longrope", quantize="fp8")
    merged = jaxllm.merge_lora(jaxllm.add_lora(model, jax.random.key(0), 2, targets=["q"]))
    with pytest.raises(ValueError, match=r"qkv_proj.* partly quantised and partly floats"):
        jaxllm.save(merged, tmp_path / "out", format="hf")
