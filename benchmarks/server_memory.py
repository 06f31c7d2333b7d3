"""How much memory a load adds to the server under its default limits, and how long /health takes meanwhile.

    python benchmarks/server_memory.py chats

The device is replaced by steps that take no time. Each load needs a process of its own, on Linux.
"""

import argparse
import collections
import contextlib
import http.client
import json
import re
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from server import open_llm, start_server

_MESSAGE = {"role": "user", "content": "a"}
_LOGPROBS = {"messages": [_MESSAGE], "n": 128, "logprobs": True, "top_logprobs": 20, "ignore_eos": True}
# How many clients, what each sends, and whether it reads the answer.
LOADS = {
    "chats": (40, {"messages": [_MESSAGE] * 120_000}, True),
    "texts": (8, {"messages": [{"role": "user", "content": "1" * 4_000_000}]}, True),
    "objects": (8, {"messages": [_MESSAGE], "max_tokens": 1, "metadata": [[[]]] * 800_000}, True),
    "logprobs": (1, {**_LOGPROBS, "max_tokens": 800}, True),
    "unread": (16, {**_LOGPROBS, "max_tokens": 800, "stream": True}, False),
}


def megabytes(field):
    return int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1000


def ask(port, path, body=None, reads=True):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", path, body)
        response = connection.getresponse()
        while reads and response.read(2**20):
            pass
        time.sleep(0 if reads else 45)
        return response.status


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("load", choices=LOADS)
    clients, fields, reads = LOADS[parser.parse_args().load]
    body = json.dumps(fields, separators=(",", ":")).encode()
    sizes = {"clients": 128, "prompt_tokens": 64, "new_tokens": 960, "max_batch_tokens": 512}
    port = start_server(open_llm(argparse.Namespace(shape=None, step_ms=0, **sizes)))
    ask(port, "/v1/chat/completions", json.dumps({**_LOGPROBS, "max_tokens": 2}))

    before = peak = megabytes("VmRSS")
    slowest = 0
    with ThreadPoolExecutor(clients) as threads:
        answers = [threads.submit(ask, port, "/v1/chat/completions", body, reads) for _ in range(clients)]
        while not all(answer.done() for answer in answers):
            started = time.perf_counter()
            ask(port, "/health")
            slowest, peak = max(slowest, time.perf_counter() - started), max(peak, megabytes("VmRSS"))
            time.sleep(0.02)
    statuses = dict(collections.Counter(answer.result() for answer in answers))
    print(f"{peak - before:,.0f} MB more; /health took at most {slowest:.2f} s; statuses {statuses}")


if __name__ == "__main__":
    main()
