"""Tokens and logprobs do not depend on how many decoding steps shared a launch."""

import jax
import numpy as np
import pytest
from checkpoints import on_mesh

import jaxllm
from engine import tiny
from jaxllm.engine.execution.shapes import MultiStepShape

pytestmark = pytest.mark.slow

OPTIONS = [
    {},
    {"top_p": 0.9, "n": 2},
    {"top_k": 20, "repetition_penalty": 1.3, "top_logprobs": 2, "min_tokens": 9},
]


@pytest.fixture
def launch_together(monkeypatch):
    """As on a GPU, for the engines that start from now on."""

    def enable():
        monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: True)

    return enable


def launched_together(llm):
    return any(isinstance(shape, MultiStepShape) for shape in llm._engine._started().runner.compiler.compiled)


def written_positions(llm):
    keys = np.asarray(llm._engine._started().runner._pages[0])
    return keys.astype(bool).any((1, 2, 4)).sum()


def on_the_kernels(family, quantize=None):
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "vocab_size": 1024, "num_hidden_layers": 6}
    heads = {"num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64, "sliding_window": 100}
    return jaxllm.init({"model_type": family} | sizes | heads, jax.random.key(0), quantize=quantize)


def complete(llm, options, lengths=(70, 21, 45)):
    sampling = [
        jaxllm.Sampling(max_tokens=count, seed=count, stop_token_ids=[7, 8], **options) for count in lengths
    ]
    return llm.generate(tiny.prompts(40, 3, 17)[: len(lengths)], sampling=sampling)


@pytest.mark.parametrize(
    ("name", "sizes", "options"),
    [
        ("llama3-rope", (2, 2), OPTIONS[0]),
        ("gemma3", (1, 1), OPTIONS[1]),
        ("phi3-longrope", (1, 1), OPTIONS[2]),
    ],
)
def test_the_results_are_those_of_single_steps(name, sizes, options, launch_together):
    desired = complete(tiny.engine(on_mesh(name, sizes)), options)
    launch_together()
    llm = tiny.engine(on_mesh(name, sizes))
    for ours, theirs in zip(complete(llm, options), desired, strict=True):
        assert (ours.tokens, ours.finish_reason) == (theirs.tokens, theirs.finish_reason)
        np.testing.assert_allclose(ours.logprobs, theirs.logprobs, atol=1e-4, rtol=0)
    assert launched_together(llm) and llm.stats.pages_in_use == 0


def test_the_device_ends_a_launch_at_a_stop_token_and_that_ones_page_is_not_reused(launch_together):
    (prompt,), options = tiny.prompts(tiny.PAGE + 2), {"max_tokens": 60, "seed": 1, "ignore_eos": True}
    tokens = tiny.engine().generate([prompt], **options)[0].tokens[: tiny.PAGE - 2]  # They fill a page.
    assert tokens[-1] not in tokens[:-1]
    launch_together()
    llm = tiny.engine()
    assert llm.generate([prompt], stop_token_ids=tokens[-1:], **options)[0].tokens == tokens
    assert written_positions(llm) == len(prompt + tokens) - 1
    (later,) = llm.generate([prompt + tokens + [5]], max_tokens=4, temperature=0)
    assert later.cached_tokens == tiny.PAGE
    tiny.assert_right([later])


def test_a_prompt_may_end_with_a_stop_token(launch_together):
    launch_together()
    tiny.assert_right(tiny.engine().generate([[7]], max_tokens=12, temperature=0, stop_token_ids=[7]))


def test_a_stream_has_a_piece_for_each_token_and_warmup_foresees_the_launches(launch_together):
    launch_together()
    llm, options = tiny.engine(), {"max_tokens": 30, "temperature": 0, "ignore_eos": True}
    llm.warmup(tiny.prompts(5), **options)
    with tiny.no_compilation():
        pieces = list(llm.stream(tiny.prompts(5)[0], **options))
    assert [len(piece.tokens) for piece in pieces] == [1] * 30 and launched_together(llm)
    tiny.assert_right([pieces[-1].completion])


def test_a_stream_gives_every_token_before_logits_that_are_not_finite(launch_together):
    model, (prompt,), options = (
        tiny.model(),
        tiny.prompts(9),
        {"max_tokens": 40, "seed": 3, "ignore_eos": True},
    )
    tokens = list(tiny.engine().stream(prompt, **options))[-1].completion.tokens
    last = next(i for i in range(11, 16) if tokens[i] not in prompt + tokens[:i])
    launch_together()
    llm, streamed = tiny.engine(model.replace(embedding=model.embedding.at[tokens[last]].set(np.nan))), []
    with pytest.raises(FloatingPointError):
        for piece in llm.stream(prompt, **options):
            streamed += piece.tokens
    assert streamed == tokens[: last + 1] and launched_together(llm)


@pytest.mark.gpu
@pytest.mark.parametrize("options", OPTIONS, ids=["plain", "top_p", "all"])
@pytest.mark.parametrize("quantize", [None, "int4"])
def test_on_the_kernels_the_bits_are_those_of_single_steps(quantize, options, monkeypatch):
    model = on_the_kernels("gemma3_text" if options else "qwen3", quantize)
    prompts, options = tiny.prompts(40, 130), options | {"max_tokens": 150, "seed": 0, "ignore_eos": True}
    together = jaxllm.LLM(model, cache_tokens=4096)
    ours = together.generate(prompts, **options)
    monkeypatch.setattr("jaxllm.engine.loop.gains_from_multi_step", lambda model: False)
    theirs = jaxllm.LLM(model, cache_tokens=4096).generate(prompts, **options)
    np.testing.assert_array_equal(*([each.logprobs for each in run] for run in (ours, theirs)))
    assert ours == theirs and launched_together(together)


@pytest.mark.gpu
def test_on_the_kernels_a_stop_token_ends_the_launch():
    llm = jaxllm.LLM(on_the_kernels("qwen3"), cache_tokens=64, prefix_cache=False)
    prompts, options = tiny.prompts(9), {"max_tokens": 50, "seed": 0, "ignore_eos": True}
    (whole,) = llm.generate(prompts, **options)
    llm.release()
    llm.update(on_the_kernels("qwen3"))  # With an empty cache.
    (cut,) = llm.generate(prompts, stop_token_ids=[whole.tokens[11]], **options)
    assert (cut.tokens, cut.logprobs) == (whole.tokens[:12], whole.logprobs[:12])
    assert written_positions(llm) == 9 + 11
