"""Threads, cancellation, new weights, compilation and memory."""

import gc
import io
import signal
import threading
import time
import weakref
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from checkpoints import blueprint_of
from flax import serialization

import jaxllm
from engine import tiny
from engine.tiny import PAGE
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.limits import EngineOptions, Limits
from jaxllm.engine.request import ScoreRequest
from jaxllm.engine.scheduling.inbox import Call, Inbox
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.model.placement import place

GREEDY = {"temperature": 0, "ignore_eos": True}


def assert_idle_and_usable(llm):
    stats = llm.stats
    assert (stats.pages_in_use, stats.running, stats.waiting) == (0, 0, 0)
    tiny.assert_right(llm.generate(tiny.prompts(70, 5), max_tokens=3, **GREEDY))


def test_a_small_call_does_not_wait_for_a_huge_one_and_update_finishes_it_first():
    llm = jaxllm.LLM(tiny.model(), max_batch=2, progress=False)
    prompts, finished, seen = tiny.prompts(*[5] * 40), [], []

    def on_result(index, _):
        finished.append(index)
        if len(finished) == 1:
            llm.generate(prompts[:1], max_tokens=2, **GREEDY)
            seen.append(llm.stats.tokens_generated)
            llm.release()

    tiny.assert_right(llm.generate(prompts, max_tokens=2, on_result=on_result, **GREEDY))
    assert seen[0] < 24 and sorted(finished) == list(range(40))


def test_a_small_call_does_not_wait_for_a_huge_score(monkeypatch):
    llm = tiny.engine()
    with ThreadPoolExecutor(1) as thread:
        later = []

        def call_beside():
            later.append(thread.submit(llm.generate, [[5]], max_tokens=1))
            while not llm._engine._inbox._changes:
                time.sleep(0.001)

        after_launch(monkeypatch, 1, call_beside)
        order, place = [], Scheduler._place
        monkeypatch.setattr(
            Scheduler, "_place", lambda *given: (order.append(given[1].prompt), place(*given))
        )
        assert len(llm.score(tiny.prompts(*[5] * 41))) == 41
    assert len(later[0].result()) == 1 and order.index([5]) <= 3 * llm.limits.max_batch


def test_a_steady_flow_of_small_calls_does_not_starve_a_large_one():
    limits = tiny.engine().limits
    inbox, replicas = Inbox(None), Replicas(limits)

    def call(batches, size):
        requests = [[ScoreRequest(0, [5]) for _ in range(size)] for _ in range(batches)]
        inbox.submit(made := Call(iter(requests), batches * size), ())
        inbox.read(replicas)
        return made

    large = call(3, limits.max_batch)
    for _ in range(2 * limits.max_batch):
        assert large.unmade
        call(1, 1)
    assert not large.unmade


def test_update_succeeds_beside_a_call_made_after_release(monkeypatch):
    llm, submit = tiny.engine(), Inbox.submit
    llm.generate([[5]], max_tokens=1)
    llm.release()
    # As if another thread took its turn just then.
    monkeypatch.setattr(Inbox, "submit", lambda *given: (submit(*given), llm.update(tiny.model())))
    tiny.assert_right(llm.generate([[5]], max_tokens=3, **GREEDY))


def after_launch(monkeypatch, number, action):
    """Calls `action` just after a step has donated the cache."""
    launch, count = Runner.launch, iter(range(1, 10**6))

    def launch_then_act(runner, plan):
        launched = launch(runner, plan)
        if next(count) == number:
            action()
        return launched

    monkeypatch.setattr(Runner, "launch", launch_then_act)


def test_the_calls_of_several_threads_share_steps():
    llm, together = tiny.engine(), threading.Barrier(4)

    def call(prompt):
        stream = llm.stream(prompt, max_tokens=80, **GREEDY)
        next(stream)
        together.wait()
        return [list(stream)[-1].completion, *llm.generate([prompt], max_tokens=4, **GREEDY)]

    with ThreadPoolExecutor(4) as threads:
        for completions in threads.map(call, tiny.prompts(3, 9, 20, 33)):
            tiny.assert_right(completions)
    assert llm.stats.steps < 2 * 80 and llm.stats.pages_in_use == 0


@pytest.mark.parametrize("step", [1, 3, 6], ids=["mid-prefill", "first token", "decoding"])
def test_ctrl_c_cancels_the_call_and_leaves_the_engine_usable(monkeypatch, step):
    llm = tiny.engine()
    after_launch(monkeypatch, step, lambda: signal.raise_signal(signal.SIGINT))
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits none.
    try:
        with pytest.raises(KeyboardInterrupt):
            llm.generate(tiny.prompts(70, 5, 5, 5), n=2, **GREEDY)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
    assert llm.stats.steps == step
    assert_idle_and_usable(llm)


def test_dropping_a_stream_cancels_it_in_any_state():
    llm = tiny.engine()
    for pieces in (0, 1, 5, 8):
        stream = llm.stream(tiny.prompts(70)[0], max_tokens=8, **GREEDY)
        for _ in range(pieces):
            next(stream)
        if pieces % 2:
            stream.close()
            stream.close()
        del stream
        assert_idle_and_usable(llm)


def test_an_error_in_on_result_cancels_the_rest():
    llm = tiny.engine()
    with pytest.raises(ZeroDivisionError):
        llm.generate(tiny.prompts(*[5] * 9), max_tokens=3, on_result=lambda *_: 1 / 0)
    assert_idle_and_usable(llm)


def test_a_failed_step_reaches_every_caller_and_the_next_call_works(monkeypatch):
    def fail():
        llm._engine._started().runner._previous.delete()  # On a GPU, a failed step's results are unusable.
        raise jax.errors.JaxRuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate")

    llm = tiny.engine()
    bystander = llm.stream([5], **GREEDY)
    next(bystander)
    after_launch(monkeypatch, 2, fail)
    with pytest.raises(MemoryError, match=r"lower cache_tokens \(512\).* max_batch_tokens \(32\)"):
        llm.generate(tiny.prompts(70), n=2)
    with pytest.raises(RuntimeError, match=r"another call.*ran out of memory"):
        list(bystander)
    assert_idle_and_usable(llm)


def test_submitted_jobs_give_all_their_news_in_one_piece_a_sample():
    llm, prompts = tiny.engine(tokenizer=tiny.tokenizer()), tiny.prompts(5, 9)
    options = {"max_tokens": 9, "top_logprobs": 2, **GREEDY}
    job, dropped = llm.submit(prompts, **options), llm.submit(prompts, max_tokens=100, **GREEDY)
    assert job.take() == [] and llm.stats.steps == 0
    assert all(llm.step() for _ in range(4)) and job.has_news and not job.has_ending
    early = job.take()
    dropped.close()
    while llm.step():
        pass
    assert job.has_ending and llm.stats.steps < 20
    for first, last in zip(early, job.take(), strict=True):
        assert len(first.tokens) == 3 and first.sample == last.sample
        for field in ("text", "tokens", "logprobs", "top_logprobs"):
            assert getattr(first, field) + getattr(last, field) == getattr(last.completion, field)
        tiny.assert_right([last.completion], greedy=False)
    assert job.done and llm.stats.pages_in_use == 0


def test_update_takes_new_weights_without_compiling_or_a_stale_cache():
    llm, prompts = tiny.engine(), tiny.prompts(3 * PAGE)
    other = jax.tree.map(lambda array: array * 0.9, tiny.model())
    (before,) = llm.generate(prompts, max_tokens=8, **GREEDY)
    under_way = llm.stream(prompts[0], max_tokens=8, **GREEDY)
    next(under_way)
    with tiny.no_compilation():
        llm.update(other)
        (after,) = llm.generate(prompts, max_tokens=8, **GREEDY)
    assert [after] == tiny.engine(other).generate(prompts, max_tokens=8, **GREEDY)
    assert after.logprobs != before.logprobs and llm.model is other
    tiny.assert_right([list(under_way)[-1].completion])  # It ended on the weights that it began with.


@pytest.mark.parametrize("kind", ["generate", "beam_search"])
def test_update_waits_for_earlier_calls_and_later_ones_wait_for_it(kind, monkeypatch):
    llm, (prompt,) = tiny.engine(), tiny.prompts(5)
    other = jax.tree.map(lambda array: array * 0.9, tiny.model())
    with ThreadPoolExecutor(1) as thread:
        updates, later = [], []

        def update_then_submit():
            updates.append(thread.submit(llm.update, other))
            time.sleep(0.5)  # For it to begin. This thread has the turn, so it cannot end.
            later.append(llm.submit([prompt], max_tokens=100, streamed=False, **GREEDY))

        after_launch(monkeypatch, 2, update_then_submit)
        if kind == "generate":
            tiny.assert_right(llm.generate([prompt], max_tokens=8, **GREEDY))
        else:
            for beams in llm.beam_search([prompt] * 3, width=2, max_tokens=8):  # Two searches fill a batch.
                tiny.assert_right(beams, greedy=False)
        updates[0].result()
    (job,) = later
    assert not job.has_news
    while llm.step():
        pass
    tiny.assert_right([piece.completion for piece in job.take()], source=other)


@pytest.mark.parametrize("options", [{}, {"quantize": "int4", "mesh": "auto"}], ids=["float", "int4"])
def test_a_model_runs_after_a_stay_on_the_host(options, tmp_path):
    model, prompts = jaxllm.load(tiny.CHECKPOINT, dtype="float32", **options), tiny.prompts(5)
    restored = serialization.from_bytes(model, serialization.to_bytes(model))
    llm = tiny.engine(jax.device_get(model), speculate=restored)
    tiny.assert_right(llm.generate(prompts, max_tokens=3, **GREEDY), source=model)
    llm.update(restored)
    tiny.assert_right(llm.generate(prompts, max_tokens=3, **GREEDY), source=restored)
    jaxllm.save(jaxllm.add_lora(restored, jax.random.key(0), rank=2), tmp_path / "saved")
    merged = jaxllm.merge_lora(jax.device_get(jaxllm.load(tmp_path / "saved", dtype="float32")))
    np.testing.assert_allclose(tiny.logits(prompts[0], merged), tiny.logits(prompts[0], model), atol=1e-4)


def device_bytes():
    return sum(array.nbytes for array in jax.live_arrays())


def test_release_and_dropping_free_the_device_without_the_garbage_collector():
    tiny.engine().generate([[5]], max_tokens=2, presence_penalty=1.0)
    gc.collect()
    gc.disable()
    try:
        baseline = device_bytes()
        weights = jax.tree.map(lambda array: array + 0, tiny.model())
        with_weights = device_bytes()
        llm = tiny.engine(weights)
        assert device_bytes() == with_weights  # No copy, and no pool until it is used.
        llm.generate([[5]], max_tokens=2, presence_penalty=1.0)
        assert device_bytes() > with_weights
        borrowed = weakref.ref(weights.embedding)
        del weights
        llm.release()
        assert borrowed() is None and device_bytes() - baseline < 100
        with pytest.raises(RuntimeError, match="released"):
            llm.score([[5, 6]])
        with pytest.raises(RuntimeError, match="released"):
            llm.stream([5, 6])
        with tiny.no_compilation():
            llm.update(tiny.model())
        assert llm.generate([[5]], max_tokens=2, **GREEDY) == tiny.engine().generate(
            [[5]], max_tokens=2, **GREEDY
        )
        del llm
        assert device_bytes() == baseline
    finally:
        gc.enable()


def test_nothing_compiles_after_warmup():
    llm = tiny.engine(max_len=120, tokenizer=tiny.tokenizer())  # Bodies that no other test has compiled.
    llm.warmup()
    variants = [
        {},
        {"top_p": 0.5, "n": 3},
        {"top_k": 4, "min_p": 0.1},
        {"top_logprobs": 7},
        {"min_tokens": 2},
    ]
    with tiny.no_compilation():
        for count, options in enumerate(variants, 1):
            llm.generate(tiny.prompts(*range(1, 20 * count, 20), seed=count), max_tokens=4, **options)
        llm.score(tiny.prompts(1, 50))
        llm.embed(tiny.prompts(1, 50), pooling="mean")
        llm.beam_search(tiny.prompts(7), width=3, max_tokens=3)


@pytest.mark.parametrize("option", ["top_p", "repetition_penalty"])
def test_warmup_for_one_call_compiles_just_its_programs(option):
    prompts, options = tiny.prompts(40, 3, 9), {"n": 2, "max_tokens": 6, option: 0.9, "ignore_eos": True}
    warm, cold = tiny.engine(), tiny.engine()
    warm.warmup(prompts, **options)
    compiled = warm.stats.programs_compiled
    assert warm.stats.steps == 0
    for llm in (warm, cold):
        llm.generate(prompts, **options)
        assert llm.stats.programs_compiled == compiled
    warm.warmup([])
    assert warm.stats.programs_compiled == compiled


def test_a_first_call_compiles_two_bodies_and_one_head():
    llm = tiny.engine()
    llm.generate(tiny.prompts(20), max_tokens=8, ignore_eos=True)
    assert llm.stats.programs_compiled == 3


def test_default_sizes_follow_the_devices_memory():
    model = place(blueprint_of("qwen3-8b"))
    token_bytes = 36 * 2 * 8 * 128 * 4
    large = Limits.choose(model, EngineOptions(), (64 * 10**9, 58 * 10**9))
    assert (large.max_batch, large.max_batch_tokens, large.max_len) == (512, 8192, model.config.max_len)
    assert 45e9 < large.pages * large.page_size * token_bytes < 52e9
    small = Limits.choose(model, EngineOptions(), (12 * 10**9, 5 * 10**9))
    assert small.max_len == small.pages * small.page_size < 4e9 / token_bytes
    with pytest.raises(ValueError, match="nothing for the KV cache"):
        Limits.choose(model, EngineOptions(), (12 * 10**9, 10**9))
    with pytest.raises(ValueError, match="cache_tokens=100000 takes"):
        Limits.choose(model, EngineOptions(cache_tokens=100_000), (12 * 10**9, 5 * 10**9))


@pytest.mark.parametrize("progress", [True, False])
@pytest.mark.parametrize("place", ["terminal", "notebook", "log"])
def test_a_long_call_shows_its_progress_but_not_in_a_log(monkeypatch, progress, place):
    module = "ipykernel.iostream" if place == "notebook" else "io"
    stream = type("Stream", (io.StringIO,), {"__module__": module, "isatty": lambda _: place == "terminal"})()
    monkeypatch.setattr("sys.stderr", stream)
    monkeypatch.setattr("jaxllm.progress._AFTER_SECONDS", 0)
    tiny.engine(progress=progress).generate([[5], [6], [7]], max_tokens=2)
    assert "3/3" in stream.getvalue() if progress and place != "log" else not stream.getvalue()


def test_more_streams_than_a_step_wakes_all_end_though_the_others_leave():
    llm, prompts = tiny.engine(), tiny.prompts(*[3] * 30)

    def read(index):
        stream = llm.stream(prompts[index], max_tokens=12, **GREEDY)
        return list(stream)[-1].completion if index % 3 == 0 else (next(stream), stream.close())

    with ThreadPoolExecutor(len(prompts)) as threads:
        tiny.assert_right(list(threads.map(read, range(len(prompts)), timeout=120))[::3])


def test_donated_adapters_are_noticed_though_the_engine_has_a_copy(monkeypatch):
    def copied(model):
        trainable, frozen = jaxllm.split(model)
        return jaxllm.combine(jax.tree.map(lambda array: array + 0, trainable), frozen)

    monkeypatch.setattr("jaxllm.engine.execution.runner.with_rounded_adapters", copied)
    model = jaxllm.add_lora(tiny.model(), jax.random.key(0), 2)
    llm = tiny.engine(model)
    llm.generate([[5]], max_tokens=1)
    model.layers[0].ffn.down.lora.b.delete()
    with pytest.raises(ValueError, match=r"down\.lora\.b was donated or deleted"):
        llm.generate([[5]], max_tokens=1)
