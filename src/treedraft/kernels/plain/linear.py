import torch
from torch import Tensor
from torch.nn import functional as F

from treedraft.kernels.dispatch import operation
from treedraft.kernels.packing import multiply_packed
from treedraft.kernels.tables import Weight


@operation
def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    """x [N, in] times the weight, plus a residual [N, out].

    `gated` is SwiGLU over a weight that stacks gate on up. `float32` asks for the result in that type.
    """
    matrix = weight.matrix
    y = F.linear(x, _dense(weight, x.dtype), weight.bias) if isinstance(matrix, Tensor) else multiply_packed(x, matrix)
    if gated:
        gate, up = y.chunk(2, 1)
        y = F.silu(gate).mul_(up)
    if residual is not None:
        y += residual
    return y.float() if float32 else y


@operation
def linear_by_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    """Fills out [N, heads, out] from x [N, heads, in], through a weight that stacks a matrix for each head."""
    matrices = _dense(weight, x.dtype).unflatten(0, out.shape[1:])
    out.copy_(torch.bmm(x.transpose(0, 1), matrices.mT).transpose(0, 1))


def widened(matrix: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """An FP8 matrix in float32."""
    factors = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return matrix.float() * factors[: matrix.shape[0], : matrix.shape[1]]


def _dense(weight: Weight, dtype: torch.dtype) -> Tensor:
    assert isinstance(weight.matrix, Tensor)
    return weight.matrix if weight.scales is None else widened(weight.matrix, weight.scales, weight.block).to(dtype)
