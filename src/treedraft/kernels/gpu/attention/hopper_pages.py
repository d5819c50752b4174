"""What Hopper's kernels share: whole pages, which TMA brings into a ring in shared memory, and their scores."""

import math
from typing import NamedTuple

from torch import Tensor

from treedraft.kernels.gpu.attention.queries import Queries, heads_of
from treedraft.kernels.gpu.attention.shape import Shape
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, Softmax, sum_in_pairs, weigh
from treedraft.kernels.gpu.attention.tasks import Task
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.gluon import TensorDescriptor, async_load, barrier, gl, hopper, jit, new_barriers, swizzled

QUERIES = gl.constexpr(64)  # of a warpgroup
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE_SIZE.value, 16]))
_CELLS = gl.constexpr(swizzled(2))


def suits(shape: Shape) -> bool:
    size = shape.key_size
    return size in (64, 128) and (shape.value_size, shape.value_offset, shape.width) == (size, size, 2 * size)


def pages_of(cache: Tensor, columns: int) -> TensorDescriptor:
    """Blocks of so many columns of a page. For `fetch_block`, element (i, j) is cell i + j, and j is below 64."""
    (heads, addresses, width), size = cache.shape, PAGE_SIZE.value
    return TensorDescriptor(cache, [heads * addresses, size, width], [width, width, 1], [1, size, columns], swizzled(3))


class Ring(NamedTuple):
    page_keys: gl.shared_memory_descriptor  # [stages, PAGE_SIZE, size]
    page_values: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor  # [stages] barriers


@jit
def new_ring(blocks: hopper.tma.tensor_descriptor, STAGES: gl.constexpr) -> Ring:
    keys, values = new_blocks(blocks, STAGES), new_blocks(blocks, STAGES)
    return Ring(keys, values, new_barriers(STAGES, 1))


@jit
def new_blocks(blocks: hopper.tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    return gl.allocate_shared_memory(blocks.dtype, [COUNT, PAGE_SIZE, blocks.block_shape[2]], _CELLS)


@jit
def fetch(blocks: hopper.tma.tensor_descriptor, ring: Ring, stage: Scalar, address: Scalar, count: Scalar) -> None:
    """A page's keys and values, unless the `count` of the task's keys that are left is not positive."""
    filled = ring.filled.index(stage)
    hopper.mbarrier.expect(filled, 2 * blocks.block_type.nbytes, count > 0)
    fetch_block(blocks, address, count, 0, filled, ring.page_keys.index(stage))
    fetch_block(blocks, address, count, ring.page_keys.shape[2], filled, ring.page_values.index(stage))


@jit
def fetch_block(
    blocks: hopper.tma.tensor_descriptor,
    address: Scalar,
    count: Scalar,
    column: Scalar,
    filled: gl.shared_memory_descriptor,
    place: gl.shared_memory_descriptor,
) -> None:
    """Cells past `count` may hold NaN, which no weight would hide. They fall out of bounds, so TMA gives zeros, unread.

    Nothing lies before the first head's scratch page, so that is read whole. Its values are always finite.
    """
    lacking = gl.minimum(gl.maximum(PAGE_SIZE - count, 0), address)
    async_load(blocks, [address - lacking, lacking, column], filled, place.reshape(blocks.block_shape), count > 0)


@jit
def clear_first_keys(page: gl.shared_memory_descriptor, task: Task, base: Scalar, S: gl.constexpr) -> None:
    """Likewise the cells before a drafter's first key."""
    if S.first_key > 0 and base < gl.minimum(task.clear, S.first_key):
        CELLS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        keys = base + gl.arange(0, PAGE_SIZE, gl.SliceLayout(1, CELLS))[:, None]
        for first in gl.static_range(0, gl.constexpr(page.shape[1]), 64):
            values = page.slice(first, 64, 1)
            values.store(gl.where(keys >= gl.minimum(task.clear, S.first_key), values.load(CELLS), 0.0))
        hopper.fence_async_shared()
        barrier()


@jit
def start_scores(q: Block, ring: Ring, stage: Scalar) -> Block:
    zeros = gl.full([QUERIES, PAGE_SIZE], 0, gl.float32, SCORES)
    return hopper.warpgroup_mma(q, ring.page_keys.index(stage).permute((1, 0)), zeros, use_acc=False, is_async=True)


@jit
def hide(scores: Block, own: Queries, base: Scalar) -> Block:
    keys = gl.arange(0, PAGE_SIZE, gl.SliceLayout(0, SCORES))[None, :]
    last, lowest = by_query(own.last - base, scores), by_query(own.lowest - base, scores)
    return gl.where((keys <= last[:, None]) & (keys >= lowest[:, None]), scores, -math.inf)


@jit
def weigh_page(
    span: Softmax, scores: Block, task: Task, own: Queries, base: Scalar, S: gl.constexpr
) -> tuple[Block, Block, Block, Block]:
    """The new peak, the old sums' factor, the new mass and the weights."""
    if S.window > 0 or (base + PAGE_SIZE > task.clear + 1) | (base < S.first_key):
        scores = hide(scores, own, base)
    peak, decay, weights = weigh(by_query(span.peak, scores), scores, S.scale)
    decay, added = by_query(decay, span.total), by_query(sum_in_pairs(weights), span.total)
    return by_query(peak, span.total), decay, gl.fma(span.mass, decay, added), weights


@jit
def by_query(values: Block, like: Block) -> Block:
    """From the layout of the scores' rows to that of the totals', or back. They differ only in name."""
    return gl.convert_layout(values, gl.SliceLayout(1, like.type.layout), assert_trivial=True)


@jit
def as_operand(weights: Block, total: Block, dtype: gl.constexpr) -> Block:
    return gl.convert_layout(weights.to(dtype), gl.DotOperandLayout(0, total.type.layout, 2), assert_trivial=True)


@jit
def nothing(SIZE: gl.constexpr) -> Softmax:
    TOTALS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, SIZE, 16])
    zeros = gl.full([QUERIES], 0, gl.float32, gl.SliceLayout(1, TOTALS))
    return Softmax(zeros + NO_SCORE, zeros, gl.full([QUERIES, SIZE], 0, gl.float32, TOTALS))


@jit
def load_queries(queries: Pointer, own: Queries, columns: Block, S: gl.constexpr) -> Block:
    cells = heads_of(own, gl.program_id(0), S)[:, None] * S.key_size + columns[None, :]
    q = gl.load(queries + cells, own.inside[:, None], 0.0)
    return gl.convert_layout(q, gl.DotOperandLayout(0, SCORES, 2), assert_trivial=True)
