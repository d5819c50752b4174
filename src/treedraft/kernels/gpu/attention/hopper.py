"""The tasks on Hopper, in Gluon, for 16-bit heads of the usual sizes. The bits are those of `tiles.py`.

TMA fetches whole pages, several ahead. The tensor cores add up one page's values while the next page is weighed.
The n-th page that a program reads, its *turn*, goes to stage n % STAGES.
"""

from treedraft.kernels.gpu.attention.hopper_pages import (
    QUERIES,
    Ring,
    as_operand,
    clear_first_keys,
    fetch,
    load_queries,
    new_ring,
    nothing,
    start_scores,
    weigh_page,
)
from treedraft.kernels.gpu.attention.queries import Results, conclude, queries_of
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, Softmax, merge
from treedraft.kernels.gpu.attention.tasks import Task, Tasks, count_tasks, read_task
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.gluon import barrier, gl, hopper, jit
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, touch
from treedraft.kernels.tables import Rows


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
    STAGES: gl.constexpr,
) -> None:
    if are_new:
        await_inputs()
    let_next_start()
    ring, empty = new_ring(blocks, STAGES), nothing(S.key_size)
    hopper.fence_async_shared()
    lane, turn, columns = gl.program_id(0), 0, gl.arange(0, S.key_size, gl.SliceLayout(0, empty.total.type.layout))
    for number in range(gl.program_id(1), count_tasks(tasks, gl.program_id(1)), gl.num_programs(1)):
        task = read_task(tasks, number)
        if task.begin < task.end:
            pages = page_table + task.slot * table_stride + task.begin // PAGE_SIZE
            count = gl.cdiv(task.end - task.begin, PAGE_SIZE)
            own = queries_of(task, tasks, rows, gl.arange(0, QUERIES, empty.peak.type.layout), S)
            firsts: gl.tuple = ()
            for ahead in gl.static_range(STAGES):
                firsts += (lane * num_addresses + gl.load(pages + gl.minimum(ahead, count - 1)) * PAGE_SIZE,)
            if prefetches:  # only into L2, since the kernel before may yet write to any page
                lines = gl.arange(0, PAGE_SIZE * S.width // 64, gl.BlockedLayout([1], [32], [4], [0])) * 64
                for ahead in gl.static_range(2):
                    touch(cells + firsts[ahead].to(gl.int64) * S.width + lines, "L2")
            await_inputs()
            q = load_queries(queries, own, columns, S)
            for ahead in gl.static_range(STAGES):
                fetch(blocks, ring, (turn + ahead) % STAGES, firsts[ahead], task.end - task.begin - ahead * PAGE_SIZE)
            closed, total, span_end = empty, empty.total, (task.begin // task.width + 1) * task.width

            scores = hopper.warpgroup_mma_wait(0, [_score(q, ring, turn, task, task.begin, S)])
            peak, decay, mass, weights = weigh_page(empty, scores, task, own, task.begin, S)
            rounded = as_operand(weights, total, q.dtype)
            for page in range(1, count):
                base = task.begin + page * PAGE_SIZE
                coming = gl.load(pages + gl.minimum(page - 1 + STAGES, count - 1))
                scoring = _score(q, ring, turn + 1, task, base, S)
                adding = hopper.warpgroup_mma(rounded, ring.page_values.index(turn % STAGES), total, is_async=True)
                scores, old_peak, old_mass = hopper.warpgroup_mma_wait(1, [scoring]), peak, mass
                so_far = Softmax(gl.where(base == span_end, NO_SCORE, peak), mass, empty.total)
                peak, decay, mass, weights = weigh_page(so_far, scores, task, own, base, S)
                _await_page(ring, turn + 1)  # again: without its branch, ptxas would move the next wait above all this
                total, rounded, weights = hopper.warpgroup_mma_wait(0, [adding, rounded, weights])
                barrier()
                left = task.end - base - (STAGES - 1) * PAGE_SIZE
                fetch(blocks, ring, turn % STAGES, lane * num_addresses + coming * PAGE_SIZE, left)
                if base == span_end:
                    closed = merge(closed, Softmax(old_peak, old_mass, total))
                    span_end += task.width
                total *= decay[:, None]
                rounded = as_operand(weights, total, q.dtype)
                turn += 1
            total = hopper.warpgroup_mma(rounded, ring.page_values.index(turn % STAGES), total)
            barrier()
            turn += 1
            conclude(task, closed, Softmax(peak, mass, total), results, own, lane, columns, S)
    if gl.program_id(1) == 0:
        await_inputs()


@jit
def _await_page(ring: Ring, turn: Scalar) -> None:
    hopper.mbarrier.wait(ring.filled.index(turn % ring.filled.shape[0]), turn // ring.filled.shape[0] & 1)


@jit
def _score(q: Block, ring: Ring, turn: Scalar, task: Task, base: Scalar, S: gl.constexpr) -> Block:
    _await_page(ring, turn)
    clear_first_keys(ring.page_values.index(turn % ring.filled.shape[0]), task, base, S)
    return start_scores(q, ring, turn % ring.filled.shape[0])
