"""/v1/embeddings, through the official client."""

import base64

import jax
import numpy as np
import openai
import pytest
from engine import tiny
from servers import in_a_thread

import jaxllm
from jaxllm.model import NoHead

RECORDED = np.load(tiny.DATA / "embeddings.npz")
PROMPTS = [RECORDED["tokens"][:length].tolist() for length in RECORDED["lengths"]]


@pytest.fixture(scope="module")
def llm():
    trainable, frozen = jaxllm.split(jaxllm.add_lora(tiny.model(), jax.random.key(0), 2))
    adapted = jaxllm.combine(jax.tree.map(lambda array: array + 0.02, trainable), frozen)
    return tiny.engine(tokenizer=tiny.tokenizer(), adapters={"own": adapted})


@pytest.fixture(scope="module")
def server(llm):
    with in_a_thread(llm, max_queue=8) as server:
        yield server


@pytest.fixture(scope="module")
def embed(server):
    with server.client() as client:
        yield lambda given, **options: client.embeddings.create(
            input=given, **{"model": "org/tiny"} | options
        )


def assert_directions(response, expected):
    assert [(each.object, each.index) for each in response.data] == [
        ("embedding", index) for index in range(len(expected))
    ]
    unit = expected / np.linalg.norm(expected, axis=1, keepdims=True)
    np.testing.assert_allclose([each.embedding for each in response.data], unit, atol=1e-5, rtol=0)


@pytest.mark.parametrize("options", [{}, {"encoding_format": "float", "user": "me"}], ids=["base64", "float"])
def test_they_are_those_of_transformers_at_unit_length(embed, options):
    response = embed(PROMPTS, **options)
    assert_directions(response, RECORDED["llama3-rope last"])
    assert (response.object, response.model) == ("list", "org/tiny")
    assert response.usage.prompt_tokens == response.usage.total_tokens == RECORDED["lengths"].sum()
    shortened = embed(PROMPTS[0], dimensions=8, extra_body={"pooling": "mean"}, **options)
    assert_directions(shortened, RECORDED["llama3-rope mean"][:1, :8])


def test_base64_holds_little_endian_float32(embed):
    (packed,), (plain,) = (embed([5], encoding_format=kind).data for kind in ("base64", "float"))
    assert np.frombuffer(base64.b64decode(packed.embedding), "<f4").tolist() == plain.embedding


def test_texts_get_the_tokenizers_special_tokens_and_a_model_may_be_an_adapter(embed, llm):
    ids = [[tiny.BOS, *b"one"], [tiny.BOS, *b"another"]]
    assert_directions(embed(["one", "another"]), llm.embed(ids))
    assert_directions(response := embed("one", model="own"), llm.embed(ids[:1], adapter="own"))
    assert (response.model, response.usage.prompt_tokens) == ("own", 4)


@pytest.mark.parametrize(
    ("given", "options", "param", "message"),
    [
        ("", {}, "input", "prompt 0 is empty"),
        ([], {}, "input", "prompt 0 is empty"),
        (["a", [5]], {}, "input", "Input should be"),
        ([[5], [tiny.VOCAB]], {}, "input", "prompt 1 has the token id 256"),
        ([5] * 129, {}, "input", "context_length_exceeded"),
        (["a"] * 9, {}, None, "asks for 9 embeddings, and the queue holds 8"),
        ("a", {"dimensions": 0}, "dimensions", "greater than or equal to 1"),
        ("a", {"dimensions": 9999}, "dimensions", "dimensions may be at most"),
        ("a", {"encoding_format": "hex"}, "encoding_format", "should be 'float' or 'base64'"),
        ("a", {"extra_body": {"pooling": "max"}}, "pooling", "should be 'last' or 'mean'"),
        ("a", {"extra_body": {"stream": True}}, "stream", "is not supported"),
    ],
)
def test_a_bad_request_is_refused_by_name(server, embed, given, options, param, message):
    with pytest.raises(openai.BadRequestError) as refusal:
        embed(given, **options)
    assert refusal.value.param == param and message in str(refusal.value.body)
    server.wait_until_idle()


def test_a_model_with_no_head_serves_only_embeddings():
    with in_a_thread(tiny.engine(tiny.model().replace(head=NoHead()))) as server, server.client() as client:
        assert server.refusal("/v1/completions", {"prompt": [5]}).startswith("400 this model has no head")
        response = client.embeddings.create(model="org/tiny", input=PROMPTS)
    assert_directions(response, RECORDED["llama3-rope last"])


def test_the_key_the_model_and_the_memory_limit_apply(llm):
    with in_a_thread(llm, api_key="a-key", max_memory_bytes=2**20) as server:
        assert server.refusal("/v1/embeddings", {"input": "a"}).startswith("401")
        server.key = "a-key"
        assert server.refusal("/v1/embeddings", {"input": "a", "model": "other"}).startswith("404")
        assert server.refusal("/v1/embeddings", {"input": ["a"] * 128}).startswith(
            "400 the request takes more"
        )
        assert server.ask("/v1/embeddings", {"input": "a"})[0] == 200
