import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.common import Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel

_BLOCK = 1024


@kernels.add_parts.register("gpu")
def add_parts(parts: Tensor) -> Tensor:
    count, size = parts.shape
    out = torch.empty(size, dtype=parts.dtype, device=parts.device)
    _add_parts[(triton.cdiv(size, _BLOCK),)](parts.contiguous(), out, size, count, _BLOCK)
    return out


@Kernel
@triton.jit
def _add_parts(parts: Pointer, out: Pointer, size: Scalar, COUNT: tl.constexpr, BLOCK: tl.constexpr) -> None:
    cells = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside, part = cells < size, parts + cells
    total = tl.load(part, inside, 0.0).to(tl.float32)
    for _ in tl.static_range(1, COUNT):
        part += size
        total += tl.load(part, inside, 0.0).to(tl.float32)
    tl.store(out + cells, total, inside)
