"""Reading queries, and a page's keys and values, in whatever form the cache has."""

import triton
import triton.language as tl

from treedraft.kernels.gpu.attention.shape import KEY_CHUNK
from treedraft.kernels.gpu.cells import from_cells
from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.overlap import prefetch


@triton.jit
def prefetch_page(cache: Pointer, page_table: Pointer, key: Scalar, S: tl.constexpr) -> None:
    addresses = tl.load(page_table + key // PAGE_SIZE) * PAGE_SIZE + tl.arange(0, PAGE_SIZE)
    prefetch(cache, addresses, S.width, S.width * cache.dtype.element_ty.primitive_bitwidth // 8)


@triton.jit
def load_queries(queries: Pointer, heads: Block, live: Block, S: tl.constexpr) -> Block:
    """The queries, or where to find them if they are read in chunks."""
    offsets = heads * S.key_size
    return load_cells(queries, offsets, live, S.key_size, S.key_block) if S.key_block else queries + offsets * live


@triton.jit
def read_page(
    q: Block, cache: Pointer, addresses: Block, stored: Block, part: Scalar, S: tl.constexpr
) -> tuple[Block, tl.tuple]:
    """Raw scores and planes of values. Cells that are not `stored` may hold NaN, and read as 0."""
    cells = addresses.to(tl.int64) * S.width
    dtype: tl.constexpr = q.dtype if S.key_block else q.dtype.element_ty
    KEYS: tl.constexpr = S.key_size // S.planes
    VALUES: tl.constexpr = S.value_size // S.planes
    values = load_cells(cache + S.value_offset + part * VALUES, cells, stored, VALUES, S.value_block // S.planes)
    scores = tl.full((q.shape[0], PAGE_SIZE), 0, tl.float32)
    if S.key_block:
        scores = _add_scores(scores, q, load_cells(cache, cells, stored, KEYS, S.key_block // S.planes))
    else:
        for first in range(0, KEYS, KEY_CHUNK):
            columns = first + tl.arange(0, KEY_CHUNK)[None, :]
            keys = tl.load(cache + cells[:, None] + columns, stored[:, None] & (columns < KEYS), 0.0)
            columns = first * S.planes + tl.arange(0, KEY_CHUNK * S.planes)[None, :]
            scores = _add_scores(scores, tl.load(q[:, None] + columns, columns < S.key_size, 0.0), keys)
    return scores, from_cells(values, dtype)


@triton.jit
def _add_scores(scores: Block, q: Block, cells: Block) -> Block:
    keys = from_cells(cells, q.dtype)
    if len(keys) == 2:
        even, q = q.reshape(q.shape[0], q.shape[1] // 2, 2).split()
        scores = tl.dot(even, tl.trans(keys[0]), scores, input_precision="ieee")
    return tl.dot(q, tl.trans(keys[len(keys) - 1]), scores, input_precision="ieee")


@triton.jit
def load_cells(table: Pointer, offsets: Block, live: Block, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> Block:
    columns = tl.arange(0, BLOCK)[None, :]
    return tl.load(table + offsets[:, None] + columns, live[:, None] & (columns < SIZE), 0.0)
