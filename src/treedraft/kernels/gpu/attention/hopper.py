"""The tasks on Hopper, in Gluon, for 16-bit heads of the usual sizes. The bits are those of `tiles.py`.

TMA fetches whole pages, several ahead. The tensor cores add up one page's values while the next page is weighed.
"""

import math
from typing import NamedTuple

from torch import Tensor

from treedraft.kernels.gpu.attention.queries import Queries, Results, conclude, heads_of, queries_of
from treedraft.kernels.gpu.attention.shape import Shape
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, Softmax, merge, sum_in_pairs, weigh
from treedraft.kernels.gpu.attention.tasks import Task, Tasks, count_tasks, read_task
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.gluon import TensorDescriptor, async_load, barrier, gl, hopper, jit, swizzled
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, touch
from treedraft.kernels.tables import Rows

_QUERIES = gl.constexpr(64)  # of a warpgroup
_LAG = gl.constexpr(2)  # pages by which a second warpgroup may fall behind


def suits(shape: Shape) -> bool:
    size = shape.key_size
    return size in (64, 128) and (shape.value_size, shape.value_offset, shape.width) == (size, size, 2 * size)


def pages_of(cache: Tensor) -> TensorDescriptor:
    """Its blocks are a page's keys, or its values."""
    heads, addresses, width = cache.shape
    return TensorDescriptor(cache, [heads * addresses, width], [width, 1], [PAGE_SIZE.value, width // 2], swizzled(2))


class _Cache(NamedTuple):
    blocks: hopper.tma.tensor_descriptor
    cells: Pointer
    origin: Scalar  # of this program's head, in addresses
    page_table: Pointer
    table_stride: Scalar
    prefetches: Scalar


class _Ring(NamedTuple):
    """The n-th page that a program reads, its *turn*, goes to stage n % stages."""

    page_keys: gl.shared_memory_descriptor  # [stages, PAGE_SIZE, size]
    page_values: gl.shared_memory_descriptor
    barriers: gl.shared_memory_descriptor  # [2 * stages] for each stage's being filled, then for its being read


@Kernel
@jit(do_not_specialize=["num_addresses", "table_stride", "are_new", "prefetches"])
def attend_tiles(
    blocks: hopper.tma.tensor_descriptor,
    queries: Pointer,
    cells: Pointer,
    num_addresses: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    rows: Rows,
    tasks: Tasks,
    are_new: Scalar,
    prefetches: Scalar,
    results: Results,
    S: gl.constexpr,
    TILE: gl.constexpr,
    STAGES: gl.constexpr,
) -> None:
    """A tile has one warpgroup, or two that share its pages. While one weighs, the other has the tensor cores."""
    if are_new:
        await_inputs()
    let_next_start()
    GROUPS: gl.constexpr = TILE // _QUERIES
    ring = _Ring(
        gl.allocate_shared_memory(blocks.dtype, [STAGES, PAGE_SIZE, S.key_size], blocks.layout),
        gl.allocate_shared_memory(blocks.dtype, [STAGES, PAGE_SIZE, S.key_size], blocks.layout),
        gl.allocate_shared_memory(gl.int64, [2 * STAGES, 1], hopper.mbarrier.MBarrierLayout()),
    )
    for each in gl.static_range(STAGES * GROUPS):
        hopper.mbarrier.init(ring.barriers.index(each), 1 if each < STAGES else GROUPS)
    hopper.fence_async_shared()
    cache = _Cache(blocks, cells, gl.program_id(0) * num_addresses, page_table, table_stride, prefetches)
    if GROUPS == 1:
        _run(queries, cache, ring, rows, tasks, results, S, 0, 1)
    else:
        gl.warp_specialize(
            [
                (_run, (queries, cache, ring, rows, tasks, results, S, 0, 2)),
                (_run, (queries, cache, ring, rows, tasks, results, S, 1, 2)),
            ],
            [4],
            [256],
        )
    if gl.program_id(1) == 0:
        await_inputs()


@jit
def _run(
    queries: Pointer,
    cache: _Cache,
    ring: _Ring,
    rows: Rows,
    tasks: Tasks,
    results: Results,
    S: gl.constexpr,
    GROUP: gl.constexpr,
    GROUPS: gl.constexpr,
) -> None:
    """The first warpgroup also fetches the pages."""
    STAGES: gl.constexpr = ring.page_keys.shape[0]
    AHEAD: gl.constexpr = STAGES - _LAG * (GROUPS - 1)
    SCORES: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE_SIZE, 16])
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, S.key_size, 16])
    WEIGHTS: gl.constexpr = gl.DotOperandLayout(0, TOTALS, 2)
    BY_QUERY: gl.constexpr = gl.SliceLayout(1, TOTALS)
    lane, turn, columns = gl.program_id(0), 0, gl.arange(0, S.key_size, gl.SliceLayout(0, TOTALS))
    for number in range(gl.program_id(1), count_tasks(tasks, gl.program_id(1)), gl.num_programs(1)):
        task = read_task(tasks, number)
        if task.begin < task.end:
            pages = cache.page_table + task.slot * cache.table_stride + task.begin // PAGE_SIZE
            count = gl.cdiv(task.end - task.begin, PAGE_SIZE)
            own = queries_of(task, tasks, rows, GROUP * _QUERIES + gl.arange(0, _QUERIES, BY_QUERY), S)
            firsts: gl.tuple = ()
            for ahead in gl.static_range(AHEAD):
                firsts += (cache.origin + gl.load(pages + gl.minimum(ahead, count - 1)) * PAGE_SIZE,)
            if cache.prefetches:  # only into L2, since the kernel before may yet write to any page
                lines = gl.arange(0, PAGE_SIZE * S.width // 64, gl.BlockedLayout([1], [32], [4], [0])) * 64
                for ahead in gl.static_range(2):
                    touch(cache.cells + firsts[ahead].to(gl.int64) * S.width + lines, "L2")
            await_inputs()
            q = gl.load(
                queries + heads_of(own, lane, S)[:, None] * S.key_size + columns[None, :], own.inside[:, None], 0.0
            )
            if GROUP == 0:
                for ahead in gl.static_range(AHEAD):
                    _fetch(cache, ring, turn + ahead, firsts[ahead], ahead < count, GROUPS)
            q = gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 2), assert_trivial=True)
            none, zeros = (
                gl.full([_QUERIES], NO_SCORE, gl.float32, BY_QUERY),
                gl.full([_QUERIES], 0, gl.float32, BY_QUERY),
            )
            total = gl.full([_QUERIES, S.key_size], 0, gl.float32, TOTALS)
            closed, span_end = Softmax(none, zeros, total), (task.begin // task.width + 1) * task.width

            scores = hopper.warpgroup_mma_wait(0, [_score(q, ring, turn, task, task.begin, SCORES, S)])
            peak, decay, mass, weights = _weigh(none, zeros, scores, task, own, task.begin, S)
            rounded = gl.convert_layout(weights.to(q.dtype), WEIGHTS, assert_trivial=True)
            for page in range(1, count):
                base, is_coming = task.begin + page * PAGE_SIZE, page - 1 + AHEAD < count
                coming = gl.load(pages + gl.minimum(page - 1 + AHEAD, count - 1))
                scoring = _score(q, ring, turn + 1, task, base, SCORES, S)
                adding = hopper.warpgroup_mma(rounded, ring.page_values.index(turn % STAGES), total, is_async=True)
                if GROUPS > 1 and GROUP == 0:
                    _fetch(cache, ring, turn + AHEAD, cache.origin + coming * PAGE_SIZE, is_coming, GROUPS)
                scores, old_peak, old_mass = hopper.warpgroup_mma_wait(1, [scoring]), peak, mass
                peak = gl.where(base == span_end, none, peak)
                peak, decay, mass, weights = _weigh(peak, mass, scores, task, own, base, S)
                _await_page(ring, turn + 1)  # again: without its branch, ptxas would move the next wait above all this
                total, rounded, weights = hopper.warpgroup_mma_wait(0, [adding, rounded, weights])
                _release(ring, turn, GROUPS)
                if GROUPS == 1:
                    _fetch(cache, ring, turn + AHEAD, cache.origin + coming * PAGE_SIZE, is_coming, GROUPS)
                if base == span_end:
                    closed = merge(closed, Softmax(old_peak, old_mass, total))
                    span_end += task.width
                total *= decay[:, None]
                rounded = gl.convert_layout(weights.to(q.dtype), WEIGHTS, assert_trivial=True)
                turn += 1
            total = hopper.warpgroup_mma(rounded, ring.page_values.index(turn % STAGES), total)
            _release(ring, turn, GROUPS)
            turn += 1
            conclude(task, closed, Softmax(peak, mass, total), results, own, lane, columns, S)


@jit
def _fetch(cache: _Cache, ring: _Ring, turn: Scalar, address: Scalar, is_wanted: Scalar, GROUPS: gl.constexpr) -> None:
    STAGES: gl.constexpr = ring.page_keys.shape[0]
    stage, filled = turn % STAGES, ring.barriers.index(turn % STAGES)
    if GROUPS > 1:
        hopper.mbarrier.wait(ring.barriers.index(STAGES + stage), turn // STAGES & 1 ^ 1, is_wanted)
    hopper.mbarrier.expect(filled, 2 * cache.blocks.block_type.nbytes, is_wanted)
    async_load(cache.blocks, [address, 0], filled, ring.page_keys.index(stage), is_wanted)
    async_load(cache.blocks, [address, ring.page_keys.shape[2]], filled, ring.page_values.index(stage), is_wanted)


@jit
def _await_page(ring: _Ring, turn: Scalar) -> None:
    hopper.mbarrier.wait(ring.barriers.index(turn % ring.page_keys.shape[0]), turn // ring.page_keys.shape[0] & 1)


@jit
def _release(ring: _Ring, turn: Scalar, GROUPS: gl.constexpr) -> None:
    barrier()
    if GROUPS > 1:
        hopper.mbarrier.arrive(ring.barriers.index(ring.page_keys.shape[0] + turn % ring.page_keys.shape[0]))


@jit
def _score(
    q: Block, ring: _Ring, turn: Scalar, task: Task, base: Scalar, SCORES: gl.constexpr, S: gl.constexpr
) -> Block:
    """Waits for a page, and starts on its raw scores."""
    stage, lowest = turn % ring.page_keys.shape[0], gl.minimum(task.clear, S.first_key)
    _await_page(ring, turn)
    if (base + PAGE_SIZE > task.end) | (base < lowest):  # cells that hold nothing may hold NaN
        CELLS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        keys = base + gl.arange(0, PAGE_SIZE, gl.SliceLayout(1, CELLS))[:, None]
        for first in gl.static_range(0, q.shape[1], 64):
            values = ring.page_values.index(stage).slice(first, 64, 1)
            values.store(gl.where((keys >= lowest) & (keys < task.end), values.load(CELLS), 0.0))
        hopper.fence_async_shared()
        barrier()
    zeros = gl.full([_QUERIES, PAGE_SIZE], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, ring.page_keys.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)


@jit
def _weigh(
    peak: Block, mass: Block, scores: Block, task: Task, own: Queries, base: Scalar, S: gl.constexpr
) -> tuple[Block, Block, Block, Block]:
    """The new peak, the old sums' factor, the new mass and the weights. The two layouts differ only in name."""
    OF_TOTALS: gl.constexpr = peak.type.layout
    OF_SCORES: gl.constexpr = gl.SliceLayout(1, scores.type.layout)
    if S.window > 0 or (base + PAGE_SIZE > task.clear + 1) | (base < S.first_key):
        keys = gl.arange(0, PAGE_SIZE, gl.SliceLayout(0, scores.type.layout))[None, :]
        last, lowest = gl.convert_layout(own.last - base, OF_SCORES), gl.convert_layout(own.lowest - base, OF_SCORES)
        scores = gl.where((keys <= last[:, None]) & (keys >= lowest[:, None]), scores, -math.inf)
    peak, decay, weights = weigh(gl.convert_layout(peak, OF_SCORES), scores, S.scale)
    decay, added = gl.convert_layout(decay, OF_TOTALS), gl.convert_layout(sum_in_pairs(weights), OF_TOTALS)
    return gl.convert_layout(peak, OF_TOTALS), decay, gl.fma(mass, decay, added), weights
