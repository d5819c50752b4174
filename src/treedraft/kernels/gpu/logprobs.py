import math

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_LOGPROBS
from treedraft.kernels.gpu.common import NO_KEY, Block, Pointer, Scalar, key_index, key_score, sort_key
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.gpu.sampling import floor_of_filters, is_filtered
from treedraft.kernels.gpu.scores import target_scores
from treedraft.kernels.tables import Rows, Sampling, Sequences

_SWEEP = tl.constexpr(4096)
_WIDTH = tl.constexpr(1 + MAX_LOGPROBS)


@kernels.process_logits.register("gpu")
def process_logits(logits: Tensor, draws: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> None:
    _process_logits[(len(draws),)](logits, draws, rows, sequences, sampling, num_warps=16, **overlapping(draws.device))


@Kernel
@triton.jit
def _process_logits(logits: Pointer, draws: Pointer, rows: Rows, sequences: Sequences, sampling: Sampling) -> None:
    await_then_let_start()
    row, size = tl.program_id(0), sampling.vocab_size
    slot = tl.load(rows.slots + row)
    if tl.load(sampling.processed + slot) == 0:
        return
    node, num_missed = row, tl.zeros_like(row)
    for _ in range(tl.load(rows.depths + row)):
        parent = tl.load(rows.parents + node)
        num_missed += (tl.load(draws + parent) != tl.load(rows.tokens + node)).to(tl.int32)
        node = parent
    if num_missed > 0:
        return

    scores, peaks = logits + row.to(tl.int64) * size, tl.full((_SWEEP,), -math.inf, tl.float32)
    for start in range(0, size, _SWEEP):
        ids = start + tl.arange(0, _SWEEP)
        x = target_scores(tl.load(scores + ids, ids < size, 0.0), ids, ids < size, row, rows, sequences, sampling)
        tl.store(scores + ids, x, ids < size)
        peaks = tl.maximum(peaks, x)
    if is_filtered(slot, sampling):
        tl.debug_barrier()  # threads now read what others wrote
        floor, drawn = floor_of_filters(scores, tl.max(peaks), slot, sampling), tl.load(draws + row)
        for start in range(0, size, _SWEEP):
            ids = start + tl.arange(0, _SWEEP)
            is_dropped = sort_key(_load(scores, ids, size), ids) < floor
            tl.store(scores + ids, -math.inf, is_dropped & (ids != drawn) & (ids < size))


@kernels.top_logprobs.register("gpu")
def top_logprobs(logits: Tensor, tokens: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    ids = tokens.new_empty(len(tokens), _WIDTH.value)
    values = torch.empty_like(ids, dtype=torch.float32)
    _top_logprobs[(len(tokens),)](
        logits, logits.shape[1], tokens, wanted, ids, values, num_warps=16, **overlapping(ids.device)
    )
    return ids, values


@Kernel
@triton.jit(do_not_specialize_on_alignment=["tokens", "wanted"])
def _top_logprobs(
    logits: Pointer, size: Scalar, tokens: Pointer, wanted: Pointer, ids: Pointer, values: Pointer
) -> None:
    await_then_let_start()
    row = tl.program_id(0)
    count = tl.load(wanted + row)
    if count < 0:
        return
    logits += row.to(tl.int64) * size
    key = _best_below(logits, size, tl.full((), -NO_KEY, tl.int64))
    peak = key_score(key)
    masses = tl.zeros((_SWEEP,), tl.float32)
    for start in range(0, size, _SWEEP):
        masses += tl.exp(_load(logits, start + tl.arange(0, _SWEEP), size) - peak)
    log_mass = tl.log(tl.sum(masses))

    token = tl.maximum(tl.load(tokens + row), 0)
    tl.store(ids + row * _WIDTH, token)
    tl.store(values + row * _WIDTH, tl.load(logits + token) - peak - log_mass)
    for rank in range(1, count + 1):
        tl.store(ids + row * _WIDTH + rank, key_index(key))
        tl.store(values + row * _WIDTH + rank, key_score(key) - peak - log_mass)
        if rank < count:
            key = _best_below(logits, size, key)


@triton.jit
def _load(logits: Pointer, columns: Block, size: Scalar) -> Block:
    x = tl.load(logits + columns, columns < size, -math.inf)
    return tl.where(x == x, x, -math.inf)


@triton.jit
def _best_below(logits: Pointer, size: Scalar, ceiling: Scalar) -> Scalar:
    best = tl.full((_SWEEP,), NO_KEY, tl.int64)
    for start in tl.range(0, size, _SWEEP, loop_unroll_factor=4):
        columns = start + tl.arange(0, _SWEEP)
        keys = sort_key(_load(logits, columns, size), columns)
        best = tl.maximum(best, tl.where(keys < ceiling, keys, NO_KEY))
    return tl.max(best)
