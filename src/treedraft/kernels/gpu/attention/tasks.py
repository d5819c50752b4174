"""Divides a pass's attention into *tasks*, each a tile of queries and a range of pages. All layers follow one list.

A request is read *whole*, by one task for each tile, unless that would leave processors idle or others share its pages.
Otherwise each span is a task, which serves every request that has that span. No choice here changes a bit.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft.common.constants import MAX_ROUND_ROWS
from treedraft.kernels.gpu.attention.shape import Shape, lowest_key
from treedraft.kernels.gpu.attention.softmax import SPANS, span_width
from treedraft.kernels.gpu.common import MAX_PATH, PAGE_SIZE, Block, Pointer, Scalar, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import touch
from treedraft.kernels.tables import Rows

# What a task leaves of its rows' attention.
SPAN = tl.constexpr(0)  # one span, or as much of it as lies in the prefix's whole pages
SHARED_SPAN = tl.constexpr(1)  # the same, for rows that `members` lists
PREFIX = tl.constexpr(2)  # the last span of those pages, and in the place before it all earlier ones, merged
# In a chain or a run each row's keys stand in the order of its text, so tasks can go on to the last of them.
RESULT = tl.constexpr(3)  # all of it
ALL_SPANS = tl.constexpr(4)  # of rows only: each of their spans is a task

_LEAST_SHARED = tl.constexpr(4)  # spans; fewer would not repay splitting a request
_MOST_ROWS = tl.constexpr(MAX_ROUND_ROWS)  # of one tree
_AT_ONCE = tl.constexpr(64)


class Task(NamedTuple):
    kind: Scalar
    first: Scalar  # query: a row, or an index into `members`, times the group's size, plus a head of the group
    stop: Scalar
    slot: Scalar
    begin: Scalar  # key, at the start of a page
    end: Scalar
    width: Scalar  # of spans; queries of another width are not its own
    clear: Scalar  # none of its queries' last keys is before this


_FIELDS = tl.constexpr(len(Task._fields))


class Tasks(NamedTuple):
    counts: Tensor  # [2] of the tasks of whole requests, which come first and longest first, and of the rest
    fields: Tensor  # [most, 8] each `Task`
    kinds: Tensor  # [N] what the tasks leave of each row of a tree: SPAN, PREFIX, RESULT or ALL_SPANS
    members: Tensor  # [SPANS, N] rows, of which those that share the span are neighbours


def list_tasks(rows: Rows, page_table: Tensor, shape: Shape, tile: int, ways: int, has_masks: bool) -> Tasks:
    """A tree is read whole if each of its tiles is within a `ways`-th of all the work; with 0, never.

    Unless the kernel `has_masks`, a tree's tasks end with the whole pages of its prefix.
    """
    num_requests, are_trees = len(rows.starts) - 1, rows.paths is not None
    num_rows = len(rows.tokens if rows.paths is None else rows.paths)
    most = (num_rows * shape.group // tile + 2 * num_requests) * (1 + 2 * SPANS.value * are_trees)
    stride = -(-num_rows // 4) * 4 if are_trees else 4  # 16-byte alignment, or Triton compiles a variant for each rest
    sizes = 4, most * _FIELDS.value, stride, stride * SPANS.value
    tasks = Tasks(*torch.zeros(sum(sizes), dtype=torch.int32, device=page_table.device).split(sizes))
    block = 64 if num_requests <= 64 else block_size(num_requests, MAX_ROUND_ROWS)
    numbers = page_table.stride(0), num_requests, stride, ways, int(has_masks)
    _list_tasks[(num_requests,)](rows, page_table, *numbers, tasks, shape, tile, block, num_warps=4)
    return tasks


@triton.jit
def count_tasks(tasks: Tasks, first: Scalar) -> Scalar:
    """Also asks for a program's first task, so that it waits for memory only once."""
    touch(tasks.fields + first * _FIELDS, "L1")
    return tl.load(tasks.counts) + tl.load(tasks.counts + 1)


@triton.jit
def read_task(tasks: Tasks, number: Scalar) -> Task:
    cell = tasks.fields + number * _FIELDS
    return Task(
        tl.load(cell),
        tl.load(cell + 1),
        tl.load(cell + 2),
        tl.load(cell + 3),
        tl.load(cell + 4),
        tl.load(cell + 5),
        tl.load(cell + 6),
        tl.load(cell + 7),
    )


@Kernel
@triton.jit(do_not_specialize=["table_stride", "num_requests", "members_stride", "ways", "has_masks"])
def _list_tasks(
    rows: Rows,
    page_table: Pointer,
    table_stride: Scalar,
    num_requests: Scalar,
    members_stride: Scalar,
    ways: Scalar,
    has_masks: Scalar,
    tasks: Tasks,
    S: tl.constexpr,
    TILE: tl.constexpr,
    REQUESTS: tl.constexpr,
) -> None:
    """A program for each request, which looks at all the others. Plurals are theirs."""
    me, requests = tl.program_id(0), tl.arange(0, REQUESTS)
    ARE_RUNS: tl.constexpr = rows.paths is None
    start, count, prefix, slot = _request(rows, me, num_requests)
    _, counts, prefixes, slots = _request(rows, requests, num_requests)
    tiles = _count_tiles(counts * S.group, _lead(prefixes, S, TILE) if ARE_RUNS else 0, TILE)
    lengths, length = _length(prefixes, counts, S), _length(prefix, count, S)
    most = tl.max(lengths) if ARE_RUNS else tl.where(ways > 0, tl.sum(lengths * tiles) // tl.maximum(ways, 1), -1)
    are_ahead = (lengths > length) | ((lengths == length) & (requests < me))
    place, rest = tl.sum(tl.where(are_ahead & (lengths <= most), tiles, 0)), tl.sum(tl.where(lengths <= most, tiles, 0))
    if me == 0:
        tl.store(tasks.counts, rest)
    if count == 0:
        return
    first, stop = start * S.group, (start + count) * S.group
    if ARE_RUNS:
        _write_run(tasks, rows, place, first, stop, slot, prefix, S, TILE)
    else:
        nodes = tl.arange(0, _MOST_ROWS)
        live, row = nodes < count, start + nodes
        depths = tl.load(rows.depths + row, live, 0)
        last_key = tl.max(tl.load(rows.prefixes + row, live, 0) + depths)
        is_chain = (tl.max(tl.load(rows.paths + row * MAX_PATH + depths, live, 0) - depths) == 0) & (has_masks != 0)
        begin, whole_pages = lowest_key(prefix, prefix, S) // PAGE_SIZE * PAGE_SIZE, prefix // PAGE_SIZE * PAGE_SIZE
        narrowest, widest = span_width(prefix), span_width(last_key)

        # Requests that have a page in common have the same text up to its end, and so the same keys.
        can_share = (counts > 0) & (span_width(prefixes) == span_width(prefixes + MAX_PATH - 1)) & (S.window == 0)
        tables = page_table + slots * table_stride
        trunks = _last_pages(tables, prefixes, can_share, _LEAST_SHARED - 1)
        trunk = tl.sum(tl.where(requests == me, trunks, 0))
        is_shared = (trunk != 0) & (tl.sum((trunks == trunk).to(tl.int32)) > 1)
        if is_shared:
            for span in range(whole_pages // narrowest):
                names = trunks.to(tl.int64) << 32 | _last_pages(tables, prefixes, can_share, span)
                name = tl.sum(tl.where(requests == me, names, 0))
                listed = span * members_stride + tl.sum(tl.where(names < name, counts, 0))
                before = tl.sum(tl.where((names == name) & (requests < me), counts, 0))
                total = tl.sum(tl.where(names == name, counts, 0))
                tl.store(tasks.members + listed + before + nodes, row, live)
                if before == 0:
                    key, low, high = span * narrowest, listed * S.group, (listed + total) * S.group
                    shared = Task(SHARED_SPAN, low, high, slot, key, key + narrowest, narrowest, prefix)
                    _write(
                        tasks,
                        rest + tl.atomic_add(tasks.counts + 1, _count_tiles(high - low, 0, TILE), sem="relaxed"),
                        shared,
                        TILE,
                    )
            begin = whole_pages // narrowest * narrowest

        own_tiles, end = _count_tiles(stop - first, 0, TILE), tl.where(is_chain, last_key + 1, whole_pages)
        if (length <= most) & ~is_shared & (narrowest == widest):
            kind = tl.where(is_chain, RESULT, PREFIX)
            tl.store(tasks.kinds + row, kind, live)
            _write(tasks, place, Task(kind, first, stop, slot, begin, end, narrowest, prefix), TILE)
        elif begin < end:
            tl.store(tasks.kinds + row, tl.where(is_chain, ALL_SPANS, SPAN), live)
            for width in range(narrowest, widest + 1, PAGE_SIZE):  # rarely, the nodes straddle two widths
                lowest, highest = begin // width, tl.minimum(tl.cdiv(end, width), SPANS)
                place = rest + tl.atomic_add(tasks.counts + 1, (highest - lowest) * own_tiles, sem="relaxed")
                for span in range(lowest, highest):
                    low, high = tl.maximum(span * width, begin), tl.minimum((span + 1) * width, end)
                    task = Task(SPAN, first, stop, slot, low, high, width, prefix)
                    _write(tasks, place + (span - lowest) * own_tiles, task, TILE)


@triton.jit
def _request(rows: Rows, request: Block, num_requests: Scalar) -> tuple[Block, Block, Block, Block]:
    """Its first row, number of rows, prefix and slot."""
    start = tl.load(rows.starts + request, request < num_requests, 0)
    count = tl.load(rows.starts + request + 1, request < num_requests, 0) - start
    return start, count, tl.load(rows.prefixes + start, count > 0, 0), tl.load(rows.slots + start, count > 0, 0)


@triton.jit
def _length(prefix: Block, count: Block, S: tl.constexpr) -> Block:
    """About how many pages its last tile reads."""
    return (prefix + count - lowest_key(prefix, prefix, S)) // PAGE_SIZE + 1


@triton.jit
def _lead(prefix: Block, S: tl.constexpr, TILE: tl.constexpr) -> Block:
    """What a run's first tile lacks. Tiles are cut as if it began at position 0, so each has one width of spans."""
    return prefix % TILE * S.group % TILE


@triton.jit
def _count_tiles(num_queries: Block, lead: Block, TILE: tl.constexpr) -> Block:
    return tl.where(num_queries > 0, tl.cdiv(lead + num_queries, TILE), 0)


@triton.jit
def _last_pages(tables: Block, prefixes: Block, live: Block, span: Scalar) -> Block:
    """Of this span of each request; 0, the scratch page, unless its prefix fills the span."""
    ends = (span + 1) * span_width(prefixes)
    return tl.load(tables + ends // PAGE_SIZE - 1, live & (ends <= prefixes), 0)


@triton.jit
def _write(tasks: Tasks, place: Scalar, task: Task, TILE: tl.constexpr) -> None:
    """Cuts its queries into tiles."""
    for done in range(0, tl.cdiv(task.stop - task.first, TILE), _AT_ONCE):
        tiles = done + tl.arange(0, _AT_ONCE)
        firsts = task.first + tiles * TILE
        stops = tl.minimum(firsts + TILE, task.stop)
        each = Task(task.kind, firsts, stops, task.slot, task.begin, task.end, task.width, task.clear)
        _store(tasks, place + tiles, each)


@triton.jit
def _write_run(
    tasks: Tasks,
    rows: Rows,
    place: Scalar,
    first: Scalar,
    stop: Scalar,
    slot: Scalar,
    prefix: Scalar,
    S: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The last tile, which reads the most, goes first."""
    lead = _lead(prefix, S, TILE)
    count = _count_tiles(stop - first, lead, TILE)
    for done in range(0, count, _AT_ONCE):
        tiles = done + tl.arange(0, _AT_ONCE)
        firsts = tl.maximum(first - lead + tiles * TILE, first)
        stops = tl.minimum(first - lead + (tiles + 1) * TILE, stop)
        clear, end = prefix + (firsts - first) // S.group, prefix + (stops - 1 - first) // S.group + 1
        positions = tl.load(rows.positions + firsts // S.group, firsts < stops, 0)  # `clear`, but 0 for padding
        begin = lowest_key(positions, positions, S) // PAGE_SIZE * PAGE_SIZE
        each = Task(RESULT, firsts, stops, slot, begin, end, span_width(clear), clear)
        _store(tasks, place + count - 1 - tiles, each)


@triton.jit
def _store(tasks: Tasks, places: Block, each: Task) -> None:
    for field in tl.static_range(_FIELDS):
        tl.store(tasks.fields + places * _FIELDS + field, each[field], each.first < each.stop)
