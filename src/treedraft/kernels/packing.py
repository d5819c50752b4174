"""The layouts in which weights are kept."""

import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.kernels import dispatch
from treedraft.kernels.cpu import library
from treedraft.kernels.tables import Packed, Weight

_ROWS_AT_ONCE = 16384
_HALVES, _ROUNDING_BLOCK = (torch.bfloat16, torch.float16), (16, 128)


def is_packing(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether arithmetic in this type is done by the CPU's own kernels, over `Packed` matrices."""
    return device.type == "cpu" and dtype == torch.float32 and library.is_available()


def weight_itemsizes(device: torch.device, dtype: torch.dtype, stored: torch.dtype) -> tuple[int, int]:
    """The bytes that a weight takes in memory if it is `stored` so, and if it is stored in FP8."""
    itemsize = 2 if is_packing(device, dtype) and stored in _HALVES else dtype.itemsize
    return itemsize, dtype.itemsize if device.type == "cpu" else 1


def make_weight(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, *, packed: bool = True) -> Weight:
    """A checkpoint's tensors, ready for arithmetic in `dtype`."""
    bias = None if bias is None else bias.to(dtype)
    if packed and is_packing(matrix.device, dtype):
        is_narrow = matrix.dtype in _HALVES and _fits_float16(matrix)
        return Weight(_pack(matrix, torch.float16 if is_narrow else dtype), bias)
    if dtype == torch.float16 and matrix.dtype != dtype and not _fits_float16(matrix):
        raise TreedraftError('The checkpoint has weights too large for float16. Use dtype="bfloat16" or "float32".')
    return Weight(matrix.to(dtype).contiguous(), bias)


def _pack(matrix: Tensor, dtype: torch.dtype) -> Packed:
    (outputs, inputs), size = matrix.shape, library.panel_size()
    whole, rest = divmod(outputs, size)
    panels = matrix.new_empty(whole + (rest > 0), inputs, size, dtype=dtype)
    panels[:whole] = matrix[: whole * size].unflatten(0, (whole, size)).mT
    panels[whole:] = torch.nn.functional.pad(matrix[whole * size :].T, (0, size - rest))
    return Packed(panels, outputs)


def pack_fp8(matrix: Tensor, bias: Tensor | None, scales: Tensor, block: tuple[int, int]) -> Weight:
    """As int16: within each block of columns, the first half is in the low bytes and the second in the high ones.

    The last block is padded with zeros. The matrix may be overwritten, since the largest cannot be held twice.
    """
    cells, padding = matrix.view(torch.uint8), -matrix.shape[1] % block[1]
    cells = torch.nn.functional.pad(cells, (0, padding)) if padding else cells.contiguous()
    for rows in cells.split(_ROWS_AT_ONCE):
        rows.copy_(rows.view(len(rows), -1, 2, block[1] // 2).mT.flatten(1))
    return Weight(cells.view(torch.int16), bias, scales, block)


def in_fp8(weight: Weight) -> Weight:
    """A 16-bit weight rounded to FP8 on a GPU, for drafters only. Any other, or one of an odd shape, stays as it is."""
    matrix, (rows, columns) = weight.matrix, _ROUNDING_BLOCK
    if not isinstance(matrix, Tensor) or not dispatch.uses_triton(matrix) or matrix.dtype not in _HALVES:
        return weight
    if len(matrix) % rows or matrix.shape[1] % columns:
        return weight
    values, scales = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), []
    for source, target in zip(matrix.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
        blocks = source.float().view(len(source) // rows, rows, -1, columns)
        scales.append(blocks.abs().amax((1, 3)).clamp(min=1e-20) / torch.finfo(values.dtype).max)
        target.copy_((blocks / scales[-1][:, None, :, None]).view_as(target))
    return pack_fp8(values, weight.bias, torch.cat(scales), _ROUNDING_BLOCK)


def widened(matrix: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """An FP8 matrix in float32. If it is packed, the result keeps the padding."""
    if matrix.dtype == torch.int16:
        matrix = matrix.view(torch.float8_e4m3fn).view(len(matrix), -1, block[1] // 2, 2).mT.flatten(1)
    factors = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return matrix.float() * factors[: matrix.shape[0], : matrix.shape[1]]


def _fits_float16(matrix: Tensor) -> bool:
    low, high = matrix.aminmax()
    return max(-low.item(), high.item()) <= torch.finfo(torch.float16).max
