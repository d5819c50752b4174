"""The tasks, on any GPU and for any geometry."""

import math

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from treedraft.kernels.gpu.attention.pages import load_queries, prefetch_page, read_page
from treedraft.kernels.gpu.attention.queries import Results, conclude, heads_of, queries_of, save
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, Softmax, fold, merge, nothing
from treedraft.kernels.gpu.attention.tasks import Tasks, count_tasks, read_task
from treedraft.kernels.gpu.common import PAGE_SIZE, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.tables import Rows


@Kernel
@triton.jit(do_not_specialize=["table_stride", "are_new", "prefetches"])
def attend_tiles(
    queries: Pointer,
    cache: Pointer,
    num_addresses: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    rows: Rows,
    tasks: Tasks,
    are_new: Scalar,
    prefetches: Scalar,
    results: Results,
    S: tl.constexpr,
    TILE: tl.constexpr,
    MERGES: tl.constexpr,
) -> None:
    """`are_new` tasks come from the kernel just before. Without `MERGES` each has one span, which saves registers."""
    if are_new:
        await_inputs()
    let_next_start()
    lane, first = tl.program_id(0), tl.program_id(1)
    cache += (lane // S.slices).to(tl.int64) * num_addresses * S.width
    for number in range(first, count_tasks(tasks, first), tl.num_programs(1)):
        task = read_task(tasks, number)
        pages, own = page_table + task.slot * table_stride, queries_of(task, tasks, rows, tl.arange(0, TILE), S)
        page = tl.load(pages + task.begin // PAGE_SIZE)
        if prefetches != 0 and lane % S.slices == 0:
            for turn in tl.static_range(2):
                prefetch_page(cache, pages, task.begin + turn * PAGE_SIZE, S)
        await_inputs()
        q = load_queries(queries, heads_of(own, lane, S), own.inside, S)
        closed, span = nothing(TILE, S.value_block), nothing(TILE, S.value_block)
        span_end = (task.begin // task.width + 1) * task.width
        for base in range(task.begin, task.end, PAGE_SIZE):
            keys = base + tl.arange(0, PAGE_SIZE)
            stored = tl.full((PAGE_SIZE,), True, tl.int1)
            if S.first_key > 0:
                stored = keys >= tl.minimum(task.clear, S.first_key)
            if MERGES:
                stored &= keys < task.end
            scores, values = read_page(q, cache, page * PAGE_SIZE + tl.arange(0, PAGE_SIZE), stored, lane % S.slices, S)
            page = tl.load(pages + base // PAGE_SIZE + 1)  # a turn early, so that the reads pipeline
            if MERGES and base == span_end:
                closed = merge(closed, span)
                span = Softmax(tl.full((TILE,), NO_SCORE, tl.float32), span.mass, span.total)
                span_end += task.width
            if S.window + S.first_key > 0 or (MERGES and base + PAGE_SIZE > task.clear):
                visible = (keys[None, :] <= own.last[:, None]) & (keys[None, :] >= own.lowest[:, None])
                scores = tl.where(visible, scores, -math.inf)
            span = fold(span, scores, values, S.scale)
        if cuda_capability_geq(10):  # Triton 3.6 fails if the total first leaves tensor memory within a branch
            total = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [span.total], tl.float32, False, 1)
            span = Softmax(span.peak, span.mass, total)
        if not MERGES:
            save(span, results, own, lane, task.begin // task.width, tl.arange(0, S.value_block), S)
        elif task.begin < task.end:
            conclude(task, closed, span, results, own, lane, tl.arange(0, S.value_block), S)
    if first == 0:
        await_inputs()
