"""`jaxllm info`."""

import dataclasses
import json
from typing import Any

import click

from jaxllm import report
from jaxllm.cli.options import DEFAULT_MODEL, adapter_option, engine_options, given, speculate_option


@click.command()
@click.option(
    "--model", default=DEFAULT_MODEL, show_default=True, help="A hub id, a folder or a shape's name."
)
@click.option("--revision", help="A branch, tag or commit on the hub.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@adapter_option
@engine_options
@speculate_option
def info(model: str, as_json: bool, **options: Any) -> None:
    """Show this machine's kernels, and the memory that a model would take. No weights are downloaded."""
    found = report.info(model, **given(options))
    click.echo(json.dumps(dataclasses.asdict(found)) if as_json else found)
