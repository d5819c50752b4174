"""Bringing a draft model up to date. It prefills only when it is about to propose, so idle rounds cost nothing."""

from collections.abc import Iterator, Sequence

from treedraft.common.constants import PAGE_SIZE
from treedraft.engine.pages import PagePool
from treedraft.engine.request import Allocation
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.rows import Segment

_HORIZON = 256  # tokens that a request is expected to go on for, or as many again as it has made, within its limit


def draft_lag(batch: Sequence[ScheduledRequest]) -> float:
    """`BatchStats.draft_lag`. A cached prefix does not count: it is read once for all the requests that share it."""
    idle = [allocation for _, allocation in batch if not allocation.is_drafting]
    unread = sum(max(each.length - max(each.draft_kv_len, each.num_cached), 0) for each in idle)
    left = sum(min(request.end - 1 - held.length, max(request.num_output, _HORIZON)) for request, held in batch)
    return unread and unread / left


def plan_draft_prefill(
    batch: Sequence[ScheduledRequest], pool: PagePool, most_fresh: int, room: float
) -> tuple[list[Segment], int, set[Allocation]]:
    """At most `room` rows to read, so that requests have no more than `most_fresh` unread tokens.

    Also returns the most that any of them then has, and those that are still behind and so cannot draft.
    """
    segments, num_fresh, behind = [], 1, set()
    for request, allocation in batch:
        if allocation.num_in_flight and allocation.is_drafting:  # the round in flight reads up to its root
            note_drafted(allocation, pool, allocation.length + 1)
        start = allocation.draft_kv_len
        while start < allocation.num_cached and allocation.pages[start // PAGE_SIZE] in pool.drafted:
            start = allocation.draft_kv_len = (start // PAGE_SIZE + 1) * PAGE_SIZE
        longest = min(allocation.longest, request.end - 1)
        if longest + 1 - start <= most_fresh:
            num_fresh = max(num_fresh, longest + 1 - start)
            continue
        # Rows past the true length read stale tokens, and land where drafts will overwrite them.
        stop = int(min(longest, start + room))
        segments.append(Segment(allocation.slot, start, stop))
        note_drafted(allocation, pool, min(allocation.length, stop))
        room -= stop - start
        if stop < longest:
            behind.add(allocation)
    return segments, num_fresh, behind


def note_drafted(allocation: Allocation, pool: PagePool, num_tokens: int) -> None:
    pool.drafted.update(allocation.pages[allocation.draft_kv_len // PAGE_SIZE : num_tokens // PAGE_SIZE])
    allocation.draft_kv_len = max(allocation.draft_kv_len, num_tokens)


def in_passes(segments: Sequence[Segment], max_rows: int) -> Iterator[list[Segment]]:
    """The segments in order, cut into passes of at most `max_rows` rows."""
    batch, room = [], max_rows
    for slot, start, stop, _ in segments:
        while start < stop:
            count = min(stop - start, room)
            batch.append(Segment(slot, start, start + count))
            start, room = start + count, room - count
            if room == 0:
                yield batch
                batch, room = [], max_rows
    if batch:
        yield batch
