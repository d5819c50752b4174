"""A mixture of experts for very few rows, whose time goes on launches: three, with the bits of `experts.py`'s five.

Rows share no reads of an expert, so there are no lists, and each product chooses its own experts.
"""

import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu import tilings
from treedraft.kernels.gpu.common import Pointer, Scalar, block_size
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, bytes_ahead, let_next_start, prefetch
from treedraft.kernels.gpu.product import launch_arguments, multiply, through_gates, tile_columns
from treedraft.kernels.gpu.routing import Routed, choose, expert_of
from treedraft.kernels.tables import Experts

MOST_TURNS = 16  # the rows of the second product's tile


def mix_few(x: Tensor, experts: Experts, routed: Routed, num_live: Tensor, residual: Tensor | None) -> Tensor:
    [gate_up], [down], [count], routing = experts.gate_up, experts.down, experts.runs, experts.routing
    assert isinstance(gate_up.matrix, Tensor)
    assert isinstance(down.matrix, Tensor)
    (num_rows, size), turns, width = x.shape, routing.chosen + routing.shared, len(gate_up.matrix) // count // 2
    inner, out = x.new_empty(num_rows * turns, width), x.new_empty(x.shape)
    choice, stride = (routed, num_live, routing, routed.logits.shape[1]), down.matrix.shape[1]
    ahead = bytes_ahead(down.matrix, len(inner) * size)

    arguments = launch_arguments(x, gate_up, tilings.few(1, size, True, gate_up), size)
    _gate_and_up[triton.cdiv(2 * width, arguments["L"].columns), num_rows, turns](
        *(x, gate_up.bias, inner, width, size, gate_up.matrix.shape[1], down.matrix, stride, ahead),
        *(*choice, experts.activation),
        **arguments,
    )
    arguments = launch_arguments(inner, down, tilings.few(turns, width, False, down), width)
    outputs = arguments["L"].columns // turns
    _down_and_add[triton.cdiv(size, outputs), num_rows](
        *(inner, down.bias, residual, out, size, width, stride, *choice, block_size(outputs)),
        **arguments,
    )
    return out


@Kernel
@triton.jit(do_not_specialize=["ahead"], do_not_specialize_on_alignment=["num_live"])
def _gate_and_up(
    x: Pointer,
    bias: Pointer,
    out: Pointer,
    num_outputs: Scalar,
    depth: Scalar,
    stride: Scalar,
    down: Pointer,
    down_stride: Scalar,
    ahead: Scalar,
    routed: Routed,
    num_live: Pointer,
    R: tl.constexpr,
    SPLITS: tl.constexpr,
    A: tl.constexpr,
    matrix: Pointer,
    scales: Pointer,
    L: tl.constexpr,
) -> None:
    """Some columns of one row's turn with one expert."""
    tile, row, turn = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    is_live = row < tl.load(num_live)
    expert = expert_of(routed, row, turn, R, SPLITS)
    let_next_start()  # only now, so that it can read the logits before it waits
    if not is_live:
        return
    rows = tl.arange(0, L.rows)
    columns = expert * 2 * num_outputs + tile_columns(tile, 2 * num_outputs, True, L.columns)
    y = multiply(x + (row + rows) * depth, rows == 0, matrix, scales, columns, stride, depth, L)
    for first in range(tile * 32, depth, tl.num_programs(0) * 32):  # so that memory stays busy between the launches
        prefetch(down, expert * depth + tl.minimum(first + tl.arange(0, 32), depth - 1), down_stride, ahead)
    if bias is not None:
        y += tl.load(bias + columns).to(tl.float32)[None, :]
    y = through_gates(y, A)
    outputs, pairs = tile * y.shape[1] + tl.arange(0, y.shape[1])[None, :], row * tl.num_programs(2) + turn + rows
    tl.store(out + pairs[:, None] * num_outputs + outputs, y, (rows == 0)[:, None] & (outputs < num_outputs))


@Kernel
@triton.jit(do_not_specialize_on_alignment=["num_live"])
def _down_and_add(
    x: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    size: Scalar,
    depth: Scalar,
    stride: Scalar,
    routed: Routed,
    num_live: Pointer,
    R: tl.constexpr,
    SPLITS: tl.constexpr,
    BLOCK: tl.constexpr,
    matrix: Pointer,
    scales: Pointer,
    L: tl.constexpr,
) -> None:
    """A few outputs of one row. The tile has a row and some columns for each turn, and only its diagonal is kept."""
    TURNS: tl.constexpr = R.chosen + R.shared
    OUTPUTS: tl.constexpr = L.columns // TURNS
    first, row, places = tl.program_id(0) * OUTPUTS, tl.program_id(1), tl.arange(0, L.columns)
    turns, rows, outputs = tl.minimum(places // OUTPUTS, TURNS - 1), tl.arange(0, L.rows), tl.arange(0, BLOCK)
    cells, inside = row * size + first + outputs, (outputs < OUTPUTS) & (first + outputs < size)
    is_live = row < tl.load(num_live)
    experts, weights = choose(routed, row, turns, R, SPLITS, False)
    columns = experts * size + tl.minimum(first + places % OUTPUTS, size - 1)
    biases = 0 if bias is None else tl.load(bias + columns).to(tl.float32)
    await_inputs()
    added = 0 if residual is None else tl.load(residual + cells, inside, 0.0).to(tl.float32)
    total = tl.zeros((BLOCK,), tl.float32)
    if is_live:
        y = multiply(x + (row * TURNS + rows) * depth, rows < TURNS, matrix, scales, columns, stride, depth, L)
        let_next_start()
        parts = tl.sum(tl.where(rows[:, None] == turns[None, :], y, 0.0), 0) + biases
        parts = parts.to(out.dtype.element_ty).to(tl.float32) * weights
        for turn in tl.static_range(TURNS):
            total += tl.gather(parts, turn * OUTPUTS + outputs % OUTPUTS, 0)
    tl.store(out + cells, total + added, inside)
