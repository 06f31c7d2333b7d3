"""Adapters on the embedding and the head, and with whole modules, against what PEFT computes."""

import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import CHECKPOINTS, WHOLE_ADAPTERS, assert_close, logprobs, on_mesh
from jax.sharding import AxisType

import jaxllm

NAMES = sorted(path.name for path in WHOLE_ADAPTERS.iterdir())
STILL_TIED = {"qwen3.tied-lora", "qwen3.tied-copy"}
QUANTIZED = "gptq-v1-asym-actorder-g64.lora"


def base_of(name, sizes=(1, 1), **options):
    return on_mesh(name.partition(".")[0], sizes, **options)


def adapted(name):
    return base_of(name, adapter=WHOLE_ADAPTERS / name)


def assert_as_peft(model, name):
    with np.load(WHOLE_ADAPTERS / name / "expected.npz") as recorded:
        assert_close(logprobs(model, recorded["tokens"])[-4:], recorded["logprobs"])


@pytest.mark.parametrize("name", NAMES)
def test_it_computes_what_peft_does(name):
    assert_as_peft(model := adapted(name), name)
    assert (model.head is None) == (name in STILL_TIED)


@pytest.mark.parametrize("name", ["llama3-rope.added", "qwen3.added-head", "gpt2.fused", QUANTIZED])
def test_so_it_does_when_loaded_later_on_two_devices(name):
    assert_as_peft(jaxllm.load_adapter(base_of(name, (1, 2)), WHOLE_ADAPTERS / name), name)


def test_an_explicit_mesh_is_kept():
    mesh, name = jax.make_mesh((1, 2), ("data", "model"), (AxisType.Explicit,) * 2), "qwen3.copy"
    with jax.set_mesh(mesh):
        model = jaxllm.load(CHECKPOINTS / "qwen3", mesh=mesh, adapter=WHOLE_ADAPTERS / name)
        assert model.mesh == mesh
        assert_as_peft(model, name)


def test_a_quantised_head_comes_out_in_floats():
    name = "llama3-rope.lora"
    base = jaxllm.quantize(base_of(name), "int8", head=True)
    change = adapted(name).head.weight - base_of(name).head.weight
    rounded = jaxllm.load_adapter(base, WHOLE_ADAPTERS / name).head.weight - change
    scale = np.abs(base_of(name).head.weight).max()
    assert 1e-5 < np.abs(rounded - base_of(name).head.weight).max() / scale < 1 / 127


def test_the_engine_draws_added_tokens():
    model = adapted("llama3-rope.added")
    (out,) = jaxllm.LLM(model, max_len=32).generate([[258, 5]], max_tokens=2, allowed_token_ids=[257])
    assert_close(out.logprobs, logprobs(model, [258, 5, 257])[1:, 257])


@pytest.mark.parametrize("name", ["llama3-rope.added", "qwen3.copy"])
def test_merging_and_saving_keep_it_all(name, tmp_path):
    jaxllm.save(adapted(name), tmp_path / "orbax")
    jaxllm.save(jaxllm.merge_lora(adapted(name)), tmp_path / "hf", format="hf")
    for format in ("orbax", "hf"):
        assert_as_peft(jaxllm.load(tmp_path / format), name)


@pytest.mark.parametrize(("name", "path"), [("qwen3.head", "head"), ("gemma3.embedding", "embedding")])
def test_what_would_drop_it_is_refused(name, path, tmp_path):
    model, folder = adapted(name), WHOLE_ADAPTERS / name
    trainable = jaxllm.split(model)[0]
    for call, cause in [
        (lambda: jaxllm.save(model, tmp_path / "a", format="peft"), rf"\({path}.*would leave that out"),
        (lambda: jaxllm.save(trainable, tmp_path / "a", format="peft"), "would leave that out"),
        (lambda: jaxllm.LLM(base_of(name), adapters={"a": folder}), rf"\({path}.*cannot choose it"),
        (lambda: jaxllm.LLM(base_of(name)).add_adapter("a", model), "cannot choose it"),
        (lambda: jaxllm.load_adapter(model, folder), "already has adapters"),
    ]:
        with pytest.raises(ValueError, match=cause):
            call()
    anew = jaxllm.add_lora(jaxllm.merge_lora(model), jax.random.key(0), 2, targets="q")
    jaxllm.save(anew, tmp_path / "a", format="peft")


@pytest.mark.parametrize(
    ("name", "dropped", "settings", "cause"),
    [
        ("llama3-rope.added", "lm_head", {}, "vocabulary of 259 ids .* must replace both"),
        ("llama3-rope.added", "model.norm", {}, "no tensor model.norm.weight, which its modules_to_save"),
        ("llama3-rope.lora", "embedding_B", {}, "no tensor .*lora_embedding_B"),
        ("llama3-rope.lora", "nothing", {"target_modules": ["v_proj"]}, "embed_tokens, which its target"),
        ("llama3-rope.lora", "nothing", {"modules_to_save": "norm"}, "must be a list of names"),
    ],
)
def test_an_incomplete_one_is_refused(name, dropped, settings, cause, tmp_path):
    shutil.copytree(WHOLE_ADAPTERS / name, tmp_path, dirs_exist_ok=True)
    weights, file = tmp_path / "adapter_model.safetensors", tmp_path / "adapter_config.json"
    tensors = safetensors.numpy.load_file(weights)
    safetensors.numpy.save_file({key: each for key, each in tensors.items() if dropped not in key}, weights)
    file.write_text(json.dumps(json.loads(file.read_text()) | settings))
    with pytest.raises(ValueError, match=cause):
        jaxllm.load_adapter(base_of(name), tmp_path)
