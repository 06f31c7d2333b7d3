"""The `jaxllm` command."""

import dataclasses
import io
import json
import os
import re
import sys
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, BinaryIO, TextIO, cast

import click
import jax

from jaxllm import report
from jaxllm.checkpoint.loading import load
from jaxllm.checkpoint.saving import FORMATS, check_target, save
from jaxllm.engine.options import Sampling
from jaxllm.engine.results import Piece
from jaxllm.llm import LLM
from jaxllm.model.placement import make_mesh
from jaxllm.quantization import quantizing

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODING = "utf-8-sig"


def _read_config(context: click.Context, _: click.Parameter, file: BinaryIO | None) -> None:
    """The file's values become the defaults, so flags override them. One file can serve every command."""
    if file is None:
        return
    try:
        settings = tomllib.loads(file.read().decode(_ENCODING))
    except ValueError as error:
        raise click.BadParameter(f"{file.name} is not TOML in UTF-8: {error}") from error
    flags = {
        flag: each for command in main.commands.values() for each in command.params for flag in each.opts
    }
    context.default_map = {}
    for key, value in settings.items():
        if not (option := flags.get(f"--{key.replace('_', '-')}")):
            raise click.BadParameter(f"{file.name} has the unknown option {key!r}")
        if isinstance(value, dict):
            value = [f"{name}={entry}" for name, entry in value.items()]
        if isinstance(value, list) and not option.multiple:
            raise click.BadParameter(f"{key} in {file.name} must be one value, not a list or a table")
        # Parsed like flags, so that 1.5 is not cut to an integer.
        texts = [str(each) for each in (value if isinstance(value, list) else [value])]
        context.default_map[str(option.name)] = texts if option.multiple else texts[0]


def _standard_input() -> TextIO:
    """A byte order mark or a carriage return would otherwise become tokens of the prompt."""
    cast(io.TextIOWrapper, sys.stdin).reconfigure(encoding=_ENCODING, newline=None)
    return sys.stdin


def _parse_mesh(text: str) -> Any:
    if text == "auto":
        return text
    if not (match := re.fullmatch(r"(\d+)x(\d+)", text)):
        raise ValueError(f"{text!r} is neither 'auto' nor DATAxMODEL, such as 1x4")
    return make_mesh(*map(int, match.groups()))


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    return int(token), float(bias)


def _options(*options: Callable) -> Callable:
    def decorate(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


# No default is repeated here: an option that is not given is None, and is not passed on.
_load_options = _options(
    click.option(
        "--config",
        type=click.File("rb"),
        callback=_read_config,
        is_eager=True,
        expose_value=False,
        help="A TOML file of options; flags override it.",
    ),
    click.option("--mesh", type=_parse_mesh, metavar="auto|DATAxMODEL", help="Default: one device."),
    click.option("--dtype", help="bfloat16, float16 or float32."),
    click.option("--quantize", help="int4 or int8 rounds float weights as they are loaded."),
    click.option("--group-size", type=int, help="Inputs that share a scale, with --quantize."),
)

_engine_options = _options(
    _load_options,
    click.option("--kernels", help="auto, hopper, mma, tpu or xla; see `jaxllm info`."),
    click.option("--max-len", type=int, help="Tokens in a prompt and its completion."),
    click.option("--max-batch", type=int, help="Sequences in a step."),
    click.option("--max-batch-tokens", type=int, help="Tokens in a step."),
    click.option("--cache-tokens", type=int, help="Tokens in the KV cache."),
    click.option("--page-size", type=int, help="Tokens in a page of the KV cache."),
    click.option("--kv-dtype", help="int8 halves the KV cache, and is lossy."),
    click.option("--prefix-cache/--no-prefix-cache", default=None, help="Reuse computed prefixes."),
)

_source_options = _options(
    click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id or a folder."),
    click.option("--revision", help="A branch, tag or commit on the hub."),
    click.option("--tokenizer", help="A hub id or a folder, if not the model's."),
)

_text_options = _options(
    _source_options,
    _engine_options,
    click.option(
        "--speculate", metavar="ngram|MODEL", help="Guess ahead from the text, or by a draft model."
    ),
    click.option("--max-tokens", type=int, help=f"Default: {Sampling.max_tokens}."),
    click.option("--min-tokens", type=int),
    click.option("--temperature", type=float, help=f"0 is greedy. Default: {Sampling.temperature}."),
    click.option("--top-k", type=int),
    click.option("--top-p", type=float),
    click.option("--min-p", type=float),
    click.option("--repetition-penalty", type=float),
    click.option("--presence-penalty", type=float),
    click.option("--frequency-penalty", type=float),
    click.option("--logit-bias", type=_parse_bias, multiple=True, metavar="ID=BIAS", help="May be repeated."),
    click.option("--seed", type=int),
    click.option("--stop", multiple=True, help="A stop string; may be repeated."),
    click.option("--stop-token-ids", type=int, multiple=True, help="A stop id; may be repeated."),
    click.option("--include-stop-str-in-output", is_flag=True, default=None),
    click.option("--skip-special-tokens/--no-skip-special-tokens", default=None),
    click.option("--ignore-eos", is_flag=True, default=None),
)


def _given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != ()}


def _take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def _open(model: str, options: dict[str, Any]) -> tuple[LLM, Sampling]:
    """The sampling options are checked first, since loading can take minutes."""
    options = _given({**options, "logit_bias": dict(options["logit_bias"]) or None})
    sampling = Sampling(**_take(options, [field.name for field in dataclasses.fields(Sampling)]))
    return LLM(model, **options), sampling


def _print_stream(pieces: Iterable[Piece]) -> str:
    text = ""
    for piece in pieces:
        click.echo(piece.text, nl=False)
        text += piece.text
    click.echo()
    return text


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        try:
            return super().invoke(context)
        except (ValueError, FileNotFoundError, FileExistsError, FloatingPointError) as error:
            raise click.ClickException(str(error)) from error


@click.group(
    cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110}
)
def main() -> None:
    """Fast, sharded language-model inference from JAX."""
    os.environ.setdefault("TRANSFORMERS_NO_ADVISORY_WARNINGS", "1")  # That PyTorch is missing is no news.
    if jax.config.values["jax_compilation_cache_dir"] is None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        jax.config.update("jax_compilation_cache_dir", str(home / "jaxllm"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.1)


@main.command()
@click.argument("prompt")
@click.option("--chat", is_flag=True, help="PROMPT is a user's message, for the chat template.")
@click.option("--ids", is_flag=True, help="PROMPT is token ids, such as '1 5 9'; ids are printed too.")
@click.option("--json", "as_json", is_flag=True, help="Print each completion as a line of JSON.")
@_text_options
@click.option("--n", "-n", type=int, help="How many completions.")
@click.option("--top-logprobs", type=int, help="How many alternatives --json gives for each token.")
def generate(prompt: str, chat: bool, ids: bool, as_json: bool, model: str, **options: Any) -> None:
    """Continue PROMPT; '-' reads it from standard input."""
    prompt = _standard_input().read() if prompt == "-" else prompt
    if ids and (chat or not re.fullmatch(r"[\d\s,]*", prompt)):
        raise click.UsageError("with --ids, PROMPT must be whole numbers, and --chat cannot be given")
    given: Any = [{"role": "user", "content": prompt}] if chat else prompt
    if ids:
        given = [int(token) for token in re.findall(r"\d+", prompt)]
    llm, sampling = _open(model, options)
    if sampling.n == 1 and not (ids or as_json):
        _print_stream(llm.stream(given, sampling=sampling))
        return
    for sample, completion in enumerate((llm.chat if chat else llm.generate)([given], sampling=sampling)):
        if as_json:
            click.echo(json.dumps(dataclasses.asdict(completion)))
        elif ids:
            click.echo(" ".join(map(str, completion.tokens)))
        else:
            click.echo(f"--- {sample + 1} ---\n{completion.text}")


@main.command()
@click.option("--system", help="A system message.")
@_text_options
def chat(system: str | None, model: str, **options: Any) -> None:
    """Talk to the model, a line at a time. Ctrl-C stops a reply; Ctrl-D leaves."""
    llm, sampling = _open(model, options)
    messages = [{"role": "system", "content": system}] if system else []
    lines = _standard_input()
    while True:
        click.echo("> ", nl=False, err=True)
        if not (line := lines.readline()):
            click.echo(err=True)
            return
        if not line.strip():
            continue
        asked = [*messages, {"role": "user", "content": line.strip()}]
        try:
            reply = _print_stream(llm.stream(asked, sampling=sampling))
        except KeyboardInterrupt:
            click.echo("\n[stopped; this turn is forgotten]", err=True)
        else:
            messages = [*asked, {"role": "assistant", "content": reply}]


@main.command()
@click.argument("folder")
@_source_options
@_load_options
@click.option("--calibration", type=click.File(encoding=_ENCODING), help="A text file, for AWQ.")
@click.option("--head", is_flag=True, help="Quantise the head too.")
@click.option("--format", type=click.Choice(FORMATS), default=FORMATS[0], show_default=True)
@click.option("--overwrite", is_flag=True, help="Replace a checkpoint in FOLDER.")
def quantize(
    folder: str,
    model: str,
    tokenizer: str | None,
    calibration: TextIO | None,
    head: bool,
    format: str,
    overwrite: bool,
    **options: Any,
) -> None:
    """Save the model to FOLDER in int4, or as --quantize says."""
    check_target(folder, overwrite)  # Before the work, which can take hours.
    text = calibration.read() if calibration else None
    to, group_size = options.pop("quantize") or "int4", options.pop("group_size")
    if text is None:  # The float model is then never held.
        options |= {"quantize": to, "group_size": group_size}
    weights = load(model, **options)
    if text is not None or head:
        weights = quantizing.quantize(
            weights, to, text, group_size=group_size, head=head, tokenizer=tokenizer
        )
    save(weights, folder, format=format, tokenizer=tokenizer, overwrite=overwrite)


@main.command()
@click.option(
    "--model", default=DEFAULT_MODEL, show_default=True, help="A hub id, a folder or a shape's name."
)
@click.option("--revision", help="A branch, tag or commit on the hub.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@_engine_options
def info(model: str, as_json: bool, **options: Any) -> None:
    """Show this machine's kernels, and the memory that a model would take. No weights are downloaded."""
    found = report.info(model, **_given(options))
    click.echo(json.dumps(dataclasses.asdict(found)) if as_json else found)


@main.command()
@click.argument("names", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="Print each result as a line of JSON.")
@click.option("--model", help="Another shape: a name, a config.json or its folder. Weights are random.")
@click.option("--prompts", type=click.IntRange(1), help="Another number of prompts.")
@click.option("--prompt-tokens", type=click.IntRange(1), help="Another prompt length.")
@click.option("--new-tokens", type=click.IntRange(1), help="Another completion length.")
@click.option("--repeats", type=click.IntRange(1), help="Another number of timed runs.")
@_engine_options
def bench(names: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Time the workloads NAMES, or list them all. '--quantize none' keeps float weights."""
    from jaxllm.bench import WORKLOADS, Workload, run_workloads, summary  # It needs a Unix.

    if unknown := [name for name in names if name not in WORKLOADS]:
        raise click.UsageError(f"unknown workload {unknown[0]!r}; the workloads are {', '.join(WORKLOADS)}")
    if not names:
        for name, workload in WORKLOADS.items():
            click.echo(f"{name:16}{workload}")
    options = _given(options)
    changes = _take(options, [field.name for field in dataclasses.fields(Workload)])
    if changes.get("quantize") == "none":
        changes["quantize"] = None
    workloads = [(name, dataclasses.replace(WORKLOADS[name], **changes)) for name in names]
    for result in run_workloads(workloads, _take(options, ["mesh", "dtype", "kernels"]), options):
        click.echo(json.dumps(result) if as_json else summary(result))
