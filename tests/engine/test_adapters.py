"""Adapters chosen by request, judged by the forward pass of a model that has only that one."""

import functools
import json

import jax
import numpy as np
import pytest
import servers
from checkpoints import on_mesh
from commands import results_of, run

import jaxllm
from engine import tiny
from jaxllm.engine.execution import compiler
from jaxllm.errors import InputError

GREEDY = {"temperature": 0, "ignore_eos": True}
KINDS = {"a": (2, None), "b": (8, ["q", "down"]), "c": (5, ["o", "gate"])}
KINDS |= {"d": (3, "mixer"), "e": (16, ["k", "o"])}


@functools.cache
def adapted(name, base=tiny.model):
    if name is None:
        return base()
    (rank, targets), rng = KINDS[name], np.random.default_rng(ord(name))
    trainable, frozen = jaxllm.split(
        jaxllm.add_lora(base(), jax.random.key(0), rank, alpha=3, targets=targets)
    )
    return jaxllm.combine(jax.tree.map(lambda x: x + rng.normal(0, 0.1, x.shape), trainable), frozen)


def engine(*names, source=None, **options):
    adapters = {name: adapted(name) for name in names}
    return tiny.engine(source, adapters=adapters, max_adapters=2, max_adapter_rank=8, **options)


def assert_each_right(llm, names):
    sampling = [jaxllm.Sampling(adapter=name, max_tokens=12, **GREEDY) for name in names]
    completions = llm.generate(tiny.prompts(40) * len(names), sampling=sampling)
    for name, completion in zip(names, completions, strict=True):
        tiny.assert_right([completion], source=adapted(name))
    return completions


def test_a_batch_mixes_adapters_and_shares_prefixes_only_within_each():
    llm, names = engine("a", "b"), ["a", None, "b"]
    first, again = assert_each_right(llm, names), assert_each_right(llm, names)
    assert [each.cached_tokens for each in first + again] == [0, 0, 0, 32, 32, 32]
    assert len({tuple(each.tokens) for each in first}) == 3
    (scores,) = llm.score([first[2].prompt_tokens + first[2].tokens], adapter="b")
    np.testing.assert_allclose(scores[-12:], first[2].logprobs, atol=1e-4)
    pairs = [(first[2].prompt_tokens, first[2].tokens[:count]) for count in (12, 3)]
    for index, likelihood in llm.score_continuations(pairs, adapter="b"):
        expected = sum(first[2].logprobs[: len(pairs[index][1])])
        assert likelihood == (pytest.approx(expected, abs=1e-3), True)


@pytest.mark.slow
@pytest.mark.parametrize("way", ["mesh", "loops", "draft", "layer groups", "update"])
def test_so_it_does_in_each_way_of_running(way, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: way == "loops")
    monkeypatch.setattr("jaxllm.engine.speculation.speculator._LEAST_SPEEDUP", 0)
    monkeypatch.setattr(compiler, "count_layer_groups", lambda *_: 1 + (way == "layer groups"))
    source = on_mesh("llama3-rope", (2, 2)) if way == "mesh" else None
    llm = engine("a", source=source, speculate=tiny.model() if way == "draft" else None)
    if way == "update":
        assert llm.stats.steps == 0
        llm.release()
        llm.update(tiny.model())
    llm.add_adapter("b", adapted("b"))
    assert_each_right(llm, ["b", "a", None, "a"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["gptq-v1-asym-actorder-g64", "phi3-longrope", "gemma3", "gpt2", "qwen2-moe"]
)
def test_so_it_does_with_forks_drafts_and_preemption_in_other_families(name, monkeypatch):
    monkeypatch.setattr("jaxllm.engine.speculation.speculator._LEAST_SPEEDUP", 0)
    base = functools.partial(on_mesh, name, (1, 2))
    models = {each: adapted(each, base) for each in (None, "d", "e")}
    adapters = {each: models[each] for each in "de"}
    llm = tiny.engine(base(), adapters=adapters, speculate="ngram", cache_tokens=6 * tiny.PAGE, max_len=32)
    sampling = [jaxllm.Sampling(adapter=each, n=2, max_tokens=12, ignore_eos=True, seed=0) for each in models]
    completions = llm.generate([tiny.prompts(5)[0] * 4] * 3, sampling=sampling)
    for index, model in enumerate(models.values()):
        for each in completions[2 * index : 2 * index + 2]:
            scores = jaxllm.score(model, np.array([each.prompt_tokens + each.tokens]))[0, -12:]
            np.testing.assert_allclose(each.logprobs, scores, atol=1e-4)
    assert llm.stats.tokens_drafted and llm.stats.pages_in_use == 0


def test_adapters_come_and_go_under_way_with_no_compilation(tmp_path):
    llm, _ = engine("a", "b"), adapted("c")
    assert_each_right(llm, ["a", "b"])
    stream = llm.stream(tiny.prompts(40)[0], adapter="a", max_tokens=12, **GREEDY)
    unstarted = llm.stream([5], adapter="b")
    next(stream)
    llm.remove_adapter("a")
    with pytest.raises(InputError, match="max_adapters is 2, and that many are in use"):
        llm.add_adapter("c", adapted("c"))
    llm.remove_adapter("b")
    with tiny.no_compilation():
        llm.add_adapter("b", adapted("c"))  # The same name and slot, but none of its pages.
        (new,) = llm.generate(tiny.prompts(40), adapter="b", max_tokens=12, **GREEDY)
    tiny.assert_right([new], source=adapted("c"))
    tiny.assert_right([list(stream)[-1].completion], source=adapted("a"))
    with pytest.raises(InputError, match="'b' was removed"):
        next(unstarted)
    jaxllm.save(adapted("b"), tmp_path / "b", format="peft")
    llm.add_adapter("saved", tmp_path / "b")
    tiny.assert_right(
        llm.generate(tiny.prompts(40), adapter="saved", max_tokens=9, **GREEDY), source=adapted("b")
    )
    assert llm.adapters == ["b", "saved"] and llm.stats.pages_in_use == 0


def test_what_does_not_fit_is_refused():
    llm, key = engine("a"), jax.random.key(0)
    shape = {"model_type": "llama", "vocab_size": 8, "hidden_size": 16, "intermediate_size": 16}
    other = jaxllm.init(shape | {"num_hidden_layers": 1, "num_attention_heads": 1}, key)
    trainable, frozen = jaxllm.split(adapted("b"))
    for name, source, cause in [
        ("a", adapted("b"), "no other adapter has"),
        ("x", tiny.model(), "has no adapters"),
        ("x", jaxllm.add_lora(tiny.model(), key, 9, targets="q"), "max_adapter_rank is 8"),
        ("x", jaxllm.add_lora(other, key, 2), "for another model"),
        ("x", jaxllm.combine(jax.tree.map(lambda x: x * np.nan, trainable), frozen), "not finite"),
    ]:
        with pytest.raises(ValueError, match=cause):
            llm.add_adapter(name, source)
    with pytest.raises(InputError, match=r"prompt 0: adapter must be None or one that was added \(a\)"):
        llm.generate([[5]], adapter="x")
    with pytest.raises(InputError, match="adapter must be None or"):
        llm.score([[5, 6]], adapter=["a"])
    with pytest.raises(ValueError, match="an adapter of its own"):
        engine("a", source=adapted("b"))
    assert llm.adapters == ["a"]


def test_the_server_lists_each_as_a_model():
    llm = engine("a", tokenizer=tiny.tokenizer())
    with servers.in_a_thread(llm) as server:
        client = server.client()
        base, name = (each.id for each in client.models.list())
        for model, adapter in ((base, None), (name, "a")):
            reply = client.completions.create(model=model, prompt="hi", temperature=0, echo=True, logprobs=0)
            (own,) = llm.generate("hi", adapter=adapter, temperature=0, max_tokens=16)
            (scores,) = llm.score("hi", adapter=adapter)
            assert reply.model == model
            np.testing.assert_allclose(
                reply.choices[0].logprobs.token_logprobs[1:], [*scores, *own.logprobs], atol=1e-4
            )


def test_the_command_serves_them(tmp_path):
    jaxllm.save(adapted("a"), tmp_path / "a", format="peft")
    flags = "--model", str(tiny.CHECKPOINT), "--adapters", f"a={tmp_path / 'a'}"
    with servers.as_the_command_would(*flags) as (client, _):
        assert [each.id for each in client.models.list()][1:] == ["a"]


def test_a_line_of_the_commands_input_chooses_one(tmp_path):
    for name in "ab":
        jaxllm.save(adapted(name), tmp_path / name, format="peft")
    prompt, names = tiny.prompts(9)[0], ["b", None, "a"]
    lines = "\n".join(json.dumps({"prompt": prompt, "adapter": name}) for name in names)
    command = ["generate", "--input=-", f"--model={tiny.CHECKPOINT}", "--json", "--max-tokens=4", *tiny.FLAGS]
    both = [f"--adapters={name}={tmp_path / name}" for name in "ab"]
    for name, result in zip(names, results_of(run(*command, *both, input=lines)), strict=True):
        tiny.assert_right(
            [jaxllm.Completion(**{key: result[key] for key in list(result)[2:]})], False, adapted(name)
        )
    assert "line 1: the adapter 'b' is not among --adapters (a)" in run(*command, both[0], input=lines).stderr
    command += [*both, f"--output={tmp_path / 'out.jsonl'}"]
    assert run(*command, input=lines).exit_code == run(*command, input=lines).exit_code == 0
    jaxllm.save(adapted("c"), tmp_path / "b", format="peft", overwrite=True)
    assert "another adapter named 'b'" in run(*command, input=lines).stderr
