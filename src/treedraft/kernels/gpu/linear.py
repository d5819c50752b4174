from dataclasses import replace
from itertools import accumulate, pairwise

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from treedraft import kernels
from treedraft.kernels.gpu import codes, common, streaming, tilings
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import (
    await_inputs,
    bytes_ahead,
    is_hopper,
    is_hopper_or_later,
    let_next_start,
    prefetch,
)
from treedraft.kernels.gpu.product import (
    Tiling,
    exact_options,
    launch_arguments,
    multiply,
    place,
    splits_of,
    through_gates,
    tile_columns,
)
from treedraft.kernels.tables import Activation, Joined, Weight

_ADDED_AT_ONCE = tl.constexpr(512)
_MEMORY_BOUND_ROWS = 128
_WIDENED_FROM = 384  # rows, for which a matrix of codes is widened first
_MOST_WIDENED = 2**28  # weights; a large head's copy would take too much memory


@kernels.linear.register("gpu")
def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: Activation | None = None, float32: bool = False
) -> Tensor:
    parts, orders = weight.matrix if isinstance(weight.matrix, Joined) else ((weight,), (None,))
    if gated and len(parts) > 1:
        return kernels.linear.reference(x, weight, residual=residual, gated=gated, float32=float32)
    sizes = [len(part.matrix) // (2 if gated else 1) for part in parts]
    out = x.new_empty(len(x), sum(sizes), dtype=torch.float32 if float32 else x.dtype)
    if parts[0] is weight:
        _fill(out, x.contiguous(), weight, residual, gated)
        return out
    for part, order, (start, stop) in zip(parts, orders, pairwise(accumulate(sizes, initial=0)), strict=True):
        bias = weight.bias if gated or weight.bias is None else weight.bias[start:stop]
        inputs = x.contiguous() if order is None else x.index_select(1, order)
        added = None if residual is None else residual[:, start:stop]
        _fill(out[:, start:stop], inputs, part._replace(bias=bias), added, gated)
    return out


@kernels.linear_by_head.register("gpu")
def linear_by_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    _launch(out, x, weight, None, None, tilings.grouped(len(x) / 2, False, weight), 1)


def _fill(out: Tensor, x: Tensor, weight: Weight, residual: Tensor | None, gated: Activation | None) -> None:
    (num_rows, depth), num_columns, splits = x.shape, len(weight.matrix), splits_of(weight)
    has_tma = is_hopper_or_later(x.device) and x.itemsize == 2 and depth % 8 == 0
    is_plain = has_tma and is_hopper(x.device) and weight.form is None
    if is_plain and (streamed := tilings.streamed(num_rows, num_columns, depth, common.processors(x.device))):
        return streaming.launch(out, x, weight, residual, gated, streamed)
    if weight.form and has_tma and num_rows >= _WIDENED_FROM and num_columns * depth <= _MOST_WIDENED:
        weight = Weight(codes.widened(weight, x.dtype), weight.bias)
    tiling = tilings.dense(num_rows, num_columns, weight)
    assert weight.form or splits == 1 or tiling.persistent
    launch = _launch_persistent if tiling.persistent and has_tma else _launch
    return launch(out, x, weight, residual, gated, tiling, splits)


def _launch(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    residual: Tensor | None,
    gated: Activation | None,
    tiling: Tiling,
    splits: int,
) -> None:
    """x and `out` may have a dimension for heads."""
    assert isinstance(weight.matrix, Tensor)
    heads = x.shape[1] if x.ndim == 3 else 1
    num_columns, depth = len(weight.matrix) // heads, x.shape[-1]
    arguments = launch_arguments(x, weight, tiling, depth, splits)
    num_tiles = -(-len(x) // arguments["L"].rows) * -(-num_columns // arguments["L"].columns)
    apart = splits if tiling.spread else 1
    sums = x.new_empty(apart, len(x), num_columns, dtype=torch.float32) if apart > 1 else None
    outputs = weight.bias, residual, out, out.stride(0), len(x), num_columns, out.shape[-1]
    ahead = bytes_ahead(weight.matrix, len(weight.matrix)) // apart if len(x) <= _MEMORY_BOUND_ROWS else 0
    strides = (x.stride(0), x.stride(1), out.stride(1)) if x.ndim == 3 else (depth, 0, 0)
    sizes = depth, *strides, weight.matrix.shape[1], ahead, int(tiling.early)
    _linear[num_tiles, heads, apart](x, sums, *outputs, *sizes, gated, **arguments)
    if sums is not None:
        grid = triton.cdiv(num_columns, _ADDED_AT_ONCE.value), len(x)
        _add_splits[grid](sums, *outputs, gated, splits, num_warps=4, **exact_options(x.device))


def _launch_persistent(
    out: Tensor,
    x: Tensor,
    weight: Weight,
    residual: Tensor | None,
    gated: Activation | None,
    tiling: Tiling,
    splits: int,
) -> None:
    assert isinstance(weight.matrix, Tensor)
    num_columns, depth = weight.matrix.shape
    if splits > 1 and out.itemsize == 4:  # whose stores would not fit shared memory
        tiling = replace(tiling, columns=min(tiling.columns, 128))
    arguments, halves = launch_arguments(x, weight, tiling, depth), weight.matrix.view(2 if gated else 1, -1, depth)
    loop = arguments["L"]
    arguments["matrix"] = TensorDescriptor.from_tensor(halves, [len(halves), loop.columns // len(halves), loop.depth])
    del arguments["scales"]
    inputs = TensorDescriptor.from_tensor(x, [loop.rows, loop.depth])
    outputs = weight.bias, residual, out, out.stride(0), len(x), num_columns, out.shape[-1]
    num_tiles = -(-len(x) // loop.rows) * -(-num_columns // loop.columns)
    _persistent_linear[(min(num_tiles, common.processors(x.device)),)](
        inputs, *outputs, depth, gated, splits, **arguments
    )


@Kernel
@triton.jit(do_not_specialize=["num_rows", "ahead", "early"])
def _linear(
    x: Pointer,
    sums: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    out_stride: Scalar,
    num_rows: Scalar,
    num_columns: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    x_stride: Scalar,
    x_head_stride: Scalar,
    out_head_stride: Scalar,
    stride: Scalar,
    ahead: Scalar,
    early: Scalar,
    A: tl.constexpr,
    matrix: Pointer,
    scales: Pointer,
    L: tl.constexpr,
) -> None:
    """With `sums` [splits, rows, columns], a program takes one split, and `_add_splits` finishes."""
    head, split = tl.program_id(1), 0 if sums is None else tl.program_id(2)
    row_tile, column_tile = _place(tl.program_id(0), num_rows, num_columns, L)
    columns = head * num_columns + tile_columns(column_tile, num_columns, A is not None, L.columns)
    if row_tile == 0:
        prefetch(matrix + split * (stride // L.splits), columns, stride, ahead)
    await_inputs()
    if early:
        let_next_start()
    rows = row_tile * L.rows + tl.arange(0, L.rows)
    x += rows.to(tl.int64) * x_stride + head * x_head_stride
    if sums is None and L.splits > 1:
        y = tl.full((L.rows, L.columns), 0, tl.float32)
        for each in range(L.splits):
            y += multiply(x, rows < num_rows, matrix, scales, columns, stride, depth, L, each)
    else:
        y = multiply(x, rows < num_rows, matrix, scales, columns, stride, depth, L, split)
    let_next_start()
    if sums is None:
        out += head * out_head_stride
        _finish(y, bias, residual, out, out_stride, rows, num_rows, column_tile, num_outputs, A)
    else:
        sums += split * num_rows * num_columns
        _finish(y, None, None, sums, num_columns, rows, num_rows, column_tile, num_columns, None)


@Kernel
@triton.jit(do_not_specialize=["num_rows"])
def _add_splits(
    sums: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    out_stride: Scalar,
    num_rows: Scalar,
    num_columns: Scalar,
    num_outputs: Scalar,
    A: tl.constexpr,
    SPLITS: tl.constexpr,
) -> None:
    let_next_start()
    await_inputs()
    tile, rows = tl.program_id(0), tl.program_id(1) + tl.arange(0, 1)
    columns = tile * _ADDED_AT_ONCE + tl.arange(0, _ADDED_AT_ONCE)[None, :]
    y = tl.zeros((1, _ADDED_AT_ONCE), tl.float32)
    for split in tl.static_range(SPLITS):
        y += tl.load(sums + (split * num_rows + rows[:, None]) * num_columns + columns, columns < num_columns, 0.0)
    _finish(y, bias, residual, out, out_stride, rows, num_rows, tile, num_outputs, A)


@Kernel
@triton.jit(do_not_specialize=["num_rows"])
def _persistent_linear(
    x: tl.tensor_descriptor,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    out_stride: Scalar,
    num_rows: Scalar,
    num_columns: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    A: tl.constexpr,
    SPLITS: tl.constexpr,
    matrix: tl.tensor_descriptor,
    L: tl.constexpr,
) -> None:
    """For many rows: a program for each processor, whose TMA fetches the next tile while this one ends."""
    await_inputs()
    OUTPUTS: tl.constexpr = L.columns // 2 if A is not None else L.columns
    num_tiles = tl.cdiv(num_rows, L.rows) * tl.cdiv(num_columns, L.columns)
    num_steps, total = tl.cdiv(depth, L.depth) // SPLITS, tl.full((L.rows, L.columns), 0, tl.float32)
    finished = -1  # a second counter, so that the loop's two ends share no value
    for turn in tl.range(0, tl.cdiv(num_tiles - tl.program_id(0), tl.num_programs(0)) * SPLITS, flatten=True):
        row_tile, column_tile = _place(tl.program_id(0) + turn // SPLITS * tl.num_programs(0), num_rows, num_columns, L)
        y = tl.full((L.rows, L.columns), 0, tl.float32)
        for step in range(num_steps):
            done = (turn % SPLITS * num_steps + step) * L.depth
            weights = matrix.load([0, column_tile * OUTPUTS, done]).reshape(L.columns, L.depth)
            y = tl.dot(x.load([row_tile * L.rows, done]), weights.T, y)
        finished += 1
        if SPLITS > 1:
            y += tl.where(finished % SPLITS > 0, total, 0)
            total = y
        if finished % SPLITS == SPLITS - 1:
            tile = tl.program_id(0) + finished // SPLITS * tl.num_programs(0)
            _finish_tile(y, bias, residual, out, out_stride, tile, num_rows, num_columns, num_outputs, A, L)


@triton.jit
def _finish_tile(
    y: Block,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    out_stride: Scalar,
    tile: Scalar,
    num_rows: Scalar,
    num_columns: Scalar,
    num_outputs: Scalar,
    A: tl.constexpr,
    L: tl.constexpr,
) -> None:
    """In pieces, since the stores go through shared memory, which is nearly full."""
    OUTPUTS: tl.constexpr = L.columns // 2 if A is not None else L.columns
    PIECES: tl.constexpr = 4 if OUTPUTS > 128 else 2
    row_tile, column_tile = _place(tile, num_rows, num_columns, L)
    rows = row_tile * L.rows + tl.arange(0, L.rows)
    if A is not None:
        y = y.reshape(L.rows, 2, OUTPUTS).permute(0, 2, 1).reshape(L.rows, L.columns)
    pieces = _halves(y)
    if PIECES == 4:
        pieces = _halves(pieces[0]) + _halves(pieces[1])
    for piece in tl.static_range(PIECES):
        part = column_tile * PIECES + piece
        _finish(pieces[piece], bias, residual, out, out_stride, rows, num_rows, part, num_outputs, A)


@triton.jit
def _halves(y: Block) -> tuple[Block, Block]:
    return y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _place(tile: Scalar, num_rows: Scalar, num_columns: Scalar, L: tl.constexpr) -> tuple[Scalar, Scalar]:
    return place(tile, tl.cdiv(num_rows, L.rows), tl.cdiv(num_columns, L.columns))


@triton.jit
def _finish(
    y: Block,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    out_stride: Scalar,
    rows: Block,
    num_rows: Scalar,
    column_tile: Scalar,
    num_outputs: Scalar,
    A: tl.constexpr,
) -> None:
    GATED: tl.constexpr = A is not None
    if bias is not None:
        columns = tile_columns(column_tile, num_outputs * (1 + GATED), GATED, y.shape[1])
        y += tl.load(bias + columns).to(tl.float32)[None, :]
    y = through_gates(y, A)
    outputs = column_tile * y.shape[1] + tl.arange(0, y.shape[1])
    cells = rows[:, None].to(tl.int64) * out_stride + outputs[None, :]
    inside = (rows[:, None] < num_rows) & (outputs[None, :] < num_outputs)
    if residual is not None:
        y += tl.load(residual + cells, inside, 0.0).to(tl.float32)
    tl.store(out + cells, y, inside)
