"""Long prompts on Hopper, which arithmetic bounds. The bits are those of `tiles.py`.

One warp fetches pages for two warpgroups. Most pages leave every peak as it is, so each is first weighed on that
assumption, with no maximum and no scaling of the totals. Its weights' sums then show whether that was right.
"""

from treedraft.kernels.gpu.attention.hopper_pages import (
    QUERIES,
    Ring,
    as_operand,
    by_query,
    clear_first_keys,
    fetch,
    hide,
    load_queries,
    new_ring,
    nothing,
    start_scores,
)
from treedraft.kernels.gpu.attention.queries import Results, finish, queries_of
from treedraft.kernels.gpu.attention.softmax import (
    NO_SCORE,
    SLACK,
    Softmax,
    merge,
    sum_across_threads,
    sum_within_threads,
    weigh,
    weights_of,
)
from treedraft.kernels.gpu.attention.tasks import Tasks, count_tasks, read_task
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.gluon import barrier, gl, hopper, jit, new_barriers, next_stage
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.tables import Rows

REGISTERS = 168  # of each thread at the launch; the warp that fetches gives most of its own away
_MOST_SUM = gl.constexpr(2 ** (SLACK.value - 1))  # of weights, none of which would then have moved the peak


@Kernel
@jit(do_not_specialize=["num_addresses", "table_stride", "are_new"])
def attend_runs(
    blocks: hopper.tma.tensor_descriptor,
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
) -> None:
    if are_new:
        await_inputs()
    let_next_start()
    ring, emptied = new_ring(blocks, STAGES), new_barriers(STAGES, 2)
    hopper.fence_async_shared()
    gl.warp_specialize(
        [
            (_attend, (queries, ring, emptied, rows, tasks, results, S, 0)),
            (_attend, (queries, ring, emptied, rows, tasks, results, S, 1)),
            (_fetch, (blocks, ring, emptied, gl.program_id(0) * num_addresses, page_table, table_stride, tasks)),
        ],
        [4, 1],
        [240, 24],
    )
    if gl.program_id(1) == 0:
        await_inputs()


@jit
def _fetch(
    blocks: hopper.tma.tensor_descriptor,
    ring: Ring,
    emptied: gl.shared_memory_descriptor,
    origin: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    tasks: Tasks,
) -> None:
    stage, lap = 0, 0
    for number in range(gl.program_id(1), count_tasks(tasks, gl.program_id(1)), gl.num_programs(1)):
        task = read_task(tasks, number)
        for base in range(task.begin, task.end, PAGE_SIZE):
            page = gl.load(page_table + task.slot * table_stride + base // PAGE_SIZE)
            await_inputs()
            hopper.mbarrier.wait(emptied.index(stage), lap ^ 1)
            fetch(blocks, ring, stage, origin + page * PAGE_SIZE, task.end - base)
            stage, lap = next_stage(stage, lap, emptied.shape[0])


@jit
def _attend(
    queries: Pointer,
    ring: Ring,
    emptied: gl.shared_memory_descriptor,
    rows: Rows,
    tasks: Tasks,
    results: Results,
    S: gl.constexpr,
    GROUP: gl.constexpr,
) -> None:
    """A page's scores and the values of the page `before` it go to the tensor cores together."""
    stage, lap, empty = 0, 0, nothing(S.key_size)
    columns = gl.arange(0, S.key_size, gl.SliceLayout(0, empty.total.type.layout))
    for number in range(gl.program_id(1), count_tasks(tasks, gl.program_id(1)), gl.num_programs(1)):
        task = read_task(tasks, number)
        own = queries_of(task, tasks, rows, GROUP * QUERIES + gl.arange(0, QUERIES, empty.peak.type.layout), S)
        await_inputs()
        q = load_queries(queries, own, columns, S)
        closed, mass, total = empty, empty.mass, empty.total
        span_end = (task.begin // task.width + 1) * task.width

        hopper.mbarrier.wait(ring.filled.index(stage), lap)
        clear_first_keys(ring.page_values.index(stage), task, task.begin, S)
        scores = hopper.warpgroup_mma_wait(0, [start_scores(q, ring, stage)])
        if S.window > 0 or (task.begin + PAGE_SIZE > task.clear + 1) | (task.begin < S.first_key):
            scores = hide(scores, own, task.begin)
        peak, decay, weights = weigh(by_query(empty.peak, scores), scores, S.scale)
        rounded, sums = as_operand(weights, total, q.dtype), sum_within_threads(weights)
        for base in range(task.begin + PAGE_SIZE, task.end, PAGE_SIZE):
            before = stage
            stage, lap = next_stage(stage, lap, emptied.shape[0])
            hopper.mbarrier.wait(ring.filled.index(stage), lap)
            scoring = start_scores(q, ring, stage)
            adding = hopper.warpgroup_mma(rounded, ring.page_values.index(before), total, is_async=True)
            mass = gl.fma(mass, by_query(decay, total), by_query(sum_across_threads(sums), total))
            scores, total, rounded = hopper.warpgroup_mma_wait(0, [scoring, adding, rounded])
            barrier()
            hopper.mbarrier.arrive(emptied.index(before))

            is_edge = (base + PAGE_SIZE > task.clear + 1) | (S.window > 0 and base < task.end - S.window)
            moves = is_edge | (base == span_end)
            if not moves:
                weights = weights_of(scores, peak, S.scale)
                rounded, sums = as_operand(weights, total, q.dtype), sum_within_threads(weights)
                decay, moves = gl.full_like(decay, 1), _is_any_large(sums)
            if moves:
                if is_edge:
                    scores = hide(scores, own, base)
                if base == span_end:
                    closed = merge(closed, Softmax(by_query(peak, total), mass, total))
                    peak, span_end = gl.full_like(peak, NO_SCORE), span_end + task.width
                peak, decay, weights = weigh(peak, scores, S.scale)
                rounded, sums = as_operand(weights, total, q.dtype), sum_within_threads(weights)
                total *= by_query(decay, total)[:, None]
        total = hopper.warpgroup_mma(rounded, ring.page_values.index(stage), total)
        barrier()
        hopper.mbarrier.arrive(emptied.index(stage))
        stage, lap = next_stage(stage, lap, emptied.shape[0])
        mass = gl.fma(mass, by_query(decay, total), by_query(sum_across_threads(sums), total))
        finish(merge(closed, Softmax(by_query(peak, total), mass, total)), results, own, gl.program_id(0), columns, S)


@jit
def _is_any_large(sums: Block) -> Scalar:
    """In this warp alone, so a branch on it must hold no barrier or product. NaN is large.

    Triton's own reduction would go through shared memory, and cost the gain. Inline code cannot turn a block into a
    scalar, so one piece sets a predicate, in a scope that a second piece closes.
    """
    TEST: gl.constexpr = "{ .reg .pred large; setp.gtu.f32 large, $2, $4; setp.gtu.or.f32 large, $3, $5, large;"
    VOTE: gl.constexpr = "vote.sync.any.pred large, large, -1; selp.b32 $0, 1, 0, large; }"
    gl.inline_asm_elementwise(TEST, "=r,=r,f,f,f,f", [sums, gl.full_like(sums, _MOST_SUM)], gl.int32, False, pack=2)
    return gl.inline_asm_elementwise(VOTE, "=r", [], gl.int32, False, pack=1) != 0
