"""Choices, regular expressions, JSON schemas, grammars and sets of ids, judged by `re` and `jsonschema`."""

import copy
import json
import re

import jax
import jsonschema
import numpy as np
import pydantic
import pytest
import vocabularies
from scipy import special, stats

import jaxllm
from engine import tiny
from jaxllm.engine.execution.runner import Runner
from jaxllm.errors import InputError

PATTERN = r"[a-c]{2,5}-(é|[0-9]{3})"
SCHEMA = {
    "type": "object",
    "properties": {"name": {"enum": ["a", "bc"]}, "age": {"type": "integer", "minimum": 3, "maximum": 140}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
CHOICES = ["yes", "no", "no way", 'a "b"\\\n/é|(']
BRACKETS = 'start: "(" start ")" | "x"'


def is_balanced(text):
    return text == "(" * (len(text) // 2) + "x" + ")" * (len(text) // 2)


KINDS = {
    "choices": (CHOICES, CHOICES.__contains__),
    "regex": (PATTERN, re.compile(PATTERN).fullmatch),
    "json_schema": (SCHEMA, lambda text: jsonschema.validate(json.loads(text), SCHEMA) is None),
    "grammar": (BRACKETS, is_balanced),
}


@pytest.fixture(scope="module")
def llm():
    return tiny.engine(tokenizer=tiny.tokenizer())


@pytest.mark.parametrize("name", KINDS)
def test_every_sample_obeys_and_keeps_the_models_own_logprobs(llm, name):
    value, is_valid = KINDS[name]
    completions = llm.generate(tiny.prompts(9, 40), n=6, seed=0, max_tokens=60, **{name: value})
    assert all(each.finish_reason == "stop" and is_valid(each.text) for each in completions)
    assert len({each.text for each in completions}) > 1
    tiny.assert_right(completions, greedy=False)


@pytest.mark.parametrize(
    ("options", "text"),
    [
        ({"regex": "(?x) a  # first/\n\tb\r\n c  # last"}, "abc"),
        ({"regex": "/a\n\t\r\\\n\\/\\\\/"}, "/a\n\t\r\n/\\/"),
        ({"choices": ["a\x7f\0"]}, "a\x7f\0"),
    ],
)
def test_white_space_and_control_characters_keep_their_meaning(llm, options, text):
    (completion,) = llm.generate("a", **options)
    assert (completion.text, completion.finish_reason) == (text, "stop")


def test_draws_and_their_sampling_logprobs_follow_the_masked_distribution(llm):
    (prompt,), letters = tiny.prompts(7), np.arange(ord("a"), ord("m"))
    drawn = llm.generate([prompt], regex="[a-l]", n=1500, seed=0, temperature=1.5)
    probs = special.softmax(tiny.logits(prompt)[-1, letters] / 1.5)
    places = np.array([each.tokens for each in drawn])[:, 0] - letters[0]
    np.testing.assert_allclose(
        [each.sampling_logprobs[0] for each in drawn], np.log(probs[places]), atol=1e-4
    )
    assert stats.chisquare(np.bincount(places, minlength=12), probs * len(drawn)).pvalue > 1e-3


def test_a_set_of_ids_needs_no_tokenizer_and_takes_the_best_of_them():
    ids = [5, 31, 32, 200, 255]
    (completion,) = tiny.engine().generate(
        tiny.prompts(7), allowed_token_ids=ids, temperature=0, max_tokens=9
    )
    assert completion.tokens == [ids[best] for best in tiny.logprobs(completion)[:, ids].argmax(-1)]


@pytest.mark.parametrize("kind", vocabularies.KINDS)
def test_each_kind_of_tokenizer_spells_choices_exactly(kind):
    tokenizer = copy.deepcopy(vocabularies.tokenizer(kind))
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = jaxllm.init({"model_type": "llama", "vocab_size": len(tokenizer), **sizes}, jax.random.key(0))
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"]})  # The model lacks this one.
    choices = [" two words", "tight", "鳥😀 ñ", "<|im_end|>"]
    llm = tiny.engine(model, tokenizer=tokenizer)
    sampling = [jaxllm.Sampling(choices=[choice], seed=0) for choice in choices]
    assert [each.text for each in llm.generate(["A"] * 4, sampling=sampling)] == choices
    assert json.loads(llm.generate("A", json_schema={"const": choices})[0].text) == choices
    assert llm.generate("A", regex="a/<s>\n[/]")[0].text == "a/<s>\n/"
    assert llm.generate("A", grammar='start: "a" <|a|> // A comment.')[0].tokens[-1] == 5


def test_a_pydantic_class_is_a_schema_and_a_stream_obeys_too(llm):
    class Pet(pydantic.BaseModel):
        legs: int = pydantic.Field(ge=0, le=8)
        tame: bool

        model_config = pydantic.ConfigDict(extra="forbid")

    assert Pet.model_validate_json("".join(each.text for each in llm.stream("a", json_schema=Pet))).legs <= 8


def test_it_ends_when_nothing_can_follow_or_with_an_eos_or_at_its_length(llm):
    (whole,) = llm.generate("a", choices=["x"], max_tokens=1, ignore_eos=True)
    (ended,) = llm.generate("a", regex="x+", logit_bias={tiny.EOS: 100}, min_tokens=3, ignore_eos=True)
    (cut,) = llm.generate("a", regex="x{9}", max_tokens=4)
    (empty,) = llm.generate("a", regex="()")
    results = [(each.text, each.finish_reason) for each in (whole, ended, cut, empty)]
    assert results == [("x", "stop"), ("xxx", "stop"), ("xxxx", "length"), ("", "stop")]


def mixed_batch():
    options = [
        {"regex": "(ab|cd){14}[0-9]{2,9}", "n": 2},
        {},
        {"json_schema": SCHEMA, "repetition_penalty": 1.4, "top_k": 3, "top_logprobs": 2},
        {"allowed_token_ids": [7, 8], "top_p": 0.9},
    ]
    sampling = [jaxllm.Sampling(max_tokens=45, seed=seed, **own) for seed, own in enumerate(options)]
    return tiny.prompts(20, 3, 35, 9), sampling


@pytest.mark.slow
@pytest.mark.parametrize("way", ["together", "preempted", "ngram", "ngram ahead", "draft", "loops"])
def test_each_request_gives_what_it_gives_alone(llm, way, monkeypatch):
    prompts, sampling = mixed_batch()
    alone = [
        c for one, own in zip(prompts, sampling, strict=True) for c in llm.generate([one], sampling=[own])
    ]
    monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: way == "loops")
    monkeypatch.setattr("jaxllm.engine.speculation.speculator._LEAST_SPEEDUP", 0)
    monkeypatch.setattr("jaxllm.engine.speculation.speculator._MOST_WAIT", 0 if "ahead" in way else 9)
    speculate = {"draft": tiny.model(), "ngram": "ngram", "ngram ahead": "ngram"}.get(way)
    cache_tokens = 6 * tiny.PAGE if way == "preempted" else 512
    other = tiny.engine(tokenizer=tiny.tokenizer(), speculate=speculate, cache_tokens=cache_tokens)
    other.warmup(prompts, sampling=sampling)
    for ours, theirs in zip(other.generate(prompts, sampling=sampling), alone, strict=True):
        assert (ours.tokens, ours.finish_reason) == (theirs.tokens, theirs.finish_reason)
        np.testing.assert_allclose(ours.sampling_logprobs, theirs.sampling_logprobs, atol=1e-4)
    assert bool(other.stats.preemptions) == (way == "preempted") and other.stats.pages_in_use == 0
    assert not speculate or 0 < other.stats.drafts_accepted < other.stats.tokens_drafted


def test_only_a_step_with_a_constraint_draws_after_the_host_has_read_the_one_before(llm, monkeypatch):
    launch, deferred = Runner.launch, []

    def record(runner, step):
        launched = launch(runner, step)
        deferred.append(launched.draw_later is not None)
        return launched

    monkeypatch.setattr(Runner, "launch", record)
    sampling = [jaxllm.Sampling(max_tokens=2, regex="x+y"), jaxllm.Sampling(max_tokens=5, ignore_eos=True)]
    llm.generate(tiny.prompts(3, 3), sampling=sampling)
    assert deferred == [True, True, False, False, False]


@pytest.fixture(scope="module")
def thinker():
    tokenizer = copy.deepcopy(tiny.tokenizer())
    tokenizer.add_tokens(["<think>", "</think>"])
    return tiny.engine(tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("prompt", "wish", "expected"),
    [
        ("a<think>\n", "Z</think>\nn", "Z</think>\nno"),
        ("a", "<think>Z</think>y", "<think>Z</think>yes"),
        ("a", "Zy", "yes"),
        ("a<think>\n</think>\n\n", "<think>\nn", "no"),
        ("<think> is a tag", "Zn", "no"),
    ],
)
def test_a_constraint_starts_after_the_thinking(thinker, prompt, wish, expected):
    """The model writes each token of its `wish` once, as soon as it may; and it would always rather stop."""
    tokens = thinker.tokenizer.encode(wish, add_special_tokens=False)
    bias = {token: 1000.0 - 100 * place for place, token in enumerate(tokens)} | {tiny.EOS: 2000}
    options = {"logit_bias": bias, "temperature": 0, "choices": ["yes", "no"], "max_tokens": 9}
    start = thinker.tokenizer.encode(prompt)
    bias |= {token: value * 1e4 for token, value in bias.items() if token in start}
    assert thinker.generate([start], repetition_penalty=1e4, **options)[0].text == expected


def nested(depth):
    schema = {"type": "integer"}
    for _ in range(depth):
        schema = {"type": "array", "items": schema}
    return schema


LONG_CHAIN = {f"d{i}": {"allOf": [{"$ref": f"#/$defs/d{i + 1}"}, {"minimum": i}]} for i in range(3000)}
TERMINALS = "".join(f'T{i}: ("a" T{i + 1})?\n' for i in range(3000))
REFUSED = [
    ("json_schema", {"type": "array", "uniqueItems": True}, "uniqueItems"),
    ("json_schema", {"not": {"type": "string"}, "x-guidance": {"lenient": True}}, "not"),
    ("json_schema", {"type": "string", "format": "colour"}, "colour"),
    ("json_schema", {"oneOf": [{"type": "integer"}, {"type": "number"}]}, "oneOf"),
    ("json_schema", {"type": "integer", "minimum": 5, "maximum": 1}, "minimum"),
    ("json_schema", {"$ref": "other.json"}, "other.json"),
    ("json_schema", {"$ref": "#/$defs/d0", "$defs": LONG_CHAIN | {"d3000": {}}}, "nested too deeply"),
    ("json_schema", nested(300), "recursion"),
    ("json_schema", {"description": "x" * 2**18}, "262,?144"),
    ("json_schema", {"const": {1, 2}}, "is not JSON"),
    ("json_schema", '{"type": "string"}', "a dictionary or a pydantic class"),
    ("regex", "(a", "unclosed group"),
    ("regex", r"(a)\1", "backreference"),
    ("regex", "(" * 5000 + "a" + ")" * 5000, "cannot be enforced"),
    ("regex", "\ud800", "surrogate"),
    ("grammar", "start: <s> T0\n" + TERMINALS + 'T3000: "b"', "nested too deeply"),
    ("grammar", "start: missing", "missing"),
    ("grammar", "start: " + "(" * 5000 + '"a"' + ")" * 5000, "cannot be enforced"),
    ("choices", "yes", "a list"),
    ("choices", {"text": ["a"], "label": ["b"]}, "a list"),
    ("choices", [], "not empty"),
    ("choices", ["a", ""], "not empty"),
    ("choices", ["a"] * 10_001, "10,?000"),
    ("allowed_token_ids", [tiny.TOKENIZER_IDS], "token id"),
]


@pytest.mark.parametrize(("name", "value", "cause"), REFUSED, ids=range(len(REFUSED)))
def test_what_cannot_be_enforced_is_refused_by_name_before_any_work(llm, name, value, cause):
    steps = llm.stats.steps
    with pytest.raises(InputError, match=cause) as refusal:
        llm.submit("a", **{name: value})
    assert refusal.value.field == name and llm.stats.steps == steps and len(str(refusal.value)) < 1000


def test_a_large_schema_works_but_one_that_is_slow_to_compile_is_refused(llm, monkeypatch):
    (completion,) = llm.generate("a", json_schema={"enum": list(range(2000))})
    assert json.loads(completion.text) in range(2000)
    monkeypatch.setattr("jaxllm.engine.frontend.grammars._MOST_SECONDS", 0.01)
    with pytest.raises(InputError, match=r"json_schema cannot be enforced: compiling it takes over 0\.01 s"):
        llm.generate("a", json_schema={"properties": {f"p{i}": {} for i in range(2000)}})


def test_two_constraints_are_refused_and_so_is_text_without_a_tokenizer():
    with pytest.raises(InputError, match="regex cannot be given together with choices"):
        jaxllm.Sampling(choices=["a"], regex="a")
    with pytest.raises(InputError, match="regex needs a tokenizer"):
        tiny.engine().generate([[5]], regex="a")


def test_a_grammar_that_grows_too_slow_ends_only_its_own_call(llm):
    rules = "\n".join(f'r{i}: "c" "{i}"' for i in range(2500))
    grammar = f'start: "a" "b" ({" | ".join(f"r{i}" for i in range(2500))})\n{rules}'.replace('"a"', "/[ad]/")
    other = llm.submit("a", regex="x{20}")
    with pytest.raises(InputError, match="grammar cannot be enforced any further"):
        llm.generate("a", grammar=grammar)
    while llm.step():
        pass
    assert other.take()[-1].completion.text == "x" * 20 and llm.stats.pages_in_use == 0
