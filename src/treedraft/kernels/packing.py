"""The CPU's fast path for matrix products: float16 weights in FBGEMM's layout, with float32 arithmetic.

It reads half the bytes of float32 weights, and reads them once for several rows, which is what lets a tree cost
little more than a single token.
"""

import functools
import logging
import warnings

import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.kernels.tables import Weight

logger = logging.getLogger(__name__)


@functools.cache
def can_pack() -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):  # the first use warns of the deprecation of quantised tensors
            multiply_packed(torch.ones(1, 1), torch.ops.quantized.linear_prepack_fp16(torch.ones(1, 1), None))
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
            return Weight(torch.ops.quantized.linear_prepack_fp16(wide, bias))
    if dtype == torch.float16 and matrix.dtype != dtype and not _fits_float16(matrix):
        raise TreedraftError('The checkpoint has weights too large for float16. Use dtype="bfloat16" or "float32".')
    return Weight(matrix.to(dtype).contiguous(), bias)


def _fits_float16(matrix: Tensor) -> bool:
    low, high = matrix.aminmax()
    return max(-low.item(), high.item()) <= torch.finfo(torch.float16).max


def multiply_packed(x: Tensor, packed: torch.ScriptObject) -> Tensor:
    return torch.ops.quantized.linear_dynamic_fp16.default(x, packed)
