"""Values of 256 or 512 on Hopper, as in latent attention, Gemma and Qwen3.5. The bits are those of `tiles.py`.

Two warpgroups each add up one half of the values. The first also computes the scores, and hands the weights to the
second. A *stage* of the ring holds a page of latent cells, or else a page's keys or its values.
"""

from typing import NamedTuple

from treedraft.kernels.gpu.attention.hopper_pages import (
    QUERIES,
    SCORES,
    as_operand,
    clear_first_keys,
    fetch_block,
    new_blocks,
    nothing,
    weigh_page,
)
from treedraft.kernels.gpu.attention.queries import Results, conclude, heads_of, queries_of
from treedraft.kernels.gpu.attention.softmax import Softmax, merge
from treedraft.kernels.gpu.attention.tasks import Task, Tasks, count_tasks, read_task
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.gluon import async_copy, barrier, copy_to_shared, gl, hopper, jit, new_barriers, next_stage
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.tables import AttentionSpec, Rows

TAIL = gl.constexpr(64)  # of a latent key, past its values


def suits(spec: AttentionSpec) -> bool:
    size = spec.value_size
    return size in (256, 512) and (spec.key_size, spec.value_offset) in ((size + TAIL.value, 0), (size, size))


class _Shared(NamedTuple):
    halves: gl.shared_memory_descriptor  # [2 for each stage, and then 2 of the queries, 64, half of the values]
    tails: gl.shared_memory_descriptor  # [1 for each stage, and then the queries', 64, TAIL]; None unless latent
    weights: gl.shared_memory_descriptor  # [QUERIES, PAGE_SIZE]
    numbers: gl.shared_memory_descriptor  # [4, QUERIES] the peak, the old sums' factor and the mass
    filled: gl.shared_memory_descriptor  # [stages] barriers
    emptied: gl.shared_memory_descriptor
    handed: gl.shared_memory_descriptor  # [2] barriers: the weights are there; they have been taken


@Kernel
@jit(do_not_specialize=["num_addresses", "table_stride", "are_new"])
def attend_wide(
    halves: hopper.tma.tensor_descriptor,
    tails: hopper.tma.tensor_descriptor,
    queries: Pointer,
    num_addresses: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    rows: Rows,
    tasks: Tasks,
    are_new: Scalar,
    results: Results,
    S: gl.constexpr,
    STAGES: gl.constexpr,
    MERGES: gl.constexpr,
) -> None:
    """Without `MERGES` each task has one span."""
    if are_new:
        await_inputs()
    let_next_start()
    shared = _Shared(
        new_blocks(halves, 2 * STAGES + 2),
        new_blocks(tails, STAGES + 1) if S.value_offset == 0 else None,
        new_blocks(tails, 1).index(0),
        gl.allocate_shared_memory(gl.float32, [4, QUERIES], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        new_barriers(STAGES, 1),
        new_barriers(STAGES, 2),
        new_barriers(2, 1),
    )
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (queries, shared, rows, tasks, results, S, MERGES, 0)),
            (_attend, (queries, shared, rows, tasks, results, S, MERGES, 1)),
            (_fetch, (halves, tails, shared, gl.program_id(0) * num_addresses, page_table, table_stride, tasks, S)),
        ],
        [4, 1],
        [240, 24],
    )
    if gl.program_id(1) == 0:
        await_inputs()


@jit
def _fetch(
    halves: hopper.tma.tensor_descriptor,
    tails: hopper.tma.tensor_descriptor,
    shared: _Shared,
    origin: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    tasks: Tasks,
    S: gl.constexpr,
) -> None:
    HALF: gl.constexpr = shared.halves.shape[2]
    stage, lap = 0, 0
    for number in range(gl.program_id(1), count_tasks(tasks, gl.program_id(1)), gl.num_programs(1)):
        task = read_task(tasks, number)
        for base in range(task.begin, task.end, PAGE_SIZE):
            address = origin + gl.load(page_table + task.slot * table_stride + base // PAGE_SIZE) * PAGE_SIZE
            await_inputs()
            for first in gl.static_range(0, gl.constexpr(S.value_offset + 1), gl.constexpr(2 * HALF)):
                filled, count = shared.filled.index(stage), task.end - base
                hopper.mbarrier.wait(shared.emptied.index(stage), lap ^ 1)
                hopper.mbarrier.expect(filled, 2 * PAGE_SIZE * S.key_size)
                for part in gl.static_range(2):
                    fetch_block(
                        halves, address, count, first + part * HALF, filled, shared.halves.index(2 * stage + part)
                    )
                if shared.tails is not None:
                    fetch_block(tails, address, count, 2 * HALF, filled, shared.tails.index(stage))
                stage, lap = next_stage(stage, lap, shared.filled.shape[0])


@jit
def _attend(
    queries: Pointer,
    shared: _Shared,
    rows: Rows,
    tasks: Tasks,
    results: Results,
    S: gl.constexpr,
    MERGES: gl.constexpr,
    PART: gl.constexpr,
) -> None:
    """With values of 512, the closed spans' total has no room in registers. The compiler spills it between mergers."""
    HALF: gl.constexpr = shared.halves.shape[2]
    stage, lap, turn, empty = 0, 0, 0, nothing(HALF)
    lane = S.slices * gl.program_id(0) + PART * HALF // S.value_block
    columns = PART * HALF % S.value_block + gl.arange(0, HALF, gl.SliceLayout(0, empty.total.type.layout))
    for number in range(gl.program_id(1), count_tasks(tasks, gl.program_id(1)), gl.num_programs(1)):
        task = read_task(tasks, number)
        if task.begin < task.end:  # an unused place in the list has no width either
            own = queries_of(task, tasks, rows, gl.arange(0, QUERIES, empty.peak.type.layout), S)
            await_inputs()
            if PART == 0:
                _store_queries(queries, shared, task, tasks, rows, S)
            closed, span = empty, empty
            for start in range(task.begin // task.width * task.width, task.end, task.width):
                if MERGES and start > task.begin:
                    closed = merge(closed, span)
                    span = Softmax(empty.peak, span.mass, span.total)
                for base in range(gl.maximum(start, task.begin), gl.minimum(start + task.width, task.end), PAGE_SIZE):
                    if PART == 0:
                        hopper.mbarrier.wait(shared.filled.index(stage), lap)
                        peak, decay, mass, weights = weigh_page(span, _score(shared, stage), task, own, base, S)
                        rounded = as_operand(weights, span.total, shared.weights.dtype)
                        _hand_over(shared, turn, peak, decay, mass, rounded)
                    else:
                        peak, decay, mass, rounded = _take_over(shared, turn, span)
                    if shared.tails is None:  # that stage had the keys alone
                        hopper.mbarrier.arrive(shared.emptied.index(stage))
                        stage, lap = next_stage(stage, lap, shared.filled.shape[0])
                    hopper.mbarrier.wait(shared.filled.index(stage), lap)
                    values = shared.halves.index(2 * stage + PART)
                    clear_first_keys(values, task, base, S)
                    span = Softmax(peak, mass, hopper.warpgroup_mma(rounded, values, span.total * decay[:, None]))
                    barrier()
                    hopper.mbarrier.arrive(shared.emptied.index(stage))
                    stage, lap = next_stage(stage, lap, shared.filled.shape[0])
                    turn ^= 1
            conclude(task, closed, span, results, own, lane, columns, S)


@jit
def _store_queries(queries: Pointer, shared: _Shared, task: Task, tasks: Tasks, rows: Rows, S: gl.constexpr) -> None:
    CELLS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    own = queries_of(task, tasks, rows, gl.arange(0, QUERIES, gl.SliceLayout(1, CELLS)), S)
    starts = queries + heads_of(own, S.slices * gl.program_id(0), S)[:, None] * S.key_size
    STAGES: gl.constexpr = shared.filled.shape[0]
    for part in gl.static_range(2 if shared.tails is None else 3):
        place = shared.halves.index(2 * STAGES + part) if part < 2 else shared.tails.index(STAGES)
        columns = part * shared.halves.shape[2] + gl.arange(0, place.shape[1], gl.SliceLayout(0, CELLS))[None, :]
        copy_to_shared(place, starts + columns, own.inside[:, None])
    async_copy.commit_group()
    async_copy.wait_group(0)
    hopper.fence_async_shared()
    barrier()


@jit
def _score(shared: _Shared, stage: Scalar) -> Block:
    STAGES: gl.constexpr = shared.filled.shape[0]
    scores = gl.full([QUERIES, PAGE_SIZE], 0, gl.float32, SCORES)
    for part in gl.static_range(2):
        q, keys = shared.halves.index(2 * STAGES + part), shared.halves.index(2 * stage + part)
        scores = hopper.warpgroup_mma(q, keys.permute((1, 0)), scores, use_acc=part > 0, is_async=True)
    if shared.tails is not None:
        q, keys = shared.tails.index(STAGES), shared.tails.index(stage)
        scores = hopper.warpgroup_mma(q, keys.permute((1, 0)), scores, is_async=True)
    return hopper.warpgroup_mma_wait(0, [scores])


@jit
def _hand_over(shared: _Shared, turn: Scalar, peak: Block, decay: Block, mass: Block, rounded: Block) -> None:
    hopper.mbarrier.wait(shared.handed.index(1), turn ^ 1)
    shared.weights.store(rounded)
    for index in gl.static_range(3):
        shared.numbers.index(index).store((peak, decay, mass)[index])
    barrier()
    hopper.mbarrier.arrive(shared.handed.index(0))


@jit
def _take_over(shared: _Shared, turn: Scalar, like: Softmax) -> tuple[Block, Block, Block, Block]:
    hopper.mbarrier.wait(shared.handed.index(0), turn)
    numbers: gl.tuple = ()
    for index in gl.static_range(3):
        numbers += (shared.numbers.index(index).load(like.peak.type.layout),)
    rounded = shared.weights.load(gl.DotOperandLayout(0, like.total.type.layout, 2))
    barrier()
    hopper.mbarrier.arrive(shared.handed.index(1))
    return numbers[0], numbers[1], numbers[2], rounded
