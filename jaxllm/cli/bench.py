"""`jaxllm bench`."""

import dataclasses
import json
from typing import Any

import click

from jaxllm.checks import check_names
from jaxllm.cli.options import engine_options, given, on_command_line, take


@click.command()
@click.argument("names", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print each result as a line of JSON.")
@click.option("--model", help="Another shape: a name, a config.json or its folder. Weights are random.")
@click.option("--prompts", type=click.IntRange(1), help="Another number of prompts.")
@click.option("--prompt-tokens", type=click.IntRange(1), help="Another prompt length.")
@click.option("--new-tokens", type=click.IntRange(1), help="Another completion length.")
@click.option("--repeats", type=click.IntRange(1), help="Another number of timed runs.")
@engine_options
@click.option("--speculate", type=click.Choice(["ngram"]), help="What it costs on text that never repeats.")
def bench(names: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time the workloads NAMES, or list them all. '--quantize none' keeps float weights."""
    from jaxllm.bench import WORKLOADS, Workload, run_workloads, summary  # It needs a Unix.

    check_names("workload", names, list(WORKLOADS))
    if not names:
        if any(map(on_command_line, ["as_json", *options])):
            raise click.UsageError("these flags need a workload's name; `jaxllm bench` alone lists them")
        for name, workload in WORKLOADS.items():
            click.echo(f"{name:20}{workload}")
    options = given(options)
    changes = take(options, [field.name for field in dataclasses.fields(Workload)])
    if changes.get("quantize") == "none":
        changes["quantize"] = None
    workloads = [(name, dataclasses.replace(WORKLOADS[name], **changes)) for name in names]
    for result in run_workloads(workloads, take(options, ["mesh", "dtype", "kernels"]), options):
        click.echo(json.dumps(result) if as_json else summary(result))
