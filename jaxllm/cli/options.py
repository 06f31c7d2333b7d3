"""The flags that several commands share."""

import re
from collections.abc import Callable, Iterable
from typing import Any

import click

from jaxllm.cli.config import read_config
from jaxllm.cli.constraints import parse_schema, replacing_constraints, text_or_file
from jaxllm.engine.options import CONSTRAINTS, SAMPLING_NAMES
from jaxllm.model.placement import make_mesh

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def _parse_mesh(text: str) -> Any:
    if text == "auto":
        return text
    if not (re.fullmatch(r"\d+x\d+(x\d+)?", text)):
        raise ValueError(f"{text!r} is neither 'auto' nor DATAxMODEL, such as 1x4, nor DATAxMODELxEXPERT")
    return make_mesh(*map(int, text.split("x")))


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ValueError(f"{text!r} is not ID=BIAS, such as 13=-5") from None


def _parse_adapter(text: str) -> tuple[str, str]:
    name, _, source = text.partition("=")
    if not (name and source):
        raise ValueError(f"{text!r} is not NAME=SOURCE")
    return name, source


def _options(*options: Callable) -> Callable:
    def decorate(command: Callable) -> Callable:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


# No default is repeated here: an option that is not given is None, and is not passed on.
load_options = _options(
    click.option(
        "--config",
        type=click.File("rb"),
        callback=read_config,
        is_eager=True,
        expose_value=False,
        help="A TOML file of options; flags override it.",
    ),
    click.option("--mesh", type=_parse_mesh, metavar="auto|DATAxMODEL[xEXPERT]", help="Default: one device."),
    click.option("--dtype", help="bfloat16, float16 or float32."),
    click.option("--quantize", help="int4, int8, fp8 or nvfp4 rounds float weights as they are loaded."),
    click.option("--group-size", type=int, help="Inputs that share a scale, with --quantize."),
)

engine_options = _options(
    load_options,
    click.option("--kernels", help="auto, hopper, mma, tpu or xla; see `jaxllm info`."),
    click.option("--max-len", type=int, help="Tokens in a prompt and its completion."),
    click.option("--max-batch", type=int, help="Sequences in a step."),
    click.option("--max-batch-tokens", type=int, help="Tokens in a step."),
    click.option("--cache-tokens", type=int, help="Tokens in the KV cache."),
    click.option("--page-size", type=int, help="Tokens in a page of the KV cache."),
    click.option("--kv-dtype", help="int8 halves the KV cache, and is lossy."),
    click.option("--prefix-cache/--no-prefix-cache", default=None, help="Reuse computed prefixes."),
)

source_options = _options(
    click.option("--model", default=DEFAULT_MODEL, show_default=True, help="A hub id or a folder."),
    click.option("--revision", help="A branch, tag or commit on the hub."),
    click.option("--tokenizer", help="A hub id or a folder, if not the model's."),
)

speculate_option = click.option(
    "--speculate", metavar="ngram|MODEL", help="Draft tokens from the text, or by a draft model."
)

adapter_option = click.option("--adapter", metavar="FOLDER|HUB_ID", help="A LoRA adapter in PEFT's format.")

adapters_option = click.option(
    "--adapters",
    type=_parse_adapter,
    multiple=True,
    metavar="NAME=SOURCE",
    help="An adapter that is chosen by its name; may be repeated.",
)

llm_options = _options(
    source_options,
    adapter_option,
    engine_options,
    speculate_option,
)

sampling_options = _options(
    click.option("--max-tokens", type=int, help="Default for a chat: all that fit."),
    click.option("--min-tokens", type=int),
    click.option("--temperature", type=float, help="0 is greedy."),
    click.option("--top-k", type=int, help="0 turns it off."),
    click.option("--top-p", type=float, help="1 turns it off."),
    click.option("--min-p", type=float, help="0 turns it off."),
    click.option("--repetition-penalty", type=float, help="1 turns it off."),
    click.option("--presence-penalty", type=float),
    click.option("--frequency-penalty", type=float),
    click.option("--logit-bias", type=_parse_bias, multiple=True, metavar="ID=BIAS", help="May be repeated."),
    click.option("--seed", type=int),
    click.option("--stop", multiple=True, help="A stop string; may be repeated."),
    click.option("--stop-token-ids", type=int, multiple=True, help="A stop id; may be repeated."),
    click.option("--include-stop-str-in-output/--no-include-stop-str-in-output", default=None),
    click.option("--skip-special-tokens/--no-skip-special-tokens", default=None),
    click.option("--ignore-eos/--no-ignore-eos", default=None),
    click.option(
        "--generation-config/--no-generation-config",
        default=True,
        help="Chats and the server take their sampling defaults from the checkpoint. Default: on.",
    ),
    click.option(
        "--allow-special-tokens/--no-allow-special-tokens",
        help="In a message, a special token's spelling is that token, and not text. Default: off.",
    ),
)

constraint_options = _options(
    click.option("--choices", multiple=True, help="A text that the output may be; repeat it for each."),
    click.option("--regex", help="A regular expression that the whole output matches."),
    click.option("--json-schema", type=parse_schema, metavar="JSON|@FILE", help="The output's schema."),
    click.option("--grammar", type=text_or_file, metavar="LARK|@FILE", help="The output's grammar."),
    click.option("--allowed-token-ids", type=int, multiple=True, help="An id to draw from; may be repeated."),
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None and value != ()}


def on_command_line(name: str) -> bool:
    """And not from `--config`, whose options may be meant for another command or mode."""
    return click.get_current_context().get_parameter_source(name) is click.core.ParameterSource.COMMANDLINE


def take(options: dict[str, Any], names: Iterable[str]) -> dict[str, Any]:
    return {name: options.pop(name) for name in names if name in options}


def take_adapters(options: dict[str, Any]) -> dict[str, str]:
    adapters = dict(pairs := options.pop("adapters"))
    if len(adapters) < len(pairs):
        raise click.UsageError("each of --adapters needs a name of its own")
    if adapters and options["adapter"] is not None:
        raise click.UsageError("--adapter and --adapters cannot be given together")
    return adapters


def take_sampling(options: dict[str, Any]) -> dict[str, Any]:
    """The sampling options that flags or `--config` gave."""
    biases = dict(options["logit_bias"])
    if len(biases) < len(options["logit_bias"]):
        raise click.UsageError("--logit-bias names a token more than once")
    options["logit_bias"] = biases or None
    options |= replacing_constraints({name: options[name] for name in CONSTRAINTS if on_command_line(name)})
    return given(take(options, set(SAMPLING_NAMES) - {"adapter"}))  # That flag is `load`'s.
