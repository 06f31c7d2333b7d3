"""The `jaxllm` command in this process."""

import json
import shutil
from unittest import mock

from click.testing import CliRunner
from engine import tiny

from jaxllm.cli import main


def run(*arguments, charset="utf-8", **options):
    """Without turning on its compilation cache."""
    with mock.patch.object(main, "callback", None):
        return CliRunner(charset).invoke(main, list(map(str, arguments)), **options)


def results_of(result):
    assert result.exit_code == 0, result.stderr
    results = map(json.loads, result.stdout_bytes.splitlines())
    return sorted(results, key=lambda each: (each["index"], each["sample"]))


def checkpoint(parent, **generation_config):
    """The tiny one, with its tokenizer."""
    folder = shutil.copytree(tiny.CHECKPOINT, parent / "model")
    tiny.tokenizer().save_pretrained(folder)
    if generation_config:
        (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder
