"""A task's queries, and where their results go. Blocks of indices come from the caller, who may choose their layout."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu.attention.shape import lowest_key
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, SPANS, Softmax, merge, normalise, span_width
from treedraft.kernels.gpu.attention.tasks import PREFIX, RESULT, SHARED_SPAN, Task, Tasks
from treedraft.kernels.gpu.common import MAX_PATH, Block, Scalar
from treedraft.kernels.tables import Rows


class Results(NamedTuple):
    out: Tensor  # [N, heads * value size]
    sinks: Tensor | None  # [heads]
    # Each span's `Softmax`, [N, lanes, SPANS, group] and then its peak and mass, or its total. Runs need none.
    sums: Tensor | None
    totals: Tensor | None


class Queries(NamedTuple):
    rows: Block
    members: Block  # of their groups
    inside: Block  # the task's range
    live: Block  # and of its width
    lowest: Block  # key that each sees
    last: Block


@triton.jit
def queries_of(task: Task, tasks: Tasks, rows: Rows, tile: Block, S: tl.constexpr) -> Queries:
    index = task.first + tile
    row, inside = index // S.group, index < task.stop
    if rows.paths is not None and task.kind == SHARED_SPAN:
        row = tl.load(tasks.members + row, inside, 0)
    live = inside
    if rows.paths is not None and span_width(task.clear) != span_width(task.clear + MAX_PATH - 1):
        live = inside & (span_width(_last_keys(rows, row, inside)) == task.width)
    last = _last_keys(rows, row, inside)  # loaded only by kernels that mask
    lowest = lowest_key(tl.load(rows.positions + row, inside, 0), last, S)
    return Queries(row, index % S.group, inside, live, lowest, last)


@triton.jit
def _last_keys(rows: Rows, row: Block, inside: Block) -> Block:
    return tl.load(rows.prefixes + row, inside, 0) + tl.load(rows.depths + row, inside, 0)


@triton.jit
def heads_of(queries: Queries, lane: Scalar, S: tl.constexpr) -> Block:
    """Among all heads of all rows."""
    return ((queries.rows * S.kv_heads + lane // S.slices) * S.group + queries.members).to(tl.int64)


@triton.jit
def conclude(
    task: Task,
    closed: Softmax,
    span: Softmax,
    results: Results,
    queries: Queries,
    lane: Scalar,
    columns: Block,
    S: tl.constexpr,
) -> None:
    """Takes a task's last span, and the merger of those before it."""
    if results.sums is None or task.kind == RESULT:
        finish(merge(closed, span), results, queries, lane, columns, S)
    else:
        last = (task.end - 1) // task.width
        save(span, results, queries, lane, last, columns, S)
        if (task.kind == PREFIX) & (last > 0):
            save(closed, results, queries, lane, last - 1, columns, S)


@triton.jit
def finish(whole: Softmax, results: Results, queries: Queries, lane: Scalar, columns: Block, S: tl.constexpr) -> None:
    sinks = None
    if results.sinks is not None:
        sinks = tl.load(results.sinks + lane // S.slices * S.group + queries.members, queries.live, 0.0)
    y = normalise(whole, sinks)
    if S.planes == 2:
        y = y.reshape(y.shape[0], 2, S.value_block // 2).permute(0, 2, 1).reshape(y.shape)
    offsets = (heads_of(queries, lane, S) * S.slices + lane % S.slices) * S.value_size
    inside = queries.live[:, None] & (columns[None, :] < S.value_size)
    tl.store(results.out + offsets[:, None] + columns[None, :], y, inside)


@triton.jit
def save(
    state: Softmax, results: Results, queries: Queries, lane: Scalar, span: Scalar, columns: Block, S: tl.constexpr
) -> None:
    index = _partial(queries, lane, span, S)
    tl.store(results.sums + 2 * index, state.peak, queries.live)
    tl.store(results.sums + 2 * index + 1, state.mass, queries.live)
    tl.store(results.totals + index[:, None] * S.value_block + columns[None, :], state.total, queries.live[:, None])


@triton.jit
def restore(
    results: Results, queries: Queries, lane: Scalar, span: Scalar, is_there: Scalar, S: tl.constexpr
) -> Softmax:
    index, live = _partial(queries, lane, span, S), queries.members < tl.where(is_there, S.group, 0)
    total = tl.load(results.totals + index[:, None] * S.value_block + tl.arange(0, S.value_block), live[:, None], 0.0)
    return Softmax(
        tl.load(results.sums + 2 * index, live, NO_SCORE), tl.load(results.sums + 2 * index + 1, live, 0.0), total
    )


@triton.jit
def _partial(queries: Queries, lane: Scalar, span: Scalar, S: tl.constexpr) -> Block:
    return ((queries.rows * S.lanes + lane) * SPANS + span) * S.group + queries.members
