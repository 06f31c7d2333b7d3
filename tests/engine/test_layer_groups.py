"""Launching the layers a group at a time gives what one launch does."""

import dataclasses

import jax
import numpy as np
import pytest
from jax.sharding import AbstractMesh

import jaxllm
from engine import tiny
from jaxllm.cache.groups import CacheGroup, choose_groups
from jaxllm.engine.execution import compiler, layer_groups, runner

SHAPE = {
    "model_type": "llama",
    "hidden_size": 64,
    "num_attention_heads": 4,
    "intermediate_size": 128,
    "vocab_size": tiny.VOCAB,
}
FULL = (CacheGroup(),)
KEY = jax.random.key(0)


def compiled(llm):
    return llm._engine._started().runner.compiler.compiled


def in_layer_groups(llm):
    return any(isinstance(program, layer_groups.GroupedLayers) for program in compiled(llm).values())


def test_chunked_prompts_among_decoding_sequences_give_the_forward_pass_also_after_an_update(monkeypatch):
    monkeypatch.setattr(compiler, "count_layer_groups", lambda *_: 3)
    monkeypatch.setattr(runner, "on_one_gpu", lambda model: True)  # Draws then go straight to the host, too.
    first, second = (
        jaxllm.init({**SHAPE, "num_hidden_layers": 6}, key, dtype="float32") for key in jax.random.split(KEY)
    )
    llm = tiny.engine(first)
    for model in first, second:
        llm.update(model)
        completions = llm.generate(
            tiny.prompts(5, 70, 1, 40, 33), max_tokens=9, temperature=0, ignore_eos=True
        )
        tiny.assert_right(completions, source=model)
    assert in_layer_groups(llm) and any(getattr(shape, "to_host", False) for shape in compiled(llm))


@pytest.mark.parametrize("layers, expected", [(8, 4), (6, 3), (10, 2), (7, 1), (1, 1)])
def test_layer_groups_have_equal_numbers_of_layers(layers, expected):
    model = jax.eval_shape(lambda: jaxllm.init({**SHAPE, "num_hidden_layers": layers}, KEY))
    assert layer_groups.most_alike(model, FULL, 4) == expected


def test_layer_groups_are_alike_in_their_settings_and_their_weights():
    model = jax.eval_shape(lambda: jaxllm.init({**SHAPE, "num_hidden_layers": 4}, KEY))
    plain = model.layers[0]
    windowed = plain.replace(mixer=plain.mixer.replace(window=8))
    assert layer_groups.most_alike(model.replace(layers=(plain, windowed) * 2), FULL, 4) == 2
    for other in jaxllm.quantize, lambda model: jaxllm.add_lora(model, KEY):
        last = jax.eval_shape(other, model).layers[-1]
        assert layer_groups.most_alike(model.replace(layers=(*model.layers[:-1], last)), FULL, 4) == 1


@pytest.mark.parametrize(
    ("config", "changes", "expected"),
    [
        ("qwen3-8b", {}, 6),
        ("llama-3.2-1b", {}, 1),
        ("gemma-3-12b", {}, 4),
        ("qwen3-8b", {"kernels": "xla"}, 1),
        ("qwen3-8b", {"mesh": AbstractMesh((2,), ("model",))}, 1),
    ],
)
def test_only_a_large_model_on_one_gpu_has_layer_groups(config, changes, expected):
    model = jax.eval_shape(lambda: jaxllm.init(config, KEY, quantize="int4"))
    placement = dataclasses.replace(model.placement, **{"kernels": "hopper", **changes})
    groups = choose_groups(model.cache_specs, model.config.max_len)
    assert layer_groups.count_layer_groups(model.replace(placement=placement), groups) == expected


@pytest.mark.gpu
def test_a_whole_8b_model_gives_the_same_in_layer_groups(monkeypatch):
    model = jaxllm.init("qwen3-8b", KEY, quantize="int4")

    def logprobs(divided):
        llm = jaxllm.LLM(model, cache_tokens=4096, progress=False)
        scores = [np.hstack(llm.score(prompts)) for prompts in (tiny.prompts(100, 28), tiny.prompts(20))]
        assert in_layer_groups(llm) == divided
        return scores

    many, few = logprobs(divided=True)
    monkeypatch.setattr(compiler, "count_layer_groups", lambda *_: 1)
    many_at_once, few_at_once = logprobs(divided=False)
    np.testing.assert_array_equal(many, many_at_once)
    # For a few tokens, XLA sums the squares of a group's first norm, in another order than the kernel.
    assert np.abs(few - few_at_once).mean() < 0.05
