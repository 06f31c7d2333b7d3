"""The text of completions under a SentencePiece vocabulary, through `LLM` and the server."""

import json

import pytest
from fastapi.testclient import TestClient

from engine import tiny, tiny_sentencepiece
from engine.tiny import BOS, spelling
from engine.tiny_sentencepiece import FALLBACK_A, SPECIAL, THE
from jaxllm.server.app import create_app
from jaxllm.server.options import ServerOptions

BIRD = list("鳥".encode())
X, Y, Z = b"xyz"


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tiny_sentencepiece.tokenizer())


@pytest.fixture
def complete(llm):
    """The choices of a request to /v1/completions; one for each chunk of a stream."""

    def ask(**body):
        response = client.post("/v1/completions", json=body)
        assert response.status_code == 200, response.text
        replies = response.text.split("data: ")[1:-1] if body.get("stream") else [response.text]
        return [choice for reply in replies for choice in json.loads(reply)["choices"]]

    with TestClient(create_app(llm, ServerOptions(served_model_name="tiny")), "http://127.0.0.1") as client:
        yield ask


def written(llm, prompt, tokens, **options):
    """The completion of a model that is made to write `tokens`, streamed or not."""
    (completion,) = llm.generate([prompt], **spelling(tokens), **options)
    pieces = list(llm.stream(prompt, **spelling(tokens), **options))
    assert "".join(piece.text for piece in pieces) == pieces[-1].completion.text == completion.text
    return completion


@pytest.mark.parametrize(
    "prompt, tokens, text",
    [
        ([X], "\n鳥😀".encode()[:-2], "\n鳥\ufffd"),
        ([X, *BIRD[:2]], [BIRD[2], Y], "鳥y"),
        ([X, *BIRD[:2]], [Y], "y"),
        ([X, *[SPECIAL] * 9], [THE], " the"),
        ([X], [SPECIAL, THE], " the"),
        ([BOS], [THE], "the"),
    ],
)
def test_text_is_what_the_completion_adds_to_the_prompts(llm, prompt, tokens, text):
    assert written(llm, prompt, tokens).text == text


def test_a_beams_text_continues_a_prompt_that_ends_in_special_tokens(llm):
    prompt = [X, *[SPECIAL] * 9]
    (beams,) = llm.beam_search([prompt], width=4, max_tokens=2)
    wholes = [llm.tokenizer.decode(prompt + beam.tokens, skip_special_tokens=True) for beam in beams]
    assert ["x" + beam.text for beam in beams] == wholes and any(text.startswith("x ") for text in wholes)


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("include", [False, True])
@pytest.mark.parametrize(
    "stop, before, count", [("<|a|>", "x", 2), ("x<|a|>", "", 2), ("<|a|>y", "x", 3), ("x<|a|>y", "", 3)]
)
def test_a_special_token_can_be_in_a_stop_string(llm, stop, before, count, include, skip):
    options = {"stop": [stop], "include_stop_str_in_output": include, "skip_special_tokens": skip}
    completion = written(llm, [BOS], [X, SPECIAL, Y, Z], **options)
    kept = (stop.replace("<|a|>", "") if skip else stop) if include else ""
    assert (completion.text, len(completion.tokens), completion.stop_reason) == (before + kept, count, stop)


@pytest.mark.parametrize("min_tokens, text", [(1, "x"), (2, "xyz")])
def test_min_tokens_holds_back_a_special_stop_string(llm, min_tokens, text):
    assert written(llm, [BOS], [X, SPECIAL, Y, Z], stop="<|a|>", min_tokens=min_tokens).text == text


@pytest.mark.parametrize("drawn", [ord("A"), FALLBACK_A])
def test_tokens_that_read_alike_give_their_key_the_better_logprob(llm, complete, drawn):
    """The prompt is one after which the model has both among its first twenty."""
    outs = llm.generate([[BOS, token] for token in range(tiny.VOCAB)], max_tokens=1, top_logprobs=20)
    out = next(out for out in outs if {ord("A"), FALLBACK_A} <= out.top_logprobs[0].keys())
    (choice,) = complete(prompt=out.prompt_tokens, max_tokens=1, logprobs=20, logit_bias={drawn: 100})
    (top,), logprobs = out.top_logprobs, choice["logprobs"]
    assert logprobs["top_logprobs"][0]["A"] == pytest.approx(max(top[ord("A")], top[FALLBACK_A]), abs=1e-4)
    assert logprobs["token_logprobs"] == pytest.approx([top[drawn]], abs=1e-4)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    "prompt, tokens, text",
    [
        ([X], [THE], "x the"),
        ([BOS, THE], [X], "<s> thex"),
        ([X, BIRD[0]], [*BIRD[1:], Y], "x鳥y"),
        ([X, BIRD[0]], [BIRD[1], Y], "x\ufffdy"),
        ([X, BIRD[0]], [BIRD[1]], "x\ufffd"),
        (list("\n鳥😀".encode()[:-2]), [], "\n鳥\ufffd"),
    ],
)
def test_echo_is_the_text_of_prompt_and_completion_together(complete, prompt, tokens, text, stream):
    options = spelling(tokens) | {"logit_bias": {token: 100 - 25 * n for n, token in enumerate(tokens)}}
    choices = complete(prompt=prompt, echo=True, stream=stream, n=2, **options)
    for index in range(2):
        assert "".join(choice["text"] for choice in choices if choice["index"] == index) == text
