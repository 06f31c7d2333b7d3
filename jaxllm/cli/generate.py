"""`jaxllm generate`."""

import json
import sys
from typing import Any, BinaryIO

import click

from jaxllm.cli.options import given, llm_options, sampling_options, take_sampling
from jaxllm.cli.prompt_file import FORMATS, Line, errors_by_line, interpret, read_prompts
from jaxllm.cli.text import name_of, print_stream, read_text, write
from jaxllm.engine.options import Sampling
from jaxllm.engine.results import Completion, for_json
from jaxllm.llm import LLM
from jaxllm.tokenizer import encode_conversations


@click.command()
@click.argument("prompt", required=False)
@click.option("--input", "file", type=click.File("rb"), help="A prompt on each line, as text or JSON.")
@click.option("--input-format", type=click.Choice(FORMATS), help="Default: by its name and first line.")
@click.option("--chat", is_flag=True, help="A prompt is a user's message, for the chat template.")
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
    ids: bool,
    as_json: bool,
    model: str,
    **options: Any,
) -> None:
    """Continue PROMPT, or each prompt of --input. For either, '-' is standard input."""
    if (prompt is None) == (file is None):
        raise click.UsageError("give either PROMPT or --input FILE")
    if chat and ids:
        raise click.UsageError("--chat and --ids cannot be given together")
    sampling = take_sampling(options)
    if file is not None:
        lines = read_prompts(file, input_format, sampling, chat, ids)
        # On a terminal, a bar would run through the results.
        llm = LLM(model, progress=not sys.stdout.isatty(), **given(options))
        _continue_lines(llm, name_of(file), lines, ids, as_json)
    elif prompt is not None:
        asked = interpret(read_text(sys.stdin.buffer) if prompt == "-" else prompt, chat, ids)
        _continue_one(LLM(model, **given(options)), asked, sampling, chat, ids, as_json)


def _continue_one(llm: LLM, prompt: Any, sampling: Sampling, chat: bool, ids: bool, as_json: bool) -> None:
    if sampling.n == 1 and not (ids or as_json):
        print_stream(llm.stream(prompt, sampling=sampling))
        return
    for sample, completion in enumerate((llm.chat if chat else llm.generate)([prompt], sampling=sampling)):
        if as_json:
            _print_json(_all_fields(completion))
        elif ids:
            click.echo(" ".join(map(str, completion.tokens)))
        else:
            write(f"--- {sample + 1} ---\n{completion.text}\n")


def _continue_lines(llm: LLM, name: str, lines: list[Line], ids: bool, as_json: bool) -> None:
    places = [(index, sample) for index, line in enumerate(lines) for sample in range(line.sampling.n)]
    shown = ["text", *(["tokens"] if ids or llm.tokenizer is None else []), "finish_reason"]

    def print_result(place: int, completion: Completion) -> None:
        index, sample = places[place]
        own_id = {} if lines[index].id is None else {"id": lines[index].id}
        fields = (
            _all_fields(completion) if as_json else {field: getattr(completion, field) for field in shown}
        )
        _print_json({"index": index, **own_id, "sample": sample, **fields})

    chats = [line for line in lines if line.is_chat]
    with errors_by_line(name, chats):
        conversations = [line.prompt for line in chats]
        encoded = iter(encode_conversations(llm.tokenizer, conversations, None, None) if chats else ())
    prompts = [next(encoded) if line.is_chat else line.prompt for line in lines]
    with errors_by_line(name, lines):
        llm.generate(prompts, sampling=[line.sampling for line in lines], on_result=print_result)


def _all_fields(completion: Completion) -> dict[str, Any]:
    tops = completion.top_logprobs
    return vars(completion) | {
        "logprobs": list(map(for_json, completion.logprobs)),
        "sampling_logprobs": list(map(for_json, completion.sampling_logprobs)),
        "top_logprobs": tops and [{token: for_json(value) for token, value in top.items()} for top in tops],
    }


def _print_json(fields: dict[str, Any]) -> None:
    write(json.dumps(fields, ensure_ascii=False) + "\n")
