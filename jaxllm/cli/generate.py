"""`jaxllm generate`."""

import contextlib
import functools
import sys
from pathlib import Path
from typing import Any, BinaryIO

import click

from jaxllm.checkpoint.fingerprint import adapter_fingerprint, fingerprints
from jaxllm.checkpoint.replacing import reading
from jaxllm.cli.batch import all_fields, run_lines
from jaxllm.cli.chatting import Chats, checked_sampling
from jaxllm.cli.constraints import parse_tools
from jaxllm.cli.job_record import JobRecord
from jaxllm.cli.options import (
    adapters_option,
    constraint_options,
    given,
    llm_options,
    on_command_line,
    sampling_options,
    take_adapters,
    take_sampling,
)
from jaxllm.cli.prompt_file import FORMATS, Keep, Line, Meaning, check_adapters, read_prompts, with_seeds
from jaxllm.cli.result_file import ResultFile, open_results
from jaxllm.cli.text import name_of, print_json, print_stream, read_text, write
from jaxllm.engine.options import Sampling
from jaxllm.hub.download import locate
from jaxllm.llm import LLM
from jaxllm.tokenizer.replies.tools import Tools

# The engine's other options change only the speed, so a job that ran out of memory can go on with others.
_CHANGE_RESULTS = ("quantize", "group_size", "kv_dtype", "max_len")


@click.command()
@click.argument("prompt", required=False)
@click.option("--input", "file", type=click.File("rb"), help="A prompt on each line, as text or JSON.")
@click.option("--input-format", type=click.Choice(FORMATS), help="Default: by its name and first line.")
@click.option(
    "--output",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="For the results of --input. The same command carries on where it was interrupted.",
)
@click.option("--keep", multiple=True, metavar="KEY", help="Copy it into a line's results; may be repeated.")
@click.option("--keep-all", is_flag=True, help="Copy every key that is not the prompt or an option.")
@click.option("--chat", is_flag=True, help="A prompt is a user's message, for the chat template.")
@click.option("--system", help="A system message, for each conversation that has none.")
@click.option("--ids", is_flag=True, help="A prompt is token ids, such as '1 5 9'; ids are printed too.")
@click.option("--json", "as_json", is_flag=True, help="Print all of each completion, as a line of JSON.")
@click.option("--tools", type=parse_tools, metavar="JSON|@FILE", help="A list of tools, for every chat.")
@click.option("--tool-choice", help="auto, none, required or a tool's name. Default: auto.")
@llm_options
@adapters_option
@sampling_options
@constraint_options
@click.option("--n", "-n", type=int, help="How many completions.")
@click.option("--top-logprobs", type=int, help="How many alternatives --json gives for each token.")
def generate(
    prompt: str | None,
    file: BinaryIO | None,
    input_format: str | None,
    output: Path | None,
    keep: tuple[str, ...],
    keep_all: bool,
    chat: bool,
    system: str | None,
    ids: bool,
    as_json: bool,
    tools: list[Any] | None,
    tool_choice: str | None,
    model: str,
    generation_config: bool,
    allow_special_tokens: bool,
    **options: Any,
) -> None:
    """Continue PROMPT, or each prompt of --input. For either, '-' is standard input."""
    if (prompt is None) == (file is None):
        raise click.UsageError("give either PROMPT or --input FILE")
    if chat and ids:
        raise click.UsageError("--chat and --ids cannot be given together")
    for name in ("input_format", "output", "keep", "keep_all", "adapters"):
        if on_command_line(name) and file is None:
            raise click.UsageError(f"--{name.replace('_', '-')} needs --input")
    if options["top_logprobs"] and file is None and not as_json:
        raise click.UsageError("--top-logprobs needs --json")
    if tools is not None and file is None and not as_json:
        raise click.UsageError("--tools needs --json")
    if on_command_line("tool_choice") and not tools:
        raise click.UsageError("--tool-choice needs --tools")
    adapters, chosen = take_adapters(options), Tools.choose(tools, tool_choice or "auto")
    flags, meaning = take_sampling(options), Meaning(chat, system, ids)
    checked_sampling(flags, chat or file is not None)  # A file's lines are each checked again.
    if file is None:
        text = read_text(sys.stdin.buffer) if prompt == "-" else str(prompt)
        lines = [Line(1, 0, meaning.of(text), chat, {})]
    else:
        lines = read_prompts(file, input_format, flags, meaning, Keep(keep, keep_all))
        check_adapters(name_of(file), lines, adapters)
        options["adapters"] = adapters
    has_chats = any(line.is_chat for line in lines)
    for name in ("system", "tools"):
        if on_command_line(name) and not has_chats:
            raise click.UsageError(f"--{name} needs --chat, or lines with messages")
    with contextlib.ExitStack() as stack:
        results = None
        if file and output:
            switches = {"chat": chat, "ids": ids, "json": as_json, "keep": sorted(keep), "keep_all": keep_all}
            switches |= {"no_generation_config": not generation_config}
            switches |= {"allow_special_tokens": allow_special_tokens}
            settings = flags | {name: value for name, value in switches.items() if value}
            settings |= given({"system": system, **{name: options[name] for name in _CHANGE_RESULTS}})
            settings |= given({"tools": tools, "tool_choice": tool_choice})
            results = stack.enter_context(open_results(output, JobRecord.of(settings, lines)))
            llm = _load_for(results, model, given(options))
        else:  # On a terminal, a bar would run through the results.
            llm = LLM(model, progress=file is None or not sys.stdout.isatty(), **given(options))
        chats = Chats(llm, flags, generation_config and has_chats, allow_special_tokens, chosen)
        if file is None:
            _continue_one(llm, chats, lines[0], flags, ids, as_json)
            return
        run = functools.partial(run_lines, llm, chats, name_of(file), flags=flags, ids=ids, as_json=as_json)
        if results is None:
            run(with_seeds(lines, flags["seed"]) if "seed" in flags else lines, emit=print_json)
            return
        if results.done:
            total = sum(len(line.places(flags)) for line in lines)
            click.echo(f"{output} has {len(results.done):,} of {total:,} results already.", err=True)
        run(with_seeds(lines, results.job.seed), emit=results.append, done=results.done)


def _load_for(results: ResultFile, model: str, options: dict[str, Any]) -> LLM:
    # Or a trainer's `save` could replace a folder between its loading and its fingerprint.
    with contextlib.ExitStack() as stack:
        for source in (model, options.get("adapter"), *options["adapters"].values()):
            stack.enter_context(reading(source))
        llm = LLM(model, **options)
        tokenizer = locate(options["tokenizer"]) if "tokenizer" in options else None
        checkpoint = fingerprints(llm.model.config.origin, tokenizer)
        for name, source in options["adapters"].items():
            checkpoint[f"adapter named {name!r}"] = adapter_fingerprint(locate(source))
    results.begin(checkpoint | {"--dtype": str(llm.model.dtype)})  # Its default depends on the chip.
    return llm


def _continue_one(
    llm: LLM, chats: Chats, line: Line, flags: dict[str, Any], ids: bool, as_json: bool
) -> None:
    prompt = chats.encode([line.prompt])[0] if line.is_chat else line.prompt
    sampling = chats.sampling(prompt) if line.is_chat else Sampling(**flags)
    streamed = sampling.n == 1 and not (ids or as_json)
    with chats.refusals_named():
        if streamed:
            completions = [print_stream(llm.stream(prompt, sampling=sampling))]
        else:
            completions = llm.generate([prompt], sampling=sampling)
    for sample, completion in enumerate(completions):
        if as_json:
            print_json(all_fields(chats.read(completion, sample) if line.is_chat else completion))
        elif ids:
            click.echo(" ".join(map(str, completion.tokens)))
        elif not streamed:
            write(f"--- {sample + 1} ---\n{completion.text}\n")
        if line.is_chat and not as_json:
            chats.say_if_cut(completion)
