"""No flag or setting is passed over in silence."""

import json

import pytest
from commands import checkpoint, results_of, run
from engine import tiny


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["generate", "hi", "--adapter", "a", "--adapter=b"], "--adapter is given 2 times"),
        (["serve", "--port=0", "--adapter=a", "--adapter=b"], "--adapter is given 2 times"),
        (["generate", "hi", "-n2", "--n=3"], "--n/-n is given 2 times"),
        (["chat", "--prefix-cache", "--no-prefix-cache"], "is given 2 times"),
        (["quantize", "out", "--calibration=-", "--calibration=-"], "--calibration is given 2 times"),
        (["generate", "hi", "--logit-bias=5=1", "--logit-bias=5=2"], "names a token more than once"),
        (["generate", "hi", "--input-format=jsonl"], "needs --input"),
        (["generate", "hi", "--top-logprobs=2"], "needs --json"),
        (["generate", "hi", "--system=be brief"], "needs --chat"),
        (["generate", "hi", "--adapters=a=b"], "--adapters needs --input"),
        (["generate", "--input=-", "--adapters=a"], "is not NAME=SOURCE"),
        (["generate", "--input=-", "--adapters=a=b", "--adapters=a=c"], "a name of its own"),
        (["serve", "--port=0", "--adapters=a=b", "--adapter=c"], "cannot be given together"),
        (["generate", "hi", "--chat", "--tools=[]"], "--tools needs --json"),
        (["generate", "hi", "--json", "--tools=[]"], "--tools needs --chat"),
        (["generate", "hi", "--json", "--tools={}"], "not a list of JSON objects"),
        (["generate", "hi", "--chat", "--tool-choice=required"], "needs --tools"),
        (["bench"], "need a workload's name"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else "",
)
def test_a_flag_that_would_have_no_effect_is_refused(arguments, cause):
    result = run(*arguments, "--model=./absent")
    assert result.exit_code == 2 and cause in result.stderr


@pytest.mark.parametrize(
    "command, setting, cause",
    [
        (["quantize", "out"], "adapter = 'mine'", "line 1: `quantize` cannot apply adapter"),
        (["info"], "head = true", "`info` cannot apply head"),
        (["generate", "hi"], "calibration = 'a.txt'", "`generate` cannot apply calibration"),
        (["chat"], "head = true", "`chat` cannot apply head"),
        (["serve", "--port=0"], "system = 'be brief'", "`serve` cannot apply system"),
        (["chat"], "top_p = 0.5\ntop-p = 0.9", "line 2: top-p is set twice"),
        # These change nothing, so the command gets as far as the model.
        (["chat"], "head = false\nn = 1\nport = 1", "no folder ./absent"),
        (["generate", "hi"], "system = 'be brief'\ninput_format = 'text'", "no folder ./absent"),
        (["quantize", "out"], "temperature = 0\nmax_len = 9", "no folder ./absent"),
    ],
    ids=str,
)
def test_a_setting_that_a_command_would_drop_is_refused(tmp_path, monkeypatch, command, setting, cause):
    monkeypatch.chdir(tmp_path)
    (config := tmp_path / "options.toml").write_text(setting)
    assert cause in run(*command, "--config", config, "--model=./absent").stderr


def test_a_system_message_and_top_logprobs_reach_each_line(tmp_path):
    user = {"role": "user", "content": "hi"}
    lines = [
        {"prompt": "hi"},
        {"messages": [user]},
        {"messages": [{"role": "system", "content": "own"}, user]},
    ]
    (config := tmp_path / "options.toml").write_text("system = ''\ntop_logprobs = 2\nmax_tokens = 1")
    command = ["generate", "--input=-", "--chat", "--config", config, "--model", checkpoint(tmp_path)]
    results = results_of(run(*command, *tiny.FLAGS, input="\n".join(map(json.dumps, lines))))
    prompts = [bytes(each["prompt_tokens"][1:]) for each in results]
    assert prompts == [b"s:;u:hi;a:", b"s:;u:hi;a:", b"s:own;u:hi;a:"]
    assert [len(each["top_logprobs"][0]) for each in results] == [2, 2, 2]
