"""The layouts in which weights are kept.

The CPU's fast path has float16 weights in FBGEMM's layout, with float32 arithmetic. It reads half the bytes of float32
weights, and reads them once for several rows, which is what lets a tree cost little more than a single token.
"""

import functools
import logging
import warnings
from concurrent import futures
from weakref import WeakSet

import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.kernels import dispatch
from treedraft.kernels.tables import Packed, Weight

logger = logging.getLogger(__name__)

_ROWS_AT_ONCE = 16384
_HALVES, _ROUNDING_BLOCK = (torch.bfloat16, torch.float16), (16, 128)
_MOST_PACKERS = 8  # each holds a matrix in float32

_being_packed: WeakSet[Packed] = WeakSet()


@functools.cache
def can_pack() -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # the first use warns of the deprecation of quantised tensors
            packed = _pack(torch.ones(1, 1), None)
            finish_packing()
            multiply_packed(torch.ones(1, 1), packed)
    except (AttributeError, RuntimeError):
        logger.warning("This CPU or PyTorch build lacks FBGEMM: using float32 weights, which is slower.")
        return False
    return True


def make_weight(matrix: Tensor, bias: Tensor | None, dtype: torch.dtype, *, packed: bool = True) -> Weight:
    """A checkpoint's tensors, ready for arithmetic in `dtype`. Only 16-bit values that float16 can hold are packed."""
    bias = None if bias is None else bias.to(dtype)
    if packed and matrix.is_cpu and dtype == torch.float32 and matrix.itemsize == 2 and can_pack():
        wide = matrix.float()
        if _fits_float16(wide):
            return Weight(_pack(wide, bias))
    if dtype == torch.float16 and matrix.dtype != dtype and not _fits_float16(matrix):
        raise TreedraftError('The checkpoint has weights too large for float16. Use dtype="bfloat16" or "float32".')
    return Weight(matrix.to(dtype).contiguous(), bias)


def _pack(matrix: Tensor, bias: Tensor | None) -> Packed:
    """In the background: FBGEMM packs on one core, and that is most of a CPU's start-up."""
    finish_packing(leaving=min(torch.get_num_threads(), _MOST_PACKERS) - 1)
    packer = futures.ThreadPoolExecutor(1)
    packed = packer.submit(torch.ops.quantized.linear_prepack_fp16, matrix, bias)
    packer.shutdown(wait=False)
    _being_packed.add(packed)
    return packed


def finish_packing(leaving: int = 0) -> None:
    """Waits for all but so many matrices, and raises what packing them raised."""
    while len(unfinished := list(_being_packed)) > leaving:
        for packed in futures.wait(unfinished, return_when=futures.FIRST_COMPLETED).done:
            _being_packed.discard(packed)
            if packed.exception():
                _being_packed.clear()  # or the next start would inherit this one's errors
                packed.result()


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


def multiply_packed(x: Tensor, packed: Packed) -> Tensor:
    # Asking a packed matrix for `__torch_function__` throws in C++, which takes a quarter as long as a small product.
    with torch._C.DisableTorchFunction():
        return torch.ops.quantized.linear_dynamic_fp16.default.op(x, packed.result())
