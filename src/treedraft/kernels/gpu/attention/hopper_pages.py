"""What Hopper's two kernels share: whole pages, which TMA brings into a ring in shared memory, and their scores."""

import math
from typing import NamedTuple

from torch import Tensor

from treedraft.kernels.gpu.attention.queries import Queries, heads_of
from treedraft.kernels.gpu.attention.shape import Shape
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, Softmax
from treedraft.kernels.gpu.attention.tasks import Task
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.gluon import TensorDescriptor, async_load, barrier, gl, hopper, jit, new_barriers, swizzled

QUERIES = gl.constexpr(64)  # of a warpgroup
SCORES = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, PAGE_SIZE.value, 16]))


def suits(shape: Shape) -> bool:
    size = shape.key_size
    return size in (64, 128) and (shape.value_size, shape.value_offset, shape.width) == (size, size, 2 * size)


def pages_of(cache: Tensor) -> TensorDescriptor:
    """Its blocks are a page's keys, or its values."""
    heads, addresses, width = cache.shape
    return TensorDescriptor(cache, [heads * addresses, width], [width, 1], [PAGE_SIZE.value, width // 2], swizzled(2))


class Ring(NamedTuple):
    page_keys: gl.shared_memory_descriptor  # [stages, PAGE_SIZE, size]
    page_values: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor  # [stages] barriers


@jit
def new_ring(blocks: hopper.tma.tensor_descriptor, STAGES: gl.constexpr) -> Ring:
    keys = gl.allocate_shared_memory(blocks.dtype, [STAGES, PAGE_SIZE, blocks.block_shape[1]], blocks.layout)
    values = gl.allocate_shared_memory(blocks.dtype, [STAGES, PAGE_SIZE, blocks.block_shape[1]], blocks.layout)
    return Ring(keys, values, new_barriers(STAGES, 1))


@jit
def fetch(blocks: hopper.tma.tensor_descriptor, ring: Ring, stage: Scalar, address: Scalar, is_wanted: Scalar) -> None:
    filled = ring.filled.index(stage)
    hopper.mbarrier.expect(filled, 2 * blocks.block_type.nbytes, is_wanted)
    async_load(blocks, [address, 0], filled, ring.page_keys.index(stage), is_wanted)
    async_load(blocks, [address, ring.page_keys.shape[2]], filled, ring.page_values.index(stage), is_wanted)


@jit
def clear_edges(ring: Ring, stage: Scalar, task: Task, base: Scalar, S: gl.constexpr) -> None:
    """Cells of a task's first or last page that hold nothing may hold NaN, which no weight would hide."""
    lowest = gl.minimum(task.clear, S.first_key)
    if (base + PAGE_SIZE > task.end) | (base < lowest):
        CELLS: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
        keys = base + gl.arange(0, PAGE_SIZE, gl.SliceLayout(1, CELLS))[:, None]
        for first in gl.static_range(0, gl.constexpr(S.key_size), 64):
            values = ring.page_values.index(stage).slice(first, 64, 1)
            values.store(gl.where((keys >= lowest) & (keys < task.end), values.load(CELLS), 0.0))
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
