"""From a row to its experts and their weights. Any kernel may choose them, with the same bits whatever its warps."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu.common import NO_KEY, Block, Pointer, Scalar, block_size, key_index, key_score, sort_key
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, prefetch
from treedraft.kernels.gpu.product import Tiling, launch_arguments, multiply, tile_columns
from treedraft.kernels.tables import Experts, Weight

_SPLIT = 512  # a router has too few outputs to occupy the GPU, so its inputs are split, in the same way for every batch
_TILING = Tiling(16, 16, 256, 2, 3)


class Routed(NamedTuple):
    """A router's results, and its tensors as in `Experts`."""

    logits: Tensor  # [N, splits, routed + gates]
    logit_bias: Tensor | None
    router_bias: Tensor | None
    scales: Tensor | None


def route(x: Tensor, experts: Experts, counts: Tensor | None) -> Routed:
    """It also zeroes `counts`, which has a cell for each expert."""
    (num_rows, size), outputs = x.shape, len(experts.router)
    depth = next((depth for depth in range(_SPLIT, size, 64) if size % depth == 0), size)
    logits = x.new_empty(num_rows, size // depth, outputs, dtype=torch.float32)
    arguments = launch_arguments(x, Weight(experts.router), _TILING, depth)
    grid = triton.cdiv(outputs, arguments["L"].columns), size // depth, triton.cdiv(num_rows, arguments["L"].rows)
    sizes = num_rows, size, depth, depth * x.itemsize
    _router_logits[grid](x, logits, counts, *sizes, experts.routing, block_size(sum(experts.runs)), **arguments)
    return Routed(logits, experts.logit_bias, experts.router_bias, experts.scales)


@Kernel
@triton.jit(do_not_specialize=["num_rows"])
def _router_logits(
    x: Pointer,
    logits: Pointer,
    counts: Pointer,
    num_rows: Scalar,
    size: Scalar,
    depth: Scalar,
    ahead: Scalar,
    R: tl.constexpr,
    EXPERTS: tl.constexpr,
    matrix: Pointer,
    scales: Pointer,
    L: tl.constexpr,
) -> None:
    """One split's share of the logits."""
    let_next_start()
    tile, split, rows = tl.program_id(0), tl.program_id(1), tl.program_id(2) * L.rows + tl.arange(0, L.rows)
    OUTPUTS: tl.constexpr = R.routed + R.gates
    columns, live = tile_columns(tile, OUTPUTS, False, L.columns), rows < num_rows
    if tl.program_id(2) == 0:
        prefetch(matrix + split * depth, columns, size, ahead)
    await_inputs()
    if counts is not None:
        total = tl.where(tile + split + tl.program_id(2) == 0, R.routed + R.shared, 0)
        tl.store(counts + tl.arange(0, EXPERTS), 0, tl.arange(0, EXPERTS) < total)
    x += rows.to(tl.int64) * size + split * depth
    y = multiply(x, live, matrix + split * depth, scales, columns, size, depth, L)
    tl.store(logits + (rows[:, None] * tl.num_programs(1) + split) * OUTPUTS + columns[None, :], y, live[:, None])


@triton.jit
def expert_of(routed: Routed, row: Scalar, turn: Scalar, R: tl.constexpr, SPLITS: tl.constexpr) -> Scalar:
    """As `choose` gives it, but sooner. It awaits the router."""
    keys = _ranked(routed, row, R, SPLITS, True)[0]
    for _ in range(tl.where(turn < R.chosen, turn, 0)):
        keys = tl.where(keys == tl.max(keys), NO_KEY, keys)
    return tl.where(turn < R.chosen, key_index(tl.max(keys)), R.routed - R.chosen + turn)


@triton.jit
def choose(
    routed: Routed, row: Scalar, turns: Block, R: tl.constexpr, SPLITS: tl.constexpr, AWAITS: tl.constexpr
) -> tuple[Block, Block]:
    """The row's expert and weight at each of these turns. The kernel must not fuse multiplications and additions."""
    keys, logits, gate = _ranked(routed, row, R, SPLITS, AWAITS)
    peak, mass = _peak_and_mass(logits)
    chosen, shares, total = R.routed - R.chosen + turns, tl.zeros(turns.shape, tl.float32), 1e-20
    for turn in tl.static_range(tl.constexpr(R.chosen)):
        best = tl.max(keys)
        if routed.router_bias is None and R.kept_groups == R.groups:
            logit = key_score(best)
        else:
            logit = tl.sum(tl.where(keys == best, logits, 0.0))
        score = _scores(logit, peak, mass, R)
        chosen, shares = tl.where(turns == turn, key_index(best), chosen), tl.where(turns == turn, score, shares)
        keys = tl.where(keys == best, NO_KEY, keys)
        total += score
    if R.normalised:
        shares /= total
    if routed.scales is not None:
        shares *= tl.load(routed.scales + chosen, turns < R.chosen, 0.0)
    return chosen, tl.where(turns < R.chosen, shares * R.scale, tl.sigmoid(gate) if R.gates else 1.0)


@triton.jit
def _ranked(
    routed: Routed, row: Scalar, R: tl.constexpr, SPLITS: tl.constexpr, AWAITS: tl.constexpr
) -> tuple[Block, Block, Scalar]:
    """Sort keys and logits [groups, members], and the shared experts' logit. Keys are distinct even for NaN."""
    MEMBERS: tl.constexpr = R.routed // R.groups
    groups = tl.arange(0, triton.next_power_of_2(R.groups))[:, None]
    members = tl.arange(0, triton.next_power_of_2(MEMBERS))[None, :]
    experts, inside = groups * MEMBERS + members, (groups < R.groups) & (members < MEMBERS)
    liking = 0.0 if routed.router_bias is None else tl.load(routed.router_bias + experts, inside, 0.0)
    logits, gate = tl.zeros(experts.shape, tl.float32), 0.0
    if routed.logit_bias is not None:
        logits = tl.load(routed.logit_bias + experts, inside, 0.0)
    if AWAITS:
        await_inputs()
    for split in tl.static_range(SPLITS):
        part = routed.logits + (row * SPLITS + split) * (R.routed + R.gates)
        logits += tl.load(part + experts, inside, -float("inf"), volatile=not AWAITS)
        if R.gates:
            gate += tl.load(part + R.routed, volatile=not AWAITS)
    if routed.router_bias is None and R.kept_groups == R.groups:  # scores have the same order
        merits = logits
    else:
        peak, mass = _peak_and_mass(logits)
        merits = _scores(logits, peak, mass, R) + liking
    keys = tl.where(inside, sort_key(merits, experts), NO_KEY)
    if R.kept_groups < R.groups:
        keys = tl.where(_is_kept(keys, R), keys, NO_KEY)
    return keys, logits, gate


@triton.jit
def _peak_and_mass(logits: Block) -> tuple[Scalar, Scalar]:
    """Of a softmax. The sum is of integers, and so the same in any order."""
    peak = tl.max(logits)
    terms = tl.exp(logits - peak)
    return peak, tl.sum((tl.where(terms > 0, terms, 0.0) * 2.0**40).to(tl.int64)).to(tl.float32) * 2.0**-40


@triton.jit
def _scores(logits: Block, peak: Scalar, mass: Scalar, R: tl.constexpr) -> Block:
    return tl.exp(logits - peak) / mass if R.softmax else 1 / (1 + tl.exp(-logits))


@triton.jit
def _is_kept(keys: Block, R: tl.constexpr) -> Block:
    """Whether each group is among the best, [groups, 1]."""
    best, groups = tl.max(keys, 1), tl.arange(0, keys.shape[0])
    second = tl.max(tl.where(keys == best[:, None], NO_KEY, keys), 1)
    merits = tl.where(groups < R.groups, sort_key(key_score(best) + key_score(second), groups), NO_KEY)
    return tl.sum((merits[None, :] > merits[:, None]).to(tl.int32), 1, keep_dims=True) < R.kept_groups
