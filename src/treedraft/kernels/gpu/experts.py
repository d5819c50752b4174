"""A mixture of experts in launches of fixed shape, five if all have one format, which read only the chosen experts.

A *pair* is one row's turn with one expert. Pairs join their expert's list in any order, which changes no bits: a
product's rows do not depend on each other, and a row's results are added in the order of its turns.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu import tilings
from treedraft.kernels.gpu.common import Pointer, Scalar, block_size
from treedraft.kernels.gpu.few_experts import MOST_TURNS, mix_few
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, bytes_ahead, let_next_start, prefetch
from treedraft.kernels.gpu.product import exact_options, launch_arguments, multiply, through_gates, tile_columns
from treedraft.kernels.gpu.routing import Routed, choose, route
from treedraft.kernels.tables import Activation, Experts, Weight

_ADDED_AT_ONCE = 256
_FEW_ROWS = 2  # for `mix_few`
_FEW_PAIRS = 32  # with more, there is nothing to wait for


@kernels.mix_experts.register("gpu")
def mix_experts(
    x: Tensor, experts: Experts, starts: Tensor, residual: Tensor | None, routed_by: Tensor | None = None
) -> Tensor:
    routing, num_live, routed_by = experts.routing, starts[-1:], x if routed_by is None else routed_by
    turns, total, (num_rows, size) = routing.chosen + routing.shared, sum(experts.runs), x.shape
    if num_rows <= _FEW_ROWS and len(experts.runs) == 1 and turns <= MOST_TURNS:
        return mix_few(x, experts, route(routed_by, experts, None), num_live, residual)
    counts, lists = x.new_empty(total, dtype=torch.int32), x.new_empty(total, num_rows, dtype=torch.int32)
    routed, weights = route(routed_by, experts, counts), x.new_empty(num_rows * turns, dtype=torch.float32)
    _join_lists[(num_rows,)](
        *(routed, num_live, counts, lists, weights, routing, routed.logits.shape[1], block_size(turns)),
        num_warps=1,
        **exact_options(x.device),
    )
    inner = _through(x, experts.gate_up, experts.runs, counts, lists, turns, experts.activation)
    parts, out = _through(inner, experts.down, experts.runs, counts, lists, turns, None), torch.empty_like(x)
    _add_up[num_rows, triton.cdiv(size, _ADDED_AT_ONCE)](
        *(parts, weights, residual, out, num_live, size, turns, _ADDED_AT_ONCE),
        num_warps=1,
        **exact_options(x.device),
    )
    return out


def _through(
    x: Tensor,
    weights: Sequence[Weight],
    runs: Sequence[int],
    counts: Tensor,
    lists: Tensor,
    turns: int,
    gated: Activation | None,
) -> Tensor:
    """Each pair through its expert's matrix. x has a row for each pair, or if `gated` for each row."""
    assert isinstance(weights[0].matrix, Tensor)
    num_rows, num_columns = lists.shape[1], len(weights[0].matrix) // runs[0]
    out = x.new_empty(num_rows * turns, num_columns // 2 if gated else num_columns)
    for index, (weight, count) in enumerate(zip(weights, runs, strict=True)):
        assert isinstance(weight.matrix, Tensor)
        num_pairs = num_rows * min(turns, count)
        tiling = tilings.grouped(num_pairs / count, gated is not None, weight)
        arguments = launch_arguments(x, weight, tiling, x.shape[1])
        loop = arguments["L"]
        grid = triton.cdiv(num_columns, loop.columns), min(num_pairs, count + num_pairs // loop.rows)
        ahead = bytes_ahead(weight.matrix, num_pairs * num_columns) if num_pairs <= _FEW_PAIRS else 0
        _expert_linear[grid](
            *(x, weight.bias, out, counts, lists, num_rows, out.shape[1], x.shape[1], weight.matrix.shape[1], ahead),
            *(sum(runs[:index]), count, block_size(count), turns, gated),
            **arguments,
        )
    return out


@Kernel
@triton.jit(do_not_specialize_on_alignment=["num_live"])
def _join_lists(
    routed: Routed,
    num_live: Pointer,
    counts: Pointer,
    lists: Pointer,
    weights: Pointer,
    R: tl.constexpr,
    SPLITS: tl.constexpr,
    TURNS: tl.constexpr,
) -> None:
    """Adds a row's pairs to their experts' lists [experts, N], and writes their weights."""
    let_next_start()
    row, turns = tl.program_id(0), tl.arange(0, TURNS)
    pairs = row * (R.chosen + R.shared) + turns
    used = turns < tl.where(row < tl.load(num_live), R.chosen + R.shared, 0)
    chosen, shares = choose(routed, row, turns, R, SPLITS, True)
    tl.store(weights + pairs, shares, used)
    places = tl.atomic_add(counts + chosen, 1, used, sem="relaxed")
    tl.store(lists + chosen * tl.num_programs(0) + places, pairs, used)


@Kernel
@triton.jit(do_not_specialize=["num_rows", "ahead"])
def _expert_linear(
    x: Pointer,
    bias: Pointer,
    out: Pointer,
    counts: Pointer,
    lists: Pointer,
    num_rows: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    stride: Scalar,
    ahead: Scalar,
    FIRST: tl.constexpr,
    TOTAL: tl.constexpr,
    EXPERTS: tl.constexpr,
    TURNS: tl.constexpr,
    A: tl.constexpr,
    matrix: Pointer,
    scales: Pointer,
    L: tl.constexpr,
) -> None:
    """The grid's second axis counts tiles of pairs, through one expert's list after another."""
    GATED: tl.constexpr = A is not None
    if GATED:  # the second product starts only once the lists are complete, and so can read them before it waits
        await_inputs()
    let_next_start()
    counts, lists = counts + FIRST, lists + FIRST * num_rows
    tile, work, experts = tl.program_id(0), tl.program_id(1), tl.arange(0, EXPERTS)
    tiles = tl.cdiv(tl.load(counts + experts, experts < TOTAL, 0, volatile=True), L.rows)
    is_earlier = tl.cumsum(tiles) <= work
    expert = tl.sum(is_earlier.to(tl.int32))
    if expert >= TOTAL:
        await_inputs()
        return
    places = (work - tl.sum(tl.where(is_earlier, tiles, 0))) * L.rows + tl.arange(0, L.rows)
    live = places < tl.load(counts + expert, volatile=True)
    pairs = tl.load(lists + expert * num_rows + places, places < num_rows, 0, volatile=True).to(tl.int64)
    num_columns = num_outputs * (1 + GATED)
    columns = expert * num_columns + tile_columns(tile, num_columns, GATED, L.columns)
    if not GATED:
        prefetch(matrix, columns, stride, ahead)
        await_inputs()
    y = multiply(x + (pairs // TURNS if GATED else pairs) * depth, live, matrix, scales, columns, stride, depth, L)
    if bias is not None:
        y += tl.load(bias + columns).to(tl.float32)[None, :]
    y = through_gates(y, A)
    outputs = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :]
    tl.store(out + pairs[:, None] * num_outputs + outputs, y, live[:, None] & (outputs < num_outputs))


@Kernel
@triton.jit(do_not_specialize_on_alignment=["num_live"])
def _add_up(
    parts: Pointer,
    weights: Pointer,
    residual: Pointer,
    out: Pointer,
    num_live: Pointer,
    size: Scalar,
    TURNS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    let_next_start()
    is_live = tl.program_id(0) < tl.load(num_live)
    await_inputs()
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    y, inside = tl.zeros((BLOCK,), tl.float32), columns < size
    for turn in tl.static_range(TURNS):
        pair = row * TURNS + turn
        y += tl.load(parts + pair * size + columns, inside, 0.0).to(tl.float32) * tl.load(weights + pair)
    y = tl.where(is_live, y, 0.0)  # nothing was written for padding
    if residual is not None:
        y += tl.load(residual + row * size + columns, inside, 0.0).to(tl.float32)
    tl.store(out + row * size + columns, y, inside)
