import dataclasses
import json
import math
import os
import shutil
import subprocess
import sys
from pathlib import Path

import jax
import pytest
from checkpoints import ADAPTERS
from commands import checkpoint, results_of, run
from engine import tiny

from jaxllm.bench import WORKLOADS
from jaxllm.engine.frontend.generations import Generations


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("cli"))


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
        *tiny.FLAGS,
    ]
    environment = {key: value for key, value in os.environ.items() if key != "JAX_COMPILATION_CACHE_DIR"}
    environment["XDG_CACHE_HOME"] = str(tmp_path)
    out = subprocess.check_output(
        [sys.executable, "-m", "jaxllm", *command], env=environment, cwd=Path(__file__).parents[1]
    )
    assert list(map(int, out.split())) == case["tokens"]
    assert any((tmp_path / "jaxllm").iterdir())


def test_the_command_reads_a_tokenizer_without_importing_pytorch(folder, tmp_path):
    (tmp_path / "torch.py").write_text("__version__ = '2.11.0'")  # A stand-in, so that PyTorch is not needed.
    (tmp_path / "torch-2.11.0.dist-info").mkdir()
    (tmp_path / "torch-2.11.0.dist-info" / "METADATA").write_text("Name: torch\nVersion: 2.11.0")
    command = ["generate", "hi", "--model", folder, "--max-tokens=2", "--logit-bias=65=100", *tiny.FLAGS]
    done = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "jaxllm", *command],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PYTHONPATH": str(tmp_path)},
        cwd=Path(__file__).parents[1],
        capture_output=True,
        text=True,
    )
    imported = {line.split("|")[-1].strip() for line in done.stderr.splitlines()}
    assert done.stdout == "AA\n"
    assert "transformers" in imported and "torch" not in imported


def test_generate_streams_text_and_flags_override_the_config(folder, tmp_path):
    config = tmp_path / "options.toml"
    config.write_text(
        f"model = '{folder}'\nmax-tokens = 3\nstop = 'AAAAA'\nignore_eos = true\nlogit_bias = {{65 = 100}}"
    )
    assert run("generate", "hi", "--config", config, *tiny.FLAGS).stdout == "AAA\n"
    assert (
        run("generate", "-", "--config", config, "--max-tokens=2", *tiny.FLAGS, input="hi").stdout == "AA\n"
    )
    lines = run(
        "generate", "hi", "--config", config, "--max-tokens=9", "--chat", "-n2", "--json", *tiny.FLAGS
    ).stdout
    results = [json.loads(line) for line in lines.splitlines()]
    assert not any("said" in result for result in results)
    assert [(result["prompt_tokens"], result["stop_reason"]) for result in results] == [
        ([1, *b"u:hi;a:"], "AAAAA")
    ] * 2


@pytest.mark.parametrize("source", ["hi", "--input=-"])
def test_a_logprob_of_minus_infinity_stays_json(folder, monkeypatch, source):
    real, impossible = Generations._completion, {"logprobs": [-math.inf], "top_logprobs": [{5: -math.inf}]}
    monkeypatch.setattr(
        Generations, "_completion", lambda *own: dataclasses.replace(real(*own), **impossible)
    )
    out = run(
        "generate", source, "--model", folder, "--json", "--max-tokens=1", *tiny.FLAGS, input="hi"
    ).stdout
    assert list(map(json.loads(out).get, impossible)) == [[-9999], [{"5": -9999}]]


def test_text_is_written_unchanged_and_as_utf8_whatever_the_locale(folder):
    text = "\x1b[1m谢".encode()
    options = tiny.spelling(list(text))
    flags = [f"--logit-bias={token}={bias}" for token, bias in options.pop("logit_bias").items()]
    flags += [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    for n in (1, 2):
        command = ["generate", "x", f"--model={folder}", f"-n{n}", *flags, *tiny.FLAGS]
        assert run(*command, charset="latin-1").stdout_bytes.count(text) == n


def test_speculate_reaches_the_engine(folder):
    command = ["generate", "hi", "--model", folder, "--max-tokens=4", "--logit-bias=65=100", *tiny.FLAGS]
    assert run(*command, "--speculate=ngram").stdout == "AAAA\n"
    assert "speculate must be" in run(*command, "--speculate=./absent").stderr


def test_a_config_and_a_prompt_saved_on_windows(folder, tmp_path):
    config = tmp_path / "options.toml"
    config.write_text(f"model = '{folder}'\njson = true\nmax_tokens = 1\n", "utf-8-sig", newline="\r\n")
    result = run("generate", "-", "--config", config, *tiny.FLAGS, input="a\r\nb".encode("utf-8-sig"))
    assert json.loads(result.stdout)["prompt_tokens"] == [1, *b"a\nb"]
    config.write_text("system = ['a', 'b']")
    assert "must be one value" in run("chat", "--config", config).stderr
    config.write_text("[stop]\na = 1")
    assert "must be a list" in run("chat", "--config", config).stderr


def test_input_as_text_gives_the_same_however_it_was_saved(folder):
    prompts = ["one ", "谢\u2028谢", "one "]
    command = [
        "generate",
        "--input=-",
        "--model",
        folder,
        "--json",
        "--seed=0",
        "--max-tokens=6",
        *tiny.FLAGS,
    ]
    clean = results_of(run(*command, input="\n".join(prompts)))
    assert [(each["index"], each["prompt_tokens"]) for each in clean] == [
        (index, [1, *prompt.encode()]) for index, prompt in enumerate(prompts)
    ]
    assert clean[0]["tokens"] != clean[2]["tokens"]
    assert results_of(run(*command, input=("\r\n \r\n".join(prompts) + "\r\n").encode("utf-8-sig"))) == clean


def test_input_as_json_lines_has_options_for_each_line_and_is_written_as_it_finishes(folder, tmp_path):
    messages = [{"role": "user", "content": "hi"}]
    lines = [
        {"messages": messages, "max_tokens": 9, "seed": 3, "id": "é"},
        {"prompt": [5, 6], "logit_bias": {"65": 100}, "n": 2, "stop": None},
    ]
    (file := tmp_path / "prompts.jsonl").write_text("\n".join(map(json.dumps, lines)))
    result = run("generate", "--input", file, "--model", folder, "--max-tokens=2", *tiny.FLAGS)
    (reply,) = tiny.engine(tokenizer=tiny.tokenizer()).chat(messages, max_tokens=9, seed=3)
    assert list(map(json.loads, result.stdout_bytes.splitlines())) == [
        {"index": 1, "sample": 0, "text": "AA", "finish_reason": "length"},
        {"index": 1, "sample": 1, "text": "AA", "finish_reason": "length"},
        {"index": 0, "id": "é", "sample": 0, "text": reply.text, "finish_reason": reply.finish_reason},
    ]


@pytest.mark.parametrize(
    "line, cause",
    [
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"prompt": "hi",', "at column"),
        (b'["hi"]', "one JSON object"),
        (b'{"prompt": "hi", "id": NaN}', '"id" holds NaN'),
        (b'{"prompt": "hi", "seed": ""}', "seed must be an integer"),
        pytest.param(b"[" * 100_000, "nested too deeply", id="deep"),
        (b'{"id": 1}', 'either "prompt" or "messages"'),
        (b'{"prompt": "hi", "max_new_tokens": 1}', "did you mean 'max_tokens'"),
        (b'{"prompt": "hi", "top_p": 2}', "top_p must be"),
        (b'{"prompt": "hi", "stop_token_ids": [999]}', "a token id in stop_token_ids"),
        (b'{"prompt": "%s"}' % (b"x" * 200), "the prompt has 201 tokens"),
        (b'{"messages": ["hi"]}', "the conversation must be a list"),
        (b'{"messages": {"role": "user", "content": "hi"}}', '"messages" must be a list'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_of_input_is_named(folder, line, cause):
    result = run(
        "generate", "--input=-", "--model", folder, *tiny.FLAGS, input=b'{"prompt": "hi"}\n\n' + line
    )
    assert ", line 3: " in result.stderr and cause in result.stderr and not result.stdout


@pytest.mark.parametrize("indent", [None, 2])
def test_a_json_array_is_not_taken_for_text(indent):
    result = run(
        "generate", "--input=-", "--model=./absent", input=json.dumps([{"prompt": "hi"}], indent=indent)
    )
    assert "line 1: " in result.stderr and "one JSON object" in result.stderr


def test_an_unknown_setting_is_named_with_its_line_and_the_right_name(tmp_path):
    (config := tmp_path / "options.toml").write_text("# Mine\n\nport = 1\ntemprature = 0\n")
    error = run("generate", "hi", "--config", config).stderr
    assert "line 4: unknown option 'temprature' (did you mean 'temperature'?)" in error
    config.write_text("port = 1\nmax-tokens = 1.5\n")
    assert "line 2: max-tokens: '1.5' is not a valid integer" in run("chat", "--config", config).stderr


@pytest.mark.parametrize(
    "setting",
    [
        "top-p = 2",
        "min_tokens = 300",
        "stop = ['']",
        "stop_token_ids = [999]",
        "logit_bias = { 5 = inf }",
        "max_len = 1000000",
        "page_size = 0",
        "dtype = 'int4'",
        "kv_dtype = 'int4'",
        "kernels = 'fast'",
        "quantize = 'int3'",
        "group_size = 32",
        "speculate = './absent'",
        "revision = 'main'",
    ],
)
def test_a_setting_out_of_range_is_named_with_its_line(folder, tmp_path, setting):
    (config := tmp_path / "options.toml").write_text(f"model = '{folder}'\n\n{setting}\n")
    assert f"Error: {config}, line 3: " in run("generate", "hi", "--config", config).stderr


def test_the_file_is_not_blamed_for_a_flag_that_overrides_it(tmp_path):
    (config := tmp_path / "options.toml").write_text("top_p = 0.5")
    assert "Error: top_p must be" in run("chat", "--config", config, "--top-p=2").stderr


@pytest.mark.parametrize("command", [["generate", "hi"], ["chat"], ["serve", "--port=0"]], ids=str)
def test_the_adapter_reaches_load(monkeypatch, command):
    def load(source, *, adapter):
        raise ValueError(f"{source} with {adapter}")

    monkeypatch.setattr("jaxllm.llm.load", load)
    assert "base with mine" in run(*command, "--model=base", "--adapter=mine").stderr


def test_info_checks_an_adapter(tmp_path):
    adapter = shutil.copytree(ADAPTERS / "llama3-rope", tmp_path / "adapter")
    command, file = (
        ["info", "--model", tiny.CHECKPOINT, "--adapter", adapter],
        adapter / "adapter_config.json",
    )
    assert run(*command).exit_code == 0
    file.write_text(json.dumps(json.loads(file.read_text()) | {"use_dora": True}))
    assert "use_dora=True" in run(*command).stderr


def test_info_counts_a_draft_model():
    alone, ngram, drafted = (
        json.loads(run("info", "--model", tiny.CHECKPOINT, "--json", *more).stdout)
        for more in ([], ["--speculate=ngram"], ["--speculate", tiny.CHECKPOINT])
    )
    for size in ("model_bytes", "token_bytes"):
        assert (ngram[size], drafted[size]) == (alone[size], 2 * alone[size])
    assert (
        alone["cache_bytes"] == alone["token_bytes"] * alone["limits"]["pages"] * alone["limits"]["page_size"]
    )
    assert [each["limits"]["speculates"] for each in (alone, ngram, drafted)] == [False, True, True]


def test_chat_remembers_its_turns(folder):
    llm = tiny.engine(tokenizer=tiny.tokenizer())
    messages, expected = [{"role": "system", "content": "be brief"}], ""
    for line in ("one", "two"):
        messages.append({"role": "user", "content": line})
        reply = llm.chat(messages, max_tokens=6, temperature=0)[0].text
        messages.append({"role": "assistant", "content": reply})
        expected += reply + "\n"
    options = ["--model", folder, "--system", "be brief", "--max-tokens=6", "--temperature=0", *tiny.FLAGS]
    assert run("chat", *options, input="one\n\ntwo\n").stdout_bytes == expected.encode()


def test_quantize_saves_a_checkpoint_and_keeps_it(folder, tmp_path):
    arguments = ["quantize", tmp_path / "out", "--model", folder, "--group-size=32", "--format=hf"]
    assert run(*arguments).exit_code == 0
    saved = json.loads((tmp_path / "out" / "config.json").read_text())["quantization_config"]
    assert (saved["bits"], saved["group_size"]) == (4, 32)
    assert (tmp_path / "out" / "tokenizer.json").exists()
    assert "overwrite" in run(*arguments).stderr
    assert "drop --group-size" in run(*arguments, "--overwrite", "--quantize=fp8").stderr
    assert "calibration has" in run(*arguments, "--overwrite", "--calibration=-", input="too short").stderr


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["generate", "hi", "--model", "./absent"], "no folder ./absent"),
        (["generate", "hi", "--model", "./absent", "--top-p=2"], "top_p must be"),
        (["generate", "hi", "--model", tiny.CHECKPOINT], "no tokenizer"),
        (["generate"], "either PROMPT or --input"),
        (["generate", "--input", os.devnull], "has no prompts"),
        (["generate", "hi", "--ids"], "whole numbers"),
        (["generate", "hi", "--mesh=big"], "DATAxMODEL"),
        (["generate", "hi", "--config", tiny.CHECKPOINT / "config.json"], "not TOML"),
        (["generate", "hi", "--config", Path(__file__).parents[1] / "pyproject.toml"], "unknown option"),
        (["generate", "hi", "--logit-bias=the"], "is not ID=BIAS"),
        (["quantize", Path(__file__) / "out", "--model", tiny.CHECKPOINT, "--group-size=32"], "test_cli.py"),
        (["bench", "fastest"], "the workloads are"),
    ],
)
def test_an_error_is_a_message_and_not_a_traceback(arguments, cause):
    result = run(*arguments)
    assert isinstance(result.exception, SystemExit) and result.exit_code != 0 and cause in result.stderr


def test_bench_runs_every_kind_of_workload_on_another_shape(monkeypatch):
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
        json.loads(line) for line in run("bench", *names, "--json", *shape, *tiny.FLAGS).stdout.splitlines()
    ]
    assert [result["name"] for result in results] == names and len(cleared) == 1
    for result in results:
        assert result["tokens_per_second"] * result["seconds"] == pytest.approx(2 * result["n"] * 5)
        assert result["model_bytes"] == sum(array.nbytes for array in jax.tree.leaves(tiny.model()))
        assert (result["programs_compiled"] > 0) == (result["name"] == "cold-start")
    assert "tok/s" in run("bench", "single", *shape, *tiny.FLAGS).stdout
    assert [line.split()[0] for line in run("bench").stdout.splitlines()] == list(WORKLOADS)


def test_bench_mixes_lengths_and_adds_adapters(monkeypatch):
    monkeypatch.setitem(WORKLOADS, "mixed", dataclasses.replace(WORKLOADS["mixed"], shortest=1))
    shape = [
        "--model",
        tiny.CHECKPOINT,
        "--quantize=none",
        "--prompts=6",
        "--prompt-tokens=20",
        "--new-tokens=9",
    ]
    lines = run("bench", "mixed", "single-lora", "--json", *shape, *tiny.FLAGS).stdout.splitlines()
    mixed, adapted = map(json.loads, lines)
    assert 6 < round(mixed["tokens_per_second"] * mixed["seconds"]) < 6 * 9 and not mixed["programs_compiled"]
    assert adapted["model_bytes"] > mixed["model_bytes"]
