import torch
import triton
import triton.language as tl
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.gpu.common import Pointer, Scalar
from treedraft.kernels.gpu.launching import Kernel
from treedraft.kernels.gpu.overlap import await_inputs, let_next_start, overlapping

_BLOCK = tl.constexpr(1024)


@kernels.gate.register("gpu")
def gate(x: Tensor, logits: Tensor) -> Tensor:
    out = torch.empty_like(x)
    _gate[(triton.cdiv(x.numel(), _BLOCK.value),)](x, logits, out, x.numel(), **overlapping(x.device))
    return out


@Kernel
@triton.jit
def _gate(x: Pointer, logits: Pointer, out: Pointer, count: Scalar) -> None:
    let_next_start()
    cells = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)
    inside = cells < count
    await_inputs()
    share = tl.sigmoid(tl.load(logits + cells, inside, 0.0).to(tl.float32))
    tl.store(out + cells, tl.load(x + cells, inside, 0.0) * share, inside)
