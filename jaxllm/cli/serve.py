"""`jaxllm serve`."""

import dataclasses
from typing import Any

import click

from jaxllm.cli.options import given, llm_options, take
from jaxllm.llm import LLM
from jaxllm.server.settings import Settings


@click.command()
@click.option("--host", help=f"Default: {Settings.host}, which only this machine can reach.")
@click.option("--port", type=int, help=f"0 takes any free one. Default: {Settings.port}.")
@click.option("--api-key", envvar="JAXLLM_API_KEY", show_envvar=True, help="What clients must send.")
@click.option("--served-model-name", help="The model's name in requests. Default: --model.")
@click.option("--max-body-bytes", type=int, help=f"In a request. Default: {Settings.max_body_bytes}.")
@click.option("--max-queue", type=int, help=f"Completions under way. Default: {Settings.max_queue}.")
@click.option("--warmup/--no-warmup", default=True, help="Compile all first, or as requests need it.")
@llm_options
def serve(model: str, warmup: bool, **options: Any) -> None:
    """Answer OpenAI's API over HTTP."""
    try:
        from jaxllm.server import running
    except ModuleNotFoundError as error:
        message = f"the server needs {error.name}, which is missing; install jaxllm with its `serve` extra"
        raise click.ClickException(message) from error

    options = {"served_model_name": model, **given(options)}
    settings = Settings(**take(options, [field.name for field in dataclasses.fields(Settings)]))
    with running.listen(settings) as listener:
        llm = LLM(model, **options)
        if warmup:
            click.echo("Compiling; --no-warmup leaves that to the first requests.", err=True)
            llm.warmup()
        running.serve(llm, settings, listener)
