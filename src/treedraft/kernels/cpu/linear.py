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
    (panels, outputs, inputs), (rows, width) = weight.matrix, x.shape
    assert (x.dtype, width) == (torch.float32, inputs)
    x, y = x.contiguous(), x.new_empty(rows, outputs // 2 if gated else outputs)
    added = None if residual is None else residual.contiguous()
    assert added is None or (added.shape == y.shape and not gated)
    tensors = x, panels, weight.scales, weight.bias, added, y
    if library().multiply(*map(address, tensors), rows, inputs, outputs, panels.itemsize, gated):
        raise MemoryError
    return y
