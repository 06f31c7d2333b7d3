"""Tools, reasoning and constraints through `LLM` and the server. A grammar makes the model say a script."""

import json
import threading
from typing import Literal

import pydantic
import pytest
from commands import checkpoint, results_of, run
from engine import tiny
from replies import CITY, FAMILIES, FIRST, SECOND, TOOLS, ids_of, tokenizer_of
from servers import HELLO, chat, complete, in_a_thread

import jaxllm
from jaxllm.engine.frontend.grammars import Grammars
from jaxllm.engine.frontend.job import Job
from jaxllm.engine.frontend.turns import Turns
from jaxllm.errors import InputError
from jaxllm.server.conversations import Conversation
from jaxllm.tokenizer import load_tokenizer
from jaxllm.tokenizer.replies.tools import Tools
from jaxllm.tokenizer.vocabulary import Vocabulary

pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

SIZES = {"max_len": 384, "cache_tokens": 1024}
UNIT = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
SHORT = [{"type": "function", "function": {"name": "set-unit", "parameters": UNIT}}, TOOLS[1]]
STRICT = [{"type": "function", "function": tool["function"] | {"strict": True}} for tool in SHORT]
RIGHT = [{"name": "set-unit", "arguments": {"unit": unit}} for unit in "CF"] + [SECOND]
UNIQUE = {"type": "object", "properties": {"a": {"type": "array", "uniqueItems": True}}}


class Unit(pydantic.BaseModel):
    unit: Literal["C", "F"]


def script(text):
    tokens = ids_of(tokenizer_of("qwen3"), text)
    return {"grammar": "start: " + " ".join(f"<[{token}]>" for token in tokens)}


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tokenizer_of("qwen3"), **SIZES)


@pytest.fixture(scope="module")
def server(llm):
    with in_a_thread(llm) as running:
        yield running


@pytest.fixture(scope="module")
def client(server):
    with server.client() as opened:
        yield opened


def test_chat_and_stream_read_a_turn(llm):
    reply, seen = FAMILIES["qwen3"].reply, []
    options = {"tools": TOOLS, **script(reply)}
    out, other = llm.chat(HELLO, n=2, on_result=lambda _, each: seen.append(each.tool_calls), **options)
    assert (out.text, out.content, out.reasoning) == (reply, "So <b>.", "Hm, é.")
    assert [call["function"] for call in out.tool_calls] == [FIRST, SECOND]
    assert out.tool_calls in seen and out.tool_calls != other.tool_calls
    pieces = list(llm.stream(HELLO, **options))
    assert pieces[-1].completion.message == out.message
    assert [call for piece in pieces for call in piece.tool_calls] == out.tool_calls
    (after,) = llm.chat([*HELLO, out.message], max_tokens=1)
    assert f"a:Hm, é.So <b>.({CITY})" in llm.tokenizer.decode(after.prompt_tokens)
    (out,) = llm.chat(HELLO, tool_choice="none", **options)
    assert not out.tool_calls and "weather" not in llm.tokenizer.decode(out.prompt_tokens)


@pytest.mark.parametrize(
    "name", ["qwen3", "llama", "mistral-list", "mistral", "gemma4", "gpt-oss", "granite"]
)
def test_a_random_model_makes_the_calls_that_are_required(name):
    llm = tiny.engine(tokenizer=tokenizer_of(name), **SIZES)
    added = llm.tokenizer.get_added_vocab()
    # A random model would think until max_tokens. gpt-oss thinks after "analysis".
    thoughts = [added[each] for each in ("<think>", "[THINK]", "<|channel>") if each in added]
    options = {"tools": SHORT, "seed": 0, "logit_bias": dict.fromkeys(thoughts, -100) | {ord("a"): -50}}
    outs = llm.chat(HELLO, tool_choice="required", n=4, **options)
    assert all(out.tool_calls for out in outs)
    assert all(call["function"] in RIGHT for out in outs for call in out.tool_calls)
    *_, last = llm.stream(HELLO, tool_choice="set-unit", **options)
    assert [call["function"] in RIGHT[:2] for call in last.completion.tool_calls] == [True]
    assert (last.completion.content, last.finish_reason) == ("", "stop")


def accepts(tokenizer, tools, reply, **options):
    sampling = Turns(tokenizer, Vocabulary(tokenizer.backend_tokenizer), tools, {}).constrained(
        jaxllm.Sampling(**options)
    )
    grammars = Grammars(tokenizer.backend_tokenizer, max(len(tokenizer), 256), (tokenizer.eos_token_id,))
    matcher = grammars.constraint(sampling).matcher
    for token in ids_of(tokenizer, reply):
        if not (matcher.compute_bitmask()[token // 8] >> token % 8 & 1 and matcher.consume_token(token)):
            return False
    return matcher.is_accepting()


@pytest.mark.parametrize(
    ("name", "call", "text"),
    [
        ("qwen3", 'So.<tool_call>\n{"name": "set-unit", "arguments": {"unit": "C"}}\n</tool_call>', "a < b"),
        ("llama", '<|python_tag|>{"name": "set-unit", "parameters": {"unit": "C"}}', "a {"),
        ("mistral", 'So.[TOOL_CALLS]set-unit[ARGS]{"unit": "C"}[TOOL_CALLS]now[ARGS]{}', "a [b]"),
        ("gemma4", '<|tool_call>call:set-unit{"unit": "C"}<tool_call|>', "a"),
        ("granite", '<|tool_call|>[{"name": "set-unit", "arguments": {"unit": "C"}}]', "a"),
        (
            "gpt-oss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.set-unit <|constrain|>json<|message|>{"unit": "C"}',
            "<|channel|>final<|message|>a",
        ),
    ],
)
def test_strict_tools_allow_text_or_right_calls(name, call, text):
    tokenizer, tools = tokenizer_of(name), Tools.choose(STRICT)
    assert accepts(tokenizer, tools, call) and accepts(tokenizer, tools, text)
    assert not accepts(tokenizer, tools, call.replace('"C"', '"K"'))
    assert not accepts(tokenizer, tools, call.replace('"C"', '"C", "more": 1'))
    assert not accepts(tokenizer, Tools.choose(STRICT, "required"), text)
    header = text.removesuffix("a") if name == "gpt-oss" else ""
    assert accepts(tokenizer, tools, header + '{"unit": "F"}', json_schema=Unit)
    assert accepts(tokenizer, tools, call.removeprefix("So."), json_schema=Unit)
    assert not accepts(tokenizer, tools, text, json_schema=Unit)


def test_beside_a_schema_only_llamas_tag_starts_a_call():
    llm, answer = tiny.engine(tokenizer=tokenizer_of("llama"), **SIZES), {"name": "now"}
    tag = llm.tokenizer.convert_tokens_to_ids("<|python_tag|>")
    options = {"tools": TOOLS[1:], "json_schema": {"const": answer}, "logit_bias": {tag: -100}}
    for out in (llm.chat(HELLO, **options)[0], list(llm.stream(HELLO, **options))[-1].completion):
        assert (json.loads(out.content), out.tool_calls) == (answer, [])
    with in_a_thread(llm) as server, server.client() as client:
        (choice,) = chat(client, extra_body=options).choices
    assert (json.loads(choice.message.content), choice.finish_reason) == (answer, "stop")
    (out,) = llm.chat(HELLO, **options | {"logit_bias": {tag: 100, ord("}"): 50}})
    assert (out.content, [call["function"] for call in out.tool_calls]) == ("", [SECOND])


@pytest.mark.parametrize(("effort", "written"), [("high", "True"), ("none", "False"), (None, "")])
def test_reasoning_effort_sets_granites_switch(effort, written):
    options = Conversation(reasoning_effort=effort).template_options(tiny.tokenizer())
    render = tiny.tokenizer().apply_chat_template
    assert render(HELLO, chat_template="{{ thinking }}", tokenize=False, **options) == written


def test_the_command_offers_tools_and_sorts_replies(tmp_path):
    tokenizer_of("qwen3").save_pretrained(folder := checkpoint(tmp_path))
    command = ["generate", f"--model={folder}", "--chat", "--max-len=384", "--cache-tokens=1024"]
    line = json.dumps({"prompt": "hi", **script(FAMILIES["qwen3"].reply)})
    (result,) = results_of(run(*command, "--input=-", f"--tools={json.dumps(TOOLS)}", input=line))
    assert (result["content"], result["reasoning"]) == ("So <b>.", "Hm, é.")
    assert [call["function"] for call in result["tool_calls"]] == [FIRST, SECOND]
    command += ["hi", "--json", f"--logit-bias={ids_of(tokenizer_of('qwen3'), '<think>')[0]}=-100"]
    result = json.loads(run(*command, f"--tools={json.dumps(SHORT)}", "--tool-choice=set-unit").stdout)
    assert [call["function"] in RIGHT[:2] for call in result["tool_calls"]] == [True]
    assert "[set-unit][now]" in tokenizer_of("qwen3").decode(result["prompt_tokens"])
    odd = json.dumps([{"function": {"name": "a", "parameters": UNIQUE, "strict": True}}])
    assert "tools cannot be enforced" in run(*command, f"--tools={odd}").stderr


@pytest.mark.hub
def test_granites_own_tokenizer_follows_the_grammar():
    tokenizer = load_tokenizer("ibm-granite/granite-3.1-1b-a400m-instruct")
    assert accepts(tokenizer, Tools.choose(TOOLS, "required"), FAMILIES["granite"].reply)


@pytest.mark.parametrize(
    ("options", "field", "cause"),
    [
        ({"tools": SHORT, "tool_choice": "nov"}, "tool_choice", "did you mean 'now'"),
        ({"tools": SHORT, "tool_choice": 1}, "tool_choice", "must be"),
        ({"tool_choice": "required"}, "tool_choice", "there are no tools"),
        ({"tools": STRICT, "regex": "a"}, "regex", "cannot be given with tools"),
        ({"tools": [{"function": {"name": "a b", "strict": True}}]}, "tools", "need names"),
        (
            {"tools": [{"function": {"name": "a", "parameters": UNIQUE, "strict": True}}]},
            "tools",
            "^tools can",
        ),
    ],
)
def test_what_cannot_be_enforced_is_refused(llm, options, field, cause):
    for call in (llm.chat, llm.stream):
        with pytest.raises(InputError, match=cause) as refusal:
            call(HELLO, **options)
        assert refusal.value.field == field


@pytest.mark.parametrize("streamed", [False, True])
def test_the_openai_client_makes_a_round_trip(llm, client, streamed):
    options = {"tools": TOOLS, "n": 2, "logprobs": True, "extra_body": script(FAMILIES["qwen3"].reply)}
    if streamed:
        with client.chat.completions.stream(model="org/tiny", messages=HELLO, **options) as events:
            deltas = [each.delta for event in events if event.type == "chunk" for each in event.chunk.choices]
            answer = events.get_final_completion()
        assert all(isinstance(delta.content, str) for delta in deltas)
    else:
        answer = chat(client, **options)
    for choice in answer.choices:
        message = choice.message
        assert (choice.finish_reason, message.content) == ("tool_calls", "So <b>.")
        assert message.reasoning_content == "Hm, é."
        functions = [call.function for call in message.tool_calls]
        assert [{"name": f.name, "arguments": json.loads(f.arguments)} for f in functions] == [FIRST, SECOND]
    result = {"role": "tool", "tool_call_id": message.tool_calls[0].id, "content": "Rain</think>"}
    extra = {"return_token_ids": True, **script("<think></think>Wet.")}
    answer = chat(client, [*HELLO, message, result], tools=TOOLS, reasoning_effort="low", extra_body=extra)
    assert (answer.choices[0].message.content, answer.choices[0].finish_reason) == ("Wet.", "stop")
    prompt = f"low[weather][now]u:hello;a:Hm, é.So <b>.({CITY})();t:Rain«</think>»;<|im_start|>assistant\n"
    assert answer.prompt_token_ids == ids_of(llm.tokenizer, prompt)


def test_the_server_enforces_calls_and_formats(llm, client):
    options = {"logit_bias": {llm.tokenizer.convert_tokens_to_ids("<think>"): -100}, "seed": 0}
    named = {"type": "function", "function": {"name": "now"}}
    (choice,) = chat(client, tools=SHORT, tool_choice=named, **options).choices
    assert (choice.message.content, choice.message.tool_calls[0].function.name) == (None, "now")
    choices = chat(client, tools=SHORT, tool_choice="required", parallel_tool_calls=False, n=4, **options)
    assert [len(choice.message.tool_calls) for choice in choices.choices] == [1] * 4
    parsed = client.chat.completions.parse(model="org/tiny", messages=HELLO, response_format=Unit, **options)
    assert isinstance(parsed.choices[0].message.parsed, Unit)
    options["logit_bias"][ord("}")] = 100
    assert chat(client, response_format={"type": "json_object"}, **options).choices[0].message.content == "{}"


@pytest.mark.parametrize(
    ("constraint", "texts"),
    [
        ({"choices": ["yes", "no"]}, ["yes", "no"]),
        ({"regex": "[ab]c"}, ["ac", "bc"]),
        ({"json_schema": {"const": 12}}, ["12"]),
        ({"grammar": 'start: "ok"'}, ["ok"]),
        ({"allowed_token_ids": [97]}, ["aaa"]),
    ],
)
def test_constraints_are_fields_of_a_request(llm, client, constraint, texts):
    bias = {llm.tokenizer.convert_tokens_to_ids("<think>"): -100}
    assert (
        complete(client, "a", max_tokens=3, logit_bias=bias, extra_body=constraint).choices[0].text in texts
    )


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"regex": "("}, "regex", "cannot be enforced"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"schema": UNIQUE}}},
            "response_format",
            "uniq",
        ),
        (
            {"response_format": {"type": "json_object"}, "regex": "a"},
            "regex",
            "together with response_format",
        ),
        ({"tool_choice": "required"}, "tool_choice", "there are no tools"),
        ({"tool_choice": "any"}, "tool_choice", "tool_choice: Input should be 'auto'"),
        ({"reasoning_effort": "some"}, "reasoning_effort", "'low'"),
        ({"messages": [{"role": "tool", "content": "a"}]}, "messages", "needs a tool_call_id"),
        (
            {
                "messages": [
                    {
                        "role": "assistant",
                        "tool_calls": [{"id": "a", "function": SECOND | {"arguments": "["}}],
                    }
                ]
            },
            "messages",
            "not a JSON object",
        ),
    ],
)
def test_a_bad_request_names_its_field(server, fields, param, cause):
    status, text = server.ask("/v1/chat/completions", {"messages": HELLO, "stream": True, **fields})
    error = json.loads(text)["error"]
    assert (status, error["param"]) == (400, param) and cause in error["message"]


def test_tools_are_refused_where_no_call_could_be_read():
    llm = tiny.engine(tokenizer=tiny.tokenizer())
    with pytest.raises(InputError, match="not known how this model writes calls"):
        llm.chat(HELLO, tools=SHORT, tool_choice="required")
    with in_a_thread(llm) as server:
        assert "no known format" in server.refusal(
            "/v1/chat/completions", {"messages": HELLO, "tools": SHORT}
        )


def test_a_slow_grammar_stalls_nobody_and_is_dropped_with_its_client(llm, server, client, monkeypatch):
    began, go_on, closed = (threading.Event() for _ in range(3))
    constraint, close = Grammars.constraint, Job.close

    def slowly(*arguments):
        began.set()
        assert go_on.wait(60)
        return constraint(*arguments)

    monkeypatch.setattr(Grammars, "constraint", slowly)
    monkeypatch.setattr(Job, "close", lambda job: (close(job), closed.set()))
    connection = server.send("/v1/completions", {"prompt": "a", "regex": "a{300}", "max_tokens": 300})
    assert began.wait(60)
    assert complete(client, "a", max_tokens=1).usage.completion_tokens == 1
    assert server.metrics()["request_memory_bytes"] > 2**18
    connection.close()
    server.wait_for(queued=0)
    go_on.set()
    assert closed.wait(60)
    server.wait_until_idle()


def test_tokenize_detokenize_and_the_prompts_ids(server, client):
    def ask(path, **body):
        return json.loads(server.ask(path, body)[1])

    ids = [tiny.BOS, *"é!".encode()]
    assert ask("/tokenize", prompt="é!") == {"count": 4, "max_model_len": SIZES["max_len"], "tokens": ids}
    assert ask("/tokenize", prompt="é!", add_special_tokens=False)["tokens"] == ids[1:]
    assert ask("/detokenize", tokens=ids) == {"prompt": "<s>é!"}
    extra = {"max_tokens": 2, "extra_body": {"return_token_ids": True}}
    first, *_ = chat(client, tools=TOOLS, stream=True, **extra)
    assert first.prompt_token_ids == ask("/tokenize", messages=HELLO, tools=TOOLS)["tokens"]
    choices = complete(client, ["é!", "a"], n=2, **extra).choices
    assert [choice.prompt_token_ids for choice in choices] == [ids, ids, [tiny.BOS, 97], [tiny.BOS, 97]]
    assert server.refusal("/tokenize", {}) == "400 give either prompt or messages"
    assert "has the token id -1" in server.refusal("/detokenize", {"tokens": [-1]})
    assert server.refusal("/detokenize", {"tokens": [], "model": "other"}).startswith("404")
