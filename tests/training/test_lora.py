"""Adapters: training them over any base, merging them, and PEFT's files."""

import functools
import json
import shutil

import jax
import numpy as np
import optax
import pytest
import safetensors.numpy
from checkpoints import (
    ADAPTERS,
    CHECKPOINTS,
    assert_close,
    assert_is_checkpoint,
    cached_logprobs,
    expected,
    logprobs,
    of_next_tokens,
    on_mesh,
    settings_of,
    write_variant,
)
from flax import nnx

import jaxllm
from jaxllm.model.specs import weights
from jaxllm.nnx import Module

pytestmark = pytest.mark.slow

KEY = jax.random.key(0)
FLOAT, ACT_ORDER = "llama3-rope", "gptq-v1-asym-actorder-g64"
WRITTEN_BY_PEFT = sorted(folder.name for folder in ADAPTERS.iterdir())
TOKENS = np.random.default_rng(0).integers(256, size=(4, 12))


@functools.cache
def adapted(name, sizes=(1, 1), **options):
    """With adapters that do something."""
    trainable, frozen = jaxllm.split(jaxllm.add_lora(on_mesh(name, sizes), KEY, rank=4, alpha=6, **options))
    rng = np.random.default_rng(0)
    shaken = jax.tree.map(lambda array: array + rng.normal(0, 0.05, array.shape), trainable)
    return jaxllm.combine(shaken, frozen)


def scores(model, name):
    return np.asarray(jaxllm.score(model, expected(name)[0][None]))[0]


@jax.jit
@jax.value_and_grad
def loss(trainable, frozen, tokens=TOKENS):
    return -jaxllm.score(jaxllm.combine(trainable, frozen), tokens).mean()


def test_adapters_start_as_nothing_and_learn_through_packed_weights():
    model = jaxllm.add_lora(on_mesh(ACT_ORDER), KEY, rank=4)
    assert_is_checkpoint(model, ACT_ORDER)
    assert "int4, LoRA" in repr(model)
    trainable, frozen = jaxllm.split(model)
    assert len(jax.tree.leaves(trainable)) == 2 * 7 * len(model.layers)
    optimizer = optax.adam(1e-2)
    state, losses, update = optimizer.init(trainable), [], jax.jit(optimizer.update)
    for _ in range(20):
        value, gradients = loss(trainable, frozen)
        updates, state = update(gradients, state)
        trainable = optax.apply_updates(trainable, updates)
        losses.append(value)
    assert losses[-1] < losses[0] / 2


@pytest.mark.parametrize(
    ("sizes", "tokens"), [((1, 1), TOKENS[:1, :2]), ((2, 4), TOKENS)], ids=["two tokens", "2x4"]
)
def test_an_adapters_gradient_is_that_of_the_merged_float_weight(sizes, tokens):
    model = adapted(ACT_ORDER, sizes)
    value, ours = loss(*jaxllm.split(model), tokens)
    merged_value, whole = loss(*jaxllm.split(jaxllm.merge_lora(adapted(ACT_ORDER))), tokens)
    np.testing.assert_allclose(value, merged_value, atol=1e-5)
    for path in ("mixer.q", "mixer.k", "mixer.v", "mixer.o", "ffn.gate", "ffn.up", "ffn.down"):
        lora, gradient = (jax.device_get(weights(each.layers[0])[path].lora) for each in (model, ours))
        weight = np.asarray(weights(whole.layers[0])[path].weight) * 6 / 4
        for actual, desired in ((gradient.a, lora.b.T @ weight), (gradient.b, weight @ lora.a.T)):
            assert np.abs(actual - desired).max() <= 1e-4 * np.abs(desired).max()


def test_every_way_to_run_applies_the_adapters():
    model, tokens = adapted(ACT_ORDER, (1, 2)), expected(ACT_ORDER)[0]
    merged = jaxllm.merge_lora(model)
    desired = logprobs(merged, tokens)
    assert "LoRA" not in repr(merged) and np.abs(desired - expected(ACT_ORDER)[1]).mean() > 0.1
    assert_close(cached_logprobs(model, tokens), desired)
    assert_close(jaxllm.LLM(model, max_len=64).score([tokens.tolist()])[0], of_next_tokens(desired, tokens))


def test_without_adapters_every_float_outside_the_packed_weights_is_trainable():
    model = on_mesh(ACT_ORDER)
    trainable, frozen = jaxllm.split(model)
    assert trainable.layers[0].mixer.q.weight is trainable.layers[0].mixer.q.order is frozen.embedding is None
    assert (
        trainable.embedding is model.embedding
        and trainable.layers[0].mixer.q.bias is model.layers[0].mixer.q.bias
    )
    assert jax.tree.all(jax.tree.map(lambda a, b: a is b, jaxllm.combine(trainable, frozen), model))


@pytest.mark.parametrize("name", WRITTEN_BY_PEFT)
def test_pefts_adapter_gives_its_logprobs_and_is_written_back_the_same(name, tmp_path):
    model = on_mesh(name, (1, 2), adapter=ADAPTERS / name)
    np.testing.assert_allclose(scores(model, name), np.load(ADAPTERS / name / "logprobs.npy"), atol=1e-4)
    jaxllm.save(model, tmp_path / name, format="peft")
    ours, theirs = (
        safetensors.numpy.load_file(folder / name / "adapter_model.safetensors")
        for folder in (tmp_path, ADAPTERS)
    )
    jax.tree.map(np.testing.assert_array_equal, ours, theirs)
    assert_close(scores(on_mesh(name, (1, 2), adapter=tmp_path / name), name), scores(model, name))


OURS = [(ACT_ORDER, {}), (FLOAT, {}), ("phi3-longrope", {"targets": ("q", "v", "up", "o")}), ("gpt2", {})]


@pytest.mark.parametrize(("name", "options"), OURS[1:])
def test_peft_gives_our_adapters_logprobs(name, options, tmp_path):
    peft, torch = pytest.importorskip("peft"), pytest.importorskip("torch")
    from transformers import AutoModelForCausalLM

    model, tokens = adapted(name, **options), expected(name)[0]
    jaxllm.save(model, tmp_path / "adapter", format="peft")
    base = AutoModelForCausalLM.from_pretrained(CHECKPOINTS / name, dtype=torch.float32)
    theirs = peft.PeftModel.from_pretrained(base, tmp_path / "adapter")(torch.tensor(tokens[None]).long())
    np.testing.assert_allclose(theirs.logits[0].log_softmax(-1).detach(), logprobs(model, tokens), atol=1e-4)


def test_separate_adapters_of_a_fused_module_survive_pefts_files(tmp_path):
    name, options = OURS[2]
    jaxllm.save(adapted(name, **options), tmp_path / "adapter", format="peft")
    again = on_mesh(name, adapter=tmp_path / "adapter")
    assert_close(scores(again, name), scores(adapted(name, **options), name))


def test_an_adapter_for_a_multimodal_gemma_keeps_the_wrappers_names(tmp_path):
    base, folder = write_variant(tmp_path / "base", "gemma3"), tmp_path / "adapter"
    (base / "config.json").write_text(
        json.dumps({"model_type": "gemma3", "text_config": settings_of("gemma3")})
    )
    jaxllm.save(jaxllm.add_lora(jaxllm.load(base), KEY, rank=2, targets="q"), folder, format="peft")
    weights, file = folder / "adapter_model.safetensors", folder / "adapter_config.json"
    tensors, settings = safetensors.numpy.load_file(weights), json.loads(file.read_text())
    first = "model.language_model.layers.0.self_attn.q_proj"
    a = tensors[f"base_model.model.{first}.lora_A.weight"]
    assert first in settings["target_modules"]

    tensors["base_model.model.model.vision_tower.encoder.layers.0.self_attn.q_proj.lora_A.weight"] = a
    named = {name.replace(".weight", ".default.weight"): tensor for name, tensor in tensors.items()}
    safetensors.numpy.save_file(named, weights)
    file.write_text(json.dumps(settings | {"alpha_pattern": {first: 0}}))
    model = jaxllm.load(base, adapter=folder)
    assert [layer.mixer.q.lora.scale for layer in model.layers[:2]] == [0, 1]
    np.testing.assert_array_equal(model.layers[0].mixer.q.lora.a, a)
    jaxllm.save(model, tmp_path / "again", format="peft")


def test_saving_and_rounding_keep_the_adapters(tmp_path):
    jaxllm.save(adapted(ACT_ORDER, (1, 2)), tmp_path / "whole")
    again = jaxllm.load(tmp_path / "whole", dtype="float32")
    jax.tree.map(np.testing.assert_array_equal, again, adapted(ACT_ORDER))
    model = adapted(FLOAT)
    np.testing.assert_array_equal(
        jaxllm.quantize(model).layers[1].ffn.up.lora.b, model.layers[1].ffn.up.lora.b
    )
    for refused in (
        lambda: jaxllm.save(model, tmp_path / "hf", format="hf"),
        lambda: jaxllm.quantize(model, calibration=[[1] * 512]),
        lambda: jaxllm.add_lora(model, KEY),
    ):
        with pytest.raises(ValueError, match="merge_lora"):
            refused()
    with pytest.raises(FileExistsError, match="no part of a checkpoint"):
        jaxllm.save(model, tmp_path / "whole", format="peft", overwrite=True)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"use_dora": True}, "use_dora=True"),
        ({"init_lora_weights": "pissa"}, "init_lora_weights='pissa'"),
        ({"peft_type": "IA3"}, "peft_type='IA3'"),
        ({"bias": "all"}, "bias='all'"),
        ({"a_future_variant": {"on": 1}, "peft_version": "1.0.0"}, "a_future_variant"),
        ({"r": 8}, r"q_proj.lora_A.weight has shape \[4, 128\]"),
        ({"rank_pattern": {"(": 1}}, "no regular expression"),
        ({"rank_pattern": [2]}, "rank_pattern .* JSON object"),
        ({"rank_pattern": {"q_proj": "4"}}, "rank_pattern .* positive integer"),
        ({"alpha_pattern": {"q_proj": None}}, "alpha_pattern .* finite number"),
        ({"lora_alpha": float("nan")}, "lora_alpha .* finite number"),
    ],
)
def test_an_adapter_that_would_run_wrong_is_refused(change, message, tmp_path):
    file = shutil.copytree(ADAPTERS / FLOAT, tmp_path / "adapter") / "adapter_config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(ValueError, match=message):
        on_mesh(FLOAT, adapter=file.parent)


def test_other_mistakes_are_named():
    for call, message in (
        (lambda: on_mesh(FLOAT, adapter=ADAPTERS / "gpt2"), r"has transformer\.h\.0"),
        (lambda: on_mesh(FLOAT, adapter=CHECKPOINTS / FLOAT), "has no adapter_config.json"),
        (lambda: jaxllm.load(ADAPTERS / FLOAT), "give this as adapter="),
        (lambda: jaxllm.add_lora(on_mesh(FLOAT), KEY, targets=["q_proj"]), "some of q, k, v"),
        (lambda: jaxllm.add_lora(on_mesh(FLOAT), KEY, rank=0), "rank must be"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_one_side_of_a_split_is_refused_and_replaces_no_checkpoint(tmp_path):
    (tmp_path / "config.json").write_text("{}")
    sides = jaxllm.split(adapted(FLOAT))[0], *jaxllm.split(on_mesh(ACT_ORDER))
    for call in (
        lambda side: jaxllm.save(side, tmp_path, overwrite=True),
        lambda side: jaxllm.score(side, TOKENS),
        jaxllm.merge_lora,
        jaxllm.LLM,
    ):
        for side in sides:
            with pytest.raises(ValueError, match=r"give combine\(trainable, frozen\)"):
                call(side)
    assert (tmp_path / "config.json").read_text() == "{}"
    jaxllm.save(sides[0], tmp_path / "adapter", format="peft")


def test_nnx_trains_the_adapters_as_optax_alone_does():
    @nnx.jit
    def step(module, optimizer):
        optimizer.update(module, nnx.grad(lambda module: -module.score(TOKENS).mean())(module))

    model = adapted(ACT_ORDER)
    module = Module(model)
    step(module, nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.LoRAParam))
    trainable, frozen = jaxllm.split(model)
    stepped = jax.tree.map(
        lambda array, gradient: array - 0.1 * gradient, trainable, loss(trainable, frozen)[1]
    )
    desired = jaxllm.combine(stepped, frozen)
    jax.tree.map(
        functools.partial(np.testing.assert_allclose, atol=1e-6),
        *map(jax.tree.leaves, (jaxllm.split(module.model)[0], stepped)),
    )
    assert_close(module(TOKENS), jaxllm.forward(desired, TOKENS))
