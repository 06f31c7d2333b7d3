"""A first call compiles what it will need while it runs, and no more."""

import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import pytest

import jaxllm
from engine import tiny
from jaxllm.engine.execution.compile_queue import _BACKGROUND
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.packing import ForwardShape

pytestmark = pytest.mark.slow

SIZES = {"max_batch": 8, "max_len": 256, "cache_tokens": 1024}
LENGTHS = [20, 20, 20, 30, 40]


@pytest.fixture
def lowered(monkeypatch):
    """For each program, whether it was lowered in the background. Steps wait for that, to leave no race."""
    seen, lower, start = {}, Compiler._lower, Compiler.start_in_background

    def record(compiler, program):
        seen[program] = threading.current_thread() is not threading.main_thread()
        return lower(compiler, program)

    def start_and_wait(compiler, foreseen):
        start(compiler, foreseen)
        _BACKGROUND.submit(int).result()

    monkeypatch.setattr(Compiler, "_lower", record)
    monkeypatch.setattr(Compiler, "start_in_background", start_and_wait)
    return seen


def decode_sizes(lowered):
    return {
        each.tokens: ahead
        for each, ahead in lowered.items()
        if isinstance(each, ForwardShape) and each.decode
    }


def complete(llm, lengths):
    sampling = [jaxllm.Sampling(max_tokens=n, seed=n, ignore_eos=True) for n in lengths]
    return llm.generate(tiny.prompts(*[5] * len(lengths)), sampling=sampling)


def test_all_that_the_first_step_does_not_need_is_lowered_in_the_background_and_used(lowered):
    llm = tiny.engine(**SIZES)
    complete(llm, LENGTHS)
    assert decode_sizes(lowered) == {8: True, 4: True, 1: True} and list(lowered.values()).count(False) == 2
    assert set(lowered) == set(llm._engine._started().runner.compiler.compiled)


def test_a_first_call_gives_the_bits_of_later_ones_and_leaves_the_interpreter_as_it_was():
    llm, interval = tiny.engine(prefix_cache=False, **SIZES), sys.getswitchinterval()
    first = complete(llm, LENGTHS)
    _BACKGROUND.submit(int).result()
    assert gc.isenabled() and sys.getswitchinterval() == interval
    assert complete(llm, LENGTHS) == first
    tiny.assert_right(first, greedy=False)


def test_settings_of_the_callers_thread_reach_every_program(lowered):
    with jax.default_matmul_precision("highest"):
        complete(tiny.engine(**SIZES), LENGTHS)
    assert decode_sizes(lowered) == {8: False, 4: False, 1: False}


def test_the_first_smaller_size_after_stop_tokens_starts_the_others(lowered):
    def stopping_after(count):
        """It is free to draw token 7 from then on, and all but certain to."""
        return jaxllm.Sampling(max_tokens=60, min_tokens=count, logit_bias={7: 100}, stop_token_ids=[7])

    sampling = [stopping_after(count) for count in (9, 9, 9, 30, 50)]
    tiny.engine(**SIZES).generate(tiny.prompts(*[5] * 5), sampling=sampling)
    assert decode_sizes(lowered) == {8: True, 4: False, 1: True}


def test_the_end_of_a_long_run_compiles_no_smaller_size(lowered):
    llm = tiny.engine(**SIZES)
    assert [len(each.tokens) for each in complete(llm, [200, 208])] == [200, 208]
    assert list(decode_sizes(lowered)) == [4]
    llm.generate([[5]], max_tokens=4)  # The next call owes nothing to that one.
    assert list(decode_sizes(lowered)) == [4, 1]


def test_warmup_and_a_call_may_want_the_same_programs_at_once():
    llm, prompts = tiny.engine(**SIZES), tiny.prompts(9, 3)
    with ThreadPoolExecutor(1) as thread:
        warming = thread.submit(llm.warmup, prompts, max_tokens=4, temperature=0)
        tiny.assert_right(llm.generate(prompts, max_tokens=4, temperature=0))
        warming.result()
