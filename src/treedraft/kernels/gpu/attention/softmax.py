"""The arithmetic of attention, in an order that depends only on the query's position.

Keys are folded a page at a time into at most SPANS spans of equal width, and the spans are merged from the left.
A span's peak moves only for a score that is far above it, so most pages leave the old sums unscaled.
Folding hidden keys or merging an empty span changes no bit, so kernels are free to skip either.
Every kernel that uses this must turn floating-point fusion off.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl

from treedraft.kernels.gpu.common import PAGE_SIZE, Block, Scalar

SPANS = tl.constexpr(16)
_LOG2_E = tl.constexpr(math.log2(math.e))
SLACK = tl.constexpr(14)  # by which a score may pass the peak; 2 to this power fits float16
NO_SCORE = tl.constexpr(-1e30)  # finite, so that two of them can be subtracted


class Softmax(NamedTuple):
    """Over some keys, for each query. With a peak of NO_SCORE, the next fold scales the rest to zero."""

    peak: Block  # a score, within SLACK of the highest
    mass: Block  # the sum of the weights
    total: Block  # [queries, values] the weighted sum of values


@triton.jit
def span_width(last_key: Block) -> Block:
    return tl.maximum(last_key // (SPANS * PAGE_SIZE) + 1, 2) * PAGE_SIZE


@triton.jit
def nothing(QUERIES: tl.constexpr, VALUES: tl.constexpr) -> Softmax:
    peak = tl.full((QUERIES,), NO_SCORE, tl.float32)
    return Softmax(peak, tl.zeros((QUERIES,), tl.float32), tl.zeros((QUERIES, VALUES), tl.float32))


@triton.jit
def weigh(peak: Block, scores: Block, scale: Scalar) -> tuple[Block, Block, Block]:
    """From a page's raw scores [queries, PAGE_SIZE], -inf where hidden: the new peak, old sums' factor, and weights.

    `scale` is for base 2.
    """
    highest = tl.max(scores, 1) * scale
    new_peak = tl.where(highest > peak + SLACK, highest, peak)
    return new_peak, tl.exp2(peak - new_peak), weights_of(scores, new_peak, scale)


@triton.jit
def weights_of(scores: Block, peak: Block, scale: Scalar) -> Block:
    return tl.exp2(tl.fma(scores, scale, -peak[:, None]))


@triton.jit
def fold(state: Softmax, scores: Block, values: tl.tuple, scale: Scalar) -> Softmax:
    """Adds a page. Its values come in one or two planes, which lie side by side in the total."""
    peak, decay, weights = weigh(state.peak, scores, scale)
    rounded, total = weights.to(values[0].dtype), state.total * decay[:, None]
    if len(values) == 1:
        total = tl.dot(rounded, values[0], total, input_precision="ieee")
    else:
        even, odd = total.reshape(total.shape[0], 2, total.shape[1] // 2).permute(0, 2, 1).split()
        even = tl.dot(rounded, values[0], even, input_precision="ieee")
        odd = tl.dot(rounded, values[1], odd, input_precision="ieee")
        total = tl.join(even, odd).permute(0, 2, 1).reshape(total.shape)
    return Softmax(peak, tl.fma(state.mass, decay, sum_in_pairs(weights)), total)


@triton.jit
def merge(earlier: Softmax, later: Softmax) -> Softmax:
    peak = tl.maximum(earlier.peak, later.peak)
    left, right = tl.exp2(earlier.peak - peak), tl.exp2(later.peak - peak)
    total = tl.fma(earlier.total, left[:, None], later.total * right[:, None])
    return Softmax(peak, tl.fma(earlier.mass, left, later.mass * right), total)


@triton.jit
def normalise(whole: Softmax, sinks: Block | None) -> Block:
    """A sink is one more score, which has no value."""
    mass = whole.mass
    if sinks is not None:
        mass += tl.exp2(tl.fma(sinks, _LOG2_E, -whole.peak))
    return whole.total * (1 / mass)[:, None]


@triton.jit
def sum_in_pairs(weights: Block) -> Block:
    """Sums [queries, 64] by six additions of pairs. A longer `tl.sum` adds in the order of its register layout."""
    return sum_across_threads(sum_within_threads(weights))


@triton.jit
def sum_within_threads(weights: Block) -> Block:
    """To [queries, 2, 2]. Tensor cores keep a column's three high bits and its lowest in one thread."""
    pairs = tl.reshape(weights, (weights.shape[0], 2, 2, 2, 2, 2, 2))
    for _ in tl.static_range(3):
        pairs = tl.sum(pairs, 1)
    return tl.sum(pairs, 3)


@triton.jit
def sum_across_threads(sums: Block) -> Block:
    return tl.sum(tl.sum(sums, 2), 1)
