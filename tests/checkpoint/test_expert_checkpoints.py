"""Checkpoints with experts, in every family and format, against transformers."""

import functools
import json
import re

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    CHECKPOINTS,
    DATA,
    GIVEN_EXPERTS,
    SPARSE,
    assert_close,
    assert_is_checkpoint,
    cached_logprobs,
    expected,
    log_softmax,
    logprobs,
    of_next_tokens,
    on_mesh,
    settings_of,
    tensors_of,
    with_experts,
)

import jaxllm
from jaxllm.checkpoint import transfer
from jaxllm.checkpoint.configuration import named_shapes
from jaxllm.model.assembly import unpack_linear

KEY = jax.random.key(0)
AWQ, ACT_ORDER = GIVEN_EXPERTS
RECORDED = dict(np.load(DATA / "experts.npz"))
LAYER = "model.layers.0.mlp"


def load(settings, tensors, **options):
    return jaxllm.load(tensors, config=settings, dtype="float32", **options)


def without(tensors, pattern):
    return {name: tensor for name, tensor in tensors.items() if not re.search(pattern, name)}


@functools.cache
def case(name, sizes):
    """A model on a mesh of data by model by expert, some tokens, and transformers' logprobs."""
    if name in SPARSE:
        return on_mesh(name, sizes), *expected(name)
    if jax.device_count() < np.prod(sizes):
        pytest.skip("needs more devices")
    model = load(*with_experts(name, GIVEN_EXPERTS[name]), mesh=jaxllm.make_mesh(*sizes))
    return model, expected(name)[0], RECORDED[name]


def meshes(*all_sizes):
    """Only the first is quick."""
    return pytest.mark.parametrize(
        "sizes",
        [all_sizes[0], *(pytest.param(sizes, marks=pytest.mark.slow) for sizes in all_sizes[1:])],
        ids=lambda sizes: "x".join(map(str, sizes)),
    )


every_checkpoint = pytest.mark.parametrize("name", [*SPARSE, *GIVEN_EXPERTS])


@every_checkpoint
@meshes((1, 1, 1), (1, 2, 1), (1, 1, 4), (2, 2, 2))
def test_forward(name, sizes):
    model, tokens, recorded = case(name, sizes)
    assert_close(logprobs(model, tokens), recorded)


@every_checkpoint
@meshes((1, 1, 1), (2, 2, 2))
def test_prefill_and_decode(name, sizes):
    model, tokens, recorded = case(name, sizes)
    assert_close(cached_logprobs(model, tokens), recorded)


@pytest.mark.slow
@every_checkpoint
@meshes((1, 1, 1), (2, 2, 2))
def test_llm(name, sizes):
    model, tokens, recorded = case(name, sizes)
    llm = jaxllm.LLM(model, max_len=64, max_batch=2, max_batch_tokens=16)
    ends = [5, 20, 40]
    completions = llm.generate([tokens[:end].tolist() for end in ends], max_tokens=3, temperature=0)
    for completion, row in zip(completions, recorded[np.array(ends) - 1], strict=True):
        assert completion.tokens[0] == row.argmax()
        assert_close(completion.logprobs[0], row.max())
    whole = completions[-1].prompt_tokens + completions[-1].tokens
    plain = of_next_tokens(logprobs(case(name, (1, 1, 1))[0], [*whole, *tokens[len(whole) :]]), whole)
    assert_close(completions[-1].logprobs, plain[ends[-1] - 1 :])


@pytest.mark.slow
def test_what_the_expert_axis_splits():
    model = case("qwen2-moe", (2, 2, 2))[0]
    layer = model.layers[1]

    def share(array):
        return tuple(np.array(array.shape) // array.addressable_shards[0].data.shape)

    assert dict(model.mesh.shape) == {"data": 2, "expert": 2, "model": 2}
    assert (share(layer.ffn.up.weight), share(layer.ffn.down.weight)) == ((2, 2, 1), (2, 1, 2))
    assert share(layer.mixer.q.weight) == share(model.embedding) == (4, 1)
    assert (share(layer.ffn.shared.up.weight), share(layer.ffn.router.weight)) == ((2, 1), (1, 1))
    assert "experts" in case("qwen2-moe", (1, 1, 4))[0].placement.replicated_axes  # It has six.
    assert jaxllm.make_mesh(2, 2).axis_names == ("data", "model")
    with pytest.raises(ValueError, match="data=1 by expert=64 by model=1 does not fit"):
        jaxllm.make_mesh(expert=64)


@pytest.mark.slow
@pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")
def test_a_users_explicit_mesh_with_an_expert_axis():
    mesh = jax.make_mesh((2, 2), ("tp", "expert"), (jax.sharding.AxisType.Explicit,) * 2)
    with jax.set_mesh(mesh):
        model = jaxllm.load(CHECKPOINTS / "gpt-oss-mxfp4", mesh=mesh, dtype="float32")
        assert model.placement.shards("experts") == 2
        assert_is_checkpoint(model, "gpt-oss-mxfp4")


@pytest.mark.slow
def test_gradients_do_not_depend_on_the_mesh():
    tokens = expected("gpt-oss")[0].reshape(2, -1)
    gradient = jax.jit(jax.grad(lambda model: jaxllm.score(model, tokens).mean()))
    one, many = (jax.tree.leaves(gradient(case("gpt-oss", sizes)[0])) for sizes in ((1, 1, 1), (2, 2, 2)))
    for actual, desired in zip(many, one, strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-5, rtol=0)


def test_mxfp4_stays_packed_and_each_expert_keeps_its_order():
    assert on_mesh("gpt-oss-mxfp4", (1, 1, 1)).layers[0].ffn.down.weight.encoding == "mxfp4"
    orders = np.asarray(case(ACT_ORDER, (1, 1, 1))[0].layers[0].ffn.down.order)
    assert (orders[0] != orders[1]).any()


@pytest.mark.parametrize("name", ["mixtral", "granite-moe"])
@pytest.mark.parametrize("array", [np.asarray, jax.numpy.asarray])
def test_the_names_that_transformers_has_in_memory(name, array):
    tensors = tensors_of(name)
    for ffn in (f"model.layers.{layer}.block_sparse_moe" for layer in range(2)):
        if name == "mixtral":
            gate, down, up = (
                np.stack([tensors.pop(f"{ffn}.experts.{e}.w{n}.weight") for e in range(4)]) for n in (1, 2, 3)
            )
            gate_up, router = np.concatenate([gate, up], 1), tensors.pop(f"{ffn}.gate.weight")
            ffn = ffn.replace("block_sparse_moe", "mlp")
            tensors[f"{ffn}.gate.weight"] = router
        else:
            gate_up, down = (tensors.pop(f"{ffn}.{each}_linear.weight") for each in ("input", "output"))
            tensors[f"{ffn}.router.weight"] = tensors.pop(f"{ffn}.router.layer.weight")
        tensors |= {f"{ffn}.experts.gate_up_proj": gate_up, f"{ffn}.experts.down_proj": down}
    loaded = load(settings_of(name), jax.tree.map(array, tensors))
    jax.tree.map(np.testing.assert_array_equal, loaded.layers, on_mesh(name, (1, 1, 1)).layers)


def test_a_quantised_router_is_read_as_floats():
    settings, tensors = with_experts(ACT_ORDER, "qwen2_moe")
    # The first four outputs of a projection in act-order stand for it. Its zero points fill part of a word.
    source = "model.layers.0.self_attn.k_proj"
    for suffix, columns in {"qweight": 4, "scales": 4, "qzeros": 1, "g_idx": None}.items():
        tensors[f"{LAYER}.gate.{suffix}"] = tensors[f"{source}.{suffix}"][..., :columns]
    tensors[f"{LAYER}.gate.bias"] = np.zeros(4, np.float16)
    model = load(settings, without(tensors, f"{LAYER}.gate.weight"))
    k, router = model.layers[0].mixer.k, model.layers[0].ffn.router
    assert router.weight.dtype == np.float32
    desired = unpack_linear(k, model.placement).dequantize(np.float32)[:4]
    np.testing.assert_array_equal(router.weight[:, k.order], desired)


@pytest.mark.parametrize("name", ["qwen2-moe", "gpt-oss"])
def test_quantising_while_loading_rounds_each_expert(name):
    rounded, floats = on_mesh(name, quantize="int8"), on_mesh(name, (1, 1, 1))
    ours, theirs = rounded.layers[1].ffn, floats.layers[1].ffn
    np.testing.assert_array_equal(ours.router.weight, theirs.router.weight)
    for own in ("gate", "up", "down"):
        weight = np.asarray(getattr(theirs, own).weight)
        error = unpack_linear(getattr(ours, own), rounded.placement).dequantize(np.float32) - weight
        assert (np.abs(error).max(-1) <= np.ptp(weight, axis=-1) / 255).all()


@pytest.mark.parametrize("name", ["mixtral", AWQ])
def test_many_experts_take_no_more_transfers_than_few(name, monkeypatch):
    settings, tensors = (
        with_experts(name, "mixtral") if name == AWQ else (settings_of(name), tensors_of(name))
    )
    more = {
        key: np.tile(tensor, (8, 1)) for key, tensor in tensors.items() if key.endswith("moe.gate.weight")
    }
    for expert in range(4, 32):
        more |= {
            key.replace("experts.0.", f"experts.{expert}."): tensors[key]
            for key in tensors
            if "experts.0." in key
        }
    shapes, upload = [], transfer.upload
    monkeypatch.setattr(
        transfer, "upload", lambda host, *rest: shapes.append(host.shape) or upload(host, *rest)
    )
    load(settings, tensors)
    few = len(shapes)
    load(settings | {"num_local_experts": 32}, tensors | more)
    assert len(shapes) == 2 * few and any(shape[0] == 32 and len(shape) == 3 for shape in shapes)


def test_a_large_stack_travels_in_blocks(monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoint.tensors.BLOCK_BYTES", 10_000)
    for name in ("qwen2-moe", "gpt-oss"):
        loaded = jaxllm.load(CHECKPOINTS / name, dtype="float32")
        jax.tree.map(np.testing.assert_array_equal, loaded, on_mesh(name, (1, 1, 1)))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("mixtral", {"num_experts_per_tok": 5}, "num_experts_per_tok is 5, but there are only 4 experts"),
        ("mixtral", {"num_experts_per_tok": 1.5}, "num_experts_per_tok in the configuration must be"),
        ("mixtral", {"num_local_experts": 0}, "num_experts in the configuration must be"),
        ("mixtral", {"num_local_experts": 10**9}, "more than the limit of 4,096"),
        ("mixtral", {"num_local_experts": 8}, r"gate.weight has shape \[4, 64\], but .* needs \[8, 64\]"),
        ("qwen3-moe", {"decoder_sparse_step": 0}, "decoder_sparse_step in the configuration must be"),
        ("qwen3-moe", {"moe_intermediate_size": 16}, r"gate_up_proj has shape \[8, 64, 64\], but"),
        ("qwen3-moe", {"mlp_only_layers": []}, "no tensor model.layers.1.mlp.gate.weight"),
        ("qwen3-moe", {"mlp_only_layers": "1"}, "mlp_only_layers in the configuration must be"),
        ("gpt-oss", {"swiglu_alpha": 1.0}, "swiglu_alpha=1.0, which is not supported"),
        ("gpt-oss-mxfp4", {"intermediate_size": 32}, r"gate_up_proj_blocks has shape \[4, 128, 4, 16\], but"),
        ("qwen3", {"num_experts": 4}, "num_experts=4, which is not supported"),
        ("qwen3", {"num_local_experts": 4}, "num_local_experts=4, which is not supported"),
    ],
)
def test_settings_that_are_wrong_are_named(name, changes, message):
    with pytest.raises(ValueError, match=message):
        load(settings_of(name) | changes, tensors_of(name))


@pytest.mark.parametrize(
    ("name", "dropped", "added", "message"),
    [
        ("mixtral", r"experts\.2\.w3", {}, r"no tensor .*0.block_sparse_moe.experts.2.w3.weight"),
        ("mixtral", "experts", {}, r"neither .*experts.gate_up_proj nor .*experts.0.w1.weight"),
        ("mixtral", "^$", {"model.layers.0.block_sparse_moe.experts.4.w1.weight": (64, 64)}, "no place"),
        ("ct-w4-moe", r"experts\.2\.up", {}, f"no tensors of {LAYER}.experts.2.up_proj"),
        (
            "ct-w4-moe",
            r"experts\.2\.up",
            {f"{LAYER}.experts.2.up_proj.weight": (128, 128)},
            r"experts.2.up_proj is in floats, but .*experts.0.up_proj is quantised",
        ),
        (
            "ct-w4-moe",
            "^$",
            {f"{LAYER}.experts.2.up_proj.weight_scale": (128, 1)},
            r"experts.2.up_proj is int4 in groups of 128, but .* int4 in groups of 64",
        ),
        ("gpt-oss-mxfp4", "down_proj_scales", {}, f"no tensor {LAYER}.experts.down_proj_scales"),
    ],
)
def test_experts_that_are_missing_or_unlike_are_named(name, dropped, added, message):
    tensors = without(tensors_of(name), dropped) | {key: np.ones(shape) for key, shape in added.items()}
    with pytest.raises(ValueError, match=message):
        load(settings_of(name), tensors)


@pytest.mark.parametrize("name", ["qwen2-moe", "mixtral", "granite-moe", "gpt-oss", "gpt-oss-mxfp4", AWQ])
@meshes((1, 1, 1), (2, 2, 2))
def test_an_export_has_the_tensors_that_the_original_tool_wrote(name, sizes, tmp_path):
    jaxllm.save(case(name, sizes)[0], tmp_path, format="hf")
    written = safetensors.numpy.load_file(tmp_path / "model.safetensors")
    settings, original = (
        with_experts(name, "mixtral") if name == AWQ else (settings_of(name), tensors_of(name))
    )
    assert written.keys() == original.keys()
    for key, tensor in original.items():
        np.testing.assert_array_equal(written[key], tensor, key)
    saved = json.loads((tmp_path / "config.json").read_text())
    methods = [each.get("quantization_config", {}).get("quant_method") for each in (saved, settings)]
    assert methods[0] == methods[1]


@pytest.mark.parametrize("name", [name for name in SPARSE if name != "ct-w4-moe"])
def test_transformers_reads_an_export(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    jaxllm.save(on_mesh(name, (1, 1, 1)), tmp_path, format="hf")
    tokens, recorded = expected(name)
    options = {"quantization_config": transformers.Mxfp4Config(dequantize=True)} if "mxfp4" in name else {}
    theirs = transformers.AutoModelForCausalLM.from_pretrained(
        tmp_path, dtype=torch.float32, **options
    ).float()
    assert_close(log_softmax(theirs(torch.tensor(tokens)[None].long()).logits[0].detach().numpy()), recorded)


def test_int4_is_exported_only_for_experts_that_are_published_one_by_one(tmp_path):
    jaxllm.save(on_mesh("ct-w4-moe", (1, 1, 1)), tmp_path / "qwen", format="hf")
    assert_is_checkpoint(jaxllm.load(tmp_path / "qwen", dtype="float32"), "ct-w4-moe")
    with pytest.raises(ValueError, match=r"ffn\.gate, which transformers reads only as floats"):
        jaxllm.save(on_mesh("granite-moe", quantize="int4"), tmp_path / "granite", format="hf")


def narrow(name, **changes):
    sizes = {"hidden_size": 128, "intermediate_size": 32, "moe_intermediate_size": 32, "vocab_size": 4096}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "head_dim": 32}
    return json.loads(named_shapes()[name].read_text()) | sizes | heads | changes


def test_init_makes_the_mxfp4_experts_that_a_configuration_declares():
    settings = narrow("gpt-oss-20b", num_hidden_layers=1)
    packed = jaxllm.init(settings, KEY, dtype="float32")
    floats = jaxllm.init(settings | {"quantization_config": None}, KEY, dtype="float32")
    np.testing.assert_array_equal(packed.layers[0].mixer.q.weight, floats.layers[0].mixer.q.weight)
    codes, desired = unpack_linear(packed.layers[0].ffn.up, packed.placement), floats.layers[0].ffn.up.weight
    assert codes.encoding == "mxfp4" and len(np.unique(codes.values)) == 16
    assert np.std(codes.dequantize(np.float32) - desired) < 0.13 * np.std(desired)
    assert jaxllm.info(settings, dtype="float32").model_bytes == sum(
        a.nbytes for a in jax.tree.leaves(packed)
    )


@pytest.mark.slow
def test_the_tokens_of_a_deep_random_model_choose_experts_evenly():
    model, (rows, length) = jaxllm.init(narrow("qwen3-30b-a3b"), KEY), (8, 8)
    prompts = np.random.default_rng(0).integers(4096, size=(rows, 32))
    out = jaxllm.generate(model, prompts, None, KEY, max_tokens=length + 1, temperature=0, return_routes=True)
    routes = np.asarray(out.routes)[:, 32 : 32 + length, -1]  # In the last of 48 layers.
    uniform = 128 * (1 - (1 - 8 / 128) ** 8)
    for groups in (routes, routes.swapaxes(0, 1)):  # A sequence's tokens, and a step's.
        assert np.mean([len(np.unique(group)) for group in groups]) > 0.85 * uniform


@pytest.mark.gpu
@pytest.mark.parametrize("name", SPARSE)
def test_hopper_kernels_are_as_close_as_xla(name):
    tokens, recorded = expected(name)
    models = (on_mesh(name, dtype="bfloat16", kernels=kernels) for kernels in ("hopper", "xla"))
    # Medians, since rounding may send a token to another expert.
    hopper, xla = (np.median(np.abs(cached_logprobs(model, tokens) - recorded)) for model in models)
    assert hopper < 1.5 * xla < 0.05


@pytest.mark.hub
@pytest.mark.slow
def test_granite_gives_the_greedy_tokens_of_transformers():
    prompts, tokens, recorded = (
        [RECORDED[f"granite.{number}.{key}"].tolist() for number in range(4)]
        for key in ("prompt", "tokens", "logprobs")
    )
    llm = jaxllm.LLM("ibm-granite/granite-3.1-1b-a400m-instruct", dtype="float32", max_len=256, max_batch=4)
    completions = llm.generate(prompts, max_tokens=24, temperature=0)
    assert [completion.tokens for completion in completions] == tokens
    assert_close(
        np.concatenate([completion.logprobs for completion in completions]), np.concatenate(recorded)
    )
