"""`save`: nothing is lost on the way out and back."""

import importlib.util
import json
import shutil

import jax
import numpy as np
import pytest
import safetensors.numpy
from checkpoints import (
    CHECKPOINTS,
    DATA,
    assert_close,
    assert_is_checkpoint,
    expected,
    import_autoawq,
    log_softmax,
    tensors_of,
    write_variant,
)
from engine import tiny

import jaxllm
from jaxllm.model.assembly import unpack_linear
from jaxllm.model.specs import weights
from jaxllm.tokenizer import own_tokenizer

ACT_ORDER = "gptq-v1-asym-actorder-g64"


def load(folder, devices=1, **options):
    mesh = jaxllm.make_mesh(model=min(devices, jax.device_count()))
    return jaxllm.load(folder, mesh=mesh, dtype="float32", **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [ACT_ORDER, "ct-w8-channel", "gpt2", "gemma3"])
def test_orbax_does_not_depend_on_the_mesh(name, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoint.tensors.PIECE_BYTES", 500_000)
    jaxllm.save(load(CHECKPOINTS / name, 4), tmp_path)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path), load(CHECKPOINTS / name))


def test_orbax_does_not_depend_on_the_kernels_layout(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.model.placement.choose_backend", lambda *_: "hopper")
        model = load(CHECKPOINTS / "awq-gemm-g64")
    assert model.layers[0].mixer.q.weight.layout == "hopper"
    jaxllm.save(model, tmp_path)
    assert_is_checkpoint(load(tmp_path), "awq-gemm-g64")


@pytest.mark.parametrize(("folder", "name"), [("format-1", ACT_ORDER), ("format-1-gemma3", "gemma3")])
def test_format_version_1_still_loads(folder, name):
    assert_is_checkpoint(load(DATA / folder, 2), name)


def test_so_do_its_adapters():
    source = load(CHECKPOINTS / "gpt2", adapter=DATA / "adapters" / "gpt2")
    jax.tree.map(np.testing.assert_array_equal, load(DATA / "format-1-adapters", 1), source)


@pytest.mark.parametrize("name", ["awq-gemm-g128", "phi3-longrope", "gpt2", "gemma3", "gpt-neox", "olmo3"])
def test_an_export_has_the_tensors_that_the_original_tool_wrote(name, tmp_path):
    jaxllm.save(load(CHECKPOINTS / name, 4), tmp_path, format="hf")
    written, original = safetensors.numpy.load_file(tmp_path / "model.safetensors"), tensors_of(name)
    assert written.keys() == original.keys()
    for key, tensor in original.items():
        np.testing.assert_array_equal(written[key], tensor, key)
        assert written[key].dtype == (np.float32 if tensor.ndim == 1 else tensor.dtype)
    assert jaxllm.read_config(tmp_path) == jaxllm.read_config(CHECKPOINTS / name)


def test_a_trained_model_is_exported_exactly_and_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoint.tensors.PIECE_BYTES", 200_000)
    model = jax.tree.map(lambda array: np.asarray(array) * 1.001, load(CHECKPOINTS / "qwen3"))
    model = jax.device_put(model)
    jaxllm.save(model, tmp_path, format="hf")
    assert len(list(tmp_path.glob("*.safetensors"))) > 1
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path), model)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "phi3-longrope", "gpt2"])
def test_transformers_reads_an_export(name, tmp_path):
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    jaxllm.save(load(CHECKPOINTS / name), tmp_path, format="hf")
    tokens, recorded = expected(name)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(log_softmax(theirs(torch.tensor(tokens)[None].long()).logits[0].detach().numpy()), recorded)


def test_autoawq_unpacks_an_export_to_the_same_weights(tmp_path):
    read = pytest.importorskip("safetensors.torch", exc_type=ImportError).load_file
    if not importlib.util.find_spec("awq"):
        pytest.skip("needs AutoAWQ")
    model = load(CHECKPOINTS / "llama3-rope", quantize="int4")  # 192 inputs in groups of 128.
    jaxllm.save(model, tmp_path, format="hf")
    tensors = read(tmp_path / "model.safetensors")
    group = json.loads((tmp_path / "config.json").read_text())["quantization_config"]["group_size"]
    for path, module in {
        "layers.0.mixer.q": "0.self_attn.q_proj",
        "layers.1.ffn.down": "1.mlp.down_proj",
    }.items():
        words, zeros, scales = (
            tensors[f"model.layers.{module}.{name}"] for name in ("qweight", "qzeros", "scales")
        )
        theirs = import_autoawq("utils.packing_utils").dequantize_gemm(words, zeros, scales.float(), 4, group)
        linear = weights(model)[path]
        np.testing.assert_array_equal(
            theirs.numpy().T, unpack_linear(linear, model.placement).dequantize(np.float32)
        )


@pytest.mark.parametrize(("name", "message"), [(ACT_ORDER, "act-order"), ("ct-w8-channel", "8 bits")])
def test_what_awq_cannot_hold_is_refused(name, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}; use format='orbax'"):
        jaxllm.save(load(CHECKPOINTS / name), tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


def test_the_tokenizer_travels_with_the_model(tmp_path):
    source = write_variant(tmp_path / "source", "qwen3")
    (source / "tokenizer.json").write_text("first")
    jaxllm.save(load(source), source := tmp_path / "saved", format="hf")
    jaxllm.save(load(source), source, overwrite=True)
    assert (source / "tokenizer.json").read_text() == "first"
    assert not (source / "model.safetensors").exists()
    jaxllm.save(load(source), tmp_path / "other", tokenizer=DATA / "qwen-tokenizer")
    assert (tmp_path / "other/qwen.tiktoken").exists() and not (tmp_path / "other/tokenizer.json").exists()


def with_tokenizer(folder, template, **generation):
    tiny.tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text(template)
    (folder / "generation_config.json").write_text(json.dumps(generation))
    return folder


@pytest.mark.parametrize("format", ["orbax", "hf"])
def test_a_model_keeps_its_tokenizer_and_defaults_when_its_folder_changes(format, tmp_path):
    source = with_tokenizer(write_variant(tmp_path / "source", "qwen3"), "first", eos_token_id=7, top_k=3)
    model = load(source)
    with_tokenizer(source, "second", eos_token_id=9)
    for change in (lambda: None, lambda: shutil.rmtree(source)):
        change()
        jaxllm.save(model, tmp_path / "out", format=format, overwrite=True)
        again = load(tmp_path / "out")
        assert again.config.eos_token_ids == model.config.eos_token_ids and 7 in again.config.eos_token_ids
        assert json.loads((tmp_path / "out/generation_config.json").read_text())["top_k"] == 3
        assert [own_tokenizer(each.config).chat_template for each in (model, again)] == ["first"] * 2


@pytest.mark.parametrize("format", ["orbax", "hf", "peft"])
def test_an_adapters_template_and_eos_are_saved(format, tmp_path):
    base, adapter = with_tokenizer(write_variant(tmp_path / "base", "qwen3"), "base"), tmp_path / "adapter"
    jaxllm.save(jaxllm.add_lora(load(base), jax.random.key(0), rank=2, targets="q"), adapter, format="peft")
    assert not (adapter / "tokenizer.json").exists()
    (adapter / "chat_template.jinja").write_text("adapter")
    (adapter / "generation_config.json").write_text('{"eos_token_id": 7}')
    model = load(base, adapter=adapter)
    jaxllm.save(jaxllm.merge_lora(model) if format == "hf" else model, tmp_path / "out", format=format)
    again = load(base, adapter=tmp_path / "out") if format == "peft" else load(tmp_path / "out")
    assert own_tokenizer(again.config).chat_template == "adapter" and 7 in again.config.eos_token_ids


def test_a_jitted_function_gives_each_model_its_own_tokenizer_back(tmp_path):
    models = [load(with_tokenizer(write_variant(tmp_path / name, "qwen3"), name)) for name in "ab"]
    step = jax.jit(lambda model: model)
    results = [step(model) for model in models]
    assert [own_tokenizer(result.config).chat_template for result in results] == ["a", "b"]
    (llm := jaxllm.LLM(results[0])).update(results[1])
    assert llm.model.embedding is results[1].embedding and llm.tokenizer.chat_template == "a"


def test_a_checkpoints_name_for_its_weights_is_not_saved(tmp_path):
    source = write_variant(tmp_path / "source", "qwen3", {"transformers_weights": "other.safetensors"})
    (source / "model.safetensors").rename(source / "other.safetensors")
    jaxllm.save(load(source), tmp_path / "out", format="hf")
    assert_is_checkpoint(load(tmp_path / "out"), "qwen3")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("jaxllm.json", {"format_version": 3}, "format version 3"),
        ("jaxllm.json", {"pieces": 2}, "orbax/2 is missing"),
        ("config.json", {"intermediate_size": 256}, "layers.0.ffn.down.* has shape"),
        ("config.json", {"num_hidden_layers": 3, "layer_types": None}, "has no layers.2"),
    ],
)
def test_a_changed_checkpoint_is_refused(file, changes, message, tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)
    (tmp_path / file).write_text(json.dumps(json.loads((tmp_path / file).read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        load(tmp_path)


def test_a_cut_off_orbax_file(tmp_path):
    shutil.copytree(DATA / "format-1", tmp_path, dirs_exist_ok=True)
    path, data = max(contents(tmp_path).items(), key=lambda item: len(item[1]))
    path.write_bytes(data[: len(data) // 2])
    with pytest.raises(ValueError, match="cut off or damaged"):
        load(tmp_path)
