"""A KV cache's cells have the type of the arithmetic, or else are E4M3 numbers with no scale, kept as int8."""

import torch
from torch import Tensor

FP8_CELLS = torch.int8
_E4M3 = torch.float8_e4m3fn


def to_cells(x: Tensor, cache: Tensor) -> Tensor:
    """What E4M3 cannot hold becomes its largest number."""
    if cache.dtype != FP8_CELLS:
        return x.to(cache.dtype)
    return x.clamp(torch.finfo(_E4M3).min, torch.finfo(_E4M3).max).to(_E4M3).view(FP8_CELLS)


def from_cells(cells: Tensor, dtype: torch.dtype) -> Tensor:
    return (cells.view(_E4M3) if cells.dtype == FP8_CELLS else cells).to(dtype)
