import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from treedraft import kernels
from treedraft.kernels.gpu import common, tilings
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, bytes_ahead, is_hopper_or_later, let_next_start, prefetch
from treedraft.kernels.gpu.product import Tiling, launch_arguments, multiply, swiglu, tile_columns
from treedraft.kernels.tables import Joined, Weight

_ROW_TILES_TOGETHER = tl.constexpr(8)
_MEMORY_BOUND_ROWS = 128


@kernels.linear.register("gpu")
def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    if isinstance(weight.matrix, Joined):
        return kernels.linear.reference(x, weight, residual=residual, gated=gated, float32=float32)
    assert isinstance(weight.matrix, Tensor)
    num_columns = len(weight.matrix)
    out = x.new_empty(len(x), num_columns // 2 if gated else num_columns, dtype=torch.float32 if float32 else x.dtype)
    tiling = tilings.dense(len(x), num_columns, weight.scales is not None)
    _launch(x.contiguous(), weight, residual, out, 1, gated, tiling)
    return out


@kernels.linear_by_head.register("gpu")
def linear_by_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    _launch(x, weight, None, out, x.shape[1], False, tilings.grouped(len(x) / 2, False, weight.scales is not None))


def _launch(
    x: Tensor, weight: Weight, residual: Tensor | None, out: Tensor, heads: int, gated: bool, tiling: Tiling
) -> None:
    assert isinstance(weight.matrix, Tensor)
    num_columns, depth = len(weight.matrix) // heads, x.shape[-1]
    arguments = launch_arguments(x, weight, tiling, depth)
    loop = arguments["L"]
    num_tiles = -(-len(x) // loop.rows) * -(-num_columns // loop.columns)
    common_arguments = weight.bias, residual, out, len(x), num_columns, out.shape[-1], depth
    if tiling.persistent and is_hopper_or_later(x.device) and x.itemsize == 2 and depth % 8 == 0:
        halves = weight.matrix.view(1 + gated, -1, depth)
        arguments["matrix"] = TensorDescriptor.from_tensor(
            halves, [len(halves), loop.columns // len(halves), loop.depth]
        )
        del arguments["scales"]
        inputs = TensorDescriptor.from_tensor(x, [loop.rows, loop.depth])
        grid = (min(num_tiles, common.processors(x.device)),)
        _persistent_linear[grid](inputs, *common_arguments, gated, **arguments)
        return
    ahead = bytes_ahead(weight.matrix, len(weight.matrix)) if len(x) <= _MEMORY_BOUND_ROWS else 0
    strides = (x.stride(0), x.stride(1), out.stride(0), out.stride(1)) if x.ndim == 3 else (depth, 0, out.shape[1], 0)
    sizes = *strides, weight.matrix.shape[1], ahead, int(tiling.early)
    _linear[num_tiles, heads](x, *common_arguments, *sizes, gated, **arguments)


@Kernel
@triton.jit(do_not_specialize=["num_rows", "ahead", "early"])
def _linear(
    x: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    num_rows: Scalar,
    num_columns: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    x_stride: Scalar,
    x_head_stride: Scalar,
    out_stride: Scalar,
    out_head_stride: Scalar,
    stride: Scalar,
    ahead: Scalar,
    early: Scalar,
    GATED: tl.constexpr,
    matrix: Pointer,
    scales: Pointer,
    L: tl.constexpr,
) -> None:
    head = tl.program_id(1)
    row_tile, column_tile = _place(tl.program_id(0), num_rows, num_columns, L)
    columns = head * num_columns + tile_columns(column_tile, num_columns, GATED, L.columns)
    if row_tile == 0:
        prefetch(matrix, columns, stride, ahead)
    await_inputs()
    if early:
        let_next_start()
    rows = row_tile * L.rows + tl.arange(0, L.rows)
    x += rows.to(tl.int64) * x_stride + head * x_head_stride
    y = multiply(x, rows < num_rows, matrix, scales, columns, stride, depth, L)
    let_next_start()
    out += head * out_head_stride
    _finish(y, bias, residual, out, out_stride, rows, num_rows, column_tile, num_outputs, GATED)


@Kernel
@triton.jit(do_not_specialize=["num_rows"])
def _persistent_linear(
    x: tl.tensor_descriptor,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    num_rows: Scalar,
    num_columns: Scalar,
    num_outputs: Scalar,
    depth: Scalar,
    GATED: tl.constexpr,
    matrix: tl.tensor_descriptor,
    L: tl.constexpr,
) -> None:
    """For many rows: a program for each processor, whose TMA fetches the next tile while this one ends."""
    await_inputs()
    OUTPUTS: tl.constexpr = L.columns // 2 if GATED else L.columns
    num_tiles = tl.cdiv(num_rows, L.rows) * tl.cdiv(num_columns, L.columns)
    finished = tl.program_id(0) - tl.num_programs(0)  # a second counter, so that the loop's two ends share no value
    for tile in tl.range(tl.program_id(0), num_tiles, tl.num_programs(0), flatten=True):
        row_tile, column_tile = _place(tile, num_rows, num_columns, L)
        y = tl.full((L.rows, L.columns), 0, tl.float32)
        for step in range(tl.cdiv(depth, L.depth)):
            weights = matrix.load([0, column_tile * OUTPUTS, step * L.depth]).reshape(L.columns, L.depth)
            y = tl.dot(x.load([row_tile * L.rows, step * L.depth]), weights.T, y)
        if GATED:
            y = y.reshape(L.rows, 2, OUTPUTS).permute(0, 2, 1).reshape(L.rows, L.columns)
        finished += tl.num_programs(0)
        row_tile, column_tile = _place(finished, num_rows, num_columns, L)
        rows = row_tile * L.rows + tl.arange(0, L.rows)
        PIECES: tl.constexpr = 4 if OUTPUTS > 128 else 2  # the stores go through shared memory, which is nearly full
        pieces = _halves(y)
        if PIECES == 4:
            pieces = _halves(pieces[0]) + _halves(pieces[1])
        for piece in tl.static_range(PIECES):
            part = column_tile * PIECES + piece
            _finish(pieces[piece], bias, residual, out, num_outputs, rows, num_rows, part, num_outputs, GATED)


@triton.jit
def _halves(y: Block) -> tuple[Block, Block]:
    return y.reshape(y.shape[0], 2, y.shape[1] // 2).permute(0, 2, 1).split()


@triton.jit
def _place(tile: Scalar, num_rows: Scalar, num_columns: Scalar, L: tl.constexpr) -> tuple[Scalar, Scalar]:
    """Neighbours take the same columns for a few tiles of rows, so both operands are reused from L2."""
    together = _ROW_TILES_TOGETHER * tl.cdiv(num_columns, L.columns)
    first, within = tile // together * _ROW_TILES_TOGETHER, tile % together
    row_tiles = tl.minimum(tl.cdiv(num_rows, L.rows) - first, _ROW_TILES_TOGETHER)
    return first + within % row_tiles, within // row_tiles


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
    GATED: tl.constexpr,
) -> None:
    if bias is not None:
        columns = tile_columns(column_tile, num_outputs * (1 + GATED), GATED, y.shape[1])
        y += tl.load(bias + columns).to(tl.float32)[None, :]
    if GATED:
        y = swiglu(y)
    outputs = column_tile * y.shape[1] + tl.arange(0, y.shape[1])
    cells = rows[:, None].to(tl.int64) * out_stride + outputs[None, :]
    inside = (rows[:, None] < num_rows) & (outputs[None, :] < num_outputs)
    if residual is not None:
        y += tl.load(residual + cells, inside, 0.0).to(tl.float32)
    tl.store(out + cells, y, inside)
