"""`jaxllm chat`."""

import sys
from typing import Any

import click

from jaxllm.cli.chatting import Chats, checked_sampling, opening
from jaxllm.cli.options import constraint_options, given, llm_options, sampling_options, take_sampling
from jaxllm.cli.text import print_stream, read_lines
from jaxllm.llm import LLM


@click.command()
@click.option("--system", help="A system message.")
@llm_options
@sampling_options
@constraint_options
def chat(
    system: str | None, model: str, generation_config: bool, allow_special_tokens: bool, **options: Any
) -> None:
    """Talk to the model, a line at a time. Ctrl-C stops a reply; Ctrl-D leaves."""
    checked_sampling(flags := take_sampling(options), chat=True)
    llm = LLM(model, **given(options))
    chats = Chats(llm, flags, generation_config, allow_special_tokens)
    messages = opening(system)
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
            (prompt,) = chats.encode([asked])
            sampling = chats.sampling(prompt)
            with chats.refusals_named():
                reply = print_stream(llm.stream(prompt, sampling=sampling))
        except KeyboardInterrupt:
            click.echo("\n[stopped; this turn is forgotten]", err=True)
        else:
            chats.say_if_cut(reply)
            messages = [*asked, chats.read(reply, 0).message]
