"""The `jaxllm` command. Each subcommand has a module."""

import gc
import os
from collections import Counter
from pathlib import Path
from typing import Any

import click
import jax

from jaxllm.cli import bench, chat, generate, info, quantize, serve
from jaxllm.cli.config import with_its_place


class _Commands(click.Group):
    def resolve_command(self, context: click.Context, arguments: list[str]) -> Any:
        """Of a flag that is repeated, click would keep the last value and drop the others."""
        name, command, rest = super().resolve_command(context, arguments)
        if command and not context.resilient_parsing:
            trial = click.Context(command, context, name, resilient_parsing=True)
            _, _, used = command.make_parser(trial).parse_args(list(rest))
            for option, times in Counter(used).items():
                if times > 1 and not option.multiple:
                    flags = "/".join([*option.opts, *option.secondary_opts])
                    raise click.UsageError(f"{flags} is given {times} times, and takes one value", trial)
        return name, command, rest

    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except BrokenPipeError:  # As with `| head`; click then leaves quietly.
            raise
        except (ValueError, OSError, FloatingPointError, MemoryError) as error:
            raise click.ClickException(with_its_place(context, error)) from error


@click.group(
    cls=_Commands,
    commands=[generate.generate, chat.chat, serve.serve, quantize.quantize, info.info, bench.bench],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
)
def main() -> None:
    """Fast, sharded language-model inference from JAX."""
    gc.freeze()  # Or collections, above all those at the exit, walk what the imports made: half a second.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxllm"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)
