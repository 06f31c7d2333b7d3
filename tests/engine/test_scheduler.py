"""The scheduler and the pool against a pretend device whose pages hold token ids."""

import random
from collections import Counter

import pytest

from jaxllm.engine.limits import Limits
from jaxllm.engine.options import Sampling
from jaxllm.engine.pool import PagePool
from jaxllm.engine.request import Beam, Generation, Scoring
from jaxllm.engine.scheduler import Scheduler
from jaxllm.engine.shapes import Shapes

STOP = 0


def next_token(context, key):
    return hash((key, *context)) % 7


class Device:
    """Each slot of a page holds the whole context of its token, as keys and values do."""

    def __init__(self, limits):
        self.size = limits.page_size
        self.pages = [[None] * self.size for _ in range(limits.pages)]
        self.drawn = {}

    def run(self, plan):
        for source, target in plan.copies:
            self.pages[target] = list(self.pages[source])
        contexts, written = {}, set()
        for request, start, size, row in plan.chunks:
            tokens = [*request.tokens, self.drawn.get(request)][: start + size]
            contexts[row + size - 1] = tokens
            for position in range(start, start + size):
                page, slot = request.pages[position // self.size], position % self.size
                assert (page, slot) not in written
                written.add((page, slot))
                self.pages[page][slot] = tuple(tokens[: position + 1])
        for request, start, size, row in plan.chunks:
            tokens = contexts[row + size - 1]
            if plan.only_decodes:  # Then attention itself writes, so no one may need another's new token.
                assert not written & {(request.pages[p // self.size], p % self.size) for p in range(start)}
            for position in range(len(tokens)):
                assert self.pages[request.pages[position // self.size]][position % self.size] == tuple(
                    tokens[: position + 1]
                )
        self.drawn = {request: next_token(contexts[row], request.key) for request, row in plan.draws.items()}
        return self.drawn, [chunk for chunk in plan.chunks if isinstance(chunk.request, Scoring)]


def check_pool(scheduler, everyone):
    """No page is lost or freed twice: the references are exactly the requests' pages."""
    pool = scheduler.pool
    held = Counter(page for request in everyone for page in request.pages)
    assert pool.references == [held[page] for page in range(pool.total)]
    assert sorted([*held, *pool._empty, *pool._idle]) == list(range(pool.total))


def check_no_shared_write(plan, everyone, before, size):
    """Others may hold a written page only if they took it in this very step, when it was being filled."""
    for request, start, count, _ in plan.chunks:
        written = set(request.pages[start // size : (start + count - 1) // size + 1])
        for other in everyone:
            assert other is request or not written & set(other.pages) & before.get(other, set())


def arrivals(rng, limits, stems):
    prompt = rng.choice(stems)[: rng.randint(1, 14)] + rng.choices(range(1, 7), k=rng.choice([0, 0, 3]))
    prompt = prompt[: limits.max_len - 1]
    kind = rng.random()
    if kind < 0.15:
        return [Scoring(0, prompt)]
    if kind < 0.3:
        return [Beam(0, prompt, [], 2, limits.max_len, None)]
    sampling = Sampling(max_tokens=rng.randint(1, 12))
    samples = [
        Generation(0, prompt, sampling, limits.max_len, key=rng.randrange(99), eos=[STOP] * rng.randint(0, 1))
        for _ in range(rng.randint(1, limits.max_batch))
    ]
    samples[0].forks = samples[1:]
    return samples


def simulate(seed):
    rng = random.Random(seed)
    size, pages, batch = rng.choice([1, 2, 4]), rng.randint(4, 24), rng.randint(1, 6)
    limits = Limits(
        max_len=min(size * pages, 24),
        max_batch=batch,
        max_batch_tokens=batch + rng.randint(0, 16),
        pages=pages,
        page_size=size,
        prefix_cache=rng.random() < 0.8,
    )
    scheduler, device = Scheduler(limits), Device(limits)
    stems = [rng.choices(range(1, 7), k=14) for _ in range(2)]
    everyone, cancelled, unread, copies = [], set(), ({}, []), 0
    for step in range(3000):
        if step < 40 and rng.random() < 0.4:
            everyone += (new := arrivals(rng, limits, stems))
            scheduler.add(new[0])
        if everyone and step < 60 and rng.random() < 0.15:
            victim = rng.choice(everyone)
            cancelled |= set() if victim.finished else {victim}
            scheduler.remove(victim)
        for parent in [beam for beam in scheduler.parked if rng.random() < 0.5]:
            tokens = parent.tokens[len(parent.prompt) :]
            if len(tokens) < 3 and len(parent.tokens) + 2 <= limits.max_len:
                for token in rng.sample(range(7), 2):
                    everyone.append(Beam(0, parent.prompt, [*tokens, token], 2, limits.max_len, parent))
                    scheduler.add(everyone[-1])
            scheduler.remove(parent)

        before = {request: set(request.pages) for request in everyone}
        plan = scheduler.schedule()
        assert plan.tokens <= limits.max_batch_tokens and max(len(plan.chunks), len(plan.draws)) <= batch
        check_no_shared_write(plan, everyone, before, size)
        copies += len(plan.copies)
        (drawn, scored), unread = unread, device.run(plan)
        for request, token in drawn.items():
            if not request.finished:
                request.accept(token, 0.0, 0.0)
                if request.finished:
                    (scheduler.park if isinstance(request, Beam) else scheduler.remove)(request)
        for request, start, count, _ in scored:
            if not request.finished:
                request.accept(start, list(range(start, start + count)))
                if request.finished:
                    scheduler.remove(request)
        check_pool(scheduler, everyone)
        if step >= 40 and not (scheduler.running or scheduler.waiting or scheduler.parked):
            break

    assert all(request.finished for request in everyone) and scheduler.pool.available == pages
    for request in set(everyone) - cancelled:
        if isinstance(request, Scoring):
            assert list(request.logprobs) == list(range(len(request.prompt) - 1))
        elif not isinstance(request, Beam):
            expected = list(request.prompt)
            while len(expected) < request.max_length and expected[-1] not in request.stop_ids:
                expected.append(next_token(expected, request.key))
            assert request.tokens == expected
    return Counter(vars(scheduler.counters), copies=copies, cancelled=len(cancelled))


@pytest.mark.parametrize("first_seed", [0, 100, 200])
def test_random_arrivals_cancellations_and_evictions(first_seed):
    seen = sum(map(simulate, range(first_seed, first_seed + 100)), Counter())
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
    assert pool.match(["b0", "b1"]) == chains["b"][:1] and pool.match(["a0", "a1"]) == chains["a"]


def test_a_long_prompt_is_chunked_beside_decoding_under_the_budget():
    scheduler = Scheduler(Limits(max_len=64, max_batch=4, max_batch_tokens=8, pages=32, page_size=4))
    for length in (2, 22):
        scheduler.add(Generation(0, [length] * length, Sampling(), 64))
    sizes = [[chunk.size for chunk in scheduler.schedule().chunks] for _ in range(5)]
    assert sizes == [[2, 6], [1, 7], [1, 7], [1, 2], [1, 1]]


def test_a_step_that_reads_a_page_while_it_is_finished_is_no_decode():
    scheduler = Scheduler(Limits(max_len=64, max_batch=4, max_batch_tokens=7, pages=32, page_size=4))
    for length in (8, 9):
        scheduler.add(Generation(0, [1] * length, Sampling(), 64))
    scheduler.schedule()
    plan = scheduler.schedule()
    assert [(chunk.start, chunk.size) for chunk in plan.chunks] == [(7, 1), (8, 1)]
    assert not plan.only_decodes


@pytest.mark.parametrize(("common", "together"), [(256, True), (192, False)])
def test_many_sequences_with_a_long_common_prefix_read_it_together(common, together):
    limits = Limits(max_len=512, max_batch=32, max_batch_tokens=8192, pages=256, page_size=64)
    scheduler = Scheduler(limits)
    for index in range(32):
        scheduler.add(Generation(index, [1] * common + [index] * (300 - common), Sampling(), 512))
    scheduler.schedule()
    step = [scheduler.schedule()]
    assert Shapes(limits, 99, can_share=True).body(step).shares_pages == together
    assert not Shapes(limits, 99, can_share=False).body(step).shares_pages
