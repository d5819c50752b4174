import math

import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_NODES
from treedraft.kernels.gpu.common import NO_KEY, Pointer, Scalar, block_size, key_index, sort_key
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.sampling import Scored, floor_of_filters, mass_above, peak_of, score_rows
from treedraft.kernels.gpu.scores import uniform, with_noise
from treedraft.kernels.tables import Rows, Sampling, Sequences, Thresholds

_MAX_NODES = tl.constexpr(MAX_NODES)


@kernels.lossy_accept.register("gpu")
def lossy_accept(
    logits: Tensor, draws: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling, thresholds: Thresholds
) -> None:
    for first, scored in score_rows(logits, rows, sequences, sampling, keep_all=True):
        count, groups = scored.peaks.shape
        _relax[(count,)](
            draws,
            first,
            len(rows.starts) - 1,
            rows,
            sampling,
            scored,
            *map(float, thresholds),
            block_size(groups),
            num_warps=16,
        )


@Kernel
@triton.jit(do_not_specialize=["first", "num_requests"])
def _relax(
    draws: Pointer,
    first: Scalar,
    num_requests: Scalar,
    rows: Rows,
    sampling: Sampling,
    scored: Scored,
    single: Scalar,
    cumulative: Scalar,
    GROUPS: tl.constexpr,
) -> None:
    row, size = first + tl.program_id(0), sampling.vocab_size
    later = row + 1 + tl.arange(0, _MAX_NODES)
    is_child = tl.load(rows.parents + later, later < tl.load(rows.starts + num_requests), -1) == row
    children, slot = tl.load(rows.tokens + later, is_child, -1), tl.load(rows.slots + row)
    is_drawn = tl.max((children == tl.load(draws + row)).to(tl.int32)) > 0
    if (tl.load(sampling.temperature + slot) == 0) | (tl.max(children) < 0) | is_drawn:
        return
    scores, peak = scored.scores + tl.program_id(0) * size, peak_of(scored, size, GROUPS)
    floor = floor_of_filters(scores, peak, slot, sampling)

    firsts = tl.min(tl.where(children[:, None] == children[None, :], later[None, :], later[:, None]), 1)
    x = tl.load(scores + children, is_child & (firsts == later), -math.inf)  # a repeated child counts once
    keys = sort_key(x, tl.maximum(children, 0))
    chances = tl.where(keys >= floor, tl.exp(x - peak), 0.0) / mass_above(scores, size, None, 0, peak, floor)
    total = tl.sum(chances)
    if total > 0:
        if tl.max(chances) >= single:
            tl.store(draws + row, key_index(tl.max(keys)))
        elif uniform(size, row, rows, sampling) * (1 - total) < total / tl.maximum(total, cumulative) - total:
            noisy = sort_key(with_noise(x, children, row, rows, sampling), tl.maximum(children, 0))
            tl.store(draws + row, key_index(tl.max(tl.where(chances > 0, noisy, NO_KEY))))
