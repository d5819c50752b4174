"""Bringing a draft model up to date. It reads text only when it is about to propose, so idle rounds cost nothing."""

from collections.abc import Iterator, Sequence

from treedraft.engine.pages import PagePool
from treedraft.engine.request import Residence
from treedraft.engine.scheduler import Seat
from treedraft.kernels.rows import Run
from treedraft.limits import PAGE_SIZE

_HORIZON = 256  # tokens that a request is expected to go on for, or as many again as it has made, within its limit


def backlog(seats: Sequence[Seat]) -> float:
    """`Load.backlog`. A cached prefix does not count: it is read once for all the requests that will share it."""
    unread = sum(max(held.length - max(held.drafted, held.shared), 0) for _, held in seats if not held.is_drafting)
    left = sum(min(request.end - 1 - held.length, max(request.num_output, _HORIZON)) for request, held in seats)
    return unread and unread / left


def plan_catch_up(seats: Sequence[Seat], pool: PagePool, most_fresh: int) -> tuple[list[Run], int]:
    """The runs to read so that no request has more than `most_fresh` unread tokens, and the most that any then has."""
    runs, num_fresh = [], 1
    for request, residence in seats:
        if residence.unread and residence.is_drafting:  # the round in flight reads up to its root
            note_drafted(residence, pool, residence.length + 1)
        while residence.drafted < residence.shared and residence.pages[residence.drafted // PAGE_SIZE] in pool.drafted:
            residence.drafted = (residence.drafted // PAGE_SIZE + 1) * PAGE_SIZE
        longest = min(residence.longest, request.end - 1)
        if longest + 1 - residence.drafted <= most_fresh:
            num_fresh = max(num_fresh, longest + 1 - residence.drafted)
        else:
            # Rows past the true length read stale tokens, and land where drafts will overwrite them.
            runs.append(Run(residence.slot, residence.drafted, longest))
            note_drafted(residence, pool, residence.length)
    return runs, num_fresh


def note_drafted(residence: Residence, pool: PagePool, num_tokens: int) -> None:
    pool.drafted.update(residence.pages[residence.drafted // PAGE_SIZE : num_tokens // PAGE_SIZE])
    residence.drafted = max(residence.drafted, num_tokens)


def in_passes(runs: Sequence[Run], max_rows: int) -> Iterator[list[Run]]:
    """The runs in order, cut into passes of at most `max_rows` rows."""
    batch, room = [], max_rows
    for slot, start, stop, _ in runs:
        while start < stop:
            count = min(stop - start, room)
            batch.append(Run(slot, start, start + count))
            start, room = start + count, room - count
            if room == 0:
                yield batch
                batch, room = [], max_rows
    if batch:
        yield batch
