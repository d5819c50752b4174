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
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.gpu.rows import store_row
from treedraft.kernels.gpu.scores import (
    CHUNK,
    GROUP,
    adjusted_scores,
    best_of_groups,
    masses_of_groups,
    members,
    with_noise,
)
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences

_MAX_CHILDREN = tl.constexpr(MAX_CHILDREN)
_LEAST_CHILDREN = 8  # that a kernel has room for, so that few variants are compiled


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
    groups = triton.cdiv(columns, GROUP.value)
    scores, masses = logits.new_empty(num_rows, groups * GROUP.value), logits.new_empty(num_rows, groups)
    scored = scores, torch.empty_like(masses, dtype=torch.int64), masses, groups
    width, maps = num_rows // num_requests, (vocab_map, 0)
    if vocab_map is not None and vocab_map.ndim == 2:
        maps = vocab_map, vocab_map.stride(0)
    _score_drafts[num_rows, triton.cdiv(columns, CHUNK.value)](
        *(logits, logits.stride(0), columns, *maps, width, frontier.rows, sequences, sampling, *scored),
        num_warps=4,
        **overlapping(logits.device),
    )
    _best_of_row[num_requests, width](
        *(*scored, *maps, frontier.candidates, candidates, num_candidates, first, count),
        *(block_size(groups), block_size(count, _LEAST_CHILDREN)),
        num_warps=4,
        **overlapping(logits.device),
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
    rows = Rows.blank(num_requests * next_width, torch.empty_like(frontier.rows.starts), is_zeroed=False)
    below = Frontier(rows, torch.empty_like(rows.tokens), torch.empty_like(rows.tokens, dtype=torch.float32))
    _next_frontier[num_requests, next_width](
        *(frontier.rows, frontier.survivals, candidates, sequences, picks, *below),
        *(num_candidates, first, count, width, offset),
        num_warps=1,
        **overlapping(rows.tokens.device),
    )
    return below


@triton.jit
def _highest(keys: Block, count: Scalar, MOST: tl.constexpr) -> Block:
    """The `count` highest keys in order, [MOST]. They are taken in halves, since a warp reduces 32 bits in one step."""
    ranks, highs, lows = tl.arange(0, MOST), (keys >> 32).to(tl.int32), keys.to(tl.int32)
    found = tl.full((MOST,), NO_KEY, tl.int64)
    for rank in range(count):
        high = tl.max(highs)
        ties = tl.where(highs == high, lows, -1)
        low = tl.max(ties)
        found = tl.where(ranks == rank, high.to(tl.int64) << 32 | low, found)
        highs = tl.where(ties == low, NO_KEY >> 32, highs)
    return found


@Kernel
@triton.jit(do_not_specialize=["width", "num_groups"])
def _score_drafts(
    logits: Pointer,
    stride: Scalar,
    num_columns: Scalar,
    vocab_map: Pointer,
    map_stride: Scalar,
    width: Scalar,
    rows: Rows,
    sequences: Sequences,
    sampling: Sampling,
    scores: Pointer,
    keys: Pointer,
    masses: Pointer,
    num_groups: Scalar,
) -> None:
    await_then_let_start()
    row, chunk = tl.program_id(0), tl.program_id(1)
    columns = chunk * CHUNK + tl.arange(0, CHUNK)
    live = columns < num_columns
    ids = columns if vocab_map is None else tl.load(vocab_map + row // width * map_stride + columns, live, 0)
    x = tl.load(logits + row.to(tl.int64) * stride + columns, live, 0.0)
    x = with_noise(adjusted_scores(x, ids, live, row, rows, sequences, sampling), ids, row, rows, sampling)
    groups = chunk * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    tl.store(scores + row.to(tl.int64) * num_groups * GROUP + columns, x, columns < num_groups * GROUP)
    tl.store(keys + row * num_groups + groups, best_of_groups(x, columns), groups < num_groups)
    tl.store(masses + row * num_groups + groups, masses_of_groups(x)[1], groups < num_groups)


@Kernel
@triton.jit(do_not_specialize=["num_groups", "num_candidates", "first", "count"])
def _best_of_row(
    scores: Pointer,
    keys: Pointer,
    masses: Pointer,
    num_groups: Scalar,
    vocab_map: Pointer,
    map_stride: Scalar,
    parents: Pointer,
    candidates: Candidates,
    num_candidates: Scalar,
    first: Scalar,
    count: Scalar,
    GROUPS: tl.constexpr,
    CHILDREN: tl.constexpr,
) -> None:
    await_then_let_start()
    request, place = tl.program_id(0), tl.program_id(1)
    row, groups, ranks = request * tl.num_programs(1) + place, tl.arange(0, GROUPS), tl.arange(0, CHILDREN)
    cells, live, parent = row * num_groups + groups, groups < num_groups, tl.load(parents + row)
    heads, shares = tl.load(keys + cells, live, NO_KEY), tl.load(masses + cells, live, 0.0)
    chosen = _highest(heads, count, CHILDREN)  # the best k columns lie in the best k groups
    columns, is_chosen = members(key_index(chosen) // GROUP), (ranks < tl.minimum(count, num_groups))[:, None]
    x = tl.load(scores + row.to(tl.int64) * num_groups * GROUP + columns, is_chosen, -math.inf)
    peak = key_score(tl.max(chosen))
    mass = tl.sum(tl.where(live, shares * tl.exp(key_score(heads) - peak), 0.0))
    best = _highest(tl.where(is_chosen, sort_key(x, columns), NO_KEY), count, CHILDREN)

    merits, tokens = key_score(best), key_index(best)
    possible = (ranks < count) & (merits > -math.inf)
    if vocab_map is not None:
        tokens = tl.load(vocab_map + request * map_stride + tokens, possible, 0)
    children = request * num_candidates + first + place * count + ranks
    tl.store(candidates.tokens + children, tl.where(possible, tokens, -1), ranks < count)
    tl.store(candidates.parents + children, parent, ranks < count)
    tl.store(candidates.chances + children, tl.where(possible, tl.exp(merits - peak) / mass, 0.0), ranks < count)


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
    await_then_let_start()
    request, place = tl.program_id(0), tl.program_id(1)
    level = request * num_candidates + first
    survivals_above += request * width
    if picks is None:
        children = tl.arange(0, _MAX_CHILDREN * _MAX_CHILDREN)
        live = children < width * count
        scores = tl.load(survivals_above + children // count, live, 0.0)
        scores *= tl.load(candidates.chances + level + children, live, 0.0)
        best = _highest(tl.where(live, sort_key(scores, children), NO_KEY), place + 1, _MAX_CHILDREN)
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
    store_row(rows, row, token, slot, prefix, depth, address, parent, True)
    tl.store(rows.paths + row * MAX_PATH + steps, path)
    bounds = request + tl.arange(0, 2)
    tl.store(rows.starts + bounds, bounds * tl.num_programs(1))
    tl.store(indices + row, first + pick)
    tl.store(survivals + row, survival)
