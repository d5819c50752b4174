"""Finishes the nodes of which the tasks leave only spans."""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from treedraft.kernels.gpu.attention.pages import load_cells, load_queries, prefetch_page, read_page
from treedraft.kernels.gpu.attention.queries import Queries, Results, finish, heads_of, restore, save
from treedraft.kernels.gpu.attention.shape import MEMBERS, lowest_key
from treedraft.kernels.gpu.attention.softmax import (
    NO_SCORE,
    SPANS,
    Softmax,
    fold,
    merge,
    nothing,
    span_width,
    sum_in_pairs,
    weigh,
)
from treedraft.kernels.gpu.attention.tasks import ALL_SPANS, PREFIX, RESULT
from treedraft.kernels.gpu.attention.tiling import FEW_REQUESTS
from treedraft.kernels.gpu.common import MAX_PATH, PAGE_SIZE, Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start
from treedraft.kernels.tables import Rows

_FEW_REQUESTS = tl.constexpr(FEW_REQUESTS)
_PIECE = tl.constexpr(16)  # keys that tensor cores add at once


class Branch(NamedTuple):
    """A node's keys."""

    pages: Pointer  # its request's
    path: Pointer
    prefix: Scalar
    lowest: Scalar
    last: Scalar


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
    IN_PIECES: tl.constexpr,
) -> None:
    """Gathers a branch's last one or two pages as plain decoding would have them, and merges a node's spans."""
    let_next_start()
    lane, row, first_member = tl.program_id(0), tl.program_id(1), tl.program_id(2) * MEMBERS
    kind, prefix = tl.load(kinds + row), tl.load(rows.prefixes + row)
    last_key = prefix + tl.load(rows.depths + row)
    lowest = lowest_key(tl.load(rows.positions + row), last_key, S)
    page_table += tl.load(rows.slots + row) * table_stride
    end = tl.load(rows.starts + num_requests)
    if (row >= end) & (row < padded_to):  # padding need only be finite, and every later kernel would wait for its work
        await_inputs()
        blank = _queries(row, first_member + tl.arange(0, S.group_block), S)
        zeros = nothing(S.group_block, S.value_block)
        finish(Softmax(zeros.mass, zeros.mass + 1, zeros.total), results, blank, lane, tl.arange(0, S.value_block), S)
        return
    if (kind == RESULT) | (row < tl.load(rows.starts)) | (row >= end):
        if row == 0:
            await_inputs()
        return
    whole_pages, width = prefix // PAGE_SIZE * PAGE_SIZE, span_width(last_key)
    if kind != ALL_SPANS:
        cache += (lane // S.slices).to(tl.int64) * num_addresses * S.width
        branch = Branch(page_table, rows.paths + row * MAX_PATH, prefix, lowest, last_key)
        addresses = _addresses(branch, whole_pages + tl.arange(0, PAGE_SIZE))
        if row < _FEW_REQUESTS and lane % S.slices + first_member == 0:
            prefetch_page(cache, page_table, whole_pages, S)
        await_inputs()
        tile = _queries(row, first_member + tl.arange(0, S.group_block if IN_PIECES else MEMBERS), S)
        q = load_queries(queries, heads_of(tile, lane, S), tile.live, S)
        span = restore(results, tile, lane, whole_pages // width, (whole_pages % width > 0) & (lowest < whole_pages), S)
        for base in range(whole_pages, last_key + 1, PAGE_SIZE):
            span = Softmax(tl.where(base % width == 0, NO_SCORE, span.peak), span.mass, span.total)
            if IN_PIECES:
                span = _fold_pieces(span, q, cache, branch, base, S)
            else:
                keys = base + tl.arange(0, PAGE_SIZE)
                if base > whole_pages:
                    addresses = _addresses(branch, keys)
                scores, values = read_page(q, cache, addresses, _sees(branch, keys), lane % S.slices, S)
                span = fold(span, tl.where(_sees(branch, keys)[None, :], scores, -math.inf), values, S.scale)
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
        AT_ONCE: tl.constexpr = 4 if IN_PIECES else SPANS
        for start in range(first, last + 1, AT_ONCE):
            for index in tl.static_range(AT_ONCE):
                whole = merge(whole, restore(results, own, lane, start + index, start + index <= last, S))
    finish(whole, results, own, lane, tl.arange(0, S.value_block), S)


@triton.jit
def _queries(row: Scalar, members: Block, S: tl.constexpr) -> Queries:
    return Queries(row, members, members < S.group, members < S.group, 0, 0)


@triton.jit
def _sees(branch: Branch, keys: Block) -> Block:
    return (keys >= branch.lowest) & (keys <= branch.last)


@triton.jit
def _addresses(branch: Branch, keys: Block) -> Block:
    offsets = tl.load(branch.path + keys - branch.prefix, (keys >= branch.prefix) & (keys <= branch.last), 0)
    places = tl.where(keys < branch.prefix, keys, branch.prefix + offsets)
    return tl.load(branch.pages + places // PAGE_SIZE) * PAGE_SIZE + places % PAGE_SIZE


@triton.jit
def _fold_pieces(span: Softmax, q: Block, cache: Pointer, branch: Branch, base: Scalar, S: tl.constexpr) -> Softmax:
    """`fold` for whole 16-bit heads, in so few registers that many nodes run at once. It stops at the last key.

    The products are transposed, since tensor cores pad their rows to 16 and their columns only to 8.
    """
    pieces = tl.arange(0, PAGE_SIZE // _PIECE)[None, :, None]
    count = tl.minimum(branch.last - base, PAGE_SIZE - 1) // _PIECE + 1
    scores = tl.zeros((q.shape[0], PAGE_SIZE // _PIECE, _PIECE), tl.float32)
    for piece in range(count):
        keys = _load_piece(cache, branch, base + piece * _PIECE, S)
        scores = tl.where(pieces == piece, tl.dot(keys, q.T).T[:, None, :], scores)
    visible = _sees(branch, base + tl.arange(0, PAGE_SIZE))[None, :]
    peak, decay, weights = weigh(
        span.peak, tl.where(visible, scores.reshape(q.shape[0], PAGE_SIZE), -math.inf), S.scale
    )
    total = span.total * decay[:, None]
    for piece in range(count):
        values = _load_piece(cache + S.value_offset, branch, base + piece * _PIECE, S)
        rounded = tl.sum(tl.where(pieces == piece, weights.reshape(scores.shape), 0.0), 1).to(q.dtype)
        total = tl.dot(values.T, rounded.T, total.T).T
    return Softmax(peak, tl.fma(span.mass, decay, sum_in_pairs(weights)), total)


@triton.jit
def _load_piece(cache: Pointer, branch: Branch, first: Scalar, S: tl.constexpr) -> Block:
    keys = first + tl.arange(0, _PIECE)
    return load_cells(
        cache, _addresses(branch, keys).to(tl.int64) * S.width, _sees(branch, keys), S.key_size, S.key_block
    )
