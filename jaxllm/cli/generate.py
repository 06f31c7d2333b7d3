"""`jaxllm generate`."""

import json
import sys
from typing import Any, BinaryIO

import click

from jaxllm.cli.chatting import Chats, checked_sampling
from jaxllm.cli.options import given, llm_options, on_command_line, sampling_options, take_sampling
from jaxllm.cli.prompt_file import FORMATS, Line, Meaning, errors_by_line, read_prompts
from jaxllm.cli.text import name_of, print_stream, read_text, write
from jaxllm.engine.options import Sampling
from jaxllm.engine.outputs import Completion, for_json
from jaxllm.llm import LLM


@click.command()
@click.argument("prompt", required=False)
@click.option("--input", "file", type=click.File("rb"), help="A prompt on each line, as text or JSON.")
@click.option("--input-format", type=click.Choice(FORMATS), help="Default: by its name and first line.")
@click.option("--chat", is_flag=True, help="A prompt is a user's message, for the chat template.")
@click.option("--system", help="A system message, for each conversation that has none.")
@click.option("--ids", is_flag=True, help="A prompt is token ids, such as '1 5 9'; ids are printed too.")
@click.option("--json", "as_json", is_flag=True, help="Print all of each completion, as a line of JSON.")
@llm_options
@sampling_options
@click.option("--n", "-n", type=int, help="How many completions.")
@click.option("--top-logprobs", type=int, help="How many alternatives --json gives for each token.")
def generate(
    prompt: str | None,
    file: BinaryIO | None,
    input_format: str | None,
    chat: bool,
    system: str | None,
    ids: bool,
    as_json: bool,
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
    if on_command_line("input_format") and file is None:
        raise click.UsageError("--input-format needs --input")
    if options["top_logprobs"] and file is None and not as_json:
        raise click.UsageError("--top-logprobs needs --json")
    flags, meaning = take_sampling(options), Meaning(chat, system, ids)
    checked_sampling(flags, chat or file is not None)  # A file's lines are each checked again.
    if file is None:
        lines = [Line(1, meaning.of(read_text(sys.stdin.buffer) if prompt == "-" else str(prompt)), chat, {})]
    else:
        lines = read_prompts(file, input_format, flags, meaning)
    has_chats = any(line.is_chat for line in lines)
    if on_command_line("system") and not has_chats:
        raise click.UsageError("--system needs --chat, or lines with messages")
    # On a terminal, a bar would run through the results.
    llm = LLM(model, progress=file is None or not sys.stdout.isatty(), **given(options))
    chats = Chats(llm, flags, generation_config and has_chats, allow_special_tokens)
    if file is None:
        _continue_one(llm, chats, lines[0], flags, ids, as_json)
    else:
        _continue_lines(llm, chats, name_of(file), lines, flags, ids, as_json)


def _continue_one(
    llm: LLM, chats: Chats, line: Line, flags: dict[str, Any], ids: bool, as_json: bool
) -> None:
    prompt = chats.encode([line.prompt])[0] if line.is_chat else line.prompt
    sampling = chats.sampling(prompt) if line.is_chat else Sampling(**flags)
    streamed = sampling.n == 1 and not (ids or as_json)
    if streamed:
        completions = [print_stream(llm.stream(prompt, sampling=sampling))]
    else:
        completions = llm.generate([prompt], sampling=sampling)
    for sample, completion in enumerate(completions):
        if as_json:
            _print_json(_all_fields(completion))
        elif ids:
            click.echo(" ".join(map(str, completion.tokens)))
        elif not streamed:
            write(f"--- {sample + 1} ---\n{completion.text}\n")
        if line.is_chat and not as_json:
            chats.say_if_cut(completion)


def _continue_lines(
    llm: LLM, chats: Chats, name: str, lines: list[Line], flags: dict[str, Any], ids: bool, as_json: bool
) -> None:
    conversations = [line for line in lines if line.is_chat]
    with errors_by_line(name, conversations):
        encoded = iter(chats.encode([line.prompt for line in conversations]) if conversations else ())
    prompts = [next(encoded) if line.is_chat else line.prompt for line in lines]
    samplings = [
        chats.sampling(prompt, **line.options) if line.is_chat else Sampling(**flags | line.options)
        for line, prompt in zip(lines, prompts, strict=True)
    ]
    places = [(index, sample) for index, sampling in enumerate(samplings) for sample in range(sampling.n)]
    shown = ["text", *(["tokens"] if ids or llm.tokenizer is None else []), "finish_reason"]

    def print_result(place: int, completion: Completion) -> None:
        index, sample = places[place]
        own_id = {} if lines[index].id is None else {"id": lines[index].id}
        whole = as_json or completion.top_logprobs is not None
        fields = _all_fields(completion) if whole else {field: getattr(completion, field) for field in shown}
        _print_json({"index": index, **own_id, "sample": sample, **fields})

    with errors_by_line(name, lines):
        llm.generate(prompts, sampling=samplings, on_result=print_result)


def _all_fields(completion: Completion) -> dict[str, Any]:
    tops = completion.top_logprobs
    return vars(completion) | {
        "logprobs": list(map(for_json, completion.logprobs)),
        "sampling_logprobs": list(map(for_json, completion.sampling_logprobs)),
        "top_logprobs": tops and [{token: for_json(value) for token, value in top.items()} for top in tops],
    }


def _print_json(fields: dict[str, Any]) -> None:
    write(json.dumps(fields, ensure_ascii=False) + "\n")
