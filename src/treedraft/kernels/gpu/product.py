"""The inner loop of every matrix product. It adds along K in order, so every 16-bit tiling gives the same bits.

FP8 weights are widened exactly before the dot, and each block's sum is then scaled in float32.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from treedraft.kernels.gpu import common
from treedraft.kernels.gpu.common import Block, Pointer, Scalar
from treedraft.kernels.gpu.overlap import overlapping
from treedraft.kernels.tables import Weight


@dataclass(frozen=True)
class Tiling:
    rows: int
    columns: int
    depth: int
    warps: int
    stages: int
    swapped: bool = False  # computes the transpose, so that widened weights go to tensor cores from registers
    persistent: bool = False  # see `_persistent_linear`, for GPUs that can run it


FLOAT32 = Tiling(16, 64, 64, 4, 2)  # one for all sizes: without tensor cores, nothing promises equal bits


@dataclass(frozen=True)
class Loop:
    """A tiling and a weight's format, as compile-time constants."""

    rows: int
    columns: int
    depth: int
    stages: int
    swapped: bool
    step: int  # of one dot: the columns that share a scale, or else `depth`
    scale_rows: int
    is_even: bool  # whether `depth` divides K


def launch_arguments(x: torch.Tensor, weight: Weight, tiling: Tiling, depth: int) -> dict[str, Any]:
    """For a kernel that calls `multiply` over so much of K. The tiling is cut down to the GPU's shared memory."""
    assert isinstance(weight.matrix, torch.Tensor)
    scale_rows, step = weight.block
    tiling = fitted(tiling, x.itemsize, weight.matrix.itemsize, max(step, 16), common.shared_memory(x.device))
    step = tiling.depth if weight.scales is None else step
    shape = tiling.rows, tiling.columns, tiling.depth, tiling.stages, tiling.swapped
    return {
        "matrix": weight.matrix if weight.scales is None else weight.matrix.view(torch.int8),
        "scales": weight.scales,
        "L": Loop(*shape, step, scale_rows, depth % tiling.depth == 0),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        "enable_fp_fusion": False,
        **overlapping(x.device),
    }


@functools.cache
def fitted(tiling: Tiling, x_size: int, weight_size: int, least_depth: int, shared_memory: int) -> Tiling:
    tiling = FLOAT32 if x_size == 4 else tiling
    if weight_size == 1:  # unrolled, so a bounded number of blocks
        tiling = replace(tiling, depth=min(max(tiling.depth, least_depth), 4 * least_depth))

    def need(tiling: Tiling) -> int:
        widening = tiling.columns * least_depth * x_size * (weight_size == 1)
        return tiling.stages * (tiling.rows * x_size + tiling.columns * weight_size) * tiling.depth + widening

    while need(tiling) > shared_memory:
        if tiling.stages > 3 or (tiling.depth == least_depth and tiling.stages > 1):
            tiling = replace(tiling, stages=tiling.stages - 1)
        elif tiling.depth > least_depth:
            tiling = replace(tiling, depth=tiling.depth // 2)
        else:
            tiling = replace(tiling, rows=tiling.rows // 2)
    return tiling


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
) -> Block:
    """[rows, columns] in float32, from pointers to the rows of x and these rows of the matrix, each `depth` long."""
    steps = tl.arange(0, L.step)[None, :]
    x = x[:, None] + steps
    matrix += columns[:, None].to(tl.int64) * stride + steps
    if scales is not None:
        scales += columns // L.scale_rows * tl.cdiv(stride, L.step)
    y = tl.full((L.columns, L.rows) if L.swapped else (L.rows, L.columns), 0, tl.float32)
    for done in tl.range(0, depth, L.depth, num_stages=L.stages):
        for part in tl.static_range(0, tl.constexpr(L.depth), tl.constexpr(L.step)):
            if L.is_even:
                inputs, weights = tl.load(x + part, live[:, None], 0.0), tl.load(matrix + part)
            else:
                inside = steps < depth - done - part
                inputs, weights = tl.load(x + part, live[:, None] & inside, 0.0), tl.load(matrix + part, inside, 0)
            if scales is None:
                y = _dot(inputs, weights, y, L)
            else:
                factors = tl.load(scales + tl.minimum(done + part, depth - 1) // L.step)
                block = _dot(inputs, _widen(weights, inputs.dtype), tl.zeros_like(y), L)
                y = tl.fma(block, tl.expand_dims(factors, 1 if L.swapped else 0), y)
        x += L.depth
        matrix += L.depth
    return tl.trans(y) if L.swapped else y


@triton.jit
def swiglu(y: Block) -> Block:
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _dot(inputs: Block, weights: Block, y: Block, L: tl.constexpr) -> Block:
    if L.swapped:
        y = tl.dot(weights, tl.trans(inputs), y, input_precision="ieee")
    else:
        y = tl.dot(inputs, tl.trans(weights), y, input_precision="ieee")
    return y


@triton.jit
def _widen(bits: Block, dtype: tl.constexpr) -> Block:
    """From E4M3 held as int8. Its fields are moved into a 16-bit float's, and a power of two corrects the bias.

    Unlike the conversion instructions, this is quick and works on every GPU.
    """
    if dtype == tl.bfloat16 and cuda_capability_geq(8):
        wide = tl.inline_asm_elementwise(_FOUR_TO_BFLOAT16, "=r,=r,r", [bits], tl.bfloat16, is_pure=True, pack=4)
    else:
        wide = (((bits.to(tl.int16) << 7) & -0x4080).to(tl.float16, bitcast=True) * 256).to(dtype)
    return wide


# Bytes are spread with their signs extended, shifted, masked, and multiplied by 2 ** 120 (adding -0).
_FOUR_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 low, high, factor, zero;
    mov.b32 factor, 0x7b807b80; mov.b32 zero, 0x80008000;
    prmt.b32 low, $2, 0, 0x9180; prmt.b32 high, $2, 0, 0xb3a2;
    shl.b32 low, low, 4; shl.b32 high, high, 4;
    and.b32 low, low, 0x87f087f0; and.b32 high, high, 0x87f087f0;
    fma.rn.bf16x2 $0, low, factor, zero; fma.rn.bf16x2 $1, high, factor, zero;
}""")
