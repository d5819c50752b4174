"""A KV cache's cells, as `reference/cells.py` defines them. The bits are moved by hand, which any GPU can do."""

import triton
import triton.language as tl
from triton.language.target_info import cuda_capability_geq

from treedraft.kernels.gpu.common import Block, Pointer


@triton.jit
def to_cells(x: Block, cache: Pointer) -> Block:
    """From float32."""
    if cache.dtype.element_ty == tl.int8:
        bits = (tl.minimum(tl.abs(x), 448.0) * 2.0**-120).to(tl.int32, bitcast=True)  # with E4M3's exponent
        x = ((bits + 0x7FFFF + (bits >> 20 & 1)) >> 20 | x.to(tl.int32, bitcast=True) >> 31 << 7).to(tl.int8)
    return x


@triton.jit
def from_cells(cells: Block, dtype: tl.constexpr) -> Block:
    if cells.dtype != tl.int8:
        x = cells
    elif cuda_capability_geq(8) and dtype != tl.float32:
        # Called impure, it hides the load's type from Triton, which would group a dot's terms by it for some tiles.
        x = tl.inline_asm_elementwise(_widening(dtype), "=r,=r,r", [cells], tl.int16, False, 4).to(dtype, bitcast=True)
    else:
        x = ((cells.to(tl.int16) << 7 & -0x4080).to(tl.float16, bitcast=True) * 256).to(dtype)
    return x


@triton.constexpr_function
def _widening(dtype: tl.dtype) -> str:
    """PTX for four cells: each is spread over 16 bits with its sign extended, shifted, masked and scaled."""
    kind, shift, mask, factor = ("bf16", 4, 0x87F0, 0x7B80) if dtype == tl.bfloat16 else ("f16", 7, 0xBF80, 0x5C00)
    pairs = (
        f"prmt.b32 a, x, 0, {order}; shl.b32 a, a, {shift}; and.b32 a, a, {mask * 0x10001};"
        f"fma.rn.{kind}x2 ${out}, a, f, z;"
        for out, order in enumerate((0x9180, 0xB3A2))
    )
    return f"{{ .reg .b32 a, x, f, z; mov.b32 x, $2; mov.b32 f, {factor * 0x10001}; mov.b32 z, 0; {' '.join(pairs)} }}"
