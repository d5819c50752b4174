"""Matrices of codes on a GPU, where a weight is its exact value rounded once to the type of the arithmetic."""

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.kernels.grouped import Grouped
from treedraft.kernels.tables import Weight


@kernels.pack_grouped.register("gpu")
def pack_grouped(matrix: Grouped, dtype: torch.dtype) -> Weight:
    return Weight(matrix.widened().to(dtype))


@kernels.look_up.register("gpu")
def look_up(tokens: Tensor, weight: Weight, dtype: torch.dtype) -> Tensor:
    assert isinstance(weight.matrix, Tensor)
    return weight.matrix.index_select(0, tokens).to(dtype)
