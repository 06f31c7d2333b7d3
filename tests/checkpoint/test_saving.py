"""`save`: nothing is lost on the way out and back, or when a save fails."""

import errno
import importlib.util
import json
import shutil
import signal
import subprocess
import sys
from pathlib import Path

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

import jaxllm
from jaxllm.checkpoint import files, native
from jaxllm.model.assembly import disassemble, unpack_linear

ACT_ORDER = "gptq-v1-asym-actorder-g64"


def load(folder, devices=1, **options):
    mesh = jaxllm.make_mesh(model=min(devices, jax.device_count()))
    return jaxllm.load(folder, mesh=mesh, dtype="float32", **options)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", [ACT_ORDER, "ct-w8-channel", "gpt2", "gemma3"])
def test_orbax_does_not_depend_on_the_mesh(name, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 500_000)
    jaxllm.save(load(CHECKPOINTS / name, 4), tmp_path)
    jax.tree.map(np.testing.assert_array_equal, load(tmp_path), load(CHECKPOINTS / name))


def test_orbax_does_not_depend_on_the_kernels_layout(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("jaxllm.model.placement.choose_backend", lambda *_: "hopper")
        model = load(CHECKPOINTS / "awq-gemm-g64")
    assert model.layers[0].q.weight.layout == "hopper"
    jaxllm.save(model, tmp_path)
    assert_is_checkpoint(load(tmp_path), "awq-gemm-g64")


def test_format_version_1_still_loads():
    assert_is_checkpoint(load(DATA / "format-1", 2), ACT_ORDER)


@pytest.mark.parametrize("name", ["awq-gemm-g128", "phi3-longrope", "gpt2", "gemma3"])
def test_an_export_has_the_tensors_that_the_original_tool_wrote(name, tmp_path):
    jaxllm.save(load(CHECKPOINTS / name, 4), tmp_path, format="hf")
    written, original = safetensors.numpy.load_file(tmp_path / "model.safetensors"), tensors_of(name)
    assert written.keys() == original.keys()
    for key, tensor in original.items():
        np.testing.assert_array_equal(written[key], tensor, key)
        assert written[key].dtype == (np.float32 if tensor.ndim == 1 else tensor.dtype)
    assert jaxllm.read_config(tmp_path) == jaxllm.read_config(CHECKPOINTS / name)


def test_a_trained_model_is_exported_exactly_and_in_shards(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "PIECE_BYTES", 200_000)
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
    for path, module in {"layers.0.q": "0.self_attn.q_proj", "layers.1.down": "1.mlp.down_proj"}.items():
        words, zeros, scales = (
            tensors[f"model.layers.{module}.{name}"] for name in ("qweight", "qzeros", "scales")
        )
        theirs = import_autoawq("utils.packing_utils").dequantize_gemm(words, zeros, scales.float(), 4, group)
        spec, linear = disassemble(model)[path]
        np.testing.assert_array_equal(
            theirs.numpy().T, unpack_linear(linear, spec, model.placement).dequantize(np.float32)
        )


@pytest.mark.parametrize(("name", "message"), [(ACT_ORDER, "act-order"), ("ct-w8-channel", "8 bits")])
def test_what_awq_cannot_hold_is_refused(name, message, tmp_path):
    with pytest.raises(ValueError, match=f"{message}; use format='orbax'"):
        jaxllm.save(load(CHECKPOINTS / name), tmp_path / "out", format="hf")
    assert not list(tmp_path.iterdir())


def test_the_tokenizer_travels_with_the_model(tmp_path):
    source = write_variant(tmp_path / "source", "qwen3")
    (source / "tokenizer.json").write_text("first")
    jaxllm.save(load(source), source, overwrite=True)
    assert (source / "tokenizer.json").read_text() == "first"
    assert not (source / "model.safetensors").exists()
    jaxllm.save(load(source), tmp_path / "other", tokenizer=DATA / "qwen-tokenizer")
    assert (tmp_path / "other/qwen.tiktoken").exists() and not (tmp_path / "other/tokenizer.json").exists()


def test_nothing_is_overwritten_unasked_and_only_a_checkpoint_ever(tmp_path):
    model = load(write_variant(tmp_path, "qwen3"))
    (tmp_path / "notes.txt").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(FileExistsError, match="overwrite is not set"):
        jaxllm.save(model, tmp_path)
    with pytest.raises(FileExistsError, match=r"notes\.txt"):
        jaxllm.save(model, tmp_path, overwrite=True)
    assert contents(tmp_path) == before


KILLED_SAVE = """
import os, signal, sys
import orbax.checkpoint, jaxllm
jaxllm.checkpoint.files.PIECE_BYTES = 100_000
wait = orbax.checkpoint.StandardCheckpointer.wait_until_finished
def die_after_a_piece(checkpointer):
    wait(checkpointer)
    if os.path.exists(sys.argv[2] + ".jaxllm-partial/orbax/1"):
        os.kill(os.getpid(), signal.SIGKILL)
orbax.checkpoint.StandardCheckpointer.wait_until_finished = die_after_a_piece
jaxllm.save(jaxllm.load(sys.argv[1], dtype="bfloat16"), sys.argv[2], overwrite=True)
"""


def test_a_save_killed_half_way_leaves_the_previous_checkpoint_whole(tmp_path):
    target = tmp_path / "model"
    jaxllm.save(load(CHECKPOINTS / "qwen3"), target)
    before = contents(target)
    command = [sys.executable, "-c", KILLED_SAVE, CHECKPOINTS / "llama3-rope", target]
    assert subprocess.run(command, cwd=DATA.parent.parent).returncode == -signal.SIGKILL
    assert contents(target) == before
    jaxllm.save(load(target), target, overwrite=True)
    assert list(tmp_path.iterdir()) == [target]
    assert_is_checkpoint(load(target), "qwen3")


def test_a_save_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr(native, "write_weights", full_disk)
    with pytest.raises(OSError, match="no space"):
        jaxllm.save(load(CHECKPOINTS / "qwen3"), tmp_path / "out")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_appears_during_a_save_is_kept(overwrite, tmp_path, monkeypatch):
    def write_weights(*_):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/notes.txt").write_text("mine")
        return {}

    monkeypatch.setattr(native, "write_weights", write_weights)
    with pytest.raises(FileExistsError, match=r"new checkpoint is in .*out\.jaxllm-partial"):
        jaxllm.save(load(CHECKPOINTS / "qwen3"), tmp_path / "out", overwrite=overwrite)
    assert (tmp_path / "out/notes.txt").read_text() == "mine"
    assert (tmp_path / "out.jaxllm-partial" / files.MANIFEST).exists()


def test_an_empty_folder_is_filled_and_stays_private(tmp_path):
    (target := tmp_path / "out").mkdir(0o700)
    jaxllm.save(load(CHECKPOINTS / "qwen3"), target, format="hf")
    assert target.stat().st_mode & 0o777 == 0o700 and list(tmp_path.iterdir()) == [target]
    assert_is_checkpoint(load(target), "qwen3")


def test_a_folder_that_cannot_be_renamed_is_refused_before_writing(tmp_path, monkeypatch):
    model = load(CHECKPOINTS / "qwen3")
    (target := tmp_path / "out").mkdir()
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)
    with pytest.raises(PermissionError, match="read-only"):
        jaxllm.save(model, target)
    monkeypatch.setattr("os.path.ismount", lambda path: path == target)
    with pytest.raises(ValueError, match=r"mount point.*a folder inside it"):
        jaxllm.save(model, target)
    assert list(tmp_path.rglob("*")) == [target]
    jaxllm.save(model, target / "inside", format="hf")
    assert_is_checkpoint(load(target / "inside"), "qwen3")


def test_a_rename_that_fails_keeps_both_checkpoints(tmp_path, monkeypatch):
    target, rename = write_variant(tmp_path / "out", "qwen3"), Path.rename
    before = contents(target)

    def busy(path, to):
        if path == target:
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(path, to)

    monkeypatch.setattr(Path, "rename", busy)
    with pytest.raises(OSError, match=r"busy; the new checkpoint is in .*out\.jaxllm-partial"):
        jaxllm.save(load(target), target, format="hf", overwrite=True)
    assert contents(target) == before
    assert_is_checkpoint(load(tmp_path / "out.jaxllm-partial"), "qwen3")


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("jaxllm.json", {"format_version": 2}, "format version 2"),
        ("jaxllm.json", {"pieces": 2}, "orbax/2 is missing"),
        ("config.json", {"intermediate_size": 256}, "layers.0.down.* has shape"),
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
