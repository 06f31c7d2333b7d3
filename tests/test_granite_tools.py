"""The openai client, through the server, against a real model that calls tools."""

import json

import pydantic
import pytest
from servers import chat, in_a_thread

import jaxllm

pytestmark = [pytest.mark.hub, pytest.mark.slow]

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"name": "get_weather", "description": "Get the current weather in a city.", "parameters": CITY}
QUESTION = {"role": "user", "content": "What is the weather in Paris right now?"}
OPTIONS = {"tools": [{"type": "function", "function": WEATHER}], "temperature": 0, "max_tokens": 48}


class Person(pydantic.BaseModel):
    name: str
    age: int


@pytest.fixture(scope="module")
def client():
    llm = jaxllm.LLM(GRANITE, max_len=512, max_batch=1, max_batch_tokens=64, cache_tokens=1024)
    with in_a_thread(llm) as server, server.client() as opened:
        yield opened


def ask(client, messages, stream):
    if not stream:
        return chat(client, messages, **OPTIONS).choices[0]
    with client.chat.completions.stream(model="org/tiny", messages=messages, **OPTIONS) as events:
        return events.get_final_completion().choices[0]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tools_round_trip(stream, client):
    first = ask(client, [QUESTION], stream)
    assert first.finish_reason == "tool_calls" and not first.message.content
    (call,) = first.message.tool_calls
    assert (call.function.name, json.loads(call.function.arguments)) == ("get_weather", {"city": "Paris"})
    result = {"role": "tool", "tool_call_id": call.id, "content": '{"celsius": 17, "sky": "cloudy"}'}
    second = ask(client, [QUESTION, first.message, result], stream)
    assert second.finish_reason == "stop" and not second.message.tool_calls
    assert "17" in second.message.content and "cloudy" in second.message.content


def test_parse_returns_a_pydantic_object(client):
    messages = [{"role": "user", "content": "Ada is 36 years old. Give her name and age as JSON."}]
    completion = client.chat.completions.parse(
        model="org/tiny", messages=messages, response_format=Person, temperature=0, max_tokens=48
    )
    assert completion.choices[0].message.parsed == Person(name="Ada", age=36)
