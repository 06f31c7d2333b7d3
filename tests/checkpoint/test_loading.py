"""Folders as people have them: each loads right, or gives an error that names the cause."""

import io
import json
import shutil
from unittest import mock

import jax
import numpy as np
import pytest
from checkpoints import (
    CHECKPOINTS,
    DATA,
    assert_close,
    assert_is_checkpoint,
    expected,
    logprobs,
    settings_of,
    tensors_of,
    write_shards,
    write_variant,
)
from conftest import HUB_MODEL

import jaxllm
from jaxllm.checkpoint.tensors import Tensor, to_host
from jaxllm.hub import files
from jaxllm.hub.download import locate

EMBEDDING, HEAD, UP = "model.embed_tokens.weight", "lm_head.weight", "model.layers.1.mlp.up_proj.weight"


def load(source, **options):
    return jaxllm.load(source, dtype="float32", **options)


def test_the_index_decides_which_files_are_read(tmp_path):
    (write_shards(tmp_path, "qwen3") / "consolidated.safetensors").touch()
    assert_is_checkpoint(load(tmp_path), "qwen3")
    (tmp_path / "part[1].safetensors").unlink()
    with pytest.raises(ValueError, match=r"part\[1\]\.safetensors is missing"):
        load(tmp_path)


def test_one_file_comes_before_a_stale_index(tmp_path):
    folder = write_variant(write_shards(tmp_path / "lr=[1e-4]*?", "gpt2"), "qwen3")
    assert_is_checkpoint(load(folder), "qwen3")
    (folder / "part[0].safetensors").unlink()
    assert_is_checkpoint(load(folder), "qwen3")
    (folder / "model-00001-of-00002.safetensors").touch()
    with pytest.warns(UserWarning, match="shards are not read"):
        load(folder)


def test_the_configuration_may_name_the_weights(tmp_path):
    write_shards(tmp_path, "qwen3")
    write_variant(tmp_path, "qwen3", {"transformers_weights": files.INDEX}, drop_tensors="layers")
    assert_is_checkpoint(load(tmp_path), "qwen3")


def test_a_tensor_that_the_index_leaves_out_is_read(tmp_path):
    index = json.loads((write_shards(tmp_path, "qwen3") / files.INDEX).read_text())
    del index["weight_map"][UP]
    (tmp_path / files.INDEX).write_text(json.dumps(index))
    assert_is_checkpoint(load(tmp_path), "qwen3")


def test_two_formats_in_one_folder(tmp_path):
    folder = shutil.copytree(DATA / "format-1", tmp_path / "both")
    (folder / files.INDEX).write_text(json.dumps({"weight_map": {UP: "gone.safetensors"}}))
    np.testing.assert_array_equal(load(folder).embedding, load(DATA / "format-1").embedding)
    write_variant(folder, "qwen3")
    for call in (load, jaxllm.info):
        with pytest.raises(ValueError, match=r"two models.*jaxllm\.json.*model\.safetensors"):
            call(folder)
    (folder / files.ORBAX_FOLDER).rename(tmp_path / "aside")
    assert_is_checkpoint(load(folder), "qwen3")
    (tmp_path / "aside").rename(folder / files.ORBAX_FOLDER)
    (folder / files.MANIFEST).unlink()
    assert_is_checkpoint(load(folder), "qwen3")


@pytest.mark.parametrize("url", ["gs://bucket/run", "s3://bucket/run", "https://example.com/a/b"])
def test_a_url_is_refused_with_what_is_supported(url):
    for call in (load, jaxllm.info, jaxllm.read_config, lambda url: load(CHECKPOINTS / "gpt2", adapter=url)):
        with pytest.raises(ValueError, match="URL, but only local folders and hub ids"):
            call(url)


def test_a_revision_of_what_has_none_is_refused():
    for call in (
        lambda: load(tensors_of("qwen3"), config=settings_of("qwen3"), revision="v2"),
        lambda: jaxllm.info(CHECKPOINTS / "qwen3", revision="v2"),
        lambda: jaxllm.info("qwen3-8b", revision="v2"),
    ):
        with pytest.raises(ValueError, match="revision='v2' applies"):
            call()


@pytest.mark.parametrize("file", ["../model.safetensors", str(CHECKPOINTS / "qwen3/model.safetensors"), 7])
def test_an_index_cannot_point_outside_its_folder(file, tmp_path):
    folder = write_shards(write_variant(tmp_path, "qwen3") / "inner", "qwen3")
    (folder / files.INDEX).write_text(json.dumps({"weight_map": dict.fromkeys(tensors_of("qwen3"), file)}))
    with pytest.raises(ValueError, match="not a file of that folder"):
        load(folder)


def test_large_tensors_travel_in_blocks(monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoint.tensors.BLOCK_BYTES", 20_000)
    model = load(CHECKPOINTS / "qwen3", mesh=jaxllm.make_mesh(model=min(jax.device_count(), 2)))
    assert_is_checkpoint(model, "qwen3")
    assert model.embedding.sharding.is_equivalent_to(model.placement.sharding("vocab", None), 2)


def test_a_config_saved_by_a_windows_editor(tmp_path):
    path = write_variant(tmp_path, "qwen3") / "config.json"
    path.write_text(json.dumps(settings_of("qwen3"), indent=2), encoding="utf-8-sig", newline="\r\n")
    assert jaxllm.read_config(tmp_path) == jaxllm.read_config(CHECKPOINTS / "qwen3")


def test_eos_ids_come_from_both_files(tmp_path):
    (write_variant(tmp_path, "qwen3") / "generation_config.json").write_text('{"eos_token_id": [7, 2]}')
    assert jaxllm.read_config(tmp_path).eos_token_ids == (2, 7)
    assert jaxllm.read_config(tmp_path / "config.json").eos_token_ids == (2, 7)


@pytest.mark.parametrize(
    "tokenizer",
    [
        {"eos_token": "<end>", "added_tokens_decoder": {"1": {"content": "<s>"}, "9": {"content": "<end>"}}},
        {"eos_token": "<end>"},
        {"eos_token": {"content": "<end>"}},
    ],
)
def test_the_tokenizers_eos_is_one_too(tokenizer, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(settings_of("qwen3")))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer))
    if "added_tokens_decoder" not in tokenizer:
        assert jaxllm.read_config(tmp_path).eos_token_ids == (2,)
        added = [{"id": 1, "content": "<s>"}, {"id": 9, "content": "<end>"}]
        (tmp_path / "tokenizer.json").write_text(json.dumps({"added_tokens": added}))
    assert jaxllm.read_config(tmp_path).eos_token_ids == (2, 9)


def test_a_tied_head_is_shared_unless_a_different_one_is_stored(tmp_path):
    table = tensors_of("qwen3")[EMBEDDING]
    for dropped in ("^$", "embed_tokens"):
        model = load(write_variant(tmp_path, "qwen3", tensors={HEAD: table}, drop_tensors=dropped))
        assert model.head is None
        assert_is_checkpoint(model, "qwen3")
    tokens, recorded = expected("qwen3")
    assert_close(
        logprobs(load(write_variant(tmp_path, "qwen3", tensors={HEAD: table[::-1]})), tokens),
        recorded[:, ::-1],
    )


def test_a_mapping_of_arrays_is_copied():
    tensors = {name: np.array(tensor, np.float32) for name, tensor in tensors_of("qwen3").items()}
    model = load(tensors | {UP: jax.device_put(tensors[UP].copy())}, config=CHECKPOINTS / "qwen3/config.json")
    for tensor in tensors.values():
        tensor[:] = 0
    assert_is_checkpoint(model, "qwen3")


def test_a_trainers_array_leaves_its_device_once(monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoint.tensors.BLOCK_BYTES", 64)
    fetch = mock.Mock(wraps=to_host)
    monkeypatch.setattr("jaxllm.checkpoint.tensors.to_host", fetch)
    matrix = np.arange(64, dtype=np.float32).reshape(8, 8)
    tensor = Tensor.of(jax.device_put(matrix))
    np.testing.assert_array_equal(np.vstack([tensor.read_rows(*rows) for rows in tensor.blocks()]), matrix)
    assert fetch.call_count == 1


def test_a_residual_stream_beyond_float16():
    tensors = {name: np.array(tensor, np.float32) for name, tensor in tensors_of("llama3-rope").items()}
    tensors["model.layers.0.mlp.down_proj.weight"] *= 5e4
    tensors = {name: tensor.astype(np.float16) for name, tensor in tensors.items()}
    tokens, _ = expected("llama3-rope")
    half, full = (
        logprobs(jaxllm.load(tensors, config=settings_of("llama3-rope"), dtype=dtype), tokens)
        for dtype in ("float16", "float32")
    )
    assert np.abs(half - full).max() < 0.05


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"settings": {"num_hidden_layers": 10**9}}, "num_hidden_layers .* limit of 1,024"),
        ({"settings": {"head_dim": 10**12}}, "head_dim .* limit of 4,096"),
        ({"settings": {"rope_scaling": {"type": "yarn", "factor": float("inf")}}}, "factor must be"),
        ({"settings": {"model_type": "mamba"}}, "architecture 'mamba' is not supported.*llama"),
        ({"drop_tensors": "1.mlp.up_proj"}, f"no tensor {UP}"),
        ({"tensors": {UP: np.ones((192, 32))}}, rf"{UP} has shape \[192, 32\].*\[192, 64\]"),
        ({"tensors": {UP: np.ones((192, 64), np.int8)}}, f"{UP} holds int8"),
        ({"tensors": {UP.replace("model.", "model.language_model."): np.ones(3)}}, "the same weight"),
        ({"tensors": {"score.weight": np.ones(3)}}, "no place: score.weight"),
        ({"settings": {"num_hidden_layers": 1, "layer_types": None}}, "no place: model.layers.1"),
        ({"settings": {"tie_word_embeddings": False}}, f"no tensor {HEAD}"),
        ({"settings": {"tie_word_embeddings": "false"}}, "tie_word_embeddings .* true or false"),
        ({"drop_settings": ["hidden_size"]}, "has no hidden_size"),
        ({"settings": {"hidden_size": "64"}}, "hidden_size .* positive integer"),
        ({"settings": {"rms_norm_eps": "1e-6"}}, "rms_norm_eps .* positive number"),
        ({"settings": {"num_key_value_heads": 3}}, "does not divide"),
        ({"settings": {"hidden_act": "mish"}}, "activation 'mish'"),
        ({"settings": {"is_causal": False}}, "is_causal=False"),
        ({"settings": {"dual_chunk_attention_config": {"chunk_size": 8}}}, "dual_chunk_attention_config"),
        ({"settings": {"layer_types": ["full_attention", "linear_attention"]}}, "'linear_attention'"),
        ({"settings": {"rope_scaling": {"type": "axial"}}}, "RoPE of type 'axial'"),
        ({"settings": {"rope_scaling": {"type": "linear"}}}, "has no factor"),
        ({"settings": {"rope_scaling": {"mrope_section": [4, 6, 6]}}}, "mrope_section"),
        ({"settings": {"rope_scaling": {"type": "linear", "factor": 2, "attn_factor": 2}}}, "attn_factor"),
    ],
)
def test_a_wrong_checkpoint_is_refused(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(write_variant(tmp_path, "qwen3", **changes))


@pytest.mark.parametrize("kept", [0, 5, 1000, -1])
def test_a_cut_off_file(kept, tmp_path):
    path = write_variant(tmp_path, "qwen3") / "model.safetensors"
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(ValueError, match=r"model\.safetensors is cut off"):
        load(tmp_path)


def test_missing_files(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"no folder .*absent"):
        load(str(tmp_path / "absent"))
    with pytest.raises(FileNotFoundError, match=r"has no config\.json"):
        load(tmp_path)
    with pytest.raises(FileNotFoundError, match=r"named shapes are .*qwen3-8b"):
        jaxllm.init("qwen3-9b", jax.random.key(0))
    (write_variant(tmp_path, "qwen3") / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(ValueError, match="pickled"):
        load(tmp_path)
    (tmp_path / "config.json").write_text('{"model_type": ')
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load(tmp_path)


@pytest.mark.hub
@pytest.mark.parametrize(
    ("terminal", "delay", "shown"), [(True, 1e6, False), (True, 0, True), (False, 0, False)]
)
def test_only_a_download_that_lasts_has_a_bar_and_only_on_a_terminal(monkeypatch, terminal, delay, shown):
    locate(HUB_MODEL)
    stderr = io.StringIO()
    stderr.isatty = lambda: terminal
    monkeypatch.setattr("sys.stderr", stderr)
    monkeypatch.setattr("jaxllm.progress._AFTER_SECONDS", delay)
    locate(HUB_MODEL)
    assert bool(stderr.getvalue()) == shown


def test_a_source_that_is_no_name():
    with pytest.raises(ValueError, match="a hub id or a folder, not list"):
        load(["someone/model"])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"layer_types": 3}, "wrong type"),
        ({"rope_parameters": {"rope_type": ["yarn"]}}, "wrong type"),
        ({"quantization_config": "awq"}, "must be a dictionary"),
        ({"model_type": "gemma3", "text_config": None}, "has no hidden_size"),
    ],
)
def test_a_setting_of_the_wrong_type(changes, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load(write_variant(tmp_path, "qwen3", changes))


def test_a_configuration_nested_too_deeply(tmp_path):
    (tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(ValueError, match="not valid JSON"):
        load(tmp_path)


def test_what_is_no_key_or_no_whole_model_is_named(tmp_path):
    source = CHECKPOINTS / "qwen3"
    with pytest.raises(ValueError, match="key must be"):
        jaxllm.init(source, 0)
    with pytest.raises(ValueError, match="needs a Model"):
        jaxllm.quantize(source)
    with pytest.raises(ValueError, match="needs a Model"):
        jaxllm.save(source, tmp_path)
    with pytest.raises(ValueError, match="one side of split"):
        jaxllm.quantize(jaxllm.split(load(source))[1])
