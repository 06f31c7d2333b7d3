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
@click.option("--warmup/--no-warmup", default=None, help="Compile everything first. Default: unless on CPU.")
@llm_options
def serve(model: str, warmup: bool | None, **options: Any) -> None:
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
        _warm_up(llm, warmup)
        running.serve(llm, settings, listener)


def _warm_up(llm: LLM, wanted: bool | None) -> None:
    """A CPU mostly serves one person, who needs few of the programs and should not wait for all."""
    if wanted is None:
        wanted = llm.model.mesh.devices.flat[0].platform != "cpu"
    if wanted:
        click.echo("Compiling every size of step: minutes the first time. --no-warmup skips this.", err=True)
        llm.warmup()
    else:
        click.echo(
            "The first requests will wait for compilation. --warmup does it all at the start.", err=True
        )
