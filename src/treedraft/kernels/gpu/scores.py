"""From logits to noisy scores, as `reference/scores.py` defines them."""

import math

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from treedraft.kernels import tables
from treedraft.kernels.gpu.common import MAX_PATH, Block, Scalar, sort_key
from treedraft.kernels.reference import scores as reference
from treedraft.kernels.tables import Rows, Sampling, Sequences

CHUNK = tl.constexpr(2048)  # columns of one row for one program
GROUP = tl.constexpr(128)  # neighbouring columns that are summed up together, so that later passes can skip most
ONE_OUTPUT = tl.constexpr(tables.ONE_OUTPUT)
_IN_PROMPT, _IS_STOP = tl.constexpr(tables.IN_PROMPT), tl.constexpr(tables.IS_STOP)
_GOLDEN, _MIX_1, _MIX_2 = tl.constexpr(reference.GOLDEN), tl.constexpr(reference.MIX_1), tl.constexpr(reference.MIX_2)
_LARGEST_SCORE, _LOG_2 = tl.constexpr(reference.LARGEST_SCORE), tl.constexpr(math.log(2))


@triton.jit
def adjusted_scores(
    logits: Block, ids: Block, live: Block, row: Scalar, rows: Rows, sequences: Sequences, sampling: Sampling
) -> Block:
    slot = tl.load(rows.slots + row)
    scores = logits
    if tl.load(sampling.adjusted + slot) != 0:
        marks = tl.load(sampling.marks + slot * sampling.vocab_size + ids, live, 0)
        counts = marks // ONE_OUTPUT
        past_prefix = sequences.tokens + slot * sequences.width + tl.load(rows.prefixes + row)
        for depth in range(1, tl.load(rows.depths + row) + 1):
            counts += (ids == tl.load(past_prefix + tl.load(rows.paths + row * MAX_PATH + depth))).to(tl.int32)
        scores += tl.load(sampling.bias + slot * sampling.vocab_size + ids, live, 0.0)
        repetition = tl.load(sampling.repetition + slot)
        repeated = tl.where(scores > 0, scores / repetition, scores * repetition)
        scores = tl.where((counts > 0) | (marks & _IN_PROMPT != 0), repeated, scores)
        scores -= tl.load(sampling.frequency + slot) * counts
        scores -= tl.where(counts > 0, tl.load(sampling.presence + slot), 0.0)
        if tl.load(rows.positions + row) + 1 < tl.load(sampling.first_stop + slot):
            scores = tl.where(marks & _IS_STOP != 0, -math.inf, scores)
    temperature = tl.load(sampling.temperature + slot)
    if temperature > 0:
        scores /= temperature
    return tl.where(live & (scores == scores), tl.minimum(scores, _LARGEST_SCORE), -math.inf)


@triton.jit
def target_scores(
    logits: Block, ids: Block, live: Block, row: Scalar, rows: Rows, sequences: Sequences, sampling: Sampling
) -> Block:
    scores = adjusted_scores(logits, ids, live, row, rows, sequences, sampling)
    if tl.load(sampling.constrained + tl.load(rows.slots + row)) != 0:
        words = tl.load(sampling.allowed + row * tl.cdiv(sampling.vocab_size, 32) + ids // 32, live, 0)
        scores = tl.where((words >> (ids % 32)) & 1 != 0, scores, -math.inf)
    return scores


@triton.jit
def with_noise(scores: Block, ids: Block, row: Scalar, rows: Rows, sampling: Sampling) -> Block:
    slot = tl.load(rows.slots + row)
    if tl.load(sampling.temperature + slot) > 0:
        tail = uniform(ids, row, rows, sampling)
        # -log(1 - tail), by its series where the subtraction would lose the tail
        series = tail * (1 + tail * (1 / 2 + tail * (1 / 3 + tail * (1 / 4 + tail * (1 / 5)))))
        scores -= _log(tl.where(tail < 2.0**-4, series, -_log(1 - tail)))
    return scores


@triton.jit
def members(groups: Block) -> Block:
    """Their columns, [groups, GROUP]."""
    return groups[:, None] * GROUP + tl.arange(0, GROUP)[None, :]


@triton.jit
def best_of_groups(scores: Block, columns: Block) -> Block:
    """The highest sort key in each group of a chunk."""
    scores, columns = scores.reshape(CHUNK // GROUP, GROUP), columns.reshape(CHUNK // GROUP, GROUP)
    best = tl.max(scores, 1)
    return sort_key(best, tl.min(tl.where(scores == best[:, None], columns, 2**31 - 1), 1))


@triton.jit
def masses_of_groups(scores: Block) -> tuple[Block, Block]:
    """The highest score in each group of a chunk, and its unnormalised probability, in which that score counts 1."""
    scores = scores.reshape(CHUNK // GROUP, GROUP)
    peaks = tl.max(scores, 1)
    return peaks, tl.sum(tl.exp(scores - tl.maximum(peaks, -_LARGEST_SCORE)[:, None]), 1)


@triton.jit
def _log(x: Block) -> Block:
    """Of normal numbers, in one instruction where `tl.log` takes twenty. Near 1 its error is 2^-22."""
    if cuda_capability_geq(8):
        y = tl.inline_asm_elementwise("lg2.approx.ftz.f32 $0, $1;", "=r,r", [x], tl.float32, True, 1) * _LOG_2
    else:
        y = tl.log(x)
    return y


@triton.jit
def uniform(counters: Block, row: Scalar, rows: Rows, sampling: Sampling) -> Block:
    slot = tl.load(rows.slots + row)
    seed = tl.load(sampling.seeds + slot).to(tl.uint64, bitcast=True)
    stream = mix(mix(seed, tl.zeros_like(slot)), tl.load(rows.positions + row) + 1)
    return tl.minimum(((mix(stream, counters) >> 1).to(tl.float32) + 0.5) * 2.0**-63, 1 - 2.0**-24)


@triton.jit
def mix(state: Block, counter: Block) -> Block:
    z = state + (counter + 1).to(tl.uint64) * _GOLDEN
    z = (z ^ (z >> 30)) * _MIX_1
    z = (z ^ (z >> 27)) * _MIX_2
    return z ^ (z >> 31)
