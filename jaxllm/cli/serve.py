"""`jaxllm serve`."""

import dataclasses
import os
from typing import Any

import click

from jaxllm.cli.chatting import checked_sampling
from jaxllm.cli.generation_config import with_checkpoint_defaults
from jaxllm.cli.options import (
    adapters_option,
    given,
    llm_options,
    sampling_options,
    take,
    take_adapters,
    take_sampling,
)
from jaxllm.llm import LLM
from jaxllm.server.options import ServerOptions

_KEY_VARIABLE = "JAXLLM_API_KEY"


@click.command()
@click.option("--host", help=f"Default: {ServerOptions.host}, which only this machine can reach.")
@click.option("--port", type=int, help=f"0 takes any free one. Default: {ServerOptions.port}.")
@click.option("--api-key", envvar=_KEY_VARIABLE, show_envvar=True, help="What clients must send.")
@click.option("--served-model-name", help="The model's name in requests. Default: --model.")
@click.option("--max-body-bytes", type=int, help=f"In a request. Default: {ServerOptions.max_body_bytes}.")
@click.option("--max-queue", type=int, help=f"Completions under way. Default: {ServerOptions.max_queue}.")
@click.option(
    "--max-memory-bytes", type=int, help=f"Of all requests. Default: {ServerOptions.max_memory_bytes}."
)
@click.option(
    "--client-timeout", type=float, help=f"Stalled seconds. Default: {ServerOptions.client_timeout}."
)
@adapters_option
@click.option("--warmup/--no-warmup", default=None, help="Compile everything first. Default: unless on CPU.")
@llm_options
@sampling_options
def serve(model: str, warmup: bool | None, generation_config: bool, **options: Any) -> None:
    """Answer OpenAI's API over HTTP. The sampling flags are defaults, which a request may override."""
    try:
        from jaxllm.server import running
    except ModuleNotFoundError as error:
        message = f"the server needs {error.name}, which is missing; install jaxllm with its `serve` extra"
        raise click.ClickException(message) from error

    if options["api_key"] is None and os.environ.get(_KEY_VARIABLE) == "":  # To click it is not set.
        raise click.UsageError(f"{_KEY_VARIABLE} is empty; set it to a key, or unset it to serve with none")
    checked_sampling(flags := take_sampling(options), chat=True)
    adapters = take_adapters(options)
    options = {"served_model_name": model, **given(options)}
    settings = ServerOptions(**take(options, [field.name for field in dataclasses.fields(ServerOptions)]))
    if settings.served_model_name in adapters:
        raise click.UsageError("each of --adapters needs a name of its own, which is not the model's")
    with running.listen(settings) as listener:
        llm = LLM(model, adapters=adapters, **options)
        defaults = with_checkpoint_defaults(llm, flags) if generation_config else flags
        checked_sampling(defaults, chat=True).check_token_ids(llm.model.config.vocab_size)
        # A prompt keeps OpenAI's limit, whatever the checkpoint's is.
        for_prompts = {name: value for name, value in defaults.items() if name != "max_tokens"} | flags
        settings = dataclasses.replace(settings, chat_defaults=defaults, completion_defaults=for_prompts)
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
