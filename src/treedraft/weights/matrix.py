"""Matrices between the file and the kernels, while they are cut and stacked."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.common.constants import SCALE_GRAIN
from treedraft.errors import TreedraftError
from treedraft.kernels import dispatch
from treedraft.kernels.packing import make_weight, pack_fp8, widened
from treedraft.kernels.tables import Weight

_LARGEST_BLOCK = 128


class Matrix(NamedTuple):
    values: Tensor  # [out, in]
    scales: Tensor | None = None  # of FP8 values: one for each square of SCALE_GRAIN, whatever the file's blocks were

    def widened(self) -> "Matrix":
        if self.scales is None:
            return self
        return Matrix(widened(self.values, self.scales, (SCALE_GRAIN, SCALE_GRAIN)))

    def rows(self, start: int, stop: int | None = None) -> "Matrix":
        if self.scales is None:
            return Matrix(self.values[start:stop])
        return Matrix(self.values[start:stop], self.scales[start // SCALE_GRAIN : stop and stop // SCALE_GRAIN])

    def gathered(self, rows: Tensor) -> "Matrix":
        """These rows. FP8 stays so if they come in the runs that share a scale."""
        firsts = rows[::SCALE_GRAIN] // SCALE_GRAIN
        runs = (firsts[:, None] * SCALE_GRAIN + torch.arange(SCALE_GRAIN, device=rows.device)).flatten()
        if self.scales is None or not rows.equal(runs):
            return Matrix(self.widened().values[rows])
        return Matrix(self.values.view(torch.uint8)[rows].view(self.values.dtype), self.scales[firsts])

    def transposed(self) -> "Matrix":
        return Matrix(self.values.T, None if self.scales is None else self.scales.T)

    def weight(self, dtype: torch.dtype, bias: Tensor | None = None, *, heads: int | None = None) -> Weight:
        """For arithmetic in `dtype`. FP8 stays at 8 bits where there is a kernel for it, and may be overwritten."""
        if self.scales is None or not dispatch.uses_triton(self.values):
            return make_weight(self.widened().values, bias, dtype, heads=heads)
        rows, columns = _repeats(self.scales), _repeats(self.scales.T)
        if columns == 1:
            raise TreedraftError(
                f"An FP8 matrix's scales change within {2 * SCALE_GRAIN} columns, too finely for the GPU's kernel. "
                "Use a 16-bit checkpoint, or change tensor_parallel."
            )
        scales, block = self.scales[::rows, ::columns].contiguous(), (rows * SCALE_GRAIN, columns * SCALE_GRAIN)
        return pack_fp8(self.values, None if bias is None else bias.to(dtype), scales, block)


def stack(matrices: Sequence[Matrix]) -> Matrix:
    """One above the other, in memory of their own."""
    scales = [matrix.scales for matrix in matrices if matrix.scales is not None]
    if len(scales) < len(matrices):
        return Matrix(torch.cat([matrix.widened().values for matrix in matrices]))
    return Matrix(torch.cat([matrix.values for matrix in matrices]), torch.cat(scales))


def stack_alike(matrices: Iterable[Matrix], count: int) -> Matrix:
    """As `stack`, for so many of one shape, without holding them all twice."""
    remaining = iter(matrices)
    first = next(remaining)
    whole = Matrix(first.values.repeat(count, 1), None if first.scales is None else first.scales.repeat(count, 1))
    for index, matrix in enumerate(remaining, 1):
        if matrix.scales is None or whole.scales is None:
            whole, matrix = whole.widened(), matrix.widened()
        for target, source in zip(whole.rows(index * len(first.values)), matrix, strict=True):
            if target is not None and source is not None:
                target[: len(source)] = source
    return whole


def _repeats(scales: Tensor) -> int:
    """The most neighbouring rows that are equal throughout, which restores the file's blocks where cuts allow."""
    count = _LARGEST_BLOCK // SCALE_GRAIN
    while count > 1 and not torch.equal(scales[::count].repeat_interleave(count, 0)[: len(scales)], scales):
        count //= 2
    return count
