import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.dispatch import definition_of
from treedraft.kernels.plain import linear as plain
from treedraft.kernels.tables import Packed, Weight


def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    if not isinstance(weight.matrix, Packed):
        return definition_of(plain.linear)(x, weight, residual=residual, gated=gated, float32=float32)
    (panels, outputs), (rows, inputs) = weight.matrix, x.shape
    assert (x.dtype, inputs) == (torch.float32, panels.shape[1])
    x, y, added = x.contiguous(), x.new_empty(rows, outputs), None if residual is None else residual.contiguous()
    assert added is None or (added.shape == y.shape and not gated)
    sizes = rows, inputs, outputs, panels.itemsize
    library().multiply(address(x), address(panels), address(weight.bias), address(added), address(y), *sizes)
    if not gated:
        return y
    halved = x.new_empty(rows, outputs // 2)
    library().swiglu(address(y), address(halved), *halved.shape)
    return halved
