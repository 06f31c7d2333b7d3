"""The official client against a real `jaxllm serve`, and what needs a look inside against one in a thread."""

import asyncio
import collections
import contextlib
import functools
import json
import math
import os
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import jax
import numpy as np
import openai
import pytest
import uvicorn
from click.testing import CliRunner
from engine import tiny
from scipy import special
from servers import HELLO, Server, chat, complete, in_a_thread
from tokenizers import Tokenizer, decoders, models

from jaxllm.cli import main
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.outputs import Piece
from jaxllm.server.bodies import ChatBody, CompletionBody
from jaxllm.server.options import ServerOptions
from jaxllm.server.replies import ChatReply, CompletionReply
from jaxllm.server.running import _Server, listen
from jaxllm.server.token_strings import TokenStrings
from jaxllm.tokenizer.vocabulary import Vocabulary

# The client marks the completions endpoint so.
pytestmark = pytest.mark.filterwarnings("ignore:deprecated:DeprecationWarning")

KEY, BODY_LIMIT = "a-key", 50_000
ENDLESS = {"max_tokens": 120, "extra_body": {"ignore_eos": True}}


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tiny.tokenizer())


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    tiny.tokenizer().save_pretrained(folder / "tokenizer")
    command = [sys.executable, "-m", "jaxllm", "serve", f"--model={tiny.CHECKPOINT}", *tiny.FLAGS]
    command += ["--port=0", "--served-model-name=org/tiny", f"--max-body-bytes={BODY_LIMIT}"]
    with (log := folder / "log").open("w") as file:
        process = subprocess.Popen(
            [*command, f"--tokenizer={folder / 'tokenizer'}"],
            env={**os.environ, "JAXLLM_API_KEY": KEY, "XDG_CACHE_HOME": str(folder)},
            cwd=Path(__file__).parents[1],
            stderr=file,
        )
    try:
        while not (match := re.search(r"at http://127\.0\.0\.1:(\d+)/v1", log.read_text())):
            assert process.poll() is None, log.read_text()
            time.sleep(0.1)
        yield Server(int(match[1]), KEY)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 0 and "Traceback" not in log.read_text(), log.read_text()
    finally:
        process.kill()


@pytest.fixture(scope="module")
def client(server):
    with server.client() as client:
        yield client


def test_models_and_health(server, client):
    (card,) = client.models.list()
    assert (card.id, card.max_model_len) == ("org/tiny", 128) and client.models.retrieve(card.id) == card
    with pytest.raises(openai.NotFoundError, match="this server has 'org/tiny'"):
        client.completions.create(model="gpt", prompt="hi")
    assert Server(server.port).ask("/health")[0] == 200
    assert server.refusal("/v1/images", {}).startswith("404")
    assert server.refusal("/v1/completions").startswith("405")


@pytest.mark.parametrize("prompt", ["one", ["one", "and two"], [5, 6], [[5, 6], [7]]], ids=str)
def test_completions_are_those_of_generate(client, llm, prompt):
    prompts = [prompt] if prompt in ("one", [5, 6]) else prompt
    options, extra = {"n": 2, "seed": 7, "top_p": 0.9, "stop": "q"}, {"top_k": 50, "repetition_penalty": 1.2}
    expected = llm.generate(prompts, max_tokens=16, **options, **extra)
    response = complete(client, prompt, **options, extra_body={**extra, "return_token_ids": True})
    assert [(each.index, each.text, each.token_ids, each.finish_reason) for each in response.choices] == [
        (index, each.text, each.tokens, each.finish_reason) for index, each in enumerate(expected)
    ]
    assert response.usage.prompt_tokens == sum(len(each.prompt_tokens) for each in expected[::2])
    assert response.usage.completion_tokens == sum(len(each.tokens) for each in expected)

    usage = {"include_usage": True}
    *chunks, last = complete(client, prompt, **options, extra_body=extra, stream=True, stream_options=usage)
    assert (last.choices, last.usage) == ([], response.usage)
    for whole in response.choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert "".join(each.text for each in own) == whole.text
        assert [each.finish_reason for each in own] == [None] * (len(own) - 1) + [whole.finish_reason]


def test_chat_with_logprobs_whole_and_streamed(client, llm):
    options = {"n": 2, "seed": 1, "top_logprobs": 3}
    messages = [{"role": "system", "content": "be\nbrief"}, *HELLO]
    expected = llm.chat(messages, max_tokens=9, chat_template_kwargs={"prefix": "!"}, **options)
    parts = [{"type": "text", "text": text} for text in ("be", "brief")]
    options |= {
        "model": "org/tiny",
        "messages": [{"role": "developer", "content": parts}, *HELLO],
        "max_completion_tokens": 9,
        "logprobs": True,
        "extra_body": {"chat_template_kwargs": {"prefix": "!"}},
    }
    with client.chat.completions.stream(**options) as stream:
        streamed = stream.until_done().current_completion_snapshot
    for response in (client.chat.completions.create(**options), streamed):
        for choice, completion in zip(response.choices, expected, strict=True):
            assert (choice.message.role, choice.message.content) == ("assistant", completion.text)
            content = choice.logprobs.content
            assert [each.bytes for each in content] == [[token] for token in completion.tokens]
            np.testing.assert_allclose([each.logprob for each in content], completion.logprobs, atol=1e-4)
            np.testing.assert_allclose(
                [[other.logprob for other in each.top_logprobs] for each in content],
                [list(top.values()) for top in completion.top_logprobs],
                atol=1e-4,
            )


def test_chat_runs_to_max_len_by_default_and_reuses_its_prefix(client):
    messages = [{"role": "user", "content": "x" * 100}]
    first, second = (chat(client, messages, extra_body={"ignore_eos": True}).usage for _ in range(2))
    assert (first.total_tokens, second.prompt_tokens_details.cached_tokens) == (128, 96)


def test_logprobs_name_parts_of_characters_and_their_offsets(client):
    options = tiny.spelling(list("aé!".encode()))
    options["extra_body"] = {"repetition_penalty": options.pop("repetition_penalty")}
    (choice,) = complete(client, "x", logprobs=2, **options).choices
    assert (choice.text, choice.logprobs.tokens) == ("aé!", ["a", r"\xc3", r"\xa9", "!"])
    assert choice.logprobs.text_offset == [0, 1, 2, 2]
    for token, logprob, top in zip(
        *map(vars(choice.logprobs).get, ["tokens", "token_logprobs", "top_logprobs"]), strict=True
    ):
        assert top[token] == logprob and len(top) in (2, 3)


def test_echo_scores_the_prompt(client, llm):
    prompts = ["some text", "more"]
    scored = complete(client, prompts, echo=True, logprobs=0, max_tokens=0).choices
    continued = complete(client, prompts, echo=True, logprobs=0, max_tokens=2, temperature=0).choices
    rests = llm.generate(prompts, max_tokens=2, temperature=0)
    for prompt, scores, rest, alone, both in zip(
        prompts, llm.score(prompts), rests, scored, continued, strict=True
    ):
        assert (alone.text, both.text, alone.logprobs.token_logprobs[0]) == (prompt, prompt + rest.text, None)
        np.testing.assert_allclose(alone.logprobs.token_logprobs[1:], scores, atol=1e-4)
        np.testing.assert_allclose(both.logprobs.token_logprobs[1:], [*scores, *rest.logprobs], atol=1e-4)
    chunks = complete(client, list(b"hi"), echo=True, stream=True, max_tokens=2, logit_bias={65: 100})
    assert "".join(chunk.choices[0].text for chunk in chunks) == "hiAA"


def test_echo_gives_the_likeliest_tokens_that_evaluation_clients_read(client, llm):
    (greedy,) = llm.generate(tiny.prompts(30), temperature=0, max_tokens=8, ignore_eos=True)
    prompt = greedy.prompt_tokens + greedy.tokens
    expected, spelling = (
        special.log_softmax(tiny.logits(prompt), -1),
        TokenStrings(Vocabulary(tiny.tokenizer().backend_tokenizer)),
    )
    options = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0}
    logprobs = complete(client, [prompt], **options).choices[0].logprobs
    first, *tops = logprobs.top_logprobs
    assert first is None
    assert [max(top, key=top.get) for top in tops] == list(map(spelling.text, expected.argmax(-1).tolist()))
    np.testing.assert_allclose([max(top.values()) for top in tops], expected.max(-1), atol=1e-4)
    is_best = [own == max(top.values()) for own, top in zip(logprobs.token_logprobs[1:], tops, strict=True)]
    assert is_best[:-1] == (expected.argmax(-1)[:-1] == prompt[1:]).tolist() and all(is_best[-9:])


def test_echo_gives_as_many_alternatives_as_were_asked_for(client):
    (prompt,), spelling = tiny.prompts(40), TokenStrings(Vocabulary(tiny.tokenizer().backend_tokenizer))
    expected = special.log_softmax(tiny.logits(prompt), -1)[:-1]
    _, *tops = (
        complete(client, [prompt], echo=True, logprobs=5, max_tokens=0).choices[0].logprobs.top_logprobs
    )
    for top, row, token in zip(tops, expected, prompt[1:], strict=True):
        tokens = sorted({token, *np.argsort(-row)[:5].tolist()}, key=row.__getitem__)
        assert top == pytest.approx({spelling.text(each): row[each] for each in tokens}, abs=1e-4)


def test_64_streams_beside_bad_requests_and_clients_that_hang_up(server, llm):
    prompts = tiny.prompts(*range(1, 65))
    expected = llm.generate(prompts, max_tokens=12, temperature=0)

    async def read(client, prompt):
        chunks = await complete(client, prompt, max_tokens=12, temperature=0, stream=True)
        return "".join([chunk.choices[0].text async for chunk in chunks])

    async def hang_up(client):
        async with await complete(client, "bye", n=3, stream=True, **ENDLESS) as chunks:
            await anext(chunks)

    async def ask_for_the_impossible(client):
        with pytest.raises(openai.BadRequestError, match="no token to draw"):
            bans = {"stop_token_ids": list(range(tiny.TOKENIZER_IDS)), "min_tokens": 1}
            await complete(client, "x", stream=True, extra_body=bans)

    async def everyone():
        async with server.client(openai.AsyncOpenAI) as client:
            others = [each(client) for each in (hang_up, ask_for_the_impossible) * 4]
            readers = [read(client, prompt) for prompt in prompts]
            return await asyncio.gather(*readers[:32], *others, *readers[32:])

    texts = [text for text in asyncio.run(everyone()) if text is not None]
    assert texts == [completion.text for completion in expected]
    metrics = server.wait_until_idle()
    assert metrics["requests_total200"] >= 64 and metrics["first_token_seconds_count"] >= 64


@pytest.mark.parametrize(
    "fields, cause",
    [
        ({"temprature": 1}, "did you mean 'temperature'"),
        ({"suffix": "end"}, "'suffix' is not implemented"),
        ({"stream_options": {"include_all": True}}, "'include_all' is not supported"),
        ({"prompt": None}, "prompt: Field required"),
        ({"prompt": []}, "prompt 0 is empty"),
        ({"prompt": [[5], [6, "a"]]}, "prompt.1.1: Input should be a valid integer"),
        ({"prompt": [5, 10**30]}, "prompt 0"),
        ({"prompt": ["fine", "x" * 200], "stream": True}, "prompt 1 has 201 tokens"),
        ({"prompt": "x" * 200, "echo": True, "stream": True}, "prompt 0 has 201 tokens"),
        ({"prompt": [[5]] * 17, "n": 128}, "the queue holds 2,048"),
        ({"n": 2, "best_of": 3}, "only where it equals n"),
        ({"n": 129}, "n: Input should be less"),
        ({"max_tokens": 0}, "max_tokens must be"),
        ({"max_tokens": 10**400}, "max_tokens must be"),
        ({"temperature": "1"}, "temperature: Input should be"),
        ({"top_p": math.nan}, "top_p must be"),
        ({"logit_bias": {"the": 1}}, "logit_bias"),
        ({"logit_bias": dict.fromkeys(range(1025), 1)}, "at most 1,024"),
        ({"echo": True, "logprobs": 21}, "logprobs: Input should be less than or equal to 20"),
        ({"prompt": ["x" * 100] * 5, "echo": True, "n": 128}, "with echo, n times the size"),
        ({"messages": []}, "messages: List should have"),
        ({"messages": [{"role": "user"}]}, "message 0 of conversation 0 has no content"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {}}]}]}, "image_url"),
        ({"messages": HELLO, "tools": [{"type": "function"}]}, "tools.0.function: Field required"),
        ({"messages": HELLO, "response_format": {"type": "json_schema"}}, "has a json_schema if"),
        ({"messages": HELLO, "top_logprobs": 2}, "needs logprobs"),
        ({"messages": HELLO, "max_tokens": 2, "max_completion_tokens": 3}, "give one"),
        ({"messages": HELLO, "chat_template_kwargs": {"chat_template": "mine"}}, "not 'chat_template'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_told_the_cause(server, fields, cause):
    path, body = ("chat/", fields) if "messages" in fields else ("", {"prompt": "hi", **fields})
    refusal = server.refusal(f"/v1/{path}completions", body)
    assert refusal.startswith("400") and cause in refusal


@pytest.mark.parametrize(
    "body", [b"", b"[]", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"[" * 9999], ids=len
)
def test_a_body_that_is_no_json_object(server, body):
    assert server.refusal("/v1/completions", body).startswith("400 the body")


def test_nulls_and_values_without_effect_are_taken(client):
    first = chat(client, max_tokens=3, seed=0).choices[0].message
    idle = {"tools": [], "tool_choice": "none", "response_format": {"type": "text"}, "user": "me", "stop": ""}
    nulls = dict.fromkeys(["temperature", "n", "audio", "stream_options"])
    assert chat(client, max_tokens=3, seed=0, **idle, **nulls).choices[0].message == first
    assert chat(client, [*HELLO, first.model_dump(), *HELLO], max_tokens=1).usage.completion_tokens == 1


def test_fields_for_a_providers_records_and_best_of_n_are_taken(client):
    extra = {"metadata": {"run": "7"}, "prompt_cache_retention": "24h", "best_of": 2}
    for ask in (chat, functools.partial(complete, prompt="hi")):
        plain, with_extra = (ask(client, n=2, max_tokens=3, seed=0, extra_body=each) for each in ({}, extra))
        assert plain.choices == with_extra.choices


def test_continuous_usage_counts_each_choice_so_far(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    extra = {"return_token_ids": True, "ignore_eos": True}
    *chunks, last = complete(
        client, [[5], [6, 7, 8]], n=2, max_tokens=5, stream=True, stream_options=options, extra_body=extra
    )
    drawn = collections.Counter()
    for chunk in chunks:
        (choice,), usage = chunk.choices, chunk.usage
        drawn[choice.index] += len(choice.token_ids)
        assert (usage.prompt_tokens, usage.completion_tokens) == (
            [1, 1, 3, 3][choice.index],
            drawn[choice.index],
        )
    assert (last.usage.prompt_tokens, last.usage.completion_tokens, drawn.total()) == (4, 20, 20)
    chunks = chat(client, max_tokens=3, stream=True, stream_options=options, extra_body=extra)
    counts = [chunk.usage.completion_tokens for chunk in chunks]
    assert counts == sorted(counts) and (counts[0], counts[-2]) == (0, 3)


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["fine", "x" * 200]},
        {"prompt": "x" * 200, "echo": True, "max_tokens": 0},
        {"messages": [{"role": "user", "content": "x" * 200}], "stream": True},
        {"messages": HELLO * 200},
    ],
    ids=["prompt", "echo", "chat", "many messages"],
)
def test_an_overlong_prompt_has_openais_code(server, fields):
    status, text = server.ask(f"/v1/{'chat/' * ('messages' in fields)}completions", fields)
    error = json.loads(text)["error"]
    assert (status, error["code"], error["param"]) == (400, "context_length_exceeded", next(iter(fields)))


def test_the_size_of_a_body_is_limited_however_it_is_sent(server):
    body = json.dumps({"prompt": "hi", "max_tokens": 1}).encode().ljust(BODY_LIMIT)
    for encode in (bytes, lambda whole: iter([whole[:30_000], whole[30_000:]])):
        assert server.ask("/v1/completions", encode(body))[0] == 200
        assert server.refusal("/v1/completions", encode(body + b" ")).startswith("413")


def test_the_key_guards_all_but_health(server):
    for key in (None, "a-ke", "a-keyé"):
        for path, body in [("/v1/models", None), ("/metrics", None), ("/v1/completions", {"prompt": "hi"})]:
            assert Server(server.port, key).refusal(path, body).startswith("401")
    assert server.ask("/v1/models", origin="https://example.com", host="example.com")[0] == 200


def test_with_no_key_web_pages_are_refused_and_with_no_tokenizer_ids_are_given():
    llm, body = tiny.engine(), {"prompt": [5], "max_tokens": 3, "temperature": 0}
    with in_a_thread(llm) as server:
        for headers in [{"origin": "https://example.com"}, {"origin": "null"}, {"host": "127.0.0.1.example"}]:
            assert server.refusal("/v1/completions", body, **headers).startswith("403")
        for host in ("localhost:80", "[::1]:80", "127.0.0.1"):
            (choice,) = json.loads(server.ask("/v1/completions", body, host=host)[1])["choices"]
            assert choice["token_ids"] == llm.generate([[5]], max_tokens=3, temperature=0)[0].tokens
        assert "chat template" in server.refusal("/v1/chat/completions", {"messages": HELLO})


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_hanging_up_cancels(llm, monkeypatch, stream):
    steps, step = threading.Semaphore(3), llm.step
    monkeypatch.setattr(llm, "step", lambda: steps.acquire(timeout=60) and step())
    body = {"prompt": "hi", "n": 2, "max_tokens": 100, "ignore_eos": True, "stream": stream}
    generated = llm.stats.tokens_generated + 4  # The third step is launched and not read.
    with in_a_thread(llm, max_queue=3) as server:
        connection = server.send("/v1/completions", body)
        assert server.wait_for(tokens_generated_total=generated)["pages_in_use"] > 0
        assert server.refusal("/v1/completions", body).startswith("429")
        connection.close()
        server.wait_for(requests_total499=1, queued=0)
        steps.release(1000)
        assert server.wait_until_idle()["tokens_generated_total"] == generated


def test_a_failed_step_ends_a_stream_with_an_error_and_the_server_goes_on(llm, monkeypatch):
    launch, client_has_read, launched = Runner.launch, threading.Event(), []

    def fail_once(runner, step):
        launched.append(step)
        if len(launched) == 4:
            client_has_read.wait(60)
            raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory")
        return launch(runner, step)

    monkeypatch.setattr(Runner, "launch", fail_once)
    with in_a_thread(llm) as server, server.client() as client:
        chunks = complete(client, "hi", stream=True, **ENDLESS)
        client_has_read.set()
        with pytest.raises(openai.APIError, match="lower cache_tokens"):
            list(chunks)
        assert complete(client, "hi", **ENDLESS).usage.completion_tokens == 120
        server.wait_until_idle()


def test_requests_that_outlast_a_shutdown_are_told(llm, monkeypatch):
    steps, step = threading.Semaphore(3), llm.step
    monkeypatch.setattr(llm, "step", lambda: not steps.acquire(timeout=0.01) or step())
    body = {"prompt": "hi", "max_tokens": 100, "ignore_eos": True}
    with in_a_thread(llm) as server:
        streamed = server.send("/v1/completions", {**body, "stream": True}).getresponse()
        whole = server.send("/v1/completions", body)
        server.wait_for(queued=2)
    with streamed, contextlib.closing(whole):
        assert whole.getresponse().status == 503 and b"the server was stopped" in streamed.read()


def test_a_second_ctrl_c_ends_the_process(monkeypatch):
    running, handlers = _Server(uvicorn.Config(None, log_config=None)), {}
    monkeypatch.setattr(signal, "signal", handlers.__setitem__)
    running.handle_exit(signal.SIGINT, None)
    assert running.should_exit and handlers == {signal.SIGINT: signal.SIG_DFL}


def test_a_logprob_of_minus_infinity_stays_json():
    piece = Piece("A", [65], [-math.inf], [{66: -math.inf}], 0, None)
    for kind, body in [
        (CompletionReply, CompletionBody(prompt="hi", logprobs=1)),
        (ChatReply, ChatBody(messages=HELLO, logprobs=True)),
    ]:
        reply = kind(body, "tiny", TokenStrings(None), [[5]])
        assert (
            json.dumps(reply.chunks([reply.part(piece)]), allow_nan=False, default=list).count("-9999") >= 2
        )


def test_sentencepiece_tokens_keep_their_space_and_their_bytes():

    backend = Tokenizer(models.BPE({"a": 0, "▁the": 1, "<0xE2>": 2, "é": 3}, [], byte_fallback=True))
    steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1)
    backend.decoder = decoders.Sequence(list(steps))
    spelling = TokenStrings(Vocabulary(backend))
    assert [spelling.bytes(token) for token in (1, 2, 3)] == [b" the", b"\xe2", "é".encode()]


def test_the_command_refuses_before_it_loads_a_model(monkeypatch):
    def error(*arguments):
        return CliRunner().invoke(main, ["serve", "--model=./absent", *arguments]).stderr

    monkeypatch.setattr(main, "callback", None)
    with listen(ServerOptions(served_model_name="other", port=0)) as taken:
        assert "cannot listen on port" in error(f"--port={taken.getsockname()[1]}")
    assert "API key must be" in error("--api-key=", "--port=0")
    monkeypatch.setenv("JAXLLM_API_KEY", "")
    assert "JAXLLM_API_KEY is empty" in error("--port=0")
    assert "no folder" in error("--port=0", "--api-key=a-key")
    monkeypatch.delattr("jaxllm.server.running")
    monkeypatch.delitem(sys.modules, "jaxllm.server.running")
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn, which is missing; install jaxllm with its `serve` extra" in error("--port=0")


@pytest.mark.parametrize("flags", [[], ["--warmup"]], ids=str)
def test_on_cpu_everything_is_compiled_first_only_if_asked(monkeypatch, flags):
    warmed = []
    monkeypatch.setattr(main, "callback", None)
    monkeypatch.setattr("jaxllm.llm.LLM.warmup", lambda llm: warmed.append(True))
    monkeypatch.setattr("jaxllm.server.running.serve", lambda *arguments: None)
    result = CliRunner().invoke(main, ["serve", f"--model={tiny.CHECKPOINT}", "--port=0", *flags])
    expected = bool(flags) or jax.default_backend() != "cpu"
    assert bool(warmed) == expected and ("--no-warmup" if expected else "--warmup") in result.stderr
