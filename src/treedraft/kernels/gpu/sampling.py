"""Drawing a token for each row: chunks of a row are scored in parallel, then one program applies its filters.

Scoring sums up each *group* of neighbouring tokens, so that the filters read only the groups that can matter. Every sum
has a shape that depends on the row alone, so a row's draw does not depend on its batch.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.common import (
    NO_KEY,
    Block,
    Pointer,
    Scalar,
    block_size,
    key_index,
    key_score,
    midpoint,
    sort_key,
)
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.gpu.scores import (
    CHUNK,
    GROUP,
    best_of_groups,
    masses_of_groups,
    members,
    target_scores,
    with_noise,
)
from treedraft.kernels.tables import Rows, Sampling, Sequences

_ROWS_AT_ONCE = 256  # bounds the scratch for scores
_SWEEP = tl.constexpr(4096)  # columns in one step of a pass over a row


class Scored(NamedTuple):
    """Some rows of a batch, [rows, groups] unless noted. All but `winners` are written only where they are needed."""

    scores: Tensor  # [rows, V]
    winners: Tensor  # the sort key of the highest noisy score
    peaks: Tensor  # the highest score
    masses: Tensor  # the unnormalised probability, in which the peak counts 1
    listed: Tensor  # scratch for a list of groups


@kernels.sample.register("gpu")
def sample(logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    draws = torch.empty_like(rows.tokens)
    for first, scored in score_rows(logits, rows, sequences, sampling, keep_all=False):
        count, groups = scored.peaks.shape
        options = overlapping(logits.device)
        _draw[(count,)](draws, first, rows, sampling, scored, block_size(groups), num_warps=16, **options)
    return draws


def score_rows(
    logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling, keep_all: bool
) -> Iterator[tuple[int, Scored]]:
    """Yields each stretch of rows with its first index. The stretches share their memory."""
    scores, groups = torch.empty_like(logits[:_ROWS_AT_ONCE]), triton.cdiv(sampling.vocab_size, GROUP.value)
    types = torch.int64, torch.float32, torch.float32, torch.int32
    scratch = scores, *(logits.new_empty(len(scores), groups, dtype=dtype) for dtype in types)
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        scored = Scored(*(table[: len(logits) - first] for table in scratch))
        _score[len(scored.peaks), triton.cdiv(sampling.vocab_size, CHUNK.value)](
            logits, first, rows, sequences, sampling, scored, keep_all, num_warps=4, **overlapping(logits.device)
        )
        yield first, scored


@triton.jit
def is_filtered(slot: Scalar, sampling: Sampling) -> Scalar:
    filters = (tl.load(sampling.top_k + slot) > 0) | (tl.load(sampling.top_p + slot) < 1)
    return (filters | (tl.load(sampling.log_min_p + slot) > -math.inf)) & (tl.load(sampling.temperature + slot) > 0)


@Kernel
@triton.jit(do_not_specialize=["first"])
def _score(
    logits: Pointer,
    first: Scalar,
    rows: Rows,
    sequences: Sequences,
    sampling: Sampling,
    scored: Scored,
    KEEP_ALL: tl.constexpr,
) -> None:
    await_then_let_start()
    index, groups = tl.program_id(0), tl.program_id(1) * (CHUNK // GROUP) + tl.arange(0, CHUNK // GROUP)
    row, ids = first + index, tl.program_id(1) * CHUNK + tl.arange(0, CHUNK)
    live, count = ids < sampling.vocab_size, tl.cdiv(sampling.vocab_size, GROUP)
    x = tl.load(logits + row.to(tl.int64) * sampling.vocab_size + ids, live, 0.0)
    x, cells = target_scores(x, ids, live, row, rows, sequences, sampling), index * count + groups
    if is_filtered(tl.load(rows.slots + row), sampling) | KEEP_ALL:
        peaks, masses = masses_of_groups(x)
        tl.store(scored.scores + index * sampling.vocab_size + ids, x, live)
        tl.store(scored.peaks + cells, peaks, groups < count)
        tl.store(scored.masses + cells, masses, groups < count)
    tl.store(scored.winners + cells, best_of_groups(with_noise(x, ids, row, rows, sampling), ids), groups < count)


@Kernel
@triton.jit(do_not_specialize=["first"])
def _draw(draws: Pointer, first: Scalar, rows: Rows, sampling: Sampling, scored: Scored, GROUPS: tl.constexpr) -> None:
    await_then_let_start()
    index, size, groups = tl.program_id(0), sampling.vocab_size, tl.arange(0, GROUPS)
    row, scores, num_groups = first + index, scored.scores + index * size, tl.cdiv(size, GROUP)
    cells, live, listed = index * num_groups + groups, groups < num_groups, scored.listed + index * num_groups
    winners, slot = tl.load(scored.winners + cells, live, NO_KEY), tl.load(rows.slots + row)
    winner = tl.max(winners)
    token = key_index(winner)
    if is_filtered(slot, sampling):
        peaks = tl.load(scored.peaks + cells, live, -math.inf)
        peak, top_k, top_p = tl.max(peaks), tl.load(sampling.top_k + slot), tl.load(sampling.top_p + slot)
        ceilings = tl.where(live, sort_key(peaks, groups * GROUP), NO_KEY)  # no key in the group is higher
        floor, highest = _least_key(-math.inf, size), sort_key(peak, tl.zeros_like(slot))
        if top_k > 0:  # the best k tokens lie in the best k groups
            bound = _kth_key(scored.peaks + index * num_groups, num_groups, None, 0, top_k, floor, highest)
            is_listed = live & (sort_key(peaks, groups) >= bound)
            count = _list(listed, is_listed)
            if top_k <= num_groups:  # each of them has a token that reaches this, and no other group has
                floor = tl.min(tl.where(is_listed, sort_key(peaks, groups * GROUP + (GROUP - 1)), highest))
            floor = _kth_key(scores, size, listed, count, top_k, floor, highest)
            kept = mass_above(scores, size, listed, count, peak, floor)
        else:
            kept = tl.sum(tl.load(scored.masses + cells, live, 0.0) * tl.exp(peaks - peak))
        floor = tl.maximum(floor, _least_key(peak + tl.load(sampling.log_min_p + slot), size))
        own_keys = sort_key(tl.load(scores + key_index(winners), live, -math.inf), key_index(winners))
        # Top-p's floor is found only as far as the draw needs: if the winner fails, so does all that ranks behind it.
        rejected = tl.full((), True, tl.int1)
        while rejected:
            if sort_key(tl.load(scores + token), token) < floor:
                to_beat = tl.max(tl.where(own_keys >= floor, winners, NO_KEY))  # of the groups' winners that remain
                count = _list(listed, (ceilings >= floor) & (winners >= to_beat))
                token = _winner(scores, listed, count, floor, row, rows, sampling)
            rejected = top_p < 1
            if rejected:
                floor = sort_key(tl.load(scores + token), token) + 1
                ahead = mass_above(scores, size, listed, _list(listed, ceilings >= floor), peak, floor)
                rejected = (ahead > 0) & (ahead >= top_p * kept)
    tl.store(draws + row, tl.where(key_score(winner) > -math.inf, token, -1))


@triton.jit
def peak_of(scored: Scored, size: Scalar, GROUPS: tl.constexpr) -> Scalar:
    count, groups = tl.cdiv(size, GROUP), tl.arange(0, GROUPS)
    return tl.max(tl.load(scored.peaks + tl.program_id(0) * count + groups, groups < count, -math.inf))


@triton.jit
def floor_of_filters(scores: Pointer, peak: Scalar, slot: Scalar, sampling: Sampling) -> Scalar:
    """The filters keep the tokens whose sort keys reach it."""
    size, top_k, top_p = sampling.vocab_size, tl.load(sampling.top_k + slot), tl.load(sampling.top_p + slot)
    low, highest = _least_key(-math.inf, size), sort_key(peak, tl.zeros_like(slot))
    if top_k > 0:
        low = _kth_key(scores, size, None, 0, top_k, low, highest)
    if top_p < 1:  # by bisection, the highest key such that the tokens that reach it hold `top_p` of the probability
        high, wanted = highest, top_p * mass_above(scores, size, None, 0, peak, low)
        while low < high:
            middle = midpoint(low, high)
            mass = mass_above(scores, size, None, 0, peak, middle)
            is_enough = (mass > 0) & (mass >= wanted)
            low, high = tl.where(is_enough, middle, low), tl.where(is_enough, high, middle - 1)
    return tl.maximum(low, _least_key(peak + tl.load(sampling.log_min_p + slot), size))


@triton.jit
def _least_key(score: Scalar, size: Scalar) -> Scalar:
    return sort_key(tl.zeros((), tl.float32) + score, size - 1)


@triton.jit
def _list(listed: Pointer, is_wanted: Block) -> Scalar:
    """Writes the indices of these groups in order, and counts them."""
    places = tl.cumsum(is_wanted.to(tl.int32), 0)
    tl.debug_barrier()
    tl.store(listed + places - 1, tl.arange(0, is_wanted.shape[0]), is_wanted)
    tl.debug_barrier()
    return tl.max(places)


@triton.jit
def _steps(size: Scalar, listed: Pointer, count: Scalar) -> Scalar:
    """Of a pass over the `count` groups that are listed, or with no list over all."""
    return tl.cdiv(size if listed is None else count * GROUP, _SWEEP)


@triton.jit
def _sweep(scores: Pointer, size: Scalar, listed: Pointer, count: Scalar, step: Scalar) -> tuple[Block, Block, Block]:
    """Ids, scores and sort keys of one step of such a pass."""
    groups = step * (_SWEEP // GROUP) + tl.arange(0, _SWEEP // GROUP)
    if listed is not None:
        groups = tl.load(listed + groups, groups < count, tl.cdiv(size, GROUP))
    ids = members(groups)
    x = tl.load(scores + ids, ids < size, -math.inf)
    return ids, x, sort_key(x, ids)


@triton.jit
def _kth_key(
    scores: Pointer, size: Scalar, listed: Pointer, count: Scalar, k: Scalar, low: Scalar, high: Scalar
) -> Scalar:
    """By bisection, a key that exactly k tokens reach, or `low` if there are fewer."""
    while low < high:
        middle = midpoint(low, high)
        reached = tl.zeros((_SWEEP // GROUP, GROUP), tl.int32)
        for step in tl.range(_steps(size, listed, count), loop_unroll_factor=4):
            reached += (_sweep(scores, size, listed, count, step)[2] >= middle).to(tl.int32)
        total = tl.sum(reached)
        low = tl.where(total >= k, middle, low)
        high = tl.where(total > k, high, middle - (total < k))
    return low


@triton.jit
def mass_above(scores: Pointer, size: Scalar, listed: Pointer, count: Scalar, peak: Scalar, floor: Scalar) -> Scalar:
    """The unnormalised probability of the tokens that reach the floor."""
    mass = tl.zeros((_SWEEP // GROUP, GROUP), tl.float32)
    for step in tl.range(_steps(size, listed, count), loop_unroll_factor=4):
        _, x, keys = _sweep(scores, size, listed, count, step)
        mass += tl.where(keys >= floor, tl.exp(x - peak), 0.0)
    return tl.sum(mass)


@triton.jit
def _winner(
    scores: Pointer, listed: Pointer, count: Scalar, floor: Scalar, row: Scalar, rows: Rows, sampling: Sampling
) -> Scalar:
    """The token with the highest noisy score among those that reach the floor."""
    best = tl.full((_SWEEP // GROUP, GROUP), NO_KEY, tl.int64)
    for step in range(_steps(sampling.vocab_size, listed, count)):
        ids, x, keys = _sweep(scores, sampling.vocab_size, listed, count, step)
        noisy = sort_key(with_noise(x, ids, row, rows, sampling), ids)
        best = tl.maximum(best, tl.where(keys >= floor, noisy, NO_KEY))
    return key_index(tl.max(best))
