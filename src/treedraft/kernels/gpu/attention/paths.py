"""Finishes the nodes of which the tasks leave only spans."""

import math

import triton
import triton.language as tl

from treedraft.kernels.gpu.attention.pages import load_queries, prefetch_page, read_page
from treedraft.kernels.gpu.attention.queries import Queries, Results, finish, heads_of, restore, save
from treedraft.kernels.gpu.attention.shape import MEMBERS, lowest_key
from treedraft.kernels.gpu.attention.softmax import NO_SCORE, SPANS, Softmax, fold, merge, nothing, span_width
from treedraft.kernels.gpu.attention.tasks import ALL_SPANS, PREFIX, RESULT
from treedraft.kernels.gpu.attention.tiling import FEW_REQUESTS
from treedraft.kernels.gpu.common import MAX_PATH, PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.tables import Rows

_FEW_REQUESTS = tl.constexpr(FEW_REQUESTS)


@Kernel
@triton.jit(do_not_specialize=["table_stride", "num_requests", "padded_to"])
def attend_paths(
    queries: Pointer,
    cache: Pointer,
    num_addresses: Scalar,
    page_table: Pointer,
    table_stride: Scalar,
    rows: Rows,
    kinds: Pointer,
    num_requests: Scalar,
    padded_to: Scalar,
    results: Results,
    S: tl.constexpr,
) -> None:
    """Gathers a branch's last one or two pages as plain decoding would have them, and merges a node's spans."""
    let_next_start()
    lane, row, first_member = tl.program_id(0), tl.program_id(1), tl.program_id(2) * MEMBERS
    kind, prefix = tl.load(kinds + row), tl.load(rows.prefixes + row)
    last_key = prefix + tl.load(rows.depths + row)
    lowest = lowest_key(tl.load(rows.positions + row), last_key, S)
    page_table += tl.load(rows.slots + row) * table_stride
    is_ours = (row >= tl.load(rows.starts)) & (row < tl.maximum(tl.load(rows.starts + num_requests), padded_to))
    if (kind == RESULT) | ~is_ours:
        if row == 0:
            await_inputs()
        return
    whole_pages, width = prefix // PAGE_SIZE * PAGE_SIZE, span_width(last_key)
    if kind != ALL_SPANS:
        cache += (lane // S.slices).to(tl.int64) * num_addresses * S.width
        addresses = _path_addresses(page_table, rows, row, prefix, last_key, whole_pages)
        if row < _FEW_REQUESTS and lane % S.slices + first_member == 0:
            prefetch_page(cache, page_table, whole_pages, S)
        await_inputs()
        tile = _queries(row, first_member + tl.arange(0, MEMBERS), S)
        q = load_queries(queries, heads_of(tile, lane, S), tile.live, S)
        span = restore(results, tile, lane, whole_pages // width, (whole_pages % width > 0) & (lowest < whole_pages), S)
        for base in range(whole_pages, last_key + 1, PAGE_SIZE):
            keys = base + tl.arange(0, PAGE_SIZE)
            visible = (keys >= lowest) & (keys <= last_key)
            if base > whole_pages:
                addresses = _path_addresses(page_table, rows, row, prefix, last_key, base)
            scores, values = read_page(q, cache, addresses, visible, lane % S.slices, S)
            span = Softmax(tl.where(base % width == 0, NO_SCORE, span.peak), span.mass, span.total)
            span = fold(span, tl.where(visible[None, :], scores, -math.inf), values, S.scale)
            save(span, results, tile, lane, base // width, tl.arange(0, S.value_block), S)
        tl.debug_barrier()
    await_inputs()

    # The spans come back through memory in a layout without the tile's padding. Unrolled, their loads overlap.
    own, whole = _queries(row, first_member + tl.arange(0, S.group_block), S), nothing(S.group_block, S.value_block)
    first, last = lowest // width, last_key // width
    if kind == PREFIX:
        first = tl.maximum(first, (whole_pages - 1) // width - 1)
        for index in tl.static_range(3):
            whole = merge(whole, restore(results, own, lane, first + index, first + index <= last, S))
    else:
        for index in tl.static_range(SPANS):
            whole = merge(whole, restore(results, own, lane, first + index, first + index <= last, S))
    finish(whole, results, own, lane, tl.arange(0, S.value_block), S)


@triton.jit
def _queries(row: Scalar, members: Block, S: tl.constexpr) -> Queries:
    return Queries(row, members, members < S.group, members < S.group, 0, 0)


@triton.jit
def _path_addresses(
    page_table: Pointer, rows: Rows, row: Scalar, prefix: Scalar, last_key: Scalar, base: Scalar
) -> Block:
    keys = base + tl.arange(0, PAGE_SIZE)
    offsets = tl.load(rows.paths + row * MAX_PATH + keys - prefix, (keys >= prefix) & (keys <= last_key), 0)
    places = tl.where(keys < prefix, keys, prefix + offsets)
    return tl.load(page_table + places // PAGE_SIZE) * PAGE_SIZE + places % PAGE_SIZE
