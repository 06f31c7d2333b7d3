"""A first call compiles what it will need while it runs, and no more."""

import pytest

import jaxllm
from engine import tiny
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.packing import ForwardShape

pytestmark = pytest.mark.slow

SIZES = {"max_batch": 8, "max_len": 256, "cache_tokens": 1024}


@pytest.fixture
def events(monkeypatch):
    """Each program that is lowered or called, in order."""
    seen, lower, get = [], Compiler._lower, Compiler.__getitem__

    def called(compiler, program):
        compiled = get(compiler, program)
        seen.append(("called", program))
        return compiled

    monkeypatch.setattr(Compiler, "_lower", lambda c, each: seen.append(("lowered", each)) or lower(c, each))
    monkeypatch.setattr(Compiler, "__getitem__", called)
    return seen


def decode_sizes(events, kind):
    return [p.tokens for k, p in events if k == kind and isinstance(p, ForwardShape) and p.decode]


def complete(llm, lengths, **options):
    sampling = [jaxllm.Sampling(max_tokens=n, seed=n, ignore_eos=True, **options) for n in lengths]
    return llm.generate(tiny.prompts(*[5] * len(lengths)), sampling=sampling)


def test_later_sizes_are_started_early_and_change_no_bit(events):
    llm, lengths = tiny.engine(prefix_cache=False, **SIZES), [20, 20, 20, 30, 40]
    first = complete(llm, lengths)
    lowered, called = ([p for k, p in events if k == kind] for kind in ("lowered", "called"))
    assert lowered == list(dict.fromkeys(called)) and decode_sizes(events, "lowered") == [8, 4, 1]
    assert decode_sizes(events[: events.index(("lowered", lowered[-1]))], "called").count(8) < 10
    assert complete(llm, lengths) == first
    tiny.assert_right(first, greedy=False)


def test_the_first_smaller_size_after_stop_tokens_starts_the_others(events):
    def stopping_after(count):
        """It is free to draw token 7 from then on, and all but certain to."""
        return jaxllm.Sampling(max_tokens=60, min_tokens=count, logit_bias={7: 100}, stop_token_ids=[7])

    sampling = [stopping_after(count) for count in (9, 9, 9, 30, 50)]
    tiny.engine(**SIZES).generate(tiny.prompts(*[5] * 5), sampling=sampling)
    (smallest,) = (i for i, event in enumerate(events) if decode_sizes([event], "lowered") == [1])
    before, in_all = (decode_sizes(some, "called") for some in (events[:smallest], events))
    assert before.count(8) == in_all.count(8) > 5 and before.count(4) < 4 and in_all.count(4) > 15


def test_the_end_of_a_long_run_compiles_no_smaller_size(events):
    completions = complete(tiny.engine(**SIZES), [200, 208])
    assert decode_sizes(events, "lowered") == [4]
    assert [len(each.tokens) for each in completions] == [200, 208]
