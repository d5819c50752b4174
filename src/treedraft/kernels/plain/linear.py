import torch
from torch import Tensor
from torch.nn import functional as F

from treedraft.kernels.dispatch import operation
from treedraft.kernels.packing import widened
from treedraft.kernels.tables import Weight


@operation
def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    """x [N, in] times the weight, plus a residual [N, out].

    `gated` is SwiGLU over a weight that stacks gate on up. `float32` asks for the result in that type.
    """
    y = F.linear(x, dense(weight, x), weight.bias)
    if gated:
        gate, up = y.chunk(2, 1)
        y = F.silu(gate).mul_(up)
    if residual is not None:
        y += residual
    return y.float() if float32 else y


@operation
def linear_by_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    """Fills out [N, heads, out] from x [N, heads, in], through a weight that stacks a matrix for each head."""
    matrices = dense(weight, x).unflatten(0, out.shape[1:])
    out.copy_(torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1))


def dense(weight: Weight, x: Tensor) -> Tensor:
    """The matrix that multiplies x."""
    assert isinstance(weight.matrix, Tensor)
    if weight.scales is None:
        return weight.matrix
    return widened(weight.matrix, weight.scales, weight.block)[:, : x.shape[-1]].to(x.dtype)
