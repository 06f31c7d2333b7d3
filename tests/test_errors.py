"""An error says which option or prompt it is about, and the command and the server go by that."""

import copy
import json
import math
import pickle

import jax
import numpy as np
import pytest
from commands import checkpoint, run
from engine import tiny
from servers import HELLO, in_a_thread

import jaxllm
from jaxllm.errors import ContextLengthError, InputError, LocatedError, NotFiniteError


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoint(tmp_path_factory.mktemp("errors"))


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tiny.tokenizer())


@pytest.fixture
def reworded(monkeypatch):
    """Every message now seems to be about another option and another prompt."""
    init, text = LocatedError.__init__, "seed must be prompt 0"

    def reword(self, message, field=None, index=None, unnumbered=None):
        init(self, text, field, index, text)

    monkeypatch.setattr(LocatedError, "__init__", reword)
    return text


@pytest.mark.parametrize(
    "call, field, index",
    [
        (lambda llm: llm.generate("a", top_p=2), "top_p", None),
        (lambda llm: llm.generate("a", stop="x" * 2000), "stop", None),
        (lambda llm: llm.generate("a", max_new_tokens=2), "max_new_tokens", None),
        (lambda llm: llm.generate("a", logit_bias={999: 1}), "logit_bias", 0),
        (lambda llm: llm.generate(["a", ""]), None, 1),
        (lambda llm: llm.score(["a", "x" * 200]), None, 1),
        (lambda llm: llm.chat([HELLO, [{"role": "user"}]]), None, 1),
        (lambda llm: llm.chat(HELLO, tools="a"), "tools", None),
        (lambda llm: tiny.engine(kv_dtype="int3"), "kv_dtype", None),
        (lambda llm: jaxllm.info("qwen3-8b", kernels="fast"), "kernels", None),
        (lambda llm: jaxllm.generate(llm.model, [[1], [1]], [1, 0], jax.random.key(0)), None, 1),
    ],
)
def test_a_refusal_has_its_field_or_index(llm, call, field, index):
    with pytest.raises(ValueError) as refusal:
        call(llm)
    for error in (refusal.value, copy.copy(refusal.value), pickle.loads(pickle.dumps(refusal.value))):
        assert (error.field, getattr(error, "index", None), str(error)) == (field, index, str(refusal.value))


@pytest.mark.parametrize(
    "kind, base",
    [(InputError, ValueError), (ContextLengthError, ValueError), (NotFiniteError, FloatingPointError)],
)
def test_an_error_survives_copying_and_pickling(kind, base):
    error = kind.of_prompt(3, "is odd", before="message 1 of", noun="conversation", field="stop")
    for other in (copy.copy(error), pickle.loads(pickle.dumps(error))):
        assert type(other) is kind and isinstance(other, base) and (other.field, other.index) == ("stop", 3)
        assert other.args == ("message 1 of conversation 3 is odd",)
        assert other.unnumbered == "message 1 of the conversation is odd"


@pytest.mark.parametrize("name", ["temperature", "top_k", "top_p", "min_p"])
def test_the_engine_and_the_pure_functions_take_the_same_filters(name):
    def refusal(call):
        try:
            call()
        except ValueError as error:
            return str(error)

    logits, key = np.zeros((2, 8), np.float32), jax.random.key(0)
    values = [-2, -1, 0, 0.5, 1, 2.0, np.float16(1), 2**31, 10**400, math.inf, math.nan, True, "1", None]
    pure = [refusal(lambda v=value: jaxllm.sample(logits, key, **{name: v})) for value in values]
    assert pure == [refusal(lambda v=value: jaxllm.Sampling(**{name: v})) for value in values]
    assert pure[4] is None and all(pure[8:13])


def test_text_far_past_max_len_is_refused_without_being_read_to_its_end(llm):
    text = "x" * 1_000_000
    for call in (lambda: llm.generate(text), lambda: llm.chat([{"role": "user", "content": text}])):
        with pytest.raises(ContextLengthError, match=r"about 6\d{4} tokens or more"):
            call()


@pytest.mark.parametrize(
    "line", [{"prompt": "x" * 200}, {"prompt": "a", "stop_token_ids": [999]}, {"messages": ["hi"]}]
)
def test_rewording_a_message_does_not_lose_a_prompts_line(folder, reworded, line):
    text = f'{{"prompt": "hi"}}\n\n{json.dumps(line)}'
    result = run("generate", "--input=-", "--model", folder, *tiny.FLAGS, input=text)
    assert f", line 3: {reworded}\n" in result.stderr


@pytest.mark.parametrize("source", ["hi", "--input=-"])
@pytest.mark.parametrize("setting", ["top_p = 2", "stop_token_ids = [999]", "dtype = 'int4'"])
def test_rewording_a_message_does_not_lose_a_settings_line(folder, reworded, tmp_path, setting, source):
    (config := tmp_path / "options.toml").write_text(f"model = '{folder}'\nseed = 1\n{setting}\n")
    error = run("generate", source, "--config", config, input="hi").stderr
    assert f"Error: {config}, line 3: {reworded}\n" in error


def test_the_server_gives_the_field_as_param(llm, reworded):
    cases = [
        ("completions", {"prompt": "a", "top_p": 2}, "top_p"),
        ("completions", {"prompt": "a", "stop_token_ids": [999]}, "stop_token_ids"),
        ("completions", {"prompt": ["a", ""]}, "prompt"),
        ("chat/completions", {"messages": [{"role": "user", "content": "x" * 200}]}, "messages"),
    ]
    with in_a_thread(llm) as server:
        for path, body, param in cases:
            status, text = server.ask(f"/v1/{path}", body)
            assert (status, json.loads(text)["error"]["param"]) == (400, param)
