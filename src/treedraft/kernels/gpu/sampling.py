"""Drawing a token for each row: chunks of a row are scored in parallel, then one program applies its filters.

Every sum has one shape, so a row's draw does not depend on its batch.
"""

import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu.common import NO_KEY, Block, Pointer, Scalar, block_size, key_index, midpoint, sort_key
from treedraft.kernels.gpu.scores import CHUNK, adjusted_scores, with_noise
from treedraft.kernels.tables import Rows, Sampling, Sequences

_ROWS_AT_ONCE = 256  # bounds the scratch for scores
_SWEEP = tl.constexpr(4096)  # columns in one step of a pass over a whole row


def sample(logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    draws = torch.empty_like(rows.tokens)
    chunks = triton.cdiv(sampling.vocab_size, CHUNK.value)
    scores = torch.empty_like(logits[:_ROWS_AT_ONCE])
    winners = logits.new_empty(len(scores), chunks, dtype=torch.int64)
    peaks = logits.new_empty(len(scores), chunks)
    for first in range(0, len(logits), _ROWS_AT_ONCE):
        count = min(_ROWS_AT_ONCE, len(logits) - first)
        _score[count, chunks](logits, first, rows, sequences, sampling, scores, winners, peaks, num_warps=4)
        _draw[(count,)](draws, first, rows, sampling, scores, winners, peaks, block_size(chunks), num_warps=16)
    return draws


@triton.jit
def _is_filtered(slot: Scalar, sampling: Sampling) -> Scalar:
    filters = (tl.load(sampling.top_k + slot) > 0) | (tl.load(sampling.top_p + slot) < 1)
    return (filters | (tl.load(sampling.log_min_p + slot) > -math.inf)) & (tl.load(sampling.temperature + slot) > 0)


@triton.jit(do_not_specialize=["first"])
def _score(
    logits: Pointer,
    first: Scalar,
    rows: Rows,
    sequences: Sequences,
    sampling: Sampling,
    scores: Pointer,
    winners: Pointer,
    peaks: Pointer,
) -> None:
    index, chunk = tl.program_id(0), tl.program_id(1)
    row, ids = first + index, chunk * CHUNK + tl.arange(0, CHUNK)
    live = ids < sampling.vocab_size
    x = tl.load(logits + row.to(tl.int64) * sampling.vocab_size + ids, live, 0.0)
    x = adjusted_scores(x, ids, live, row, rows, sequences, sampling)
    cell = index * tl.num_programs(1) + chunk
    tl.store(winners + cell, tl.max(sort_key(with_noise(x, ids, row, rows, sampling), ids)))
    if _is_filtered(tl.load(rows.slots + row), sampling):
        tl.store(scores + index * sampling.vocab_size + ids, x, live)
        tl.store(peaks + cell, tl.max(x))


@triton.jit(do_not_specialize=["first"])
def _draw(
    draws: Pointer,
    first: Scalar,
    rows: Rows,
    sampling: Sampling,
    scores: Pointer,
    winners: Pointer,
    peaks: Pointer,
    CHUNKS: tl.constexpr,
) -> None:
    index, size = tl.program_id(0), sampling.vocab_size
    row, chunks = first + index, tl.arange(0, CHUNKS)
    cells, live = index * tl.cdiv(size, CHUNK) + chunks, chunks < tl.cdiv(size, CHUNK)
    token = key_index(tl.max(tl.load(winners + cells, live, NO_KEY)))
    slot = tl.load(rows.slots + row)
    if _is_filtered(slot, sampling):
        scores += index * size
        peak = tl.max(tl.load(peaks + cells, live, -math.inf))
        top_k, top_p = tl.load(sampling.top_k + slot), tl.load(sampling.top_p + slot)
        # Filters keep the tokens whose sort keys reach a floor. Top-p's floor is found only as far as the draw needs.
        top_k_floor = sort_key(tl.full((), -math.inf, tl.float32), size - 1)
        if top_k > 0:
            top_k_floor = _kth_key(scores, size, top_k, top_k_floor, sort_key(peak, tl.zeros_like(token)))
        floor = tl.maximum(top_k_floor, sort_key(peak + tl.load(sampling.log_min_p + slot), size - 1))
        rejected = tl.full((), True, tl.int1)
        while rejected:
            if sort_key(tl.load(scores + token), token) < floor:
                token = _winner(scores, floor, row, rows, sampling)
            rejected = top_p < 1
            if rejected:
                floor = sort_key(tl.load(scores + token), token) + 1
                ahead, kept = _masses(scores, size, peak, floor, top_k_floor)
                rejected = (ahead > 0) & (ahead >= top_p * kept)
    tl.store(draws + row, token)


@triton.jit
def _sweep(scores: Pointer, start: Scalar, size: Scalar) -> tuple[Block, Block, Block]:
    """Ids, scores and sort keys of one step of a pass."""
    ids = start + tl.arange(0, _SWEEP)
    x = tl.load(scores + ids, ids < size, -math.inf)
    return ids, x, sort_key(x, ids)


@triton.jit
def _kth_key(scores: Pointer, size: Scalar, k: Scalar, low: Scalar, high: Scalar) -> Scalar:
    """By bisection, a key that exactly k tokens reach."""
    while low < high:
        middle = midpoint(low, high)
        reached = tl.zeros((_SWEEP,), tl.int32)
        for start in tl.range(0, size, _SWEEP, loop_unroll_factor=4):
            reached += (_sweep(scores, start, size)[2] >= middle).to(tl.int32)
        count = tl.sum(reached)
        low = tl.where(count >= k, middle, low)
        high = tl.where(count > k, high, middle - (count < k))
    return low


@triton.jit
def _masses(scores: Pointer, size: Scalar, peak: Scalar, floor: Scalar, other_floor: Scalar) -> tuple[Scalar, Scalar]:
    """The unnormalised probability of the tokens that reach each of two floors."""
    mass, other_mass = tl.zeros((_SWEEP,), tl.float32), tl.zeros((_SWEEP,), tl.float32)
    for start in tl.range(0, size, _SWEEP, loop_unroll_factor=4):
        _, x, keys = _sweep(scores, start, size)
        weights = tl.exp(x - peak)
        mass += tl.where(keys >= floor, weights, 0.0)
        other_mass += tl.where(keys >= other_floor, weights, 0.0)
    return tl.sum(mass), tl.sum(other_mass)


@triton.jit
def _winner(scores: Pointer, floor: Scalar, row: Scalar, rows: Rows, sampling: Sampling) -> Scalar:
    """The token with the highest noisy score among those that reach the floor."""
    best = tl.full((_SWEEP,), NO_KEY, tl.int64)
    for start in range(0, sampling.vocab_size, _SWEEP):
        ids, x, keys = _sweep(scores, start, sampling.vocab_size)
        noisy = sort_key(with_noise(x, ids, row, rows, sampling), ids)
        best = tl.maximum(best, tl.where(keys >= floor, noisy, NO_KEY))
    return key_index(tl.max(best))
