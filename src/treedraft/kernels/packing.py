"""The layouts in which weights are kept."""

import math

import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.kernels import dispatch
from treedraft.kernels.cpu import huge_pages, library
from treedraft.kernels.grouped import Grouped, Scales
from treedraft.kernels.reference.linear import pack_grouped
from treedraft.kernels.tables import Packed, Weight

_ROWS_AT_ONCE, _PANELS_AT_ONCE = 16384, 64
_LEAST_TO_ROUND = 2**18  # weights; a smaller product's time hardly depends on its bytes
_HALVES, _ROUNDING_BLOCK = (torch.bfloat16, torch.float16), (16, 128)


def is_packing(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether arithmetic in this type is done by the CPU's own kernels, over `Packed` matrices."""
    return device.type == "cpu" and dtype in (torch.float32, *_HALVES) and library.is_available()


def weight_itemsize(device: torch.device, dtype: torch.dtype, stored: torch.dtype) -> int:
    """The bytes that a weight takes in memory if it is `stored` so."""
    return 2 if is_packing(device, dtype) and stored in _HALVES else dtype.itemsize


def make_weight(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, *, heads: int | None = None) -> Weight:
    """A checkpoint's tensors, ready for arithmetic in `dtype`. With `heads`, it is for `linear_by_head`."""
    bias = None if bias is None else bias.to(dtype)
    if dtype == torch.float16 and matrix.dtype != dtype and not _fits_float16(matrix):
        raise TreedraftError('The checkpoint has weights too large for float16. Use dtype="bfloat16" or "float32".')
    if not is_packing(matrix.device, dtype):
        return Weight(matrix.to(dtype).contiguous(), bias)
    matrix = matrix.to(dtype) if dtype in _HALVES else matrix
    held = torch.float16 if matrix.dtype in _HALVES and _fits_float16(matrix) else torch.float32
    packed = _pack(matrix, held) if heads is None else _pack_heads(matrix, held, heads)
    return Weight(packed, None if bias is None else bias.float())


def _pack_heads(matrix: Tensor, dtype: torch.dtype, heads: int) -> Packed:
    parts = [_pack(part, dtype) for part in matrix.chunk(heads)]
    return parts[0]._replace(panels=torch.stack([part.panels for part in parts]))


def _pack(matrix: Tensor, dtype: torch.dtype) -> Packed:
    size, streams, turn = map(library.constant, ("panel_size", "num_streams", "turn_size"))
    outputs, inputs = matrix.shape
    shape = streams, -(-outputs // size), -(-inputs // (streams * turn)), turn, size
    panels = huge_pages.empty(*shape, dtype=dtype)
    for source, target in zip(matrix.split(_PANELS_AT_ONCE * size), panels.split(_PANELS_AT_ONCE, 1), strict=True):
        rows, sizes = source.to(dtype).contiguous(), (dtype.itemsize, size, panels[0].nbytes)
        library.library().pack_floats(rows.data_ptr(), target.data_ptr(), *rows.shape, *sizes)
    return Packed(panels, outputs, inputs)


def pack_fp8(matrix: Tensor, bias: Tensor | None, scales: Tensor, block: tuple[int, int], dtype: torch.dtype) -> Weight:
    """E4M3 values with a scale for each block, in their back end's layout. The matrix may be overwritten.

    On a CPU, the result does not serve `linear_by_head`.
    """
    if dispatch.uses_triton(matrix) or not library.is_available():
        return pack_grouped(fp8_codes(matrix, scales, block), dtype)._replace(bias=bias)
    packed = _pack(matrix.view(torch.uint8), torch.uint8)
    streams, _, cycles, turn, size = packed.panels.shape
    columns = block[1] if scales.shape[1] > 1 else cycles * streams * turn
    assert columns % (streams * turn) == 0
    each = scales.float()[torch.arange(len(matrix)) // block[0], : -(-matrix.shape[1] // columns)] * 256
    packed = packed._replace(panels=packed.panels.view(torch.float8_e4m3fn))
    return Weight(packed, None if bias is None else bias.float(), by_panel(each, size), (1, columns))


def by_panel(numbers: Tensor, size: int) -> Tensor:
    """[out, count] as [panels, count, panel size], padded with zeros."""
    padded = torch.nn.functional.pad(numbers, (0, 0, 0, -len(numbers) % size)) if len(numbers) % size else numbers
    return padded.unflatten(0, (-1, size)).mT.contiguous()


def fp8_codes(matrix: Tensor, scales: Tensor, block: tuple[int, int]) -> Grouped:
    rows, columns = matrix.shape
    of_rows = torch.arange(rows, device=matrix.device) // block[0]
    of_groups = torch.arange(0, columns, math.gcd(columns, block[1]), device=matrix.device) // block[1]
    return Grouped(matrix.view(torch.uint8), 8, Scales(scales[:, of_groups][of_rows]), table="e4m3")


def in_8_bits(weight: Weight) -> Weight:
    """A drafter's weight, rounded: to int8 if it is packed, or to FP8 if it has 16 bits on a GPU. Others stay."""
    if not isinstance(matrix := weight.matrix, Tensor | Packed):
        return weight
    cells = matrix.panels if isinstance(matrix, Packed) else matrix
    if weight.scales is not None or cells.numel() < _LEAST_TO_ROUND:
        return weight
    if isinstance(matrix, Packed):
        return _in_int8(matrix, weight.bias) if _is_whole_pairs(matrix) else weight
    is_whole_blocks = not any(side % block for side, block in zip(matrix.shape, _ROUNDING_BLOCK, strict=True))
    if dispatch.uses_triton(matrix) and matrix.dtype in _HALVES and is_whole_blocks:
        return _in_fp8(matrix, weight.bias)
    return weight


def _is_whole_pairs(matrix: Packed) -> bool:
    streams, _, _, turn, _ = matrix.panels.shape
    return matrix.inputs % (2 * streams * turn) == 0


def _in_int8(matrix: Packed, bias: Tensor | None) -> Weight:
    """As int16, each of which holds the weights of two inputs a cycle apart."""
    pairs, scales = huge_pages.empty(*matrix.panels[:, :, ::2].shape, dtype=torch.int16), []
    for source, target in zip(matrix.panels.split(_PANELS_AT_ONCE, 1), pairs.split(_PANELS_AT_ONCE, 1), strict=True):
        scales.append(source.abs().amax((0, 2, 3)).float().clamp(min=1e-20) / 127)
        values = (source / scales[-1][:, None, None]).round_().short()
        target.copy_(values[:, :, ::2] & 0xFF | values[:, :, 1::2] << 8)
    return Weight(matrix._replace(panels=pairs), bias, torch.cat(scales).flatten())


def _in_fp8(matrix: Tensor, bias: Tensor | None) -> Weight:
    rows, columns = _ROUNDING_BLOCK
    values, scales = torch.empty_like(matrix, dtype=torch.float8_e4m3fn), []
    for source, target in zip(matrix.split(_ROWS_AT_ONCE), values.split(_ROWS_AT_ONCE), strict=True):
        blocks = source.float().view(len(source) // rows, rows, -1, columns)
        scales.append(blocks.abs().amax((1, 3)).clamp(min=1e-20) / torch.finfo(values.dtype).max)
        target.copy_((blocks / scales[-1][:, None, :, None]).view_as(target))
    return pack_fp8(values, bias, torch.cat(scales), _ROUNDING_BLOCK, matrix.dtype)


def widened(matrix: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """An FP8 matrix in float32."""
    factors = scales.repeat_interleave(block[0], 0).repeat_interleave(block[1], 1)
    return matrix.float() * factors[: matrix.shape[0], : matrix.shape[1]]


def _fits_float16(matrix: Tensor) -> bool:
    low, high = matrix.aminmax()
    return max(-low.item(), high.item()) <= torch.finfo(torch.float16).max
