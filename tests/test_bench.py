"""The workloads that need more than a shape: experts, a schema, and adapters by request."""

import json
import re

import mixtures
import numpy as np
import pytest
from commands import run
from engine import tiny

import jaxllm
from jaxllm.bench.routing import measure_routing, skewed


def bench(tmp_path, config, *arguments):
    (file := tmp_path / "shape.json").write_text(json.dumps(config))
    sizes = "--prompts=3", "--prompt-tokens=20", "--repeats=1"
    return run("bench", *arguments, "--model", file, "--quantize=none", *sizes, *tiny.FLAGS).stdout


def test_a_mixture_prints_the_experts_that_a_step_reads(tmp_path):
    assert re.search(r"experts a step \(8\.0 if uniform\)", bench(tmp_path, mixtures.CONFIG, "prefill-moe"))


def test_the_experts_touched_are_those_of_the_decoding_steps():
    llm = tiny.engine(mixtures.model())
    completions = llm.generate(tiny.prompts(20, 20, 20), max_tokens=6, seed=0)
    routes = np.stack([mixtures.expected_routes(each.prompt_tokens + each.tokens) for each in completions])
    touched = [
        len(set(routes[:, at, layer].flat)) for at in range(20, 25) for layer in range(mixtures.LAYERS)
    ]
    figures = measure_routing(llm, completions)
    assert figures["experts_touched"] == pytest.approx(np.mean(touched))
    assert figures["experts_if_uniform"] == pytest.approx(8 * (1 - 0.75**3))


def test_a_skewed_model_gives_its_busiest_expert_the_share_asked_for():
    model = skewed(mixtures.model(num_experts=128, num_experts_per_tok=8, num_hidden_layers=1), 0.1)
    _, routes = jaxllm.forward(model, np.arange(256)[:, None], return_routes=True)
    assert np.bincount(np.ravel(routes)).max() / routes.size == pytest.approx(0.1, abs=0.015)


def test_schemas_and_adapters_run_to_the_full_length_with_nothing_left_to_compile(tmp_path):
    config = {
        name: value for name, value in mixtures.CONFIG.items() if not re.search("expert|moe|topk", name)
    }
    config |= {"model_type": "qwen3", "vocab_size": 2048, "eos_token_id": 300}
    lines = bench(tmp_path, config, "batch-64-schema", "batch-64-adapters", "--new-tokens=80", "--json")
    results = [json.loads(line) for line in lines.splitlines()]
    assert [round(each["tokens_per_second"] * each["seconds"]) for each in results] == [240, 240]
    assert not any(each["programs_compiled"] for each in results)
