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
    matrix, bias = weight
    y = F.linear(x, matrix, bias) if isinstance(matrix, Tensor) else multiply_packed(x, matrix)
    if gated:
        gate, up = y.chunk(2, 1)
        y = F.silu(gate).mul_(up)
    if residual is not None:
        y += residual
    return y.float() if float32 else y
