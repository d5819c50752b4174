"""Decides who runs, and gives out slots and pages.

The device runs steps in the order of their launch. So a page may be published as soon as the pass that fills it is
scheduled, and handed on while a step that still writes to it is in flight.
"""

from collections import deque
from typing import NamedTuple

from treedraft.engine.pages import PagePool, page_key, pages_for, root_key
from treedraft.engine.request import Allocation, Request
from treedraft.limits import PAGE_SIZE, SCRATCH_SLOT


class ScheduledRequest(NamedTuple):
    """A request in a step. If it has left that residence by the time the step is read, the result is dropped."""

    request: Request
    allocation: Allocation

    @property
    def is_current(self) -> bool:
        return self.request.allocation is self.allocation


class Chunk(NamedTuple):
    """Positions `start` to `stop` of a request's prefill."""

    seat: ScheduledRequest
    start: int
    stop: int
    is_first: bool

    @property
    def draws_token(self) -> bool:
        """A preempted request draws none: it already has its next root."""
        return self.stop == len(self.seat.request.tokens)


class Scheduler:
    """First come, first served. When pages run out, the latest arrival gives its own back and starts again later."""

    def __init__(self, num_pages: int, max_requests: int, max_batch_tokens: int, prefix_cache: bool) -> None:
        self._max_requests, self._max_batch_tokens, self._prefix_cache = max_requests, max_batch_tokens, prefix_cache
        self.pool = PagePool(num_pages)
        self.waiting: deque[Request] = deque()
        self.running: list[ScheduledRequest] = []  # oldest first
        self.num_preemptions = 0
        self._free_slots = list(range(max_requests, SCRATCH_SLOT, -1))

    def next_prefill(self) -> list[Chunk]:
        """Up to `max_batch_tokens` of prompts: the one under way, then as many new ones as have room."""
        chunks = []
        room = self._max_batch_tokens
        unfinished = [seat for seat in self.running if seat.allocation.length < seat.allocation.prefill_end]
        while room and (seat := unfinished[0] if unfinished else self._admit()):
            start = seat.allocation.length
            stop = seat.allocation.length = min(seat.allocation.prefill_end, start + room)
            chunks.append(Chunk(seat, start, stop, is_first=not unfinished))
            self.publish(seat)
            room, unfinished = room - (stop - start), unfinished[1:]
        return chunks

    def next_round(self) -> list[ScheduledRequest]:
        """The requests that have tokens left to draw, each with a page for its root."""
        seats = []
        for seat in list(self.running):
            request, allocation = seat
            will_finish = allocation.length + 1 + (allocation.unread > 0) >= request.end
            if allocation.length < allocation.prefill_end or will_finish:
                continue
            while seat.is_current and not self.reserve(seat, 1):
                if not self._take_back_spare_pages(1):
                    self.preempt(self.running[-1].request)
            if seat.is_current:
                seats.append(seat)
        return seats

    def reserve(self, seat: ScheduledRequest, num_nodes: int) -> bool:
        """Takes pages for this many nodes, as far as free pages allow."""
        pages, wanted = seat.allocation.pages, pages_for(min(seat.allocation.longest, seat.request.end - 1) + num_nodes)
        while len(pages) < wanted and self.pool.num_free:
            pages.append(self.pool.allocate())
        return len(pages) >= wanted

    def publish(self, seat: ScheduledRequest) -> None:
        """Offers the request's newly filled pages to the prefix cache."""
        request, allocation = seat
        while self._prefix_cache and (allocation.num_published + 1) * PAGE_SIZE <= min(
            allocation.length, len(request.tokens)
        ):
            self.pool.publish(allocation.pages[allocation.num_published], _key(request, allocation.num_published))
            allocation.num_published += 1

    def preempt(self, request: Request) -> None:
        self.remove(request)
        self.waiting.appendleft(request)
        self.num_preemptions += 1

    def remove(self, request: Request) -> None:
        """The one way out, for finishing, aborting and preempting alike."""
        if request.allocation is not None:
            self.running.remove(ScheduledRequest(request, request.allocation))
            self.pool.release(request.allocation.pages)
            self._free_slots.append(request.allocation.slot)
            request.allocation = None
        elif request in self.waiting:
            self.waiting.remove(request)

    def emptied(self) -> "Scheduler":
        """A scheduler of the same size that holds and remembers nothing."""
        return Scheduler(self.pool.size, self._max_requests, self._max_batch_tokens, self._prefix_cache)

    def _take_back_spare_pages(self, least: int) -> bool:
        """Frees the pages that were reserved only for trees, if there are at least so many."""
        kept = [
            pages_for(max(min(held.longest, request.end - 1), held.prefill_end) + 1) for request, held in self.running
        ]
        if sum(len(seat.allocation.pages[count:]) for seat, count in zip(self.running, kept, strict=True)) < least:
            return False
        for (_, allocation), count in zip(self.running, kept, strict=True):
            self.pool.release(allocation.pages[count:])
            del allocation.pages[count:]
            allocation.num_unchanged = min(allocation.num_unchanged, count)
        return True

    def _admit(self) -> ScheduledRequest | None:
        if not self.waiting or not self._free_slots:
            return None
        request = self.waiting[0]
        prefill_end = len(request.tokens) - (request.num_output > 0)
        pages = self._cached_pages(request, prefill_end)
        num_new = pages_for(prefill_end + 1) - len(pages)
        # A spare page for each running request, or the newcomer would be preempted at once.
        lacking = num_new + sum(not self.pool.is_held(page) for page in pages) + len(self.running) - self.pool.num_free
        if lacking > 0 and not self._take_back_spare_pages(lacking):
            return None
        for page in pages:
            self.pool.share(page)
        shared = len(pages) * PAGE_SIZE
        if request.num_output == 0:
            request.cached_tokens = shared
        request.allocation = Allocation(
            slot=self._free_slots.pop(),
            pages=pages + [self.pool.allocate() for _ in range(num_new)],
            shared=shared,
            length=max(shared - 1, 0),  # the last cached token runs again, for its logits and features
            prefill_end=prefill_end,
            num_published=len(pages),
        )
        self.running.append(ScheduledRequest(self.waiting.popleft(), request.allocation))
        return self.running[-1]

    def _cached_pages(self, request: Request, num_tokens: int) -> list[int]:
        needs_every_row = request.params.prompt_logprobs is not None and request.num_output == 0
        pages: list[int] = []
        while self._prefix_cache and not needs_every_row and (len(pages) + 1) * PAGE_SIZE <= num_tokens:
            if (page := self.pool.find(_key(request, len(pages)))) is None:
                break
            pages.append(page)
        return pages


def _key(request: Request, index: int) -> bytes:
    keys = request.page_keys
    while len(keys) <= index:
        start = len(keys) * PAGE_SIZE
        keys.append(
            page_key(
                keys[-1] if keys else root_key(request.params.cache_salt), request.tokens[start : start + PAGE_SIZE]
            )
        )
    return keys[index]
