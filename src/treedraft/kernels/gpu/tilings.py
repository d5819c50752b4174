"""Tilings for matrix products, found with benchmarks/tune_linear.py on an H100."""

import bisect
import sys

from treedraft.kernels.gpu.product import Tiling as T

# For up to so many rows: tilings for narrow, middling and wide weights. Narrow ones need small tiles to occupy the GPU.
_WIDTHS = (4096, 8192)  # most outputs of a narrow weight, and of a middling one
_16_BITS = {
    16: (T(16, 32, 256, 4, 5), T(16, 64, 256, 4, 4), T(16, 64, 256, 4, 4)),
    32: (T(16, 64, 256, 4, 5), T(64, 64, 128, 4, 6), T(32, 128, 128, 4, 4)),
    64: (T(64, 32, 128, 4, 8), T(64, 64, 128, 4, 6), T(64, 128, 128, 4, 4)),
    128: (T(64, 64, 128, 4, 6), T(64, 128, 128, 4, 4), T(128, 128, 64, 8, 5)),
    256: (T(64, 128, 128, 4, 4), T(128, 128, 64, 8, 5), T(128, 256, 64, 8, 4)),
    512: (T(128, 128, 64, 8, 5), T(128, 128, 64, 8, 3), T(128, 256, 64, 8, 4)),
    sys.maxsize: (T(128, 256, 64, 8, 3, persistent=True),) * 3,
}
_FP8 = {
    16: (T(16, 32, 512, 4, 4), T(16, 64, 256, 4, 4), T(16, 64, 256, 4, 4)),
    32: (T(32, 32, 256, 4, 4), T(32, 64, 256, 4, 4, True), T(32, 64, 256, 4, 4, True)),
    128: (T(64, 64, 128, 4, 4, True),) * 3,
    sys.maxsize: (T(128, 128, 128, 8, 3, True),) * 3,
}
# For up to so many rows for each expert, on average: tilings for 16-bit and for FP8 weights.
_EXPERTS = {
    8: (T(16, 64, 128, 4, 4), T(16, 64, 256, 4, 3)),
    48: (T(64, 128, 64, 4, 4), T(64, 64, 128, 4, 4, True)),
    sys.maxsize: (T(128, 128, 64, 8, 3), T(128, 128, 128, 8, 3, True)),
}


def for_linear(num_rows: int, num_columns: int, is_fp8: bool) -> T:
    by_width = next(each for size, each in (_FP8 if is_fp8 else _16_BITS).items() if num_rows <= size)
    return by_width[bisect.bisect_left(_WIDTHS, num_columns)]


def for_experts(rows_each: float, is_fp8: bool) -> T:
    return next(each for size, each in _EXPERTS.items() if rows_each <= size)[is_fp8]
