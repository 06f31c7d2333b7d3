"""Running the lines of `jaxllm generate --input`, and a completion as JSON."""

from collections.abc import Callable, Collection, Sequence
from typing import Any

from jaxllm.cli.chatting import Chats
from jaxllm.cli.prompt_file import Line, errors_by_line
from jaxllm.engine.options import Sampling
from jaxllm.engine.outputs import Completion, for_json
from jaxllm.llm import LLM


def run_lines(
    llm: LLM,
    chats: Chats,
    name: str,
    lines: Sequence[Line],
    flags: dict[str, Any],
    *,
    ids: bool,
    as_json: bool,
    emit: Callable[[dict[str, Any]], None],
    done: Collection[tuple[int, int]] = (),
) -> None:
    """Emits each result as it finishes, but for the samples, by index and number, that are `done`."""
    # A line that lacks some of its samples runs whole, since a sample's seed follows from its number.
    lines = [line for line in lines if any(place not in done for place in line.places(flags))]
    if not lines:
        return
    conversations = [line for line in lines if line.is_chat]
    with errors_by_line(name, conversations):
        encoded = iter(chats.encode([line.prompt for line in conversations]) if conversations else ())
    prompts = [next(encoded) if line.is_chat else line.prompt for line in lines]
    samplings = [
        chats.sampling(prompt, **line.options) if line.is_chat else Sampling(**flags | line.options)
        for line, prompt in zip(lines, prompts, strict=True)
    ]
    places = [(line, sample) for line in lines for _, sample in line.places(flags)]
    shown = ["text", *(["tokens"] if ids or llm.tokenizer is None else []), "finish_reason"]

    def on_result(place: int, completion: Completion) -> None:
        line, sample = places[place]
        if (line.index, sample) in done:
            return
        if line.is_chat:
            completion = chats.read(completion, sample, **line.options)
        own_id = {} if line.id is None else {"id": line.id}
        columns = {} if line.columns is None else {"columns": line.columns}
        whole = as_json or completion.top_logprobs is not None or completion.routes is not None
        names = [*shown, *_sorted_fields(completion)]
        fields = all_fields(completion) if whole else {field: getattr(completion, field) for field in names}
        emit({"index": line.index, **own_id, "sample": sample, **fields, **columns})

    with errors_by_line(name, lines), chats.refusals_named():
        llm.generate(prompts, sampling=samplings, on_result=on_result)


def _sorted_fields(completion: Completion) -> dict[str, Any]:
    names = ("content", "reasoning", "tool_calls") if completion.said else ()
    return {name: getattr(completion, name) for name in names}


def all_fields(completion: Completion) -> dict[str, Any]:
    tops = completion.top_logprobs
    routes = {} if completion.routes is None else {"routes": completion.routes.tolist()}
    apart = "said", "routes", "versions"  # The command never updates its weights.
    return {name: value for name, value in vars(completion).items() if name not in apart} | {
        **routes,
        **_sorted_fields(completion),
        "logprobs": list(map(for_json, completion.logprobs)),
        "sampling_logprobs": list(map(for_json, completion.sampling_logprobs)),
        "top_logprobs": tops and [{token: for_json(value) for token, value in top.items()} for top in tops],
    }
