import ctypes
import functools
from dataclasses import astuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.cpu.library import address, floats, library, narrowed
from treedraft.kernels.tables import Activation, Coded, CodeFormat, Joined, Packed, Weight

# As `Type` in matrix.h. A drafter's pairs of int8 are held as int16, and codes as int32.
TYPES = (
    *(torch.float32, torch.float16, torch.bfloat16, torch.float8_e4m3fn),
    *(torch.int8, torch.uint8, torch.int16, torch.int32),
)
_PACKED = Packed, Coded


class CMatrix(ctypes.Structure):
    """As in matrix.h, of a packed weight that the caller keeps alive."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("panels", "scales", "order")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs", "type", "group_size", *CodeFormat._fields)),
    )

    def __init__(self, weight: Weight, order: Tensor | None = None) -> None:
        matrix = weight.matrix
        assert isinstance(matrix, Packed | Coded)
        self.kept = None if order is None else order.int().contiguous()
        super().__init__(
            *map(address, (matrix.panels, weight.scales, self.kept)),
            *(matrix.inputs, matrix.outputs, TYPES.index(matrix.panels.dtype), weight.block[1]),
            *(matrix.format if isinstance(matrix, Coded) else ()),
        )


class CWeight(ctypes.Structure):
    """As in linear.c. It must outlive its copies."""

    _fields_ = (
        *((name, ctypes.c_void_p) for name in ("parts", "bias")),
        *((name, ctypes.c_int64) for name in ("inputs", "outputs")),
    )

    def __init__(self, weight: Weight) -> None:
        parts = list(map(CMatrix, *weight.matrix)) if isinstance(weight.matrix, Joined) else [CMatrix(weight)]
        array, bias = (CMatrix * len(parts))(*parts), None if weight.bias is None else floats(weight.bias)
        self.kept = parts, array, bias
        super().__init__(ctypes.addressof(array), address(bias), parts[0].inputs, sum(part.outputs for part in parts))


_DESCRIBED: dict[tuple[object, ...], CWeight] = {}
_MOST_DESCRIBED = 4096


def _described(weight: Weight) -> CWeight:
    """Making one takes as long as a drafter's product, so it is kept by all that it says. It holds no tensor."""
    matrix, bias, scales, block, _ = weight
    if isinstance(matrix, Joined) or bias is not None:
        return CWeight(weight)
    assert isinstance(matrix, Packed | Coded)
    key = matrix.panels.data_ptr(), matrix.panels.dtype, matrix[1:], address(scales), block
    if (described := _DESCRIBED.get(key)) is None:
        if len(_DESCRIBED) >= _MOST_DESCRIBED:
            _DESCRIBED.clear()
        described = _DESCRIBED[key] = CWeight(weight)
    return described


@functools.cache
def _in_c(activation: Activation) -> ctypes.Array[ctypes.c_float]:
    return (ctypes.c_float * 4)(*astuple(activation))


def is_packed(weight: Weight) -> bool:
    """Which it is only if the C compiled."""
    matrix = weight.matrix
    return all(map(is_packed, matrix.parts)) if isinstance(matrix, Joined) else isinstance(matrix, _PACKED)


def _is_packed(x: Tensor, weight: Weight, out: Tensor | None = None) -> bool:
    return is_packed(weight)


@kernels.linear.register("cpu", when=_is_packed)
def linear(
    x: Tensor, weight: Weight, *, residual: Tensor | None = None, gated: Activation | None = None, float32: bool = False
) -> Tensor:
    matrix, (rows, inputs) = _described(weight), x.shape
    assert inputs == matrix.inputs
    wide, y = floats(x), torch.empty(rows, matrix.outputs // (2 if gated else 1), dtype=torch.float32)
    added = None if residual is None else floats(residual)
    assert added is None or (added.shape == y.shape and not gated)
    if library().multiply(
        ctypes.byref(matrix), address(wide), address(added), address(y), rows, gated and _in_c(gated)
    ):
        raise MemoryError
    return y if float32 else narrowed(y, x)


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
