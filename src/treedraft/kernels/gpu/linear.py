"""Matrix products. K is never split, so a 16-bit product has the same bits under every tiling."""

import bisect
import functools
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.common import Pointer, Scalar
from treedraft.kernels.tables import Weight


class Tiling(NamedTuple):
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int


# For up to so many rows: tilings for narrow, middling and wide weights. Narrow ones need small tiles to occupy the GPU.
# Found with benchmarks/tune_linear.py on an H100.
_TILINGS = {
    16: (Tiling(16, 32, 256, 4, 5), Tiling(16, 64, 256, 4, 4), Tiling(16, 64, 256, 4, 4)),
    32: (Tiling(16, 64, 256, 4, 5), Tiling(64, 64, 128, 4, 6), Tiling(32, 128, 128, 4, 4)),
    64: (Tiling(64, 32, 128, 4, 8), Tiling(64, 64, 128, 4, 6), Tiling(64, 128, 128, 4, 4)),
    128: (Tiling(64, 64, 128, 4, 6), Tiling(64, 128, 128, 4, 4), Tiling(128, 128, 64, 8, 5)),
    256: (Tiling(64, 128, 128, 4, 4), Tiling(128, 128, 64, 8, 5), Tiling(128, 256, 64, 8, 4)),
    512: (Tiling(128, 128, 64, 8, 5), Tiling(128, 128, 64, 8, 3), Tiling(128, 256, 64, 8, 4)),
}
_LARGE = Tiling(128, 256, 64, 8, 4)
_FLOAT32 = Tiling(16, 64, 64, 4, 2)  # one for all sizes: without tensor cores, nothing promises equal bits
_WIDTHS = (4096, 8192)  # most outputs of a narrow weight, and of a middling one
_ROW_TILES_TOGETHER = tl.constexpr(8)


def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    assert isinstance(weight.matrix, Tensor)
    size = next((size for size in _TILINGS if len(x) <= size), None)
    tiling = _choose_tiling(
        size, bisect.bisect_left(_WIDTHS, len(weight.matrix)), x.itemsize, common.shared_memory(x.device)
    )
    return tiled_linear(x, weight, tiling, residual, gated, float32)


def tiled_linear(
    x: Tensor, weight: Weight, tiling: Tiling, residual: Tensor | None, gated: bool, float32: bool
) -> Tensor:
    matrix, bias = weight[:2]
    assert isinstance(matrix, Tensor)
    num_columns, depth = matrix.shape
    out = x.new_empty(len(x), num_columns // 2 if gated else num_columns, dtype=torch.float32 if float32 else x.dtype)
    grid = (triton.cdiv(len(x), tiling.rows) * triton.cdiv(num_columns, tiling.columns),)
    _linear[grid](
        *(x.contiguous(), matrix, bias, residual, out, len(x), num_columns, depth),
        *(gated, depth % tiling.depth == 0, tiling.rows, tiling.columns, tiling.depth),
        num_warps=tiling.warps,
        num_stages=tiling.stages,
        enable_fp_fusion=False,
    )
    return out


@functools.cache
def _choose_tiling(size: int | None, width: int, itemsize: int, shared_memory: int) -> Tiling:
    if itemsize == 4:
        return _FLOAT32
    tiling = _LARGE if size is None else _TILINGS[size][width]
    while tiling.stages * (tiling.rows + tiling.columns) * tiling.depth * itemsize > shared_memory:
        if tiling.stages > 3:
            tiling = tiling._replace(stages=tiling.stages - 1)
        else:
            tiling = tiling._replace(depth=tiling.depth // 2)
    return tiling


@triton.jit(do_not_specialize=["num_rows"])
def _linear(
    x: Pointer,
    matrix: Pointer,
    bias: Pointer,
    residual: Pointer,
    out: Pointer,
    num_rows: Scalar,
    num_columns: Scalar,
    depth: Scalar,
    GATED: tl.constexpr,
    EVEN: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    # Neighbouring programs take the same columns for a few tiles of rows, so both operands are reused from L2.
    programs_together = _ROW_TILES_TOGETHER * tl.cdiv(num_columns, COLUMNS)
    first_tile, within = (
        tl.program_id(0) // programs_together * _ROW_TILES_TOGETHER,
        tl.program_id(0) % programs_together,
    )
    row_tiles = tl.minimum(tl.cdiv(num_rows, ROWS) - first_tile, _ROW_TILES_TOGETHER)
    row_tile, column_tile = first_tile + within % row_tiles, within // row_tiles

    rows = row_tile * ROWS + tl.arange(0, ROWS)
    columns = tl.minimum(column_tile * COLUMNS + tl.arange(0, COLUMNS), num_columns - 1)
    if GATED:  # each gate column sits beside its up column
        columns = columns // 2 + columns % 2 * (num_columns // 2)
    steps = tl.arange(0, DEPTH)
    live = rows[:, None] < num_rows
    x += rows[:, None].to(tl.int64) * depth + steps[None, :]
    matrix += columns[None, :].to(tl.int64) * depth + steps[:, None]
    y = tl.zeros((ROWS, COLUMNS), tl.float32)
    for done in range(0, depth, DEPTH):
        if EVEN:
            left, right = tl.load(x, live, 0.0), tl.load(matrix)
        else:
            left = tl.load(x, live & (steps[None, :] < depth - done), 0.0)
            right = tl.load(matrix, steps[:, None] < depth - done, 0.0)
        y = tl.dot(left, right, y, input_precision="ieee")
        x += DEPTH
        matrix += DEPTH

    if bias is not None:
        y += tl.load(bias + columns).to(tl.float32)[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(y, (ROWS, COLUMNS // 2, 2)))
        y = gate * tl.sigmoid(gate) * up
        num_columns //= 2
    outputs = column_tile * y.shape[1] + tl.arange(0, y.shape[1])
    cells = rows[:, None].to(tl.int64) * num_columns + outputs[None, :]
    inside = live & (outputs[None, :] < num_columns)
    if residual is not None:
        y += tl.load(residual + cells, inside, 0.0).to(tl.float32)
    tl.store(out + cells, y, inside)
