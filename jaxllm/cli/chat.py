"""`jaxllm chat`."""

import sys
from typing import Any

import click

from jaxllm.cli.options import given, llm_options, sampling_options, take_sampling
from jaxllm.cli.text import print_stream, read_lines
from jaxllm.llm import LLM


@click.command()
@click.option("--system", help="A system message.")
@llm_options
@sampling_options
def chat(system: str | None, model: str, **options: Any) -> None:
    """Talk to the model, a line at a time. Ctrl-C stops a reply; Ctrl-D leaves."""
    sampling = take_sampling(options)
    llm = LLM(model, **given(options))
    messages = [{"role": "system", "content": system}] if system else []
    lines = read_lines(sys.stdin.buffer)
    while True:
        click.echo("> ", nl=False, err=True)
        if not (line := next(lines, "")):
            click.echo(err=True)
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line.strip()}]
        try:
            reply = print_stream(llm.stream(asked, sampling=sampling))
        except KeyboardInterrupt:
            click.echo("\n[stopped; this turn is forgotten]", err=True)
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]
