"""A server in a thread, and clients for it."""

import contextlib
import dataclasses
import http.client
import json
import threading
import time
from unittest import mock

import openai
import pytest
import uvicorn
from commands import run
from engine import tiny
from prometheus_client.parser import text_string_to_metric_families

from jaxllm.server.app import create_app
from jaxllm.server.options import ServerOptions
from jaxllm.server.running import dropping_stalled_readers, listen

HELLO = [{"role": "user", "content": "hello"}]


@dataclasses.dataclass
class Server:
    port: int
    key: str | None = None

    def client(self, kind=openai.OpenAI):
        return kind(base_url=f"http://127.0.0.1:{self.port}/v1", api_key=self.key or "none", max_retries=0)

    def send(self, path, body=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port)
        headers = {**({"authorization": f"Bearer {self.key}"} if self.key else {}), **headers}
        body = json.dumps(body) if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, body, headers)
        return connection

    def ask(self, path, body=None, **headers):
        with contextlib.closing(self.send(path, body, **headers)) as connection:
            response = connection.getresponse()
            return response.status, response.read().decode()

    def refusal(self, path, body=None, **headers):
        status, text = self.ask(path, body, **headers)
        error = json.loads(text)["error"]
        assert set(error) == {"message", "type", "param", "code"}
        return f"{status} {error['message']}"

    def metrics(self):
        families = text_string_to_metric_families(self.ask("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return {"".join([each.name[len("jaxllm_") :], *each.labels.values()]): each.value for each in samples}

    def wait_for(self, **expected):
        for _ in range(3000):
            if expected.items() <= (metrics := self.metrics()).items():
                return metrics
            time.sleep(0.02)
        pytest.fail(f"{expected} never came: {metrics}")

    def wait_until_idle(self):
        return self.wait_for(queued=0, running=0, waiting=0, pages_in_use=0)


@contextlib.contextmanager
def in_a_thread(llm, **options):
    settings = ServerOptions(**{"served_model_name": "org/tiny", "port": 0, **options})
    protocol = dropping_stalled_readers(settings.client_timeout)
    config = uvicorn.Config(
        create_app(llm, settings), http=protocol, log_config=None, ws="none", timeout_graceful_shutdown=0
    )
    running = uvicorn.Server(config)
    with listen(settings) as listener:
        port, thread = listener.getsockname()[1], threading.Thread(target=running.run, args=[[listener]])
        thread.start()
        try:
            yield Server(port)
        finally:
            running.should_exit = True
            thread.join()


@contextlib.contextmanager
def as_the_command_would(*flags):
    """What `jaxllm serve` would run, in a thread: its client, and what the command printed."""
    with mock.patch("jaxllm.server.running.serve") as serve:
        result = run("serve", "--port=0", "--served-model-name=org/tiny", *tiny.FLAGS, *flags)
    assert result.exit_code == 0, result.stderr
    llm, settings, _ = serve.call_args.args
    with in_a_thread(llm, **vars(settings)) as server, server.client() as client:
        yield client, result.stderr


def complete(client, prompt, **options):
    return client.completions.create(model="org/tiny", prompt=prompt, **options)


def chat(client, messages=HELLO, **options):
    return client.chat.completions.create(model="org/tiny", messages=messages, **options)
