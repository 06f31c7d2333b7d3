"""The engine on a mesh with a data axis."""

import functools

import jax
import numpy as np
import pytest

import jaxllm
from engine import tiny
from jaxllm.engine.execution.shapes import Shapes
from jaxllm.engine.limits import Limits
from jaxllm.engine.options import Sampling
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling.replicas import Replicas

four_devices = pytest.mark.skipif(jax.device_count() < 4, reason="needs four devices")


@functools.cache
def model():
    return jaxllm.load(tiny.CHECKPOINT, dtype="float32", mesh=jaxllm.make_mesh(data=2, model=2))


def assigned(prompts, replicas=None, **limits):
    sizes = {"max_len": 64, "max_batch": 64, "max_batch_tokens": 512, "pages": 256, "page_size": 4}
    replicas = replicas or Replicas(Limits(**sizes, replicas=4, **limits))
    requests = [GenerationRequest(0, prompt, Sampling(), 64) for prompt in prompts]
    replicas.add(requests)
    return [request.replica for request in requests], replicas


def test_prompts_that_share_most_of_their_tokens_stay_together():
    prompts = [[stem] * 12 + [tail] * 4 for tail in range(3) for stem in range(4)]
    assert assigned(prompts)[0] == [0, 1, 2, 3] * 3
    assert assigned(sorted(prompts))[0] == sorted([0, 1, 2, 3] * 3)
    assert assigned(sorted(prompts), prefix_cache=False)[0] == [0, 1, 2, 3] * 3


def test_a_later_prompt_goes_where_its_prefix_is_cached():
    _, replicas = assigned([[stem] * 12 for stem in range(4)])
    replicas.schedule()
    assert assigned([[2] * 12 + [7] * 4, [1] * 9], replicas)[0] == [2, 1]


@pytest.mark.parametrize("shared", [4, 28])
def test_a_common_system_prompt_leaves_no_replica_idle(shared):
    places, _ = assigned([[0] * shared + [tail] * (32 - shared) for tail in range(40)])
    assert np.bincount(places).tolist() == [10] * 4


@four_devices
def test_replicas_share_the_work_and_change_no_result():
    llm, one = tiny.engine(model()), tiny.engine()
    prompts = tiny.prompts(21, 3, 40, 17)
    options = {"n": 2, "max_tokens": 6, "seed": 0, "presence_penalty": 1.0, "ignore_eos": True}
    completions = llm.generate(prompts, **options)
    tiny.assert_right(completions, greedy=False)
    assert [c.tokens for c in completions] == [c.tokens for c in one.generate(prompts, **options)]
    stats = llm.stats
    assert stats.steps < 0.7 * one.stats.steps
    assert (stats.pages_total, stats.pages_in_use) == (2 * one.stats.pages_total, 0)
    assert stats.tokens_prefilled == sum(map(len, prompts))
    for actual, desired in zip(llm.score(prompts), one.score(prompts), strict=True):
        np.testing.assert_allclose(actual, desired, atol=1e-4)


@four_devices
def test_beams_stay_with_their_prompt():
    llm, prompts = tiny.engine(model()), tiny.prompts(21, 18)
    searches = llm.beam_search(prompts, width=2, max_tokens=4)
    assert llm.stats.tokens_prefilled == sum(map(len, prompts))
    for actual, desired in zip(
        searches, tiny.engine().beam_search(prompts, width=2, max_tokens=4), strict=True
    ):
        assert [beam.tokens for beam in actual] == [beam.tokens for beam in desired]


@four_devices
def test_preemption_on_one_replica_while_the_other_idles():
    llm = tiny.engine(model())
    limits = Limits(max_len=128, max_batch=4, max_batch_tokens=32, pages=8, page_size=tiny.PAGE, replicas=2)
    replicas = llm._engine._started().replicas
    replicas.__init__(limits)  # A pool smaller than its arrays, so that the programs stay the same.
    completions = llm.generate(
        tiny.prompts(9), n=4, max_tokens=40, seed=1, presence_penalty=0.5, ignore_eos=True
    )
    assert llm.stats.preemptions and not llm.stats.pages_in_use
    tiny.assert_right(completions, greedy=False)


@four_devices
def test_warmup_rehearses_the_very_steps_of_a_call_that_joins_in_batches(monkeypatch):
    llm, forward, steps = tiny.engine(model()), Shapes.forward, []
    prompts = tiny.prompts(*range(1, 60, 2))
    sampling = [Sampling(max_tokens=1 + index**2 % 11, ignore_eos=True) for index in range(len(prompts))]

    def noting_forward(shapes, step):
        steps.append(tuple(tuple((each.request.index, each.start) for each in plan.chunks) for plan in step))
        return forward(shapes, step)

    monkeypatch.setattr(Shapes, "forward", noting_forward)
    llm.warmup(prompts, sampling=sampling)
    rehearsed = steps.copy()
    steps.clear()
    llm.generate(prompts, sampling=sampling)
    assert steps == rehearsed
