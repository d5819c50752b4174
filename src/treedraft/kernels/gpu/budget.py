"""One program bisects for the survival that a budget's worth of drafts reach, and then, if need be, among its ties.

Each step is one pass over int32 keys, so the cost is linear in the number of drafts. A draft's key is positive if it
is entered, 0 if it only fits its request's `max_nodes`, and -1 otherwise.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.common import Pointer, Scalar, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_then_let_start, overlapping
from treedraft.kernels.tables import BudgetRule, Trees

_SMALL_SWEEP, _LARGE_SWEEP = 2048, 8192  # keys in one step of a pass
_ABOVE_ONE = tl.constexpr(0x3F800002)  # the key of a survival is its bits plus 1


@kernels.split_budget.register("gpu")
def split_budget(trees: Trees, max_nodes: Tensor, budget: Tensor, rule: BudgetRule) -> Tensor:
    num_requests, width = trees.tokens.shape
    starts, drafts = max_nodes.new_empty(num_requests + 1), block_size(width - 1)
    sweep = _SMALL_SWEEP if num_requests * drafts <= _SMALL_SWEEP else _LARGE_SWEEP
    keys = max_nodes.new_empty(triton.cdiv(num_requests * drafts, sweep) * sweep, dtype=torch.int32)
    _split_budget[(1,)](
        trees,
        max_nodes,
        budget,
        *rule,
        keys,
        len(keys),
        starts,
        num_requests,
        width,
        drafts,
        sweep,
        num_warps=sweep // 512,
        **overlapping(starts.device),
    )
    return starts


@Kernel
@triton.jit(do_not_specialize=["min_len", "max_len", "num_requests", "width"])
def _split_budget(
    trees: Trees,
    max_nodes: Pointer,
    budget: Pointer,
    min_len: Scalar,
    max_len: Scalar,
    min_survival: Scalar,
    keys: Pointer,
    num_keys: Scalar,
    starts: Pointer,
    num_requests: Scalar,
    width: Scalar,
    DRAFTS: tl.constexpr,
    SWEEP: tl.constexpr,
) -> None:
    await_then_let_start()
    entrants = 0
    for first in range(0, num_keys, SWEEP):
        index = first + tl.arange(0, SWEEP)
        requests, nodes = index // DRAFTS, 1 + index % DRAFTS
        survivals = tl.load(
            trees.survivals + requests * width + nodes, (requests < num_requests) & (nodes < width), -1.0
        )
        fits = (nodes < tl.load(max_nodes + requests, requests < num_requests, 0)) & (survivals >= 0)
        entered = fits & (nodes <= max_len) & (survivals >= min_survival)
        tl.store(
            keys + index, tl.where(entered, tl.abs(survivals).to(tl.int32, bitcast=True) + 1, tl.where(fits, 0, -1))
        )
        entrants += tl.sum(entered.to(tl.int32))
    tl.debug_barrier()

    k = tl.load(budget)
    floor, reached = tl.where(k > 0, 1, _ABOVE_ONE), tl.where(k > 0, entrants, 0)
    floor, reached = _bisect(keys, num_keys, k, floor, reached, tl.full((), _ABOVE_ONE, tl.int32), SWEEP)
    if reached > k:  # some that tie at the floor must lose: key those by depth and place, below the sure winners
        num_cells = num_requests * width
        top = (width - 1) * num_cells + 1
        lowest, highest = top, tl.zeros_like(top)
        tl.debug_barrier()
        for first in range(0, num_keys, SWEEP):
            index = first + tl.arange(0, SWEEP)
            cells, old = index // DRAFTS * width + 1 + index % DRAFTS, tl.load(keys + index)
            tied = old == floor
            new = top - 1 - ((tl.load(trees.depths + cells, tied, 1) - 1) * num_cells + cells)
            tl.store(keys + index, tl.where(old > floor, top, tl.where(tied, new, tl.minimum(old, 0))))
            lowest = tl.minimum(lowest, tl.min(tl.where(tied, new, top)))
            highest = tl.maximum(highest, tl.max(tl.where(tied, new, 0)))
        tl.debug_barrier()
        floor, reached = _bisect(keys, num_keys, k, lowest, reached, highest + 1, SWEEP)

    total, members = 0, tl.arange(0, SWEEP // DRAFTS)
    tl.store(starts, 0)
    for first in range(0, num_requests, SWEEP // DRAFTS):
        listed = first + members < num_requests
        block = tl.load(keys + (first + members[:, None]) * DRAFTS + tl.arange(0, DRAFTS)[None, :])
        most = tl.minimum(1 + tl.sum((block >= 0).to(tl.int32), 1), tl.load(max_nodes + first + members, listed, 0))
        wanted = min_len + tl.sum((block >= floor).to(tl.int32), 1)
        counts = tl.minimum(tl.minimum(tl.maximum(wanted, 1), max_len), most)
        tl.store(starts + 1 + first + members, total + tl.cumsum(counts, 0), listed)
        total += tl.sum(counts)


@triton.jit
def _bisect(
    keys: Pointer, num_keys: Scalar, k: Scalar, low: Scalar, reached: Scalar, high: Scalar, SWEEP: tl.constexpr
) -> tuple[Scalar, Scalar]:
    """Raises the floor `low`, which `reached` keys reach, as far as k still do. Fewer than k reach `high`."""
    while (reached > k) & (high - low > 1):
        middle = low + (high - low) // 2
        passing = tl.zeros((SWEEP,), tl.int32)
        for first in range(0, num_keys, SWEEP):
            passing += (tl.load(keys + first + tl.arange(0, SWEEP)) >= middle).to(tl.int32)
        count = tl.sum(passing)
        is_enough = count >= k
        low, high, reached = (
            tl.where(is_enough, middle, low),
            tl.where(is_enough, high, middle),
            tl.where(is_enough, count, reached),
        )
    return low, reached
