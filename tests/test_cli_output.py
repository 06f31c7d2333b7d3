"""`generate --output` carries on after an interruption, and touches no file but its own."""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import jax
import pytest
from commands import checkpoint, results_of, run
from engine import tiny

import jaxllm

LINES = [
    {"prompt": "same", "id": "é"},
    {"prompt": "same", "n": 3},
    {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 3},
    {"prompt": "own", "seed": 5},
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("output"))


@pytest.fixture(autouse=True)
def _in_a_folder_with_prompts(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_lines(LINES)


def write_lines(lines):
    Path("in.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))


def command(model, *flags):
    return ["generate", "--input=in.jsonl", f"--model={model}", "--max-tokens=6", *flags, *tiny.FLAGS]


def generate(model, *flags):
    return run(*command(model, "--output=out.jsonl", *flags))


def finished(model, *flags):
    result = generate(model, *flags)
    assert result.exit_code == 0 and not result.stdout, result.stderr
    return Path("out.jsonl").read_bytes()


def refusal(model, *flags):
    before = {path: path.read_bytes() for path in Path().glob("*.*")}
    result = generate(model, *flags)
    assert result.exit_code == 1 and all(path.read_bytes() == content for path, content in before.items())
    return result.stderr


@pytest.mark.parametrize("flags", [["--seed=3"], []], ids=["seeded", "unseeded"])
def test_a_file_cut_anywhere_is_finished_with_the_same_results(folder, flags):
    whole = finished(folder, *flags)
    lines = whole.splitlines(keepends=True)
    assert len(lines) == 6
    first = len(lines[0])
    cut = [whole[:end] for end in (first, first + 4, whole.rindex(b"index"), len(whole) - 1, len(whole))]
    cut += [whole[: first + 30] + bytes(50), b"".join(line for line in lines if b'"sample": 1' not in line)]
    if flags:  # With no whole result, a job starts afresh.
        cut += [b"", whole[:3], whole[: first - 1]]
    for part in cut:
        Path("out.jsonl").write_bytes(part)
        again = finished(folder, *flags)
        assert again.startswith(part[: part.rfind(b"\n") + 1])
        assert sorted(again.splitlines(keepends=True)) == sorted(lines)


def test_the_results_are_those_of_standard_output_and_each_job_draws_its_own_seed(folder):
    def results(*flags):
        Path("out.jsonl").unlink(missing_ok=True)
        lines = map(json.loads, finished(folder, "--json", *flags).splitlines())
        return sorted((line["index"], line["sample"], line["tokens"]) for line in lines)

    printed = results_of(run(*command(folder, "--json", "--seed=3")))
    assert results("--seed=3") == [(line["index"], line["sample"], line["tokens"]) for line in printed]
    assert results() != results()


def test_a_killed_process_is_carried_on(folder):
    write_lines([{"prompt": f"line {number}", "ignore_eos": True} for number in range(600)])
    arguments = [sys.executable, "-m", "jaxllm", *command(folder, "--output=out.jsonl", "--seed=1")]
    environment = os.environ | {"XDG_CACHE_HOME": os.getcwd(), "PYTHONPATH": str(Path(__file__).parents[1])}
    out = Path("out.jsonl")
    with subprocess.Popen(arguments, env=environment) as process:
        while process.poll() is None and not (out.exists() and out.stat().st_size):
            time.sleep(0.005)
        process.kill()
    assert process.returncode == -signal.SIGKILL and 0 < out.read_bytes().count(b"\n") < 600
    resumed = finished(folder, "--seed=1")
    out.unlink()
    assert sorted(resumed.splitlines()) == sorted(finished(folder, "--seed=1").splitlines())


def test_what_does_not_change_the_results_may_change(folder, tmp_path):
    whole = finished(folder)
    Path("out.jsonl").write_bytes(whole[:-5])
    write_lines([dict(reversed(line.items())) for line in LINES])
    Path("in.jsonl").write_bytes(b"\xef\xbb\xbf" + Path("in.jsonl").read_bytes().replace(b"\n", b"\r\n\r\n"))
    result = generate(shutil.copytree(folder, tmp_path / "moved"), "--no-prefix-cache")
    assert "has 5 of 6 results" in result.stderr and Path("out.jsonl").read_bytes() == whole


def test_other_options_or_prompts_are_refused_before_the_model_is_loaded(folder):
    Path("out.jsonl").write_bytes(finished(folder, "--top-k=5")[:-5])
    assert "--top-k was 5 and is now 6" in refusal("./absent", "--top-k=6")
    assert "--top-k was 5 and is now not given" in refusal("./absent")
    for flag in ("--chat", "--json", "--seed=0", "--system=", "--keep-all", "--quantize=int8", "-n2"):
        assert "was not given and is now" in refusal("./absent", "--top-k=5", flag)
    write_lines(LINES[::-1])
    assert "another input" in refusal("./absent", "--top-k=5")


def test_another_model_in_the_same_folder_is_refused(tmp_path):
    model = checkpoint(tmp_path)
    Path("out.jsonl").write_bytes(finished(model)[:-5])
    jaxllm.save(jaxllm.add_lora(jaxllm.load(model), jax.random.key(0), 2), "lora", format="peft")
    assert "another adapter" in refusal(model, "--adapter=lora")
    other = shutil.copytree(model, tmp_path / "other")
    (other / "chat_template.jinja").write_text("{{ messages[0].content }}")
    assert "another tokenizer" in refusal(model, f"--tokenizer={other}")
    weights = bytearray((model / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (model / "model.safetensors").write_bytes(weights)
    assert "another model" in refusal(model)


def test_a_file_that_is_not_the_jobs_is_left_alone(folder):
    out, record = Path("out.jsonl"), Path("out.jsonl.job")
    out.write_text("notes")
    assert "there is no out.jsonl.job" in refusal(folder) and not record.exists()
    out.unlink()
    record.write_text("notes")
    assert "is not the record of a job" in refusal(folder)
    record.unlink()
    whole = finished(folder)
    printed = run(*command(folder)).stdout_bytes
    for content, cause in [
        (b"notes", "line 1 is not a result"),
        (printed, "line 1 is not a result"),
        (whole + b"notes", "line 7 is not a result"),
        (whole[:40] + b"\n" + whole, "line 1 is damaged"),
    ]:
        out.write_bytes(content)
        assert cause in refusal(folder)
    assert "is not empty" in run(*command(folder, "--output=in.jsonl")).stderr


def test_one_run_at_a_time_and_only_into_a_file(folder):
    with open("out.jsonl", "wb") as held:
        fcntl.flock(held, fcntl.LOCK_EX)
        assert "another run" in refusal(folder)
    for name in ("-", "."):
        assert "must be a regular file" in run(*command(folder, f"--output={name}")).stderr
    assert "--output needs --input" in run("generate", "hi", "--output=out.jsonl").stderr


def test_columns_are_kept_on_request(folder):
    columns = {"text": "谢\u2028", "label": None, "meta": {"a": [1]}}
    write_lines([{"prompt": "a", "n": 2, **columns}, {"prompt": "b"}])
    assert "--keep-all copies" in run(*command(folder)).stderr
    assert [line["columns"] for line in results_of(run(*command(folder, "--keep-all")))] == [columns] * 2 + [
        {}
    ]
    named = results_of(run(*command(folder, "--keep-all", "--keep=n", "--keep=prompt")))
    assert [line["columns"] for line in named] == [{"prompt": "a", "n": 2, **columns}, {"prompt": "b"}]
    assert "has the key 'lable'" in run(*command(folder, "--keep-all", "--keep=lable")).stderr
    write_lines([{"prompt": "a", "score": float("nan")}])
    assert 'line 1: "score" holds NaN' in run(*command(folder, "--keep=score")).stderr
