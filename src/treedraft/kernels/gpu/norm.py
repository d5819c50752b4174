import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft.kernels.gpu.common import Pointer, Scalar, block_size


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    x = x.contiguous()
    out, block = torch.empty_like(x), block_size(len(weight))
    # The shape of the sum depends on the row's size alone.
    _rms_norm[(len(x),)](x, weight, out, eps, len(weight), block, num_warps=min(max(block // 512, 1), 16))
    return out


@triton.jit
def _rms_norm(x: Pointer, weight: Pointer, out: Pointer, eps: Scalar, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    columns = tl.arange(0, BLOCK)
    cells, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    row = tl.load(x + cells, inside, 0.0).to(tl.float32)
    gains = tl.load(weight + columns, inside, 0.0).to(tl.float32)
    tl.store(out + cells, row * tl.rsqrt(tl.sum(row * row) / SIZE + eps) * gains, inside)
