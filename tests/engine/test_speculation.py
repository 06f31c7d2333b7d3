"""Drafting changes how many steps a call takes, and nothing else."""

import functools
import shutil

import jax
import numpy as np
import pytest
from scipy import special, stats

import jaxllm
from engine import tiny
from jaxllm.engine.execution.compiler import Compiler
from jaxllm.engine.execution.launched import Launched
from jaxllm.engine.execution.runner import Runner
from jaxllm.engine.request import GenerationRequest
from jaxllm.engine.scheduling import costs
from jaxllm.engine.speculation.draft_model import DraftModel
from jaxllm.engine.speculation.ngrams import Ngrams
from jaxllm.model.placement import imagined_on

GREEDY = {"temperature": 0, "ignore_eos": True}
SAMPLED = {"temperature": 0.7, "seed": 0, "ignore_eos": True}
# Few tokens to choose from, so that the text repeats itself as real text does.
NARROW = {"logit_bias": dict.fromkeys(b"abc", 30.0)}
PENALISED = {"repetition_penalty": 1.3, "frequency_penalty": 0.3, "presence_penalty": 0.5, "top_logprobs": 3}


@pytest.fixture(autouse=True)
def cheap_drafts(monkeypatch):
    """The tiny model is priced as a large one on a GPU would be, beside a far smaller draft."""
    monkeypatch.setattr(costs, "_CPU", costs.Chip(1e18, 1e18, 0.0, 1.0, 0.1))
    monkeypatch.setattr(DraftModel, "prices", lambda *_: {depth: 0.1 * depth for depth in range(1, 8)})


def noisy(model, amount):
    """The same programs serve it, and it agrees with `model` less as `amount` grows."""
    rng = np.random.default_rng(0)

    def shake(array):
        shaken = np.asarray(array) * (1 + amount * rng.standard_normal(array.shape, np.float32))
        return jax.device_put(shaken, array.sharding)

    return jax.tree.map(shake, model)


@functools.cache
def draft():
    return noisy(tiny.model(), 0.03)


@pytest.fixture(params=["waiting", "ahead"])
def ngram(request, monkeypatch):
    if request.param == "ahead":
        make_waiting_dear(monkeypatch)
    return "ngram"


@pytest.fixture(params=["ngram", "ngram ahead", "model"])
def speculate(request, monkeypatch):
    if request.param == "ngram ahead":
        make_waiting_dear(monkeypatch)
    return draft() if request.param == "model" else "ngram"


def make_waiting_dear(monkeypatch):
    monkeypatch.setattr(costs, "_CPU", costs._CPU._replace(wait_seconds=0.6))


@pytest.fixture
def predictable(speculate):
    """Options under which many drafts are right. A draft model does not see a bias."""
    return NARROW if speculate == "ngram" else {}


def assert_same(completions, expected):
    for actual, desired in zip(completions, expected, strict=True):
        for name in ("tokens", "text", "finish_reason", "stop_reason"):
            assert getattr(actual, name) == getattr(desired, name)
        np.testing.assert_allclose(actual.logprobs, desired.logprobs, atol=1e-4)
        np.testing.assert_allclose(actual.sampling_logprobs, desired.sampling_logprobs, atol=1e-4)
        for ours, theirs in zip(actual.top_logprobs or (), desired.top_logprobs or (), strict=True):
            assert ours == pytest.approx(theirs, abs=1e-4)


def assert_drafted(llm):
    assert 0 < llm.stats.drafts_accepted < llm.stats.tokens_drafted and llm.stats.pages_in_use == 0


@pytest.mark.parametrize(
    "options",
    [GREEDY, SAMPLED | {"n": 2}, SAMPLED | PENALISED],
    ids=["greedy", "forks", "penalties"],
)
def test_the_results_are_those_of_the_plain_engine(speculate, predictable, options):
    options = options | predictable
    llm, plain = tiny.engine(speculate=speculate), tiny.engine()
    stem = tiny.prompts(40)[0]
    prompts = [stem + tail for tail in tiny.prompts(1, 9, 30)] + tiny.prompts(3, 1, seed=1)
    assert_same(
        llm.generate(prompts, max_tokens=57, **options), plain.generate(prompts, max_tokens=57, **options)
    )
    assert_drafted(llm)
    assert llm.stats.tokens_reused and llm.stats.tokens_generated == plain.stats.tokens_generated


def test_penalties_count_right_drafts_and_no_wrong_ones(monkeypatch, ngram):
    options = {**GREEDY, **PENALISED, "max_tokens": 60, "logit_bias": dict.fromkeys(b"abcdef", 30.0)}
    prompts = tiny.prompts(5, 9)
    expected = tiny.engine().generate(prompts, **options)

    def nearly_right(_, request, count):
        known = len(request.tokens) - len(request.prompt)
        drafts = expected[request.index].tokens[known : known + count]
        return [ord("a") if place == known % 9 else draft for place, draft in enumerate(drafts)]

    monkeypatch.setattr(Ngrams, "chances", lambda *_: [1.0] * 7)
    monkeypatch.setattr(Ngrams, "_following", nearly_right)
    llm = tiny.engine(speculate=ngram)
    assert_same(llm.generate(prompts, **options), expected)
    assert_drafted(llm)
    assert llm.stats.steps < 25


@pytest.mark.parametrize(
    "stops",
    [
        {"stop": "aaaaaaaaaaaaa"},
        {"stop": "aa", "min_tokens": 14},
        {"logit_bias": {ord("a"): 50.0, tiny.EOS: 100.0}, "min_tokens": 13},
        {"logit_bias": {ord("a"): 50.0, ord("b"): 100.0}, "min_tokens": 12, "stop_token_ids": [ord("b")]},
        {"max_tokens": 11},
        {"max_tokens": 500},
    ],
    ids=["string", "late string", "eos", "id", "max_tokens", "max_len"],
)
def test_a_stream_stops_among_its_drafts(stops, ngram):
    llm, plain = (tiny.engine(tokenizer=tiny.tokenizer(), speculate=each) for each in (ngram, None))
    options = {"temperature": 0, "logit_bias": {ord("a"): 50.0}} | stops
    pieces, expected = (list(each.stream("a" * 20, **options)) for each in (llm, plain))
    assert [(p.text, p.tokens) for p in pieces] == [(p.text, p.tokens) for p in expected]
    assert_same([pieces[-1].completion], [expected[-1].completion])
    assert 2 * llm.stats.steps < plain.stats.steps and llm.stats.pages_in_use == 0


def test_preemption_and_the_prefixes_that_it_leaves(speculate, predictable):
    llm, options = tiny.engine(speculate=speculate), {**SAMPLED, **predictable, "n": 4, "max_tokens": 50}
    replicas = llm._engine._started().replicas
    replicas.schedulers[0].cache.pool.__init__(
        9
    )  # Smaller than its arrays, so that the programs stay the same.
    completions = llm.generate(tiny.prompts(9), **options)
    assert_same(completions, tiny.engine().generate(tiny.prompts(9), **options))
    assert llm.stats.preemptions
    assert_drafted(llm)
    (longer,) = llm.generate([completions[-1].prompt_tokens + completions[-1].tokens], max_tokens=4, **GREEDY)
    assert longer.cached_tokens == 3 * tiny.PAGE
    tiny.assert_right([longer])


@pytest.mark.skipif(jax.device_count() < 2, reason="needs two devices")
def test_replicas():
    model = jaxllm.load(tiny.CHECKPOINT, dtype="float32", mesh=jaxllm.make_mesh(data=2))
    llm = tiny.engine(model, speculate=tiny.CHECKPOINT, max_batch=1)
    prompts, options = tiny.prompts(70, 3, 9), {**SAMPLED, "max_tokens": 20}
    assert_same(llm.generate(prompts, **options), tiny.engine().generate(prompts, **options))
    assert llm.stats.drafts_accepted == llm.stats.tokens_drafted > 30


def test_a_draft_that_is_the_model_is_always_right_even_on_cached_and_forked_pages():
    llm = tiny.engine(speculate=tiny.model())
    stem = tiny.prompts(50)[0]
    llm.generate([stem], max_tokens=1)  # Which the draft never sees.
    for tail in tiny.prompts(2, 20):
        llm.generate([stem + tail, stem], n=2, max_tokens=20, **SAMPLED)
    assert llm.stats.drafts_accepted == llm.stats.tokens_drafted > 100


def test_the_sampled_distribution_is_exact():
    """Of the second token, which is where the first draft stands, and the third, which is drawn after it."""
    (prompt,), count, best = tiny.prompts(5), 600, 2
    llm = tiny.engine(speculate=draft())
    completions = llm.generate([prompt], n=count, max_tokens=3, top_k=best, seed=0, ignore_eos=True)
    assert count / 10 < llm.stats.drafts_accepted < llm.stats.tokens_drafted - count / 10
    chances = {(): 1.0}
    for _ in range(3):
        rows = {path: tiny.logits([*prompt, *path])[-1] for path in chances}
        chances = {
            (*path, int(token)): chances[path] * chance
            for path, row in rows.items()
            for token, chance in zip(
                row.argsort()[-best:], special.softmax(np.sort(row)[-best:]), strict=True
            )
        }
    seen = [sum(tuple(completion.tokens) == path for completion in completions) for path in chances]
    assert stats.chisquare(seen, count * np.array(list(chances.values()))).pvalue > 0.01


def waits(monkeypatch):
    """For each step from now on, whether the host had read the one before when it launched it."""
    launch, deliver, unread, waited = Runner.launch, Launched.deliver, [], []

    def noting_launch(runner, step):
        if not any(plan.speculative and not plan.drafts for plan in step):
            waited.append(not unread)
            unread.append(step)
        return launch(runner, step)

    monkeypatch.setattr(Runner, "launch", noting_launch)
    monkeypatch.setattr(Launched, "deliver", lambda launched: (unread.pop(), deliver(launched))[1])
    return waited


def test_a_poor_draft_is_dropped_and_the_lookahead_comes_back(monkeypatch):
    llm, waited = tiny.engine(speculate=noisy(tiny.model(), 3.0)), waits(monkeypatch)
    monkeypatch.setattr(DraftModel, "prices", lambda *_: {depth: 0.5 * depth for depth in range(1, 8)})
    llm.generate([[5]], max_tokens=120, **SAMPLED)
    assert all(waited[:3]) and 0 < sum(waited[40:]) < 8


def test_ngrams_start_when_the_text_repeats_and_not_before(monkeypatch):
    llm, waited = tiny.engine(speculate="ngram"), waits(monkeypatch)
    llm.generate([[5]], **tiny.spelling(range(100, 130)))
    assert not any(waited[1:]) and not llm.stats.tokens_drafted
    llm.generate([[5]], max_tokens=100, logit_bias={9: 100.0})
    assert llm.stats.drafts_accepted > 75


def test_where_waiting_is_dear_ngrams_draft_past_drafts_that_are_still_unread(monkeypatch):
    make_waiting_dear(monkeypatch)
    llm, waited = tiny.engine(speculate="ngram"), waits(monkeypatch)
    llm.generate([[9] * 20], max_tokens=100, logit_bias={9: 100.0})
    assert not any(waited[1:-1]) and llm.stats.steps < 17


def test_nothing_is_drafted_where_it_costs_more_than_it_could_give(monkeypatch, speculate):
    monkeypatch.setattr(costs, "_CPU", costs.Chip(1e18, 1.0, 0.0, 0.0, 0.0))  # Time goes with the tokens.
    llm, waited = tiny.engine(speculate=speculate), waits(monkeypatch)
    llm.generate([[9] * 20], max_tokens=20, logit_bias={9: 100.0})
    assert not any(waited[1:]) and not llm.stats.tokens_drafted


def test_a_draft_does_not_read_a_long_prompt_for_a_short_completion():
    llm = tiny.engine(speculate=tiny.model())
    llm._engine._started().speculator.drafter._costs.step = lambda tokens, attention: 10 + tokens
    for max_tokens, drafts in ((6, False), (20, True)):
        llm.generate(tiny.prompts(100), max_tokens=max_tokens, **GREEDY)
        assert bool(llm.stats.tokens_drafted) == drafts


def test_a_match_is_the_longest_then_the_latest_and_a_cycle_goes_on():
    for tokens, drafts in [
        ([1, 2, 3, 4, 9, 2, 5, 1, 2], [3, 4, 9, 2]),
        ([1, 2, 3, 1, 2, 4, 6, 7, 8, 1, 2], [4, 6, 7, 8]),
        ([7, 0xD800, 2**21, 0xD800], [2**21, 0xD800] * 2),
    ]:
        ngrams, request = Ngrams(), GenerationRequest(0, tokens, jaxllm.Sampling(), 99)
        request.cached = len(tokens)
        assert ngrams.chances(request)[0] > 0 and ngrams.draft([{request: 4}]) == [{request: drafts}]


def test_the_same_call_takes_the_same_steps_whatever_came_before(speculate, predictable):
    llm, runs = tiny.engine(speculate=speculate, prefix_cache=False), []
    for _ in range(2):
        before = llm.stats.tokens_drafted
        completions = llm.generate(tiny.prompts(20, 7), max_tokens=40, **SAMPLED, **predictable)
        runs.append((completions, llm.stats.tokens_drafted - before))
        llm.generate([[5]], max_tokens=9, **SAMPLED)
    assert runs[0] == runs[1] and runs[0][1]


def test_cancelling_scoring_and_beams_beside_drafts():
    llm, plain = tiny.engine(speculate=draft()), tiny.engine()
    kept, dropped = (llm.stream(prompt, max_tokens=100, **GREEDY) for prompt in tiny.prompts(6, 20))
    for _ in range(9):
        next(kept), next(dropped)
    dropped.close()
    np.testing.assert_allclose(*(each.score(tiny.prompts(33))[0] for each in (llm, plain)), atol=1e-4)
    assert_same(*(each.beam_search([[5, 6]], width=2, max_tokens=4)[0] for each in (llm, plain)))
    tiny.assert_right([list(kept)[-1].completion])
    assert_drafted(llm)


def test_update_and_release_keep_the_draft_though_a_trainer_takes_the_arrays_that_it_shared():
    model = noisy(tiny.model(), 0.0)
    llm = tiny.engine(model, speculate=model)
    under_way = llm.stream([5], max_tokens=40, **GREEDY)
    next(under_way), next(under_way)
    llm.release()
    assert not llm._engine._started().speculator.drafter.runners[0].ready
    tiny.assert_right([list(under_way)[-1].completion])
    for array in jax.tree.leaves(model):
        array.delete()
    llm.update(draft())
    tiny.assert_right(llm.generate([[5]], max_tokens=40, **GREEDY), source=draft())
    assert_drafted(llm)


@pytest.mark.parametrize("for_one_call", [False, True])
def test_warmup_asks_for_every_program_that_is_used(monkeypatch, for_one_call):
    llm, prompts, asked = tiny.engine(speculate=draft()), tiny.prompts(40, 3), {}
    options = {**SAMPLED, "n": 2, "max_tokens": 30, "presence_penalty": 0.1}
    with monkeypatch.context() as patch:
        patch.setattr(Compiler, "compile", lambda compiler, wanted: asked.update({compiler: set(wanted)}))
        llm.warmup(prompts, **options) if for_one_call else llm.warmup()
    llm.generate(prompts, **options)
    assert_drafted(llm)
    assert len(asked) == 2 and all(set(compiler.compiled) <= wanted for compiler, wanted in asked.items())


def test_a_draft_that_cannot_serve_is_refused(tmp_path):
    model = tiny.model()
    small = jaxllm.resize_vocabulary(model, 100)
    elsewhere = imagined_on(model, 2)
    folder = shutil.copytree(tiny.CHECKPOINT, tmp_path / "draft")
    tiny.tokenizer().save_pretrained(folder)
    other = type(tiny.tokenizer()).from_pretrained(folder)
    other.add_tokens(["two"])
    for options, cause in [
        ({"speculate": True}, "speculate must be"),
        ({"speculate": small}, "100 token ids"),
        ({"speculate": elsewhere}, "mesh"),
        ({"speculate": folder, "tokenizer": other}, "another tokenizer"),
    ]:
        with pytest.raises(ValueError, match=cause):
            tiny.engine(**options)
    with pytest.raises(FileNotFoundError, match=r"speculate must be .*absent"):
        jaxllm.LLM("./never-loaded", speculate=tmp_path / "absent")
