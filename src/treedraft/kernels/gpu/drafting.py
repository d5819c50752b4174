import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_CHILDREN
from treedraft.kernels.gpu.common import (
    MAX_PATH,
    NO_KEY,
    Block,
    Pointer,
    Scalar,
    address_of,
    block_size,
    key_index,
    key_score,
    sort_key,
)
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.scores import CHUNK, adjusted_scores, with_noise
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences

_MAX_CHILDREN = tl.constexpr(MAX_CHILDREN)


@kernels.add_children.register("gpu")
def add_children(
    logits: Tensor,
    vocab_map: Tensor | None,
    frontier: Frontier,
    sequences: Sequences,
    sampling: Sampling,
    candidates: Candidates,
    first: int,
    count: int,
) -> None:
    num_rows, (num_requests, num_candidates) = len(logits), candidates.tokens.shape
    columns = min(logits.shape[1], sampling.vocab_size)
    chunks = triton.cdiv(columns, CHUNK.value)
    keys = logits.new_empty(num_rows, chunks, MAX_CHILDREN, dtype=torch.int64)
    masses = logits.new_empty(num_rows, chunks)
    width, maps = num_rows // num_requests, (vocab_map, 0)
    if vocab_map is not None and vocab_map.ndim == 2:
        maps = vocab_map, vocab_map.stride(0)
    _best_of_chunk[num_rows, chunks](
        *(logits, logits.stride(0), columns, *maps, width, frontier.rows, sequences, sampling, count, keys, masses),
        num_warps=4,
    )
    _best_of_row[num_requests, width](
        *(keys, masses, chunks, *maps, frontier.candidates, candidates, num_candidates, first, count),
        block_size(chunks),
        num_warps=1,
    )


@kernels.next_frontier.register("gpu")
def next_frontier(
    frontier: Frontier,
    candidates: Candidates,
    sequences: Sequences,
    first: int,
    count: int,
    chosen: int | Tensor,
    offset: int,
) -> Frontier:
    num_requests, num_candidates = candidates.tokens.shape
    width = len(frontier.candidates) // num_requests
    picks, next_width = (None, chosen) if isinstance(chosen, int) else (chosen, len(chosen))
    rows = Rows.blank(num_requests * next_width, torch.empty_like(frontier.rows.starts))
    below = Frontier(rows, torch.empty_like(rows.tokens), torch.empty_like(rows.tokens, dtype=torch.float32))
    _next_frontier[num_requests, next_width](
        *(frontier.rows, frontier.survivals, candidates, sequences, picks, *below),
        *(num_candidates, first, count, width, offset),
        num_warps=1,
    )
    return below


@triton.jit
def _highest(keys: Block, count: Scalar) -> Block:
    """The `count` highest keys in order, [MAX_CHILDREN]."""
    ranks = tl.arange(0, _MAX_CHILDREN)
    found = tl.full((_MAX_CHILDREN,), NO_KEY, tl.int64)
    for rank in range(count):
        best = tl.max(keys)
        found = tl.where(ranks == rank, best, found)
        keys = tl.where(keys == best, NO_KEY, keys)
    return found


@Kernel
@triton.jit(do_not_specialize=["width", "count"])
def _best_of_chunk(
    logits: Pointer,
    stride: Scalar,
    num_columns: Scalar,
    vocab_map: Pointer,
    map_stride: Scalar,
    width: Scalar,
    rows: Rows,
    sequences: Sequences,
    sampling: Sampling,
    count: Scalar,
    keys: Pointer,
    masses: Pointer,
) -> None:
    row, chunk = tl.program_id(0), tl.program_id(1)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    live = columns < num_columns
    ids = columns if vocab_map is None else tl.load(vocab_map + row // width * map_stride + columns, live, 0)
    x = tl.load(logits + row.to(tl.int64) * stride + columns, live, 0.0)
    x = with_noise(adjusted_scores(x, ids, live, row, rows, sequences, sampling), ids, row, rows, sampling)
    best = _highest(sort_key(x, columns), count)
    cell = row * tl.num_programs(1) + chunk
    tl.store(keys + cell * _MAX_CHILDREN + tl.arange(0, _MAX_CHILDREN), best)
    tl.store(masses + cell, tl.sum(tl.where(x > -math.inf, tl.exp(x - key_score(tl.max(best))), 0.0)))


@Kernel
@triton.jit(do_not_specialize=["num_chunks", "num_candidates", "first", "count"])
def _best_of_row(
    keys: Pointer,
    masses: Pointer,
    num_chunks: Scalar,
    vocab_map: Pointer,
    map_stride: Scalar,
    parents: Pointer,
    candidates: Candidates,
    num_candidates: Scalar,
    first: Scalar,
    count: Scalar,
    CHUNKS: tl.constexpr,
) -> None:
    request, place = tl.program_id(0), tl.program_id(1)
    row, chunks, ranks = request * tl.num_programs(1) + place, tl.arange(0, CHUNKS), tl.arange(0, _MAX_CHILDREN)
    cells, live = row * num_chunks + chunks, chunks < num_chunks
    contenders = tl.load(keys + cells[:, None] * _MAX_CHILDREN + ranks[None, :], live[:, None], NO_KEY)
    best = _highest(contenders, count)
    peak, chunk_peaks = key_score(tl.max(best)), key_score(tl.max(contenders, 1))
    mass = tl.sum(tl.where(live, tl.load(masses + cells, live, 0.0) * tl.exp(chunk_peaks - peak), 0.0))

    scores, tokens = key_score(best), key_index(best)
    possible = (ranks < count) & (scores > -math.inf)
    if vocab_map is not None:
        tokens = tl.load(vocab_map + request * map_stride + tokens, possible, 0)
    children = request * num_candidates + first + place * count + ranks
    tl.store(candidates.tokens + children, tl.where(possible, tokens, -1), ranks < count)
    tl.store(candidates.parents + children, tl.load(parents + row), ranks < count)
    tl.store(candidates.chances + children, tl.where(possible, tl.exp(scores - peak) / mass, 0.0), ranks < count)


@Kernel
@triton.jit(do_not_specialize=["num_candidates", "first", "count", "width", "offset"])
def _next_frontier(
    above: Rows,
    survivals_above: Pointer,
    candidates: Candidates,
    sequences: Sequences,
    picks: Pointer,
    rows: Rows,
    indices: Pointer,
    survivals: Pointer,
    num_candidates: Scalar,
    first: Scalar,
    count: Scalar,
    width: Scalar,
    offset: Scalar,
) -> None:
    """Each program finds and writes one row of the next level."""
    request, place = tl.program_id(0), tl.program_id(1)
    level = request * num_candidates + first
    survivals_above += request * width
    if picks is None:
        children = tl.arange(0, _MAX_CHILDREN * _MAX_CHILDREN)
        live = children < width * count
        scores = tl.load(survivals_above + children // count, live, 0.0)
        scores *= tl.load(candidates.chances + level + children, live, 0.0)
        best = _highest(tl.where(live, sort_key(scores, children), NO_KEY), place + 1)
        pick = tl.sum(tl.where(tl.arange(0, _MAX_CHILDREN) == place, key_index(best), 0))
    else:
        pick = tl.load(picks + place)

    row, parent = request * tl.num_programs(1) + place, request * width + pick // count
    slot, prefix = tl.load(above.slots + parent), tl.load(above.prefixes + parent)
    depth = tl.load(above.depths + parent) + 1
    token = tl.maximum(tl.load(candidates.tokens + level + pick), 0)
    steps = tl.arange(0, MAX_PATH)
    path = tl.where(steps == depth, offset + place, tl.load(above.paths + parent * MAX_PATH + steps))
    address = address_of(sequences, slot, prefix + offset + place, True)
    survival = tl.load(survivals_above + pick // count) * tl.load(candidates.chances + level + pick)

    tl.store(sequences.tokens + slot * sequences.width + prefix + offset + place, token)
    tl.store(rows.tokens + row, token)
    tl.store(rows.slots + row, slot)
    tl.store(rows.prefixes + row, prefix)
    tl.store(rows.depths + row, depth)
    tl.store(rows.positions + row, prefix + depth)
    tl.store(rows.addresses + row, address)
    tl.store(rows.parents + row, parent)
    tl.store(rows.paths + row * MAX_PATH + steps, path)
    bounds = request + tl.arange(0, 2)
    tl.store(rows.starts + bounds, bounds * tl.num_programs(1))
    tl.store(indices + row, first + pick)
    tl.store(survivals + row, survival)
