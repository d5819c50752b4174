import ctypes

import torch
from torch import Tensor

from treedraft.kernels.cpu.library import address, library
from treedraft.kernels.dispatch import definition_of
from treedraft.kernels.plain import linear as plain
from treedraft.kernels.tables import Packed, Weight


class Matrix(ctypes.Structure):
    """As in linear.c, of a packed weight that the caller keeps alive."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "scales", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "itemsize")),
    )

    def __init__(self, weight: Weight) -> None:
        assert isinstance(weight.matrix, Packed)
        panels, outputs, inputs = weight.matrix
        super().__init__(*map(address, (panels, weight.scales, weight.bias)), inputs, outputs, panels.itemsize)


def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    if not isinstance(weight.matrix, Packed):
        return definition_of(plain.linear)(x, weight, residual=residual, gated=gated, float32=float32)
    (_, outputs, inputs), (rows, width) = weight.matrix, x.shape
    assert (x.dtype, width) == (torch.float32, inputs)
    x, y = x.contiguous(), x.new_empty(rows, outputs // 2 if gated else outputs)
    added = None if residual is None else residual.contiguous()
    assert added is None or (added.shape == y.shape and not gated)
    if library().multiply(ctypes.byref(Matrix(weight)), address(x), address(added), address(y), rows, gated):
        raise MemoryError
    return y
