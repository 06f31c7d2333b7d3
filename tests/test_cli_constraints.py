"""Constraints as flags, in `--config`, and in the lines of `--input`."""

import json
import re
from pathlib import Path

import pytest
from commands import checkpoint, results_of, run
from engine import tiny

SCHEMA = {
    "type": "object",
    "properties": {"z": {"const": "é"}, "a": {"const": 1}},
    "required": ["z", "a"],
    "additionalProperties": False,
}
ONLY_OBJECT = re.escape('{"z": "é", "a": 1}')
GRAMMAR = 'start: "<" WORD ">"\nWORD: /[a-c]{3}/\n'


@pytest.fixture(scope="module")
def flags(tmp_path_factory):
    return [f"--model={checkpoint(tmp_path_factory.mktemp('constraints'))}", "--max-tokens=30", *tiny.FLAGS]


@pytest.fixture(autouse=True)
def _in_a_folder_with_files_saved_on_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"schema.json": json.dumps(SCHEMA, indent=2), "my grammar.lark": GRAMMAR}.items():
        Path(name).write_text(text, "utf-8-sig", newline="\r\n")


def config(text):
    Path("options.toml").write_text(text, "utf-8")
    return "--config=options.toml"


@pytest.mark.parametrize(
    "arguments, setting, pattern",
    [
        (["--choices=yes, sir", "--choices=@no"], "choices = ['yes, sir', '@no']", "yes, sir|@no"),
        (["--regex=@[0-9]{4}"], "regex = '@[0-9]{4}'", "@[0-9]{4}"),
        (["--json-schema=@schema.json"], "json_schema = '@schema.json'", ONLY_OBJECT),
        (
            [f"--json-schema={json.dumps(SCHEMA)}"],
            "[json_schema]\ntype = 'object'\nrequired = ['z', 'a']\nadditionalProperties = false\n"
            "properties = { z.const = 'é', a.const = 1 }",
            ONLY_OBJECT,
        ),
        (["--grammar=@my grammar.lark"], f"grammar = '''{GRAMMAR}'''", "<[a-c]{3}>"),
        (["--allowed-token-ids=65", "--allowed-token-ids=66"], "allowed_token_ids = [65, 66]", "[AB]{30}"),
    ],
)
def test_each_is_a_flag_and_a_setting_of_generate_and_chat(flags, arguments, setting, pattern):
    for given in (arguments, [config(setting)]):
        for command in (["generate", "hi"], ["chat"]):
            result = run(*command, *given, *flags, input="hi\n")
            assert re.fullmatch(f"({pattern})\n", result.stdout), result.stderr


def test_a_flag_replaces_the_configs_constraint_and_a_line_replaces_the_flags(flags):
    lines = [
        {"prompt": "a", "regex": None},
        {"prompt": "a", "choices": ["own"]},
        {"messages": [{"role": "user", "content": "a"}], "json_schema": SCHEMA},
        {"prompt": "a", "grammar": 'start: "g"'},
        {"prompt": "a", "allowed_token_ids": [65], "max_tokens": 2},
    ]
    arguments = ["generate", "--input=-", config("choices = ['config']"), "--regex=flag", *flags]
    results = results_of(run(*arguments, input="\n".join(map(json.dumps, lines))))
    assert [each["text"] for each in results] == ["flag", "own", '{"z": "é", "a": 1}', "g", "AA"]
    (kept,) = results_of(run(*arguments, "--keep=choices", input=json.dumps(lines[1])))
    assert (kept["text"], kept["columns"]) == ("flag", {"choices": ["own"]})


def test_a_job_is_not_carried_on_under_a_schema_that_was_edited(flags):
    arguments = ["generate", "--input=-", "--output=out.jsonl", "--json-schema=@schema.json", *flags]
    assert run(*arguments, input="hi").exit_code == 0
    assert "has 1 of 1 results" in run(*arguments, input="hi").stderr
    Path("schema.json").write_text(json.dumps(SCHEMA, sort_keys=True))
    assert "--json-schema was" in run(*arguments, input="hi").stderr


@pytest.mark.parametrize(
    "arguments, cause",
    [
        (["--regex=a", "--choices=b"], "regex cannot be given together with choices"),
        (["--json-schema=schema.json"], "a file is given as @FILE"),
        (["--json-schema=@my grammar.lark"], "is not JSON: Expecting value: line 1"),
        (["--json-schema=null"], "is not a JSON object"),
        (["--grammar=@absent"], "cannot read 'absent'"),
        (["--regex="], "regex must be text that is not empty"),
    ],
)
def test_a_bad_flag_is_refused_before_the_model_is_loaded(arguments, cause):
    assert cause in run("generate", "hi", *arguments, "--model=./absent").stderr


def test_an_error_names_where_the_constraint_was_set(flags):
    lines = '{"prompt": "a"}\n{"prompt": "b", "regex": "("}'
    assert "line 2: regex cannot be enforced" in run("generate", "--input=-", *flags, input=lines).stderr
    setting = config("\ngrammar = 'start: absent'")
    for command in (["generate", "--input=-"], ["generate", "hi"], ["chat"]):
        stderr = run(*command, setting, *flags, input="hi\n").stderr
        assert "options.toml, line 2: grammar cannot be enforced" in stderr
    assert "`serve` cannot apply json-schema" in run("serve", config("json-schema = '{}'")).stderr
