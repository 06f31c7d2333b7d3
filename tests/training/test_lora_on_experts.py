"""Adapters on experts: training them, merging them, and PEFT's files in both forms."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    CHECKPOINTS,
    EXPERT_ADAPTERS,
    assert_close,
    expected,
    logprobs,
    of_next_tokens,
    on_mesh,
    with_experts,
)
from engine import tiny
from mixtures import with_trained_adapters

import jaxllm
from jaxllm.lora import adapters
from jaxllm.model.assembly import with_rounded_adapters

KEY = jax.random.key(0)
WEIGHTS = "adapter_model.safetensors"
TOKENS = np.random.default_rng(0).integers(256, size=(2, 12))


def scores(model, name):
    return np.asarray(jaxllm.score(model, expected(name)[0][None]))[0]


def variant(folder, source, change=dict, **settings):
    shutil.copytree(EXPERT_ADAPTERS / source, folder)
    (file := folder / "adapter_config.json").write_text(json.dumps(json.loads(file.read_text()) | settings))
    safetensors.numpy.save_file(change(safetensors.numpy.load_file(folder / WEIGHTS)), folder / WEIGHTS)
    return folder


def test_the_default_targets_take_in_experts_and_no_router():
    model = on_mesh("qwen2-moe")
    own = {
        path.split(".", 2)[2]: each.lora for path, each in adapters(jaxllm.add_lora(model, KEY, 2)).items()
    }
    mlp = [f"ffn.{part}{name}" for part in ("", "shared.") for name in ("gate", "up", "down")]
    assert set(own) == {*mlp, *(f"mixer.{name}" for name in "qkvo")}
    assert own["ffn.up"].a.shape == (6, 2, 64) and own["ffn.up"].b.shape == (6, 32, 2)
    assert not own["ffn.up"].b.any() and not np.array_equal(*own["ffn.up"].a[:2])
    with pytest.raises(ValueError, match="targets must be some of q, k"):
        jaxllm.add_lora(model, KEY, targets=["router"])


@pytest.mark.slow
@pytest.mark.parametrize("base", ["MXFP4", "act-order"])
def test_an_experts_adapter_has_the_result_and_the_gradient_of_its_merged_weight(base):
    mesh = jaxllm.make_mesh(model=2, expert=2)
    if base == "MXFP4":
        model = jaxllm.load(CHECKPOINTS / "gpt-oss-mxfp4", mesh=mesh)
    else:
        settings, tensors = with_experts("gptq-v1-asym-actorder-g64", "qwen2_moe")
        model = jaxllm.load(tensors, config=settings, mesh=mesh)
    model = with_trained_adapters(model, targets="ffn")
    loss = jax.jit(jax.value_and_grad(lambda *sides: jaxllm.score(jaxllm.combine(*sides), TOKENS).mean()))
    (value, ours), (merged, whole) = (loss(*jaxllm.split(each)) for each in (model, jaxllm.merge_lora(model)))
    np.testing.assert_allclose(value, merged, atol=1e-5)
    for name in ("gate", "up", "down"):
        lora, gradient = (jax.device_get(getattr(each.layers[0].ffn, name).lora) for each in (model, ours))
        weight = np.asarray(getattr(whole.layers[0].ffn, name).weight) * 6 / 4
        for actual, desired in ((gradient.a, lora.b.mT @ weight), (gradient.b, weight @ lora.a.mT)):
            assert 0 < np.abs(actual - desired).max() <= 1e-4 * np.abs(desired).max()


@pytest.mark.parametrize("source", sorted(folder.name for folder in EXPERT_ADAPTERS.iterdir()))
def test_pefts_adapter_gives_its_logprobs_and_is_written_back(source, tmp_path):
    (name, form), folder = source.split("."), EXPERT_ADAPTERS / source
    model = jaxllm.load_adapter(on_mesh(name, (1, 2, 2) if source == "gpt-oss.stacked" else (1, 1)), folder)
    np.testing.assert_allclose(scores(model, name), np.load(folder / "logprobs.npy"), atol=1e-4)
    jaxllm.save(model, tmp_path, format="peft")
    again = jaxllm.load_adapter(on_mesh(name), tmp_path)
    if form == "stacked":
        ours, theirs = (safetensors.numpy.load_file(each / WEIGHTS) for each in (tmp_path, folder))
        jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    for first, second in zip(adapters(model).values(), adapters(again).values(), strict=True):
        changes = (np.asarray(each.b) @ np.asarray(each.a) * each.scale for each in (first.lora, second.lora))
        np.testing.assert_allclose(*changes, atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "targets"),
    [("gpt-oss", None), ("qwen3-moe", None), ("qwen2-moe", None), ("mixtral", "ffn"), ("granite-moe", "up")],
)
def test_peft_gives_our_adapters_logprobs(name, targets, tmp_path):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    model, tokens = with_trained_adapters(on_mesh(name), targets=targets), expected(name)[0]
    jaxllm.save(model, tmp_path, format="peft")
    base = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / name, dtype=torch.float32)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path)(torch.tensor(tokens[None]).long())
    np.testing.assert_allclose(theirs.logits[0].log_softmax(-1).detach(), logprobs(model, tokens), atol=1e-4)


def test_experts_may_differ_in_rank_and_scale_or_have_no_adapter(tmp_path):
    def change(tensors):
        kept = {name: tensor for name, tensor in tensors.items() if ".experts.0." not in name}
        for name in (name for name in kept if ".experts.1.w2" in name):
            kept[name] = kept[name][:1] if "lora_A" in name else kept[name][:, :1].copy()
        return kept

    folder = variant(tmp_path / "adapter", "mixtral.each", change, rank_pattern={r"experts\.1\.w2": 1})
    lora = jaxllm.load_adapter(on_mesh("mixtral"), folder).layers[1].ffn.down.lora
    stored, changes = safetensors.numpy.load_file(folder / WEIGHTS), lora.b @ lora.a * lora.scale
    assert not changes[0].any()
    for expert, scale in ((1, 3), (2, 1.5)):
        module = f"base_model.model.model.layers.1.block_sparse_moe.experts.{expert}.w2"
        desired = stored[f"{module}.lora_B.weight"] @ stored[f"{module}.lora_A.weight"] * scale
        np.testing.assert_allclose(changes[expert], desired, atol=1e-6)


def with_router(tensors):
    module = "base_model.model.model.layers.0.mlp.gate"
    shapes = {f"{module}.lora_A.weight": (2, 64), f"{module}.lora_B.weight": (4, 2)}
    return tensors | {name: np.ones(shape, np.float32) for name, shape in shapes.items()}


@pytest.mark.parametrize(
    ("source", "changes", "message"),
    [
        ("mixtral.stacked", {"change": with_router}, r"has .*\.gate\.lora_A.*never on a router"),
        ("mixtral.stacked", {"target_parameters": ["0.mlp.experts.gate_up_proj"]}, r"has model\.layers\.1\."),
        ("mixtral.stacked", {"target_parameters": "down_proj"}, "must be a list"),
        ("mixtral.stacked", {"r": 3}, "shape"),
        ("mixtral.each", {"target_modules": ["w1", "w3"]}, "w2, which its target_modules leaves out"),
    ],
)
def test_what_is_not_lora_on_the_experts_is_refused(source, changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        jaxllm.load_adapter(on_mesh("mixtral"), variant(tmp_path / "adapter", source, **changes))


def test_hoppers_rounding_of_adapters_leaves_those_of_experts(monkeypatch):
    monkeypatch.setattr("jaxllm.model.placement.choose_backend", lambda *_: "hopper")
    model = jaxllm.add_lora(jaxllm.load(CHECKPOINTS / "mixtral"), KEY, 2)
    layer = with_rounded_adapters(model).layers[0]
    assert layer.mixer.q.lora.a.shape == (16, 64) and layer.ffn.up.lora.a is model.layers[0].ffn.up.lora.a


@pytest.mark.slow
def test_an_engine_runs_and_updates_a_model_with_adapters_on_experts():
    base, tokens = on_mesh("gpt-oss-mxfp4"), expected("gpt-oss-mxfp4")[0]
    llm, trained = tiny.engine(jaxllm.add_lora(base, KEY, 4, alpha=6)), with_trained_adapters(base)
    (before,) = llm.score([tokens.tolist()])
    assert_close(before, of_next_tokens(expected("gpt-oss-mxfp4")[1], tokens))
    with tiny.no_compilation():
        llm.update(trained)
        (after,) = llm.score([tokens.tolist()])
    assert_close(after, of_next_tokens(logprobs(jaxllm.merge_lora(trained), tokens), tokens))
    assert np.abs(np.subtract(after, before)).mean() > 0.05


def test_requests_choose_adapters_beside_experts_but_not_on_them():
    base = on_mesh("qwen2-moe")
    adapted = with_trained_adapters(base, targets=["mixer", "shared"])
    llm = tiny.engine(base, adapters={"a": adapted})
    sampling = [jaxllm.Sampling(adapter=name, max_tokens=3, temperature=0) for name in ("a", None)]
    for completion, source in zip(
        llm.generate(tiny.prompts(9) * 2, sampling=sampling), (adapted, base), strict=True
    ):
        tiny.assert_right([completion], source=source)
    with pytest.raises(ValueError, match=r"is on experts \(layers\.1\.ffn\.gate\)"):
        llm.add_adapter("b", EXPERT_ADAPTERS / "qwen2-moe.stacked")
    assert llm.adapters == ["a"]
