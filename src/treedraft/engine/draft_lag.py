"""Bringing a draft model up to date. It reads text only when it is about to propose, so idle rounds cost nothing."""

from collections.abc import Iterator, Sequence

from treedraft.engine.pages import PagePool
from treedraft.engine.request import Allocation
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.rows import Segment
from treedraft.limits import PAGE_SIZE

_HORIZON = 256  # tokens that a request is expected to go on for, or as many again as it has made, within its limit


def backlog(seats: Sequence[ScheduledRequest]) -> float:
    """`BatchStats.backlog`. A cached prefix does not count: it is read once for all the requests that will share it."""
    unread = sum(max(held.length - max(held.drafted, held.shared), 0) for _, held in seats if not held.is_drafting)
    left = sum(min(request.end - 1 - held.length, max(request.num_output, _HORIZON)) for request, held in seats)
    return unread and unread / left


def plan_catch_up(seats: Sequence[ScheduledRequest], pool: PagePool, most_fresh: int) -> tuple[list[Segment], int]:
    """The runs to read so that no request has more than `most_fresh` unread tokens, and the most that any then has."""
    runs, num_fresh = [], 1
    for request, allocation in seats:
        if allocation.unread and allocation.is_drafting:  # the round in flight reads up to its root
            note_drafted(allocation, pool, allocation.length + 1)
        while (
            allocation.drafted < allocation.shared and allocation.pages[allocation.drafted // PAGE_SIZE] in pool.drafted
        ):
            allocation.drafted = (allocation.drafted // PAGE_SIZE + 1) * PAGE_SIZE
        longest = min(allocation.longest, request.end - 1)
        if longest + 1 - allocation.drafted <= most_fresh:
            num_fresh = max(num_fresh, longest + 1 - allocation.drafted)
        else:
            # Rows past the true length read stale tokens, and land where drafts will overwrite them.
            runs.append(Segment(allocation.slot, allocation.drafted, longest))
            note_drafted(allocation, pool, allocation.length)
    return runs, num_fresh


def note_drafted(allocation: Allocation, pool: PagePool, num_tokens: int) -> None:
    pool.drafted.update(allocation.pages[allocation.drafted // PAGE_SIZE : num_tokens // PAGE_SIZE])
    allocation.drafted = max(allocation.drafted, num_tokens)


def in_passes(runs: Sequence[Segment], max_rows: int) -> Iterator[list[Segment]]:
    """The runs in order, cut into passes of at most `max_rows` rows."""
    batch, room = [], max_rows
    for slot, start, stop, _ in runs:
        while start < stop:
            count = min(stop - start, room)
            batch.append(Segment(slot, start, start + count))
            start, room = start + count, room - count
            if room == 0:
                yield batch
                batch, room = [], max_rows
    if batch:
        yield batch
