"""The scheduler and the cache manager against a pretend device whose pages hold token ids."""

import dataclasses
import functools
import math
import random
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest

from jaxllm.cache.groups import CacheGroup
from jaxllm.engine.cache.pool import PagePool
from jaxllm.engine.execution.launched import Launched, Readout
from jaxllm.engine.execution.shapes import Shapes
from jaxllm.engine.limits import Limits
from jaxllm.engine.loop import advance
from jaxllm.engine.options import Sampling
from jaxllm.engine.request import Beam, GenerationRequest, ScoreRequest
from jaxllm.engine.scheduling.plan import Plan
from jaxllm.engine.scheduling.replicas import Replicas
from jaxllm.engine.scheduling.scheduler import Scheduler
from jaxllm.engine.speculation.draft_model import DraftModel, Shadow
from jaxllm.engine.speculation.ngrams import Ngrams
from jaxllm.engine.speculation.speculator import Speculator
from jaxllm.model.rope import Stretch

STOP = 0


def next_token(context, key):
    return hash((key, *context)) % 7


class Device:
    """Each slot of a page holds its table, its token's whole context and its side of LongRoPE, as keys do.

    It knows of a sequence's pages only what is packed for a real device.
    """

    def __init__(self, limits, draw=next_token, stretch=None):
        self.trained_len = stretch.trained_len if stretch else math.inf
        self.limits, self.size, self.draw = limits, limits.page_size, draw
        self.shapes = Shapes(limits, 7, can_share=False)
        self.pages = [[None] * self.size for _ in range(limits.pages * limits.tables)]
        self.drawn = {}  # By request of the last draw: its tokens, which the host need not know.
        self.accepted = {}  # How many of its drafts were accepted.
        self.states = {}  # By slot: its final tokens, the drafts that wait, and its side of LongRoPE.

    def run_steps(self, plan, pool):
        """Several steps of one launch, one at a time. Their page tables are all those of the launch."""
        results, ends = [], {request: request.length for request in plan.draws}
        for index in range(plan.steps):
            single, before = Plan(plan.copies if index == 0 else []), self.drawn
            for (request, start, _, _), count in zip(plan.chunks, plan.counts, strict=True):
                if index < count:
                    single.add(request, start + index, 1)
                    single.draws[request], request.length = single.tokens - 1, start + index + 2
            drawn = (
                dict(zip(single.draws, self.run(single, pool).results, strict=True)) if single.chunks else {}
            )
            self.drawn = before | self.drawn
            results.append([drawn.get(request, [STOP, 0, 0]) for request in plan.draws])
        assert ends == {request: request.length for request in plan.draws}
        return Launched([plan], np.array(results, np.int32))

    def run(self, plan, pool):
        shape = self.shapes.forward([plan])
        assert shape.holds(len(plan.chunks), plan.tokens) and len(plan.draws) <= self.limits.max_batch
        assert max(chunk.size for chunk in plan.chunks) <= shape.max_new
        for source, target in plan.copies:
            if target < len(self.pages):
                self.pages[target] = list(self.pages[source])
            else:
                self.states[target - len(self.pages)] = self.states[source - len(self.pages)]
        for page in pool._empty:
            self.pages[page] = [None] * self.size
        tables = self.tables(shape, plan)
        contexts, written, scores = [], set(), []
        moved = {c.request: self.accepted[c.request] for c in plan.chunks if c.start >= len(c.request.tokens)}
        chunks = [chunk._replace(start=chunk.start + moved.get(chunk.request, 0)) for chunk in plan.chunks]
        for request, start, size, row in chunks:
            known = self.drawn[request] if request in moved else request.tokens
            tokens = known + plan.drafts.get(request, [])
            assert start + size < request.max_length
            assert row == len(contexts)
            for position in range(start, start + size):
                contexts.append(tuple(tokens[: position + 1]))
                scores.append((position, position % 2, 0))
                long = max(request.rope_length, position + 1) > self.trained_len
                for label, (_, first, pages) in enumerate(tables[request]):
                    page, slot = pages[(position - first) // self.size], position % self.size
                    assert (page, slot) not in written and position >= first
                    written.add((page, slot))
                    self.pages[page][slot] = label, contexts[-1], long
        for request, start, size, row in chunks:
            long = max(request.rope_length, start + size) > self.trained_len
            for label, (window, first, pages) in enumerate(tables[request]):
                assert first <= max(start - window + 1, 0)
                assert first % (self.size * self.limits.window_stride) == 0
                # A kernel reads whole blocks, so all from the table's start must be the sequence's own.
                for position in range(first, start + size):
                    page, slot = pages[(position - first) // self.size], position % self.size
                    assert pool.references[page], "a freed page is read"
                    assert self.pages[page][slot] == (label, contexts[row + size - 1][: position + 1], long)
                    # With few tokens attention itself writes, so no one may need another's new token.
                    assert shape.max_new > 8 or position >= start or (page, slot) not in written
        if shape.recurrent:
            self.recur(shape, plan, chunks, contexts)
        tokens, self.drawn = [], {}
        for request, row in plan.draws.items():
            assert isinstance(request, Shadow) or request.length - 1 + moved.get(request, 0) == len(
                contexts[row]
            )
            drafts, right = plan.drafts.get(request, []), 0
            run = [self.draw(context, request.key) for context in contexts[row : row + 1 + len(drafts)]]
            while right < len(drafts) and drafts[right] == run[right]:
                right += 1
            self.drawn[request], self.accepted[request] = [*contexts[row + right], run[right]], right
            tokens += run
        results = np.pad(np.array(tokens, np.int32)[:, None], ((0, 0), (0, 2)))
        parts = [(*chunk[:3], slice(chunk.row, chunk.row + chunk.size)) for chunk in plan.read_out()]
        return Launched([plan], results, [Readout("logits", np.array(scores, np.float32), parts)])

    def recur(self, shape, plan, chunks, contexts):
        rows = shape.unpack(shape.pack([plan], [self.drawn])[0])[2][: len(chunks), -2:].tolist()
        assert len({slot for _, slot in rows}) == len(rows), "two sequences write to one slot"
        for (request, start, size, row), (drafts, slot) in zip(chunks, rows, strict=True):
            context = contexts[row + size - 1]
            long = max(request.rope_length, start + size) > self.trained_len
            final, waiting, side = self.states[slot] if start else ((), (), long)
            assert len(final) <= start and (final + waiting)[:start] == context[:start] and side == long
            assert drafts <= 7 * self.limits.speculates and (not drafts or size <= drafts + 1)
            self.states[slot] = context[: len(context) - drafts], context[len(context) - drafts :], long

    def tables(self, shape, plan):
        """For each request and table: the window, the first position and the pages."""
        rows = shape.unpack(shape.pack([plan], [self.drawn])[0])[2].tolist()
        return {
            chunk.request: [
                (
                    window or math.inf,
                    row[columns.start - 1] if window else 0,
                    row[first : columns.stop : count],
                )
                for (window, count), columns in zip(shape.groups, shape.columns, strict=True)
                for first in columns[:count]
            ]
            for chunk, row in zip(plan.chunks, rows, strict=False)
        }


class MoodyDraft(DraftModel):
    """A draft model that is usually right, and whose chances come and go at random."""

    def __init__(self, replicas, rng, groups):
        def draw(context, key):
            return next_token(context, key) if rng.random() < 0.8 else rng.randrange(7)

        self._limits = dataclasses.replace(replicas.limits, groups=groups)
        device = Device(self._limits, draw)
        self._schedulers, self._rng = replicas.schedulers, rng
        self._costs = SimpleNamespace(step=lambda tokens, attention: 1)
        self.clear()
        self.runners = (
            SimpleNamespace(ready=True, launch=lambda step: device.run(*step, self._caches[0].pool)),
        )

    def chances(self, request):
        super().chances(request)
        return [1.0] * self._rng.choice([0, 0, 1, 3, 7])

    def prices(self, step, tokens):
        return {7: 0.0}


class LuckyNgrams(Ngrams):
    """Usually right, however many tokens it has not seen."""

    def __init__(self, rng):
        self._rng = rng

    def chances(self, request):
        return [1.0] * self._rng.choice([0, 1, 3, 7])

    def _following(self, request, count):
        tokens = list(request.tokens)
        for _ in range(count):
            tokens.append(next_token(tokens, request.key) if self._rng.random() < 0.9 else 1)
        return tokens[len(request.tokens) :]


def pages_of(request):
    return [page for table in request.tables for page in table.pages]


def placed_pages(request, limits):
    """With the place of each, since a page can leave a window and be given out again within one step."""
    return {
        ((number, table.first * limits.groups[number].tables + column), page)
        for number, table in enumerate(request.tables)
        for column, page in enumerate(table.pages)
    }


def check_pool(cache, everyone):
    """No page is lost or freed twice: the references are exactly the requests' pages."""
    pools = [(cache.pool, Counter(page for request in everyone for page in pages_of(request)))]
    if cache.states:
        pools += [(cache.states.pool, Counter(request.state.slot for request in everyone if request.state))]
    for pool, held in pools:
        assert pool.references == [held[page] for page in range(pool.total)]
        assert sorted([*held, *pool._empty, *pool._idle]) == list(range(pool.total))


def check_windows(plan, limits):
    """A sequence keeps no page that lies wholly behind a window, but for the rounding of a table's start."""
    for request, start, _, _ in plan.chunks:
        for (window, _), table in zip(limits.groups, request.tables, strict=True):
            assert not window or (table.first + limits.window_stride) * limits.page_size > start - window + 1


def check_no_shared_write(plan, everyone, before, limits):
    """Others may hold a written page only if they took it in this very step, when it was being filled."""
    held = {
        other: {page for _, page in placed_pages(other, limits) & before.get((other, other.salt), set())}
        for other in everyone
        if other.tables
    }
    for request, start, count, _ in plan.chunks:
        written = set()
        for group, table in zip(limits.groups, request.tables, strict=True):
            first, last = (
                position // limits.page_size - table.first for position in (start, start + count - 1)
            )
            written.update(table.pages[first * group.tables : (last + 1) * group.tables])
        assert not any(written & pages for other, pages in held.items() if other is not request)


def some_groups(rng):
    windows = [None] * (rng.random() < 0.7) + sorted(
        rng.sample(range(1, 11), rng.randint(1, 2)), reverse=True
    )
    return tuple(CacheGroup(window, rng.randint(1, 3)) for window in windows)


def arrivals(rng, limits, stems):
    prompt = rng.choice(stems)[: rng.randint(1, len(stems[0]))] + rng.choices(
        range(1, 7), k=rng.choice([0, 0, 3])
    )
    prompt = prompt[: limits.max_len - 1]
    kind = rng.random()
    if kind < 0.08:
        return [ScoreRequest(0, prompt)]
    if kind < 0.2:
        context = ScoreRequest(0, prompt, len(prompt) - 1, 1)
        endings = [rng.choices(range(1, 7), k=rng.randint(1, 6)) for _ in range(rng.randint(0, 4))]
        context.forks = [
            ScoreRequest(0, (prompt + each)[: limits.max_len], len(prompt), 1) for each in endings
        ]
        return [context, *context.forks]
    if kind < 0.3:
        return [Beam(0, prompt, [], 2, None)]
    sampling = Sampling(max_tokens=rng.randint(1, 12))
    samples = [
        GenerationRequest(
            0, prompt, sampling, limits.max_len, key=rng.randrange(99), eos=[STOP] * rng.randint(0, 1)
        )
        for _ in range(rng.randint(1, limits.max_batch))
    ]
    samples[0].forks = samples[1:]
    return samples


def simulate(seed, speculate, windows, recurrent=False):
    rng = random.Random(seed)
    size, pages, batch = rng.choice([1, 2, 4]), rng.randint(4, 24), rng.randint(1, 6)
    limits = Limits(
        max_len=48 if windows else 24,
        max_batch=batch,
        max_batch_tokens=batch + rng.randint(0, 16),
        pages=pages,
        page_size=size,
        prefix_cache=rng.random() < 0.8,
        speculates=speculate,
        groups=some_groups(rng) if windows else (CacheGroup(),),
        window_stride=rng.choice([1, 1, 2]),
    )
    limits = dataclasses.replace(limits, max_len=limits.longest)
    if recurrent:
        limits = dataclasses.replace(limits, recurrent=True, state_slots=batch + rng.choice([0, 1, 3, 9]))
    stretch = Stretch("longrope", rng.randint(4, 16)) if seed % 5 == 0 else None
    seconds = SimpleNamespace(step=lambda *_: rng.choice([1e-3, 1e-3, 3e-3, 4e-3, 1]), attention=lambda _: 0)
    replicas = Replicas(limits, seconds if not speculate and seed % 2 else None)
    device = Device(limits, stretch=stretch)
    (scheduler,), speculator = replicas.schedulers, None
    if speculate:
        drafter = [
            MoodyDraft(replicas, rng, some_groups(rng) if windows else limits.groups),
            LuckyNgrams(rng),
            Ngrams(),
        ][seed % 3]
        costs = SimpleNamespace(
            step=lambda tokens, *_: 1 + tokens / 100,
            experts=lambda tokens: 0,
            attention=lambda step: 0,
            wait=min(seed % 4, 1),
        )
        speculator = Speculator(drafter, replicas, device.shapes, costs)
    stems = [rng.choices(range(1, 7), k=32 if windows else 14) for _ in range(2)]
    everyone, cancelled, unread, seen = [], set(), None, Counter()

    def launch(before, step):
        (plan,) = step
        check_no_shared_write(plan, everyone, before, limits)
        check_windows(plan, limits)
        seen["slid"] += sum(table.first > 0 for chunk in plan.chunks for table in chunk.request.tables)
        seen["past_the_pool"] += sum(chunk.start > limits.cache_tokens for chunk in plan.chunks)
        seen["copies"] += len(plan.copies)
        seen["moved"] += sum(
            device.accepted[c.request] > 0 for c in plan.chunks if c.start >= len(c.request.tokens)
        )
        seen["multi_steps"] += plan.steps > 1
        return (device.run_steps if plan.steps > 1 else device.run)(plan, scheduler.cache.pool)

    for step in range(3000):
        if step < 40 and rng.random() < 0.4:
            everyone += (new := arrivals(rng, limits, stems))
            for request in new:
                request.choose_frequencies(stretch)
            scheduler.add(new[0])
        if everyone and step < 60 and rng.random() < 0.15:
            victim = rng.choice(everyone)
            cancelled |= set() if victim.finished else {victim}
            scheduler.remove(victim)
        for parent in [beam for beam in scheduler.parked if rng.random() < 0.5]:
            tokens = parent.tokens[len(parent.prompt) :]
            if len(tokens) < 3 and len(parent.tokens) + 2 <= limits.max_len:
                for token in rng.sample(range(7), 2):
                    everyone.append(Beam(0, parent.prompt, [*tokens, token], 2, parent))
                    everyone[-1].choose_frequencies(stretch)
                    scheduler.add(everyone[-1])
            scheduler.remove(parent)

        before = {
            (request, request.salt): placed_pages(request, limits) for request in everyone if request.tables
        }
        unread = advance(replicas, speculator, functools.partial(launch, before), unread)
        check_pool(scheduler.cache, everyone)
        if speculator and isinstance(drafter, DraftModel):
            check_pool(drafter._caches[0], drafter._holders[0])
        if step >= 40 and not (scheduler.running or scheduler.waiting or scheduler.parked):
            break

    assert all(request.finished for request in everyone) and scheduler.cache.available == pages
    for request in set(everyone) - cancelled:
        if isinstance(request, ScoreRequest):
            positions = range(request.first, len(request.prompt) - (request.last is None))
            assert list(request.logprobs) == list(positions)
            assert list(request.top_tokens[:, 0]) == [position % 2 for position in positions]
        elif not isinstance(request, Beam):
            expected = list(request.prompt)
            while len(expected) < request.max_length and expected[-1] not in request.stop_ids:
                expected.append(next_token(expected, request.key))
            assert request.tokens == expected
    return Counter(vars(scheduler.counters), cancelled=len(cancelled)) + seen


@pytest.mark.parametrize("windows", [False, True])
@pytest.mark.parametrize("speculate", [False, True])
@pytest.mark.parametrize("first_seed", [0, 100])
def test_random_arrivals_cancellations_and_evictions(first_seed, speculate, windows):
    seen = sum(
        (simulate(seed, speculate, windows) for seed in range(first_seed, first_seed + 100)), Counter()
    )
    assert not speculate or 200 < seen["drafts_accepted"] < seen["tokens_drafted"] - 200
    assert not windows or (seen["slid"] > 1000 and seen["past_the_pool"] > 10)
    assert seen["moved"] > 30 if speculate else seen["multi_steps"] > 50
    assert min(seen[event] for event in ("preemptions", "tokens_reused", "copies", "cancelled")) > 50


@pytest.mark.parametrize("speculate", [False, True])
def test_so_with_recurrent_states(speculate):
    seen = sum((simulate(seed, speculate, seed % 7 < 2, recurrent=True) for seed in range(200)), Counter())
    assert seen["moved"] > 10 if speculate else seen["multi_steps"] > 10
    assert min(seen[event] for event in ("preemptions", "tokens_reused", "copies", "cancelled")) > 50


def test_the_least_recently_used_prefix_is_evicted_from_its_end():
    pool = PagePool(4)
    chains = {name: [pool.allocate(), pool.allocate()] for name in "ab"}
    for name, pages in chains.items():
        for page, digest in zip(pages, (f"{name}0", f"{name}1"), strict=True):
            pool.publish(page, digest)
        pool.release(pages)
    pool.share(chains["a"])
    pool.release(chains["a"])
    assert pool.allocate() == chains["b"][1]
    assert "b1" not in pool and [pool[name] for name in ("a0", "a1", "b0")] == [*chains["a"], chains["b"][0]]


def test_a_long_prompt_is_chunked_beside_decoding_under_the_budget():
    scheduler = Scheduler(Limits(max_len=64, max_batch=4, max_batch_tokens=8, pages=32, page_size=4))
    for length in (2, 22):
        scheduler.add(GenerationRequest(0, [length] * length, Sampling(), 64))
    sizes = [[chunk.size for chunk in scheduler.schedule().chunks] for _ in range(5)]
    assert sizes == [[2, 6], [1, 7], [1, 7], [1, 2], [1, 1]]


def test_a_step_that_reads_a_page_while_it_is_finished_is_no_decode():
    scheduler = Scheduler(Limits(max_len=64, max_batch=4, max_batch_tokens=7, pages=32, page_size=4))
    for length in (8, 9):
        scheduler.add(GenerationRequest(0, [1] * length, Sampling(), 64))
    scheduler.schedule()
    plan = scheduler.schedule()
    assert [(chunk.start, chunk.size) for chunk in plan.chunks] == [(7, 1), (8, 1)]
    assert not plan.only_decodes


@pytest.mark.parametrize(("common", "together"), [(256, True), (192, False)])
def test_many_sequences_with_a_long_common_prefix_read_it_together(common, together):
    limits = Limits(max_len=512, max_batch=32, max_batch_tokens=8192, pages=256, page_size=64)
    scheduler = Scheduler(limits)
    for index in range(32):
        scheduler.add(GenerationRequest(index, [1] * common + [index] * (300 - common), Sampling(), 512))
    scheduler.schedule()
    step = [scheduler.schedule()]
    assert Shapes(limits, 99, can_share=True).forward(step).shares_pages == together
    assert not Shapes(limits, 99, can_share=False).forward(step).shares_pages


@pytest.mark.parametrize(("free", "queued", "started"), [(1, 99, 0), (4, 99, 4), (6, 99, 4), (2, 1, 1)])
def test_behind_a_full_batch_prompts_start_when_they_fill_a_shape(free, queued, started):
    scheduler = Scheduler(Limits(max_len=64, max_batch=256, max_batch_tokens=8192, pages=999, page_size=64))
    for lengths in ([1] * (256 - free), [33] * queued):
        for length in lengths:
            scheduler.add(GenerationRequest(0, [1] * length, Sampling(), 64))
        plan = scheduler.schedule()
    assert len(plan.chunks) == 256 - free + started
