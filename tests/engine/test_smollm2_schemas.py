"""A real model and its tokenizer under varied schemas, judged by `jsonschema`."""

import json

import jsonschema
import pytest

import jaxllm

pytestmark = [pytest.mark.hub, pytest.mark.slow]


def record(**properties):
    return {
        "type": "object",
        "properties": properties,
        "required": [*properties],
        "additionalProperties": False,
    }


def array(items, most=3, **more):
    return {"type": "array", "items": items, "maxItems": most, **more}


WORD, DIGIT = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 9}
TREE = record(value=DIGIT, next={"anyOf": [{"type": "null"}, {"$ref": "#"}]})
SCHEMAS = [
    record(name=WORD, age={"type": "integer", "minimum": 0, "exclusiveMaximum": 120}),
    record(ok={"type": "boolean"}, nothing={"type": "null"}),
    {"enum": ["red", "très bien", "谢谢", 3, None, {"a": [1]}]},
    record(kind={"const": 'a "quoted"\n\\ word'}, size=DIGIT),
    record(share={"type": "number", "minimum": -1.5, "maximum": 2.25}),
    {"type": "integer", "multipleOf": 7, "minimum": 100, "maximum": 999},
    {"type": "string", "pattern": r"^[A-Z]{2}-\d{4}$"},
    {"type": "string", "minLength": 5, "maxLength": 9},
    record(day={"type": "string", "format": "date"}),
    record(address={"type": "string", "format": "ipv4"}),
    array(WORD, minItems=2),
    array(array(DIGIT, 2), 2),
    {"type": "array", "prefixItems": [WORD, DIGIT, {"type": "boolean"}], "items": False, "minItems": 3},
    {"anyOf": [record(cat=WORD), record(legs=DIGIT)]},
    {"oneOf": [DIGIT, WORD]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    record(a=DIGIT, b=WORD) | {"required": ["b"]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    record(home={"$ref": "#/$defs/place"})
    | {"$defs": {"place": record(city=WORD, floor={"type": ["integer", "null"]})}},
    TREE,
]


def test_two_hundred_samples_over_twenty_schemas_validate():
    sizes = {"max_batch": 50, "max_batch_tokens": 64, "cache_tokens": 6400, "max_len": 128}
    llm = jaxllm.LLM("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32", progress=False, **sizes)
    bias = {llm.tokenizer.encode(" null")[0]: 4.0}  # Or it would never end the recursive one.
    sampling = [
        jaxllm.Sampling(json_schema=each, n=10, max_tokens=48, seed=0, logit_bias=bias) for each in SCHEMAS
    ]
    completions = llm.chat(
        [[{"role": "user", "content": "Give an example in JSON."}]] * 20, sampling=sampling
    )
    whole = [
        (SCHEMAS[i // 10], each.text) for i, each in enumerate(completions) if each.finish_reason == "stop"
    ]
    for schema, text in whole:
        jsonschema.validate(json.loads(text), schema, format_checker=jsonschema.FormatChecker())
    assert len(whole) > 170 and all(any(own is schema for own, _ in whole) for schema in SCHEMAS)
