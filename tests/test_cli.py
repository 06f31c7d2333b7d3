import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from click.testing import CliRunner
from engine import tiny

from jaxllm.bench import WORKLOADS
from jaxllm.cli import main

SIZES = ["--dtype=float32", *(f"--{name.replace('_', '-')}={value}" for name, value in tiny.SIZES.items())]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = shutil.copytree(tiny.CHECKPOINT, tmp_path_factory.mktemp("cli") / "model")
    tiny.tokenizer().save_pretrained(folder)
    return folder


@pytest.fixture
def run(monkeypatch):
    """Runs a command in this process, without turning on its compilation cache."""
    monkeypatch.setattr(main, "callback", None)
    return lambda *arguments, **options: CliRunner().invoke(main, list(map(str, arguments)), **options)


def test_a_process_generates_the_tokens_of_transformers_and_caches_its_programs(tmp_path):
    case = tiny.RECORDED["tiny_greedy"][0]
    prompt = " ".join(map(str, case["prompt"]))
    command = [
        "generate",
        prompt,
        "--ids",
        "--model",
        tiny.CHECKPOINT,
        "--temperature=0",
        "--max-tokens=24",
        *SIZES,
    ]
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    out = subprocess.check_output(
        [sys.executable, "-m", "jaxllm", *command], env=environment, cwd=Path(__file__).parents[1]
    )
    assert list(map(int, out.split())) == case["tokens"]
    assert any((tmp_path / "jaxllm").iterdir())


def test_generate_streams_text_and_flags_override_the_config(run, folder, tmp_path):
    config = tmp_path / "options.toml"
    config.write_text(
        f"model = '{folder}'\nmax-tokens = 3\nstop = 'AAAAA'\nignore_eos = true\nlogit_bias = {{65 = 100}}"
    )
    assert run("generate", "hi", "--config", config, *SIZES).stdout == "AAA\n"
    assert run("generate", "-", "--config", config, "--max-tokens=2", *SIZES, input="hi").stdout == "AA\n"
    lines = run(
        "generate", "hi", "--config", config, "--max-tokens=9", "--chat", "-n2", "--json", *SIZES
    ).stdout
    results = [json.loads(line) for line in lines.splitlines()]
    assert [(result["prompt_tokens"], result["stop_reason"]) for result in results] == [
        ([1, *b"u:hi;a:"], "AAAAA")
    ] * 2


def test_speculate_reaches_the_engine(run, folder):
    command = ["generate", "hi", "--model", folder, "--max-tokens=4", "--logit-bias=65=100", *SIZES]
    assert run(*command, "--speculate=ngram").stdout == "AAAA\n"
    assert "speculate must be" in run(*command, "--speculate=./absent").stderr


def test_a_config_and_a_prompt_saved_on_windows(run, folder, tmp_path):
    config = tmp_path / "options.toml"
    config.write_text(f"model = '{folder}'\njson = true\nmax_tokens = 1\n", "utf-8-sig", newline="\r\n")
    result = run("generate", "-", "--config", config, *SIZES, input="a\r\nb".encode("utf-8-sig"))
    assert json.loads(result.stdout)["prompt_tokens"] == [1, *b"a\nb"]
    config.write_text("system = ['a', 'b']")
    assert "must be one value" in run("chat", "--config", config).stderr


def test_chat_remembers_its_turns(run, folder):
    llm = tiny.engine(tokenizer=tiny.tokenizer())
    messages, expected = [{"role": "system", "content": "be brief"}], ""
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        reply = llm.chat(messages, max_tokens=6, temperature=0)[0].text
        messages.append({"role": "assistant", "content": reply})
        expected += reply + "\n"
    options = ["--model", folder, "--system", "be brief", "--max-tokens=6", "--temperature=0", *SIZES]
    assert run("chat", *options, input="one\n\ntwo\n").stdout_bytes == expected.encode()


def test_quantize_saves_a_checkpoint_and_keeps_it(run, folder, tmp_path):
    arguments = ["quantize", tmp_path / "out", "--model", folder, "--group-size=32", "--format=hf"]
    assert run(*arguments).exit_code == 0
    saved = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (saved["bits"], saved["group_size"]) == (4, 32)
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert "overwrite" in run(*arguments).stderr
    assert "calibration has" in run(*arguments, "--overwrite", "--calibration=-", input="too short").stderr


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["generate", "hi", "--model", "./absent"], "no folder ./absent"),
        (["generate", "hi", "--model", "./absent", "--top-p=2"], "top_p must be"),
        (["generate", "hi", "--model", tiny.CHECKPOINT], "no tokenizer"),
        (["generate", "hi", "--ids"], "whole numbers"),
        (["generate", "hi", "--mesh=big"], "DATAxMODEL"),
        (["generate", "hi", "--config", tiny.CHECKPOINT / "config.json"], "not TOML"),
        (["generate", "hi", "--config", Path(__file__).parents[1] / "pyproject.toml"], "unknown option"),
        (["bench", "fastest"], "the workloads are"),
    ],
)
def test_an_error_is_a_message_and_not_a_traceback(run, arguments, cause):
    result = run(*arguments)
    assert isinstance(result.exception, SystemExit) and result.exit_code != 0 and cause in result.stderr


def test_bench_runs_every_kind_of_workload_on_another_shape(run, monkeypatch):
    cleared = []
    monkeypatch.setattr(jax, "clear_caches", lambda: cleared.append(True))  # Other tests need their programs.
    names = ["cold-start", "single", "rollouts", "first-token", "batch-16"]
    shape = [
        "--model",
        tiny.CHECKPOINT,
        "--quantize=none",
        "--prompts=2",
        "--prompt-tokens=20",
        "--new-tokens=5",
    ]
    results = [
        json.loads(line) for line in run("bench", *names, "--json", *shape, *SIZES).stdout.splitlines()
    ]
    assert [result["name"] for result in results] == names and len(cleared) == 1
    for result in results:
        assert result["tokens_per_second"] * result["seconds"] == pytest.approx(2 * result["n"] * 5)
        assert result["model_bytes"] == sum(array.nbytes for array in jax.tree.leaves(tiny.model()))
        assert (result["programs_compiled"] > 0) == (result["name"] == "cold-start")
    assert "tok/s" in run("bench", "single", *shape, *SIZES).stdout
    assert [line.split()[0] for line in run("bench").stdout.splitlines()] == list(WORKLOADS)
