"""The inner loop of every matrix product. It adds along K in order, so every 16-bit tiling gives the same bits."""

import functools
import math
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_hip

from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.codes import planes_of, rows_of
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.gate import activated
from treedraft.kernels.gpu.overlap import overlapping
from treedraft.kernels.tables import CodeForm, Weight


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swapped: bool = False  # computes the transpose, so that widened weights go to tensor cores from registers
    early: bool = False  # lets the next kernel start at once; its programs may then crowd onto the free processors
    persistent: bool = False  # see `_persistent_linear`, for GPUs that can run it
    spread: bool = False  # gives each of a weight's splits a program

    @property
    def pieces(self) -> list[int]:
        """Its rows in powers of two. Only `streaming.py` takes more than one."""
        return [1 << bit for bit in reversed(range(self.rows.bit_length())) if self.rows >> bit & 1]


_WIDEST_SPLIT, _SHORTEST_SPLIT = 8192, 2048
_ROW_TILES_TOGETHER = tl.constexpr(8)
FLOAT32 = Tiling(16, 64, 64, 4, 2)  # one for all sizes: without tensor cores, nothing promises equal bits


@dataclass(frozen=True)
class Loop:
    """A tiling and a weight's format, as compile-time constants."""

    rows: int
    columns: int
    depth: int
    stages: int
    swapped: bool
    is_even: bool  # whether `depth` divides K
    form: CodeForm | None
    splits: int


def splits_of(weight: Weight) -> int:
    """The equal parts of K whose sums are made apart, and then added in order. The weight's shape alone decides.

    Tensor cores take 30 cycles for each 16 inputs of one sum, so a narrow matrix of codes has too few sums to keep up
    with memory.
    """
    if weight.form is None or len(weight.matrix) > _WIDEST_SPLIT or weight.form.inputs < _SHORTEST_SPLIT:
        return 1
    return 1 if weight.form.inputs % weight.form.block else math.gcd(4, weight.form.inputs // weight.form.block)


def launch_arguments(x: torch.Tensor, weight: Weight, tiling: Tiling, depth: int, splits: int = 1) -> dict[str, Any]:
    """For a kernel that calls `multiply` over so much of K. The tiling is cut down to the GPU's shared memory."""
    assert isinstance(weight.matrix, torch.Tensor)
    form, room = weight.form, common.shared_memory(x.device)
    if form:
        tiling = fitted(tiling, x.itemsize, form.bits / 8, form.block, room)
        step = form.block * math.gcd(tiling.depth // form.block, -(-depth // form.block) // splits)
        form = replace(form, inputs=0)  # which would compile a kernel for each K
    else:
        tiling = fitted(tiling, x.itemsize, x.itemsize, 16, room)
        step = tiling.depth
    return {
        "matrix": weight.matrix,
        "scales": weight.scales,
        "L": Loop(tiling.rows, tiling.columns, step, tiling.stages, tiling.swapped, depth % step == 0, form, splits),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        **exact_options(x.device),
    }


@functools.cache
def exact_options(device: torch.device) -> dict[str, Any]:
    """For a kernel whose dots must add alike under every tiling. AMD's instruction would otherwise follow the tile."""
    return {"enable_fp_fusion": False, **overlapping(device), **({"matrix_instr_nonkdim": 16} if is_hip() else {})}


@functools.cache
def fitted(tiling: Tiling, x_size: int, weight_size: float, least_depth: int, shared_memory: int) -> Tiling:
    tiling = FLOAT32 if x_size == 4 else tiling
    if is_hip():  # whose compiler pipelines through registers, and fails on deeper loops
        sizes = max(tiling.rows, 16), tiling.columns, tiling.depth, min(tiling.warps, 8), min(tiling.stages, 2)
        tiling = Tiling(*sizes)
    tiling = replace(tiling, depth=max(tiling.depth // (2 if weight_size == 1 else 1), least_depth))

    def need(tiling: Tiling) -> float:
        each = weight_size + (1 / 8 if weight_size <= 1 else 0)  # with scales
        return tiling.stages * (tiling.rows * x_size + tiling.columns * each) * tiling.depth

    while need(tiling) > shared_memory:
        if tiling.stages > 3 or (tiling.depth == least_depth and tiling.stages > 1):
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif tiling.depth > least_depth:
            tiling = replace(tiling, depth=tiling.depth // 2)
        else:
            tiling = replace(tiling, rows=tiling.rows // 2)
    return tiling


@triton.jit
def place(tile: Scalar, row_tiles: Scalar, column_tiles: Scalar) -> tuple[Scalar, Scalar]:
    """Neighbours take the same columns for a few tiles of rows, so both operands are reused from L2."""
    together = _ROW_TILES_TOGETHER * column_tiles
    first, within = tile // together * _ROW_TILES_TOGETHER, tile % together
    count = tl.minimum(row_tiles - first, _ROW_TILES_TOGETHER)
    return first + within % count, within // count


@triton.jit
def tile_columns(tile: Scalar, num_columns: Scalar, GATED: tl.constexpr, COLUMNS: tl.constexpr) -> Block:
    """The matrix's rows for a tile. Each gate sits beside its up, and those past the end repeat the last."""
    columns = tl.minimum(tile * COLUMNS + tl.arange(0, COLUMNS), num_columns - 1)
    if GATED:
        columns = columns // 2 + columns % 2 * (num_columns // 2)
    return columns


@triton.jit
def multiply(
    x: Block,
    live: Block,
    matrix: Pointer,
    scales: Pointer,
    columns: Block,
    stride: Scalar,
    depth: Scalar,
    L: tl.constexpr,
    split: Scalar = 0,
) -> Block:
    """[rows, columns] in float32, from pointers to the rows of x and these rows of the matrix, each `depth` long."""
    if L.form is None:
        y = _multiply_floats(x, live, matrix, columns, stride, depth, L)
    else:
        y = _multiply_codes(x, live, matrix, scales, columns, stride, depth, split, L)
    return tl.trans(y) if L.swapped else y


@triton.jit
def _multiply_floats(
    x: Block, live: Block, matrix: Pointer, columns: Block, stride: Scalar, depth: Scalar, L: tl.constexpr
) -> Block:
    steps = tl.arange(0, L.depth)[None, :]
    x = x[:, None] + steps
    matrix += columns[:, None].to(tl.int64) * stride + steps
    y = tl.full((L.columns, L.rows) if L.swapped else (L.rows, L.columns), 0, tl.float32)
    for done in tl.range(0, depth, L.depth, num_stages=L.stages):
        weights = tl.load(matrix) if L.is_even else tl.load(matrix, steps < depth - done, 0.0)
        y = _dot(x, live, depth - done, weights, y, L)
        matrix += L.depth
        x += L.depth
    return y


@triton.jit
def _multiply_codes(
    x: Block,
    live: Block,
    matrix: Pointer,
    scales: Pointer,
    columns: Block,
    stride: Scalar,
    depth: Scalar,
    split: Scalar,
    L: tl.constexpr,
) -> Block:
    F: tl.constexpr = L.form
    num_blocks = tl.cdiv(depth, F.block)
    cells, words = rows_of(matrix, scales, columns, stride, num_blocks, x.dtype.element_ty, F)
    start = split * (num_blocks // L.splits)
    x = x[:, None] + start * F.block + tl.arange(0, F.width)[None, :]
    y = tl.full((L.columns, L.rows) if L.swapped else (L.rows, L.columns), 0, tl.float32)
    for first in tl.range(start, start + num_blocks // L.splits, L.depth // F.block, num_stages=L.stages):
        for block in tl.static_range(tl.constexpr(L.depth // F.block)):
            planes = planes_of(cells, words, first + block, x.dtype.element_ty, F)
            for plane in tl.static_range(tl.constexpr(F.planes)):
                done = block * F.block + plane * F.width
                y = _dot(x + done, live, depth - first * F.block - done, planes[plane], y, L)
        x += L.depth
    return y


@triton.jit
def through_gates(y: Block, A: tl.constexpr) -> Block:
    """The activation of columns from `tile_columns`, if there is one."""
    if A is not None:
        gates, ups = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
        y = activated(gates, ups, A)
    return y


@triton.jit
def _dot(x: Block, live: Block, left: Scalar, weights: Block, y: Block, L: tl.constexpr) -> Block:
    """`left` is how much of K remains."""
    inputs = tl.load(x, live[:, None] if L.is_even else live[:, None] & (tl.arange(0, x.shape[1])[None, :] < left), 0.0)
    if L.swapped:
        y = tl.dot(weights, tl.trans(inputs), y, input_precision="ieee")
    else:
        y = tl.dot(inputs, tl.trans(weights), y, input_precision="ieee")
    return y
