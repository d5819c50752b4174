"""The scheduler and the page pool under random traffic, against a pretend device."""

import random
from collections import Counter

import pytest

from treedraft import SamplingParams
from treedraft.engine.draft_lag import in_passes
from treedraft.engine.pages import PagePool, page_key
from treedraft.engine.request import Request
from treedraft.engine.scheduler import Scheduler
from treedraft.kernels.rows import Segment
from treedraft.limits import PAGE_SIZE, SCRATCH_PAGE, SCRATCH_SLOT

MOST_GAINED = 5
NODES = 12


def make_request(prompt, max_tokens=4, **settings):
    return Request(list(prompt), len(prompt), len(prompt) + max_tokens, SamplingParams(**settings), 0, frozenset())


def extend(state, token):
    """Stands in for a token's key, which depends on all the text up to it."""
    return hash((state, token))


class Simulation:
    """Drives a scheduler as the engine does. Every read of the pretend cache checks what it finds there."""

    def __init__(self, seed, overlap):
        self.rng, self.overlap = random.Random(seed), overlap
        self.budget, self.max_requests = self.rng.choice([17, 64, 300]), self.rng.choice([2, 5, 12])
        self.scheduler = Scheduler(self.rng.choice([6, 8, 12]), self.max_requests, self.budget, seed % 4 > 0)
        self.cache, self.texts, self.keys, self.lengths, self.in_flight = {}, {}, {}, {}, []
        self.stems = [self.rng.choices(range(3), k=200) for _ in range(3)]

    def submit(self):
        prompt = self.rng.choice([*self.stems, *self.texts.values()])[: self.rng.choice([1, 63, 64, 65, 128, 190])]
        prompt += self.rng.choices(range(3), k=self.rng.choice([0, 0, 30]))
        request = make_request(prompt, self.rng.choice([1, 2, 40, 150, 150]))
        text, keys = list(prompt), [0]
        for position in range(request.end + MOST_GAINED):
            if position == len(text):
                text.append(keys[-1] % 3)
            keys.append(extend(keys[-1], text[position]))
        self.texts[request], self.keys[request] = text, keys[1:]
        self.scheduler.waiting.append(request)

    def step(self, prefill_first):
        first, second = (self.prefill, self.round) if prefill_first else (self.round, self.prefill)
        results = first() or second()
        if self.overlap:
            results, self.in_flight = self.in_flight, results
        for seat, count, is_round in results:
            if seat.is_current:
                self.deliver(seat, count, is_round)
        self.check_accounts()

    def prefill(self):
        chunks = self.scheduler.next_prefill()
        assert sum(chunk.stop - chunk.start for chunk in chunks) <= self.budget
        for seat, start, stop, _ in chunks:
            assert start < stop
            self.run(seat, max(start, seat.allocation.shared), stop, stop)
        return [(chunk.seat, int(chunk.draws_token), False) for chunk in chunks]

    def round(self):
        results = []
        for seat in self.scheduler.next_round():
            self.scheduler.reserve(seat, NODES)
            length = self.lengths[seat.allocation]
            assert seat.allocation.length <= length <= seat.allocation.longest
            room = min(NODES, len(seat.allocation.pages) * PAGE_SIZE - length)
            count = self.rng.randint(1, min(room, MOST_GAINED))
            self.run(seat, length, length + count, length + room)
            seat.allocation.unread += MOST_GAINED
            results.append((seat, count, True))
        return results

    def run(self, seat, start, stop, dirty_until):
        """Writes keys from `start` to `stop`, and those of rejected drafts after them."""
        request, allocation = seat
        keys = self.keys[request]
        for position in range(start, dirty_until):
            page = self.cache.setdefault(allocation.pages[position // PAGE_SIZE], [None] * PAGE_SIZE)
            page[position % PAGE_SIZE] = keys[position] if position < stop else None
        assert [key for page in allocation.pages for key in self.cache.get(page, ())][:stop] == keys[:stop]
        self.lengths[allocation] = min(stop, request.end - 1)

    def deliver(self, seat, count, is_round):
        request, allocation = seat
        for token in self.texts[request][len(request.tokens) : min(len(request.tokens) + count, request.end)]:
            request.append(token, None)
        if is_round:
            allocation.length = min(allocation.length + count, request.end - 1)
            allocation.unread -= MOST_GAINED
            self.scheduler.publish(seat)
        if request.finish_reason:
            self.scheduler.remove(request)

    def check_accounts(self):
        pool, allocations = self.scheduler.pool, [seat.allocation for seat in self.scheduler.running]
        holders = Counter(page for allocation in allocations for page in allocation.pages)
        assert len(holders) + pool.num_free == pool.size
        assert SCRATCH_PAGE not in holders
        for request, _ in self.scheduler.running:
            for index, key in enumerate(request.page_keys):
                if (page := pool.find(key)) is not None:
                    assert self.cache[page] == self.keys[request][index * PAGE_SIZE : (index + 1) * PAGE_SIZE]
        for allocation in allocations:
            writable = allocation.pages[max(allocation.length, allocation.shared) // PAGE_SIZE :]
            assert all(holders[page] == 1 for page in writable)
        slots = {allocation.slot for allocation in allocations} - {SCRATCH_SLOT}
        assert len(slots) == len(allocations) <= self.max_requests

    def play(self):
        """Returns the requests that were not aborted."""
        for step in range(5000):
            if len(self.texts) < 20 and self.rng.random() < 0.4:
                self.submit()
            unfinished = [request for request in self.texts if request.finish_reason is None]
            if unfinished and self.rng.random() < 0.02:
                victim = self.rng.choice(unfinished)
                victim.finish_reason = "abort"
                self.scheduler.remove(victim)
            self.step(prefill_first=step % 2 == 0)
            if len(self.texts) == 20 and not unfinished:
                break
        return [request for request in self.texts if request.finish_reason != "abort"]


@pytest.mark.parametrize("overlap", [False, True])
def test_random_traffic_finishes_with_the_right_keys_and_returns_every_page(overlap):
    num_preemptions = num_hits = 0
    for seed in range(40):
        simulation = Simulation(seed, overlap)
        for request in simulation.play():
            assert request.finish_reason == "length", f"seed {seed}"
            assert request.tokens == simulation.texts[request][: request.end]
            num_hits += request.cached_tokens > 0
        assert simulation.scheduler.pool.num_free == simulation.scheduler.pool.size
        num_preemptions += simulation.scheduler.num_preemptions
    assert min(num_preemptions, num_hits) > 20


def prefilled(scheduler, request):
    scheduler.waiting.append(request)
    scheduler.next_prefill()
    return request


@pytest.mark.parametrize(
    ("prompt", "cached"),
    [
        ([1] * 64 + [2] * 64 + [3], 128),
        ([1] * 64 + [2] * 64, 128),
        ([1] * 64 + [2] * 63, 64),
        ([1] * 64 + [2] * 63 + [3], 64),
        ([1] * 128, 64),
        ([2] * 64, 0),
    ],
)
def test_a_hit_covers_the_whole_pages_of_a_common_prefix(prompt, cached):
    scheduler = Scheduler(8, 2, 512, prefix_cache=True)
    scheduler.remove(prefilled(scheduler, make_request([1] * 64 + [2] * 70)))
    assert prefilled(scheduler, make_request(prompt)).cached_tokens == cached


def test_the_latest_arrival_is_preempted_and_is_next_in_line():
    scheduler = Scheduler(3, 4, 512, prefix_cache=False)
    first, second, third = (prefilled(scheduler, make_request([token] * 63, 20)) for token in range(3))
    for request in first, second:
        request.tokens += [0, 0]
        request.allocation.length += 1
    assert [seat.request for seat in scheduler.next_round()] == [first]
    assert list(scheduler.waiting) == [second, third]


def test_blank_pages_go_first_and_then_the_end_of_a_cached_text():
    pool, keys = PagePool(3), [page_key(b"", [token]) for token in range(2)]
    pages = [pool.allocate(), pool.allocate()]
    for page, key in zip(pages, keys, strict=True):
        pool.publish(page, key)
    pool.drafted.update(pages)
    pool.release(pages)
    assert pool.allocate() not in pages
    assert pool.allocate() == pages[1]
    assert [pool.find(key) for key in keys] == [pages[0], None]
    assert pool.drafted == {pages[0]}


@pytest.mark.parametrize("max_rows", [1, 7, 20, 100])
def test_passes_cover_a_backlog_once_and_in_order(max_rows):
    def rows(runs):
        return [(run.slot, position) for run in runs for position in range(run.start, run.stop)]

    backlog = [Segment(1, 3, 23), Segment(2, 5, 5), Segment(3, 0, 8)]
    everything = rows(backlog)
    expected = [everything[start : start + max_rows] for start in range(0, len(everything), max_rows)]
    assert [rows(runs) for runs in in_passes(backlog, max_rows)] == expected
