"""Tilings for matrix products, found with benchmarks/tune_linear.py on an H100."""

import bisect
import sys

from treedraft.kernels.gpu.product import Tiling as T

WIDTHS = (2560, 4096, 8192)  # most outputs of a slim, a narrow and a middling weight; the rest are wide
ANY = sys.maxsize

# For up to so many rows, a tiling for each width. Narrow weights need small tiles to occupy the GPU.
DENSE_16_BITS = {
    16: [T(16, 16, 256, 2, 6), T(16, 32, 256, 4, 5), T(16, 64, 256, 4, 4), T(16, 64, 256, 4, 4)],
    32: [T(16, 32, 256, 4, 5), T(16, 64, 256, 4, 5), T(64, 64, 128, 4, 6), T(32, 128, 128, 4, 4)],
    64: [T(32, 32, 256, 4, 5), T(64, 32, 128, 4, 8), T(64, 64, 128, 4, 6), T(64, 128, 128, 4, 4)],
    128: [T(64, 32, 128, 4, 8), T(64, 64, 128, 4, 6), T(64, 128, 128, 4, 4), T(128, 128, 64, 8, 5)],
    256: [T(64, 64, 128, 4, 6), T(64, 128, 128, 4, 4), T(128, 128, 64, 8, 5), T(128, 256, 64, 8, 4)],
    512: [T(64, 128, 128, 4, 4), T(128, 128, 64, 8, 5), T(128, 128, 64, 8, 3), T(128, 256, 64, 8, 4)],
    ANY: [T(128, 256, 64, 8, 3, persistent=True)] * 4,
}
DENSE_FP8 = {
    16: [T(16, 32, 512, 4, 4), T(16, 32, 512, 4, 4), T(16, 64, 256, 4, 4), T(16, 64, 256, 4, 4)],
    32: [T(32, 32, 256, 4, 4), T(32, 32, 256, 4, 4), T(32, 64, 256, 4, 4, True), T(32, 64, 256, 4, 4, True)],
    128: [T(64, 64, 128, 4, 4, True)] * 4,
    ANY: [T(128, 128, 128, 8, 3, True)] * 4,
}
# For up to so many rows for each expert or head, on average: a tiling without SwiGLU, and one with it.
GROUPED_16_BITS = {
    8: [T(16, 64, 128, 4, 4)] * 2,
    48: [T(64, 128, 64, 4, 4)] * 2,
    ANY: [T(128, 128, 64, 8, 3)] * 2,
}
GROUPED_FP8 = {
    8: [T(16, 64, 256, 4, 3)] * 2,
    48: [T(64, 64, 128, 4, 4, True)] * 2,
    ANY: [T(128, 128, 128, 8, 3, True)] * 2,
}


def dense(num_rows: int, num_columns: int, is_fp8: bool) -> T:
    return _look_up(DENSE_FP8 if is_fp8 else DENSE_16_BITS, num_rows, bisect.bisect_left(WIDTHS, num_columns))


def grouped(rows_each: float, gated: bool, is_fp8: bool) -> T:
    return _look_up(GROUPED_FP8 if is_fp8 else GROUPED_16_BITS, rows_each, gated)


def _look_up(table: dict[int, list[T]], num_rows: float, index: int) -> T:
    return next(each for size, each in table.items() if num_rows <= size)[index]
