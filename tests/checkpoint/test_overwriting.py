"""Whatever the path, the other writers or the other files, a save loads, and deletes only what one wrote."""

import concurrent.futures
import errno
import functools
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import jax
import numpy as np
import pytest
from checkpoints import ADAPTERS, CHECKPOINTS, DATA, tensors_of, write_variant
from click.testing import CliRunner

import jaxllm
from jaxllm.checkpoint.orbax import weights as orbax
from jaxllm.cli.quantize import quantize

FORMATS = ["orbax", "hf", "peft"]
BASE = CHECKPOINTS / "qwen3"
RECORD = "jaxllm-files.json"
NO_EXCHANGE = "jaxllm.checkpoint.replacing._exchange", lambda *_: False


def load(folder, format="orbax"):
    source, adapter = (BASE, folder) if format == "peft" else (folder, None)
    return jaxllm.load(source, adapter=adapter, mesh=jaxllm.make_mesh(model=1), dtype="float32")


@functools.cache
def version(number, format="orbax"):
    """Versions differ in every array that the format holds."""

    def scaled(tree):
        return jax.tree.map(
            lambda array: jax.device_put((np.asarray(array) + 1) * number, array.sharding), tree
        )

    if format != "peft":
        return scaled(load(BASE))
    trainable, frozen = jaxllm.split(jaxllm.add_lora(load(BASE), jax.random.key(0), rank=2, targets="q"))
    return jaxllm.combine(scaled(trainable), frozen)


def save(number, folder, format="orbax", overwrite=True):
    jaxllm.save(version(number, format), folder, format=format, overwrite=overwrite)


def version_in(folder, format="orbax"):
    found = jax.tree.leaves(load(folder, format))
    (number,) = (n for n in (1, 2, 3) if all(map(np.array_equal, found, jax.tree.leaves(version(n, format)))))
    return number


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def put(path, text="mine"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)


def assert_refused(folder, format, message="no part of a checkpoint"):
    before = contents(folder.parent)
    with pytest.raises(FileExistsError, match=message):
        save(2, folder, format)
    assert contents(folder.parent) == before


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "name",
    [
        "lr=[1e-4]",
        "a**b? 100%20 #{c} \\ '鳥😀\n",
        "x.orbax-checkpoint-tmp",
        "logs:",
        "x.__lock",
        "n" * 255,
        os.fsdecode(b"caf\xe9"),
    ],
    ids=["brackets", "symbols", "temporary", "colon", "lock", "long", "latin-1"],
)
def test_any_legal_path_works(name, format, tmp_path):
    target = tmp_path / name / name
    save(1, target, format)
    save(2, target, format)
    assert list(target.parent.iterdir()) == [target]
    assert version_in(target.rename(tmp_path / name / "[moved]"), format) == 2


def test_a_link_stays_a_link(tmp_path):
    (tmp_path / "latest").symlink_to("[real]")
    for number in (1, 2):
        save(number, tmp_path / "latest")
    assert (tmp_path / "latest").is_symlink() and version_in(tmp_path / "[real]") == 2


def test_neighbours_with_any_suffix_are_left_alone(tmp_path):
    save(1, tmp_path / "out.jaxllm-partial", "hf")
    put(tmp_path / "out.jaxllm-previous/notes.txt")
    before = contents(tmp_path)
    for number in (2, 3):
        save(number, tmp_path / "out", "hf")
    assert before.items() <= contents(tmp_path).items()


@pytest.mark.parametrize(
    "url", ["gs://bucket/run", "s3://bucket/run", "file:///run", Path("gs://bucket/run")]
)
def test_a_url_is_refused_and_never_local(url, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ValueError, match="is a URL"):
        save(1, url, "hf")
    assert not contents(tmp_path)


@pytest.mark.parametrize("format", FORMATS)
def test_files_that_no_save_wrote_are_never_deleted(format, tmp_path):
    save(1, target := tmp_path / "out", format)
    with pytest.raises(FileExistsError, match="overwrite is not set"):
        save(2, target, format, overwrite=False)
    for name in [
        "model_best.safetensors",
        "orbax/1000/_METADATA",
        f"orbax/1/d/{'0' * 32}",
        "additional_chat_templates/notes.txt",
        "tokenizer.json",
        "adapter_config.json" if format == "peft" else "config.json",  # Edited.
    ]:
        copy = shutil.copytree(target, tmp_path / "copy")
        put(copy / name)
        assert_refused(copy, format)
        shutil.rmtree(copy)
    assert_refused(target, "orbax" if format == "peft" else "peft")
    save(2, shutil.copytree(target, tmp_path / "copy", copy_function=shutil.copyfile), format)


def test_weights_that_another_tool_wrote_over_a_saves_are_kept(tmp_path):
    save(1, tmp_path / "out", "hf")
    with (tmp_path / "out/model.safetensors").open("r+b") as file:
        file.seek(-1000, os.SEEK_END)
        file.write(b"tuned")
    assert_refused(tmp_path / "out", "hf", r"model\.safetensors")


def test_what_transformers_or_peft_wrote_is_not_replaced(tmp_path):
    for source in (
        BASE,
        CHECKPOINTS / "awq-gemm-g64",
        *(path for path in ADAPTERS.iterdir() if path.is_dir()),
    ):
        copy = shutil.copytree(source, tmp_path / "out", ignore=shutil.ignore_patterns("*.np?", "*.md"))
        assert_refused(copy, "peft" if source.parent == ADAPTERS else "hf")
        shutil.rmtree(copy)
    wide = {name: tensor.astype(np.float32) for name, tensor in tensors_of("qwen3").items()}
    assert_refused(write_variant(tmp_path / "out", "qwen3", {"dtype": "float32"}, wide), "hf")


@pytest.mark.parametrize("kind", ["orbax", "hf", "shards", "peft"])
def test_a_save_from_before_there_were_records_is_replaced(kind, tmp_path, monkeypatch):
    target, format = tmp_path / "out", kind.replace("shards", "hf")
    if kind == "orbax":
        shutil.copytree(DATA / "format-1", target)
    else:
        monkeypatch.setattr("jaxllm.checkpoint.tensors.PIECE_BYTES", 200_000 if kind == "shards" else 2**30)
        jaxllm.save(load(BASE) if kind == "hf" else version(1, format), target, format=format)
        (target / RECORD).unlink(missing_ok=True)
    for name in ("model_best.safetensors", "orbax/1000/_METADATA", "orbax/1/d/notes.txt"):
        put(shutil.copytree(target, tmp_path / "copy") / name)
        assert_refused(tmp_path / "copy", format)
        shutil.rmtree(tmp_path / "copy")
    save(2, target, format)
    assert version_in(target, format) == 2 and list(tmp_path.iterdir()) == [target]


@pytest.mark.parametrize("format", FORMATS)
def test_nothing_is_replaced_by_what_cannot_be_loaded(format, tmp_path, monkeypatch):
    save(1, tmp_path / "out", format)
    before = contents(tmp_path)
    cut = jax.tree.map(lambda array: array[..., :-2] if array.shape[-1] > 2 else array, version(1, format))
    # As if the writer took the model for one that its config.json describes.
    monkeypatch.setattr("jaxllm.checkpoint.changes._first_change", lambda *_: None)
    with pytest.raises(ValueError, match=r"could not be loaded.*has shape"):
        jaxllm.save(cut, tmp_path / "out", format=format, overwrite=True)
    assert contents(tmp_path) == before


@pytest.mark.parametrize(("format", "exchange"), [("orbax", True), ("hf", False), ("peft", True)])
def test_readers_among_writing_threads_see_whole_checkpoints(format, exchange, tmp_path, monkeypatch):
    if not exchange:
        monkeypatch.setattr(*NO_EXCHANGE)
    save(3, target := tmp_path / "out", format)
    version_in(target, format)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        saves = [pool.submit(save, number, target, format) for number in (1, 2) * 3]
        while not all(each.done() for each in saves):
            version_in(target, format)
        for each in saves:
            each.result()
    assert version_in(target, format) in (1, 2) and list(tmp_path.iterdir()) == [target]


def test_of_two_saves_without_overwrite_one_is_refused(tmp_path):
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        saves = {n: pool.submit(save, n, tmp_path / "out", "hf", False) for n in (1, 2)}
    winner = version_in(tmp_path / "out")
    assert saves[winner].exception() is None and isinstance(saves[3 - winner].exception(), FileExistsError)


def test_a_save_waits_for_a_load_that_is_under_way(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxllm.checkpoint.tensors.PIECE_BYTES", 500_000)
    save(1, tmp_path / "out")
    writer, convert = threading.Thread(target=save, args=(2, tmp_path / "out")), orbax._from_arrays

    def interrupted(*arguments):
        if writer.ident is None:
            writer.start()
            writer.join(3)
        return convert(*arguments)

    monkeypatch.setattr(orbax, "_from_arrays", interrupted)
    assert version_in(tmp_path / "out") == 1
    writer.join()
    assert version_in(tmp_path / "out") == 2


def test_without_locks_a_load_that_was_overtaken_says_so(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    def overtaken(*arguments):
        save(2, tmp_path / "out")
        return read(*arguments)

    read = orbax.read_model
    monkeypatch.setattr("fcntl.flock", unsupported)
    monkeypatch.setattr("jaxllm.checkpoint.loading.read_model", overtaken)
    save(1, tmp_path / "out")
    with pytest.raises(OSError, match="replaced while it was being read"):
        load(tmp_path / "out")


PROCESS = """
import os, pathlib, signal, sys
import orbax.checkpoint, jaxllm
when, source, target = sys.argv[1:]
def die_after(owner, name, condition):
    original = getattr(owner, name)
    def dying(*arguments):
        result = original(*arguments)
        if condition(*arguments):
            os.kill(os.getpid(), signal.SIGKILL)
        return result
    setattr(owner, name, dying)
if when == "writing":
    jaxllm.checkpoint.tensors.PIECE_BYTES = 100_000
    die_after(orbax.checkpoint.StandardCheckpointer, "save", lambda _, path, tree: path.name == "2")
if when == "renaming":
    jaxllm.checkpoint.replacing._exchange = lambda *_: False
    die_after(pathlib.Path, "rename", lambda path, _: str(path) == target)
model = jaxllm.load(source, dtype="float32")
print(flush=True)
sys.stdin.read()
for _ in range(20):
    jaxllm.save(model, target, overwrite=True, format="hf" if when == "never" else "orbax")
"""


def start(dies, source, target):
    command = [sys.executable, "-c", PROCESS, dies, source, target]
    return subprocess.Popen(command, cwd=DATA.parent.parent, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


@pytest.mark.parametrize("when", ["writing", "renaming"])
def test_a_killed_save_needs_no_repair(when, tmp_path):
    save(1, target := tmp_path / "first/out")
    with start(when, BASE, target) as process:
        process.communicate()
    assert process.returncode == -signal.SIGKILL
    again = shutil.copytree(target.parent, tmp_path / "second") / "out"
    assert version_in(target) == 1
    with pytest.raises(FileExistsError):
        save(2, again, overwrite=False)
    save(2, again)
    assert version_in(again) == 2 and list(again.parent.iterdir()) == [again]

    put(next(target.parent.glob("*partial")) / "orbax/notes.txt")
    with pytest.warns(UserWarning, match=r"out\.kept-"):
        save(2, target)
    (kept,) = set(target.parent.iterdir()) - {target}
    assert contents(kept) == {kept / "orbax": False, kept / "orbax/notes.txt": b"mine"}


def test_processes_take_turns(tmp_path):
    save(1, target := tmp_path / "runs/out", "hf")
    save(2, tmp_path / "source", "hf")
    with start("never", tmp_path / "source", target) as process:
        process.stdout.readline()
        process.stdin.close()
        while process.poll() is None:
            save(1, target, "hf")
            assert version_in(target) in (1, 2)
    assert process.returncode == 0 and list(target.parent.iterdir()) == [target]


def test_a_save_that_fails_leaves_nothing(tmp_path, monkeypatch):
    def full_disk(*_):
        raise OSError("no space left")

    monkeypatch.setattr("jaxllm.checkpoint.saving.write_weights", full_disk)
    with pytest.raises(OSError, match="no space"):
        save(1, tmp_path / "out")
    assert not contents(tmp_path)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_file_that_appears_during_a_save_is_kept(overwrite, tmp_path, monkeypatch):
    write = orbax.write_weights
    monkeypatch.setattr(
        "jaxllm.checkpoint.saving.write_weights", lambda *given: put(tmp_path / "out/notes") or write(*given)
    )
    with pytest.raises(FileExistsError, match="new checkpoint is in") as raised:
        save(1, tmp_path / "out", overwrite=overwrite)
    assert (tmp_path / "out/notes").read_text() == "mine"
    assert version_in(str(raised.value).split(" is in ")[-1]) == 1


def test_an_empty_folder_is_filled_and_stays_private(tmp_path):
    (target := tmp_path / "out").mkdir(0o700)
    save(1, target, "hf", overwrite=False)
    assert target.stat().st_mode & 0o777 == 0o700 and list(tmp_path.iterdir()) == [target]
    assert version_in(target) == 1


def test_a_folder_that_cannot_be_renamed_is_refused_before_writing(tmp_path, monkeypatch):
    (target := tmp_path / "out").mkdir()
    monkeypatch.setattr("os.access", lambda path, mode: path != tmp_path)
    with pytest.raises(PermissionError, match="read-only"):
        save(1, target)
    monkeypatch.setattr("os.path.ismount", lambda path: path == target)
    with pytest.raises(ValueError, match=r"mount point.*a folder inside it"):
        save(1, target)
    assert list(tmp_path.rglob("*")) == [target]
    save(1, target / "inside", "hf")
    assert version_in(target / "inside") == 1


@pytest.mark.parametrize("failing", [1, 2])
def test_a_rename_that_fails_keeps_both_checkpoints(failing, tmp_path, monkeypatch):
    save(1, target := tmp_path / "out", "hf")
    rename, calls = Path.rename, iter(range(100))

    def busy(path, to):
        if next(calls) == failing:  # The first names the weights.
            raise OSError(errno.EBUSY, "Device or resource busy")
        return rename(path, to)

    monkeypatch.setattr(*NO_EXCHANGE)
    monkeypatch.setattr(Path, "rename", busy)
    with pytest.raises(OSError, match="busy; the new checkpoint is in") as raised:
        save(2, target, "hf")
    assert target.exists() and version_in(target) == 1
    assert version_in(str(raised.value).split(" is in ")[-1]) == 2


def test_the_command_overwrites_at_any_path(tmp_path):
    save(1, target := tmp_path / "m[int4]", "hf")
    assert CliRunner().invoke(quantize, [str(target), f"--model={BASE}", "--overwrite"]).exit_code == 0
    assert load(target).layers[0].mixer.q.weight.bits == 4


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gs://bucket/run"], "is a URL"),
        (["theirs", "--overwrite"], "no part of a checkpoint"),
        (["theirs/config.json/out"], "is a file"),
        (["new/" + "n" * 256], "more than 255 bytes"),
        (["out", "--format=hf", "--quantize=int8"], "only int4 or fp8"),
    ],
)
def test_the_command_refuses_a_bad_target_before_it_loads(arguments, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_variant(tmp_path / "theirs", "qwen3")
    assert message in str(CliRunner().invoke(quantize, [*arguments, "--model=./absent"]).exception)
