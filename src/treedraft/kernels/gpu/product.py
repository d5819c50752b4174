"""The inner loop of every matrix product. It adds along K in order, so every 16-bit tiling gives the same bits.

FP8 weights are widened exactly before the dot, and each block's sum is then scaled in float32. They come in pairs (see
`pack_fp8`) because, given single bytes, Triton groups K differently for small tiles than for large ones.
"""

import functools
from dataclasses import dataclass, replace
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq, is_hip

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
    early: bool = False  # lets the next kernel start at once; its programs may then crowd onto the free processors
    persistent: bool = False  # see `_persistent_linear`, for GPUs that can run it
    spread: bool = False  # see `_multiply_spread`; for a depth of four blocks


FLOAT32 = Tiling(16, 64, 64, 4, 2)  # one for all sizes: without tensor cores, nothing promises equal bits


@dataclass(frozen=True)
class Loop:
    """A tiling and a weight's format, as compile-time constants."""

    rows: int
    columns: int
    depth: int
    stages: int
    swapped: bool
    spread: bool
    step: int  # of one dot: the columns that share a scale, or else `depth`
    scale_rows: int
    is_even: bool  # whether `depth` divides K


def launch_arguments(x: torch.Tensor, weight: Weight, tiling: Tiling, depth: int) -> dict[str, Any]:
    """For a kernel that calls `multiply` over so much of K. The tiling is cut down to the GPU's shared memory."""
    assert isinstance(weight.matrix, torch.Tensor)
    scale_rows, step = weight.block
    tiling = fitted(
        tiling, x.itemsize, x.itemsize if weight.scales is None else 1, max(step, 16), common.shared_memory(x.device)
    )
    step = tiling.depth if weight.scales is None else step
    shape = tiling.rows, tiling.columns, tiling.depth, tiling.stages, tiling.swapped
    return {
        "matrix": weight.matrix,
        "scales": weight.scales,
        "L": Loop(*shape, tiling.spread and tiling.depth == 4 * step, step, scale_rows, depth % tiling.depth == 0),
        "num_warps": tiling.warps,
        "num_stages": tiling.stages,
        **exact_options(x.device),
    }


@functools.cache
def exact_options(device: torch.device) -> dict[str, Any]:
    """For a kernel whose dots must add alike under every tiling. AMD's instruction would otherwise follow the tile."""
    return {"enable_fp_fusion": False, **overlapping(device), **({"matrix_instr_nonkdim": 16} if is_hip() else {})}


@functools.cache
def fitted(tiling: Tiling, x_size: int, weight_size: int, least_depth: int, shared_memory: int) -> Tiling:
    tiling = FLOAT32 if x_size == 4 else tiling
    if is_hip():  # whose compiler pipelines through registers, and fails on deeper loops
        tiling = Tiling(max(tiling.rows, 16), tiling.columns, tiling.depth, tiling.warps, min(tiling.stages, 2))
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
    if scales is not None and L.spread:
        return _multiply_spread(x, live, matrix, scales, columns, stride, depth, L)
    DOT: tl.constexpr = L.step if scales is None else L.step // 2  # as long as a step is in the matrix
    steps = tl.arange(0, DOT)[None, :]
    x = x[:, None] + steps
    matrix += columns[:, None].to(tl.int64) * stride + steps
    if scales is not None:
        scales += columns // L.scale_rows * (stride // DOT)
    y = tl.full((L.columns, L.rows) if L.swapped else (L.rows, L.columns), 0, tl.float32)
    for done in tl.range(0, depth, L.depth, num_stages=L.stages):
        if scales is None:
            weights = tl.load(matrix) if L.is_even else tl.load(matrix, steps < depth - done, 0.0)
            y = _dot(x, live, depth - done, weights, y, L)
            matrix += DOT
        else:
            for part in tl.static_range(0, tl.constexpr(L.depth), tl.constexpr(L.step)):
                left = depth - done - part
                pairs = tl.load(matrix) if L.is_even else tl.load(matrix, steps < tl.where(left > 0, DOT, 0), 0)
                factors = tl.load(scales + tl.minimum(done + part, depth - 1) // L.step)
                first, second, correction = _widen(pairs, x.dtype.element_ty)
                block = _dot(x + part, live, left, first, tl.zeros_like(y), L)
                block = _dot(x + part + DOT, live, left - DOT, second, block, L)
                y = tl.fma(block, tl.expand_dims(factors * correction, 1 if L.swapped else 0), y)
                matrix += DOT
        x += L.depth
    return tl.trans(y) if L.swapped else y


@triton.jit
def _multiply_spread(
    x: Block,
    live: Block,
    matrix: Pointer,
    scales: Pointer,
    columns: Block,
    stride: Scalar,
    depth: Scalar,
    L: tl.constexpr,
) -> Block:
    """For narrow FP8 weights, whose columns alone give too few warps work: each of four warps takes one block of K."""
    DOT: tl.constexpr = L.step // 2
    blocks, steps = tl.arange(0, 4)[:, None, None], tl.arange(0, DOT)[None, None, :]
    places, live = blocks * L.step + steps, live[None, :, None]
    x = x[None, :, None] + places
    matrix += columns[None, :, None].to(tl.int64) * stride + blocks * DOT + steps
    scales += columns // L.scale_rows * (stride // DOT)
    y = tl.full((L.columns, L.rows), 0, tl.float32)
    for done in tl.range(0, depth, L.depth, num_stages=L.stages):
        if L.is_even:
            pairs, early, late = tl.load(matrix), tl.load(x, live, 0.0), tl.load(x + DOT, live, 0.0)
        else:
            left = depth - done
            pairs = tl.load(matrix, blocks * L.step < left, 0)
            early, late = tl.load(x, live & (places < left), 0.0), tl.load(x + DOT, live & (places + DOT < left), 0.0)
        first, second, correction = _widen(pairs, x.dtype.element_ty)
        sums = tl.dot(second, tl.trans(late, 0, 2, 1), tl.dot(first, tl.trans(early, 0, 2, 1)))
        even, odd = tl.split(tl.reshape(tl.permute(sums, 1, 2, 0), (L.columns, L.rows, 2, 2)))
        a, c = tl.split(even)
        b, d = tl.split(odd)
        for block in tl.static_range(4):
            factors = tl.load(scales + tl.minimum(done + block * L.step, depth - 1) // L.step) * correction
            y = tl.fma((a, b, c, d)[block], factors[:, None], y)
        x += L.depth
        matrix += 4 * DOT
    return tl.trans(y)


@triton.jit
def swiglu(y: Block) -> Block:
    gate, up = tl.split(tl.reshape(y, (y.shape[0], y.shape[1] // 2, 2)))
    return gate * tl.sigmoid(gate) * up


@triton.jit
def _dot(x: Block, live: Block, left: Scalar, weights: Block, y: Block, L: tl.constexpr) -> Block:
    """`left` is how much of K remains."""
    inputs = tl.load(x, live[:, None] if L.is_even else live[:, None] & (tl.arange(0, x.shape[1])[None, :] < left), 0.0)
    if L.swapped:
        y = tl.dot(weights, tl.trans(inputs), y, input_precision="ieee")
    else:
        y = tl.dot(inputs, tl.trans(weights), y, input_precision="ieee")
    return y


@triton.jit
def _widen(pairs: Block, dtype: tl.constexpr) -> tuple[Block, Block, Scalar]:
    """The E4M3 values in the low and in the high bytes, too small by the power of two that is returned with them.

    Their fields only move into those of a wider float, which is quicker than converting and works on every GPU.
    NVIDIA's tensor cores keep subnormal numbers, so there the other bias can be corrected after the dot.
    """
    if dtype == tl.bfloat16 and cuda_capability_geq(8):
        low, high = tl.inline_asm_elementwise(_TO_BFLOAT16, "=r,=r,r", [pairs], _TWO_BFLOAT16, is_pure=True, pack=2)
        return low, high, 2.0**120
    else:
        return _from_high_byte(pairs << 8).to(dtype), _from_high_byte(pairs).to(dtype), 1.0


@triton.jit
def _from_high_byte(bits: Block) -> Block:
    return ((bits >> 1) & -0x4080).to(tl.float16, bitcast=True) * 256


_TWO_BFLOAT16 = tl.constexpr((tl.bfloat16, tl.bfloat16))
# Each byte is spread over 16 bits with its sign extended, then shifted and masked.
_TO_BFLOAT16 = tl.constexpr("""{
    .reg .b32 low, high;
    prmt.b32 low, $2, 0, 0xa280; prmt.b32 high, $2, 0, 0xb391;
    shl.b32 low, low, 4; shl.b32 high, high, 4;
    and.b32 $0, low, 0x87f087f0; and.b32 $1, high, 0x87f087f0;
}""")
