import ctypes

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, library
from treedraft.kernels.tables import Packed, Weight


class CMatrix(ctypes.Structure):
    """As in linear.c, of a packed weight that the caller keeps alive."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "scales", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "itemsize")),
    )

    def __init__(self, weight: Weight) -> None:
        assert isinstance(weight.matrix, Packed)
        panels, outputs, inputs = weight.matrix
        super().__init__(*map(address, (panels, weight.scales, weight.bias)), inputs, outputs, panels.itemsize)


def _is_packed(x: Tensor, weight: Weight, out: Tensor | None = None) -> bool:
    return isinstance(weight.matrix, Packed)  # which it is only if the C compiled


@kernels.linear.register("cpu", when=_is_packed)
def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: bool = False, float32: bool = False
) -> Tensor:
    matrix, (rows, inputs) = CMatrix(weight), x.shape
    assert inputs == matrix.inputs
    wide, y = floats(x), torch.empty(rows, matrix.outputs // (2 if gated else 1), dtype=torch.float32)
    added = None if residual is None else floats(residual)
    assert added is None or (added.shape == y.shape and not gated)
    if library().multiply(ctypes.byref(matrix), address(wide), address(added), address(y), rows, gated):
        raise MemoryError
    return y if float32 else y.to(x.dtype)


@kernels.linear_by_head.register("cpu", when=_is_packed)
def linear_by_head(x: Tensor, weight: Weight, out: Tensor) -> None:
    assert isinstance(weight.matrix, Packed)
    (panels, outputs, inputs), rows = weight.matrix, len(x)
    assert x.shape[1:] == (len(panels), inputs)
    wide, y = floats(x.transpose(0, 1)), torch.empty(len(panels), rows, outputs, dtype=torch.float32)
    sizes = rows, len(panels), panels.nbytes // len(panels)
    if library().multiply_heads(ctypes.byref(CMatrix(weight)), address(wide), address(y), *sizes):
        raise MemoryError
    out.copy_(y.transpose(0, 1))
