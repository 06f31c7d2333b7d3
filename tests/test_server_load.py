"""Clients that stall, and requests that are large, against small limits."""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import socket
import threading
import tracemalloc
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor

import pytest
from engine import tiny
from servers import HELLO, in_a_thread

from jaxllm.engine.outputs import Piece
from jaxllm.errors import ContextLengthError
from jaxllm.server.bodies import ChatBody, CompletionBody
from jaxllm.server.replies import ChatReply, CompletionReply
from jaxllm.server.token_strings import TokenStrings
from jaxllm.server.wire import Writer
from jaxllm.tokenizer import encode_prompts

CHAT = "/v1/chat/completions"
# Its answer is over a megabyte, which no socket's buffers hide.
WORDY = {"messages": HELLO, "n": 8, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
SMALL = {"messages": HELLO, "max_tokens": 1}


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tiny.tokenizer())


@contextlib.contextmanager
def posted(server, body, missing=0):
    """A connection with little room to receive, which has sent all but the `missing` bytes."""
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1")) as connection:
        connection.sock = socket.socket()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**12)
        connection.sock.settimeout(60)
        connection.sock.connect(("127.0.0.1", server.port))
        text = json.dumps(body)
        connection.request("POST", CHAT, text, {"content-length": str(len(text) + missing)})
        yield connection


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_never_reads_is_dropped_and_frees_the_queue(llm, stream):
    with in_a_thread(llm, max_queue=8, client_timeout=1) as server:
        with posted(server, WORDY | {"stream": stream}) as stalled:
            server.wait_for(queued=8)
            assert server.refusal(CHAT, SMALL).startswith("429") and server.ask("/health")[0] == 200
            server.wait_for(requests_total499=1, queued=0, request_memory_bytes=0)
            with pytest.raises((http.client.IncompleteRead, ConnectionError)):
                stalled.getresponse().read()
        assert server.ask(CHAT, SMALL)[0] == 200


def test_a_client_that_falls_behind_for_a_while_gets_everything(llm):
    body = WORDY | {"seed": 0, "stream": True, "stream_options": {"continuous_usage_stats": True}}
    drawn = llm.stats.tokens_generated + 8 * (128 - len(b"^u:hello;a:"))
    with in_a_thread(llm) as server, posted(server, body) as late:
        server.wait_for(tokens_generated_total=drawn)
        *events, done = late.getresponse().read().decode().split("\n\n")[:-1]
        choices = json.loads(server.ask(CHAT, WORDY | {"seed": 0})[1])["choices"]
    texts, tokens = [""] * 8, [[] for _ in range(8)]
    for chunk in (json.loads(event.removeprefix("data: ")) for event in events[8:]):
        (choice,) = chunk["choices"]
        texts[choice["index"]] += choice["delta"]["content"]
        tokens[choice["index"]] += [each["token"] for each in choice["logprobs"]["content"]]
        assert chunk["usage"]["completion_tokens"] == len(tokens[choice["index"]])
    assert done == "data: [DONE]" and texts == [each["message"]["content"] for each in choices]
    assert tokens == [[entry["token"] for entry in each["logprobs"]["content"]] for each in choices]


def test_a_client_that_stops_sending_is_told(llm):
    with in_a_thread(llm, client_timeout=0.2) as server, posted(server, SMALL, missing=1) as stalled:
        with stalled.getresponse() as response:
            assert response.status == 408
        server.wait_for(request_memory_bytes=0)


@pytest.mark.parametrize("stream", [False, True])
def test_a_request_that_outgrows_the_memory_is_ended_and_others_are_not(llm, monkeypatch, stream):
    monkeypatch.setattr("jaxllm.server.memory._SECONDS_BETWEEN_CHECKS", 0.001)
    with in_a_thread(llm, max_memory_bytes=2**20) as server, ThreadPoolExecutor(1) as thread:
        other = thread.submit(server.ask, CHAT, {"messages": HELLO, "ignore_eos": True})
        assert "--max-memory-bytes" in server.ask(CHAT, WORDY | {"stream": stream})[1]
        assert json.loads(other.result()[1])["usage"]["total_tokens"] == 128
        status, text = server.ask(CHAT, WORDY | {"stream": stream})
        assert status == (200 if stream else 400) and '"too_large"' in text  # Trying again would not help.
        assert server.wait_until_idle()["request_memory_bytes"] == 0


def test_long_bodies_wait_unparsed_and_only_as_many_as_fit(llm, monkeypatch):
    parse, parsing, may_parse = ChatBody.parse, [], threading.Event()

    def held_up(text):
        if len(text) > 2**17:
            parsing.append(text)
            may_parse.wait(60)
        return parse(text)

    monkeypatch.setattr(ChatBody, "parse", held_up)
    body = json.dumps(SMALL).ljust(2**19)
    with in_a_thread(llm, max_memory_bytes=2**22) as server, ThreadPoolExecutor(3) as threads:
        waiting = [threads.submit(server.ask, CHAT, body) for _ in range(3)]
        try:
            server.wait_for(request_memory_bytes=3 * (2**19 + 2**17))
            assert "429 the server's memory" in server.refusal(CHAT, json.dumps(SMALL).ljust(1000))
            assert len(parsing) == 1
        finally:
            may_parse.set()
        assert [each.result()[0] for each in waiting] == [200] * 3


def test_a_server_that_has_stopped_leaves_no_threads(llm):
    before = set(threading.enumerate())
    with in_a_thread(llm) as server:
        assert server.ask(CHAT, {"messages": []})[0] == 400
        started = set(threading.enumerate()) - before
    for thread in started:
        thread.join(5)
    assert started and not any(thread.is_alive() for thread in started)


def test_text_is_tokenised_a_little_at_a_time_and_no_further_than_needed():
    sizes = []

    def tokenizer(texts, **options):
        sizes.append(sum(map(len, texts)))
        return tiny.tokenizer()(texts, **options)

    texts = [f"{index} " * 5000 for index in range(12)]
    assert encode_prompts(tokenizer, texts, tiny.VOCAB, 20_000) == [
        [tiny.BOS, *text.encode()] for text in texts
    ]
    with pytest.raises(ContextLengthError) as refusal:
        encode_prompts(tokenizer, [[5], "x" * 4_000_000], tiny.VOCAB, 20_000)
    assert refusal.value.index == 1 and max(sizes) < 80_000 and sum(sizes) < 250_000


def write_an_answer(chat, stream):
    """The size of each write, and the peak of memory."""
    count, writes = 2000, []
    piece = Piece("", [5] * count, [-1.0] * count, [dict.fromkeys(range(20), -1 / 3)] * count, 0, None)
    if chat:
        reply = ChatReply(
            ChatBody(messages=HELLO, logprobs=True, stream=stream), "m", TokenStrings(None), [[5]]
        )
    else:
        reply = CompletionReply(CompletionBody(prompt="a", logprobs=20), "m", TokenStrings(None), [[5]])

    async def send(message):
        writes.append(len(message.get("body", b"")))

    parts, writer = [reply.part(piece)], Writer(send)
    tracemalloc.start()
    try:
        asyncio.run(writer.events(reply.chunks(parts)) if stream else writer.whole(reply.whole(parts)))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    return writes, peak


@pytest.fixture(scope="module")
def own_process():
    """tracemalloc counts the whole process, with the threads and finalisers that other tests have left."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        yield process


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("chat", [False, True])
def test_an_answer_is_never_whole_in_memory(own_process, chat, stream):
    writes, peak = own_process.submit(write_an_answer, chat, stream).result()
    assert sum(writes) > 1e6 and peak < sum(writes) / 2 and max(writes) < 2**17
