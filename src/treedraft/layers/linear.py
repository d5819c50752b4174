"""Matrices whose rows the ranks share, and whose results every rank gets whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.distributed.group import ALONE, TPGroup
from treedraft.kernels.grouped import Grouped
from treedraft.kernels.tables import Weight
from treedraft.weights.checkpoint import Checkpoint, check_shared
from treedraft.weights.matrix import Matrix


class Projection(NamedTuple):
    weight: Weight
    ranks: TPGroup

    @staticmethod
    def load(checkpoint: Checkpoint, module: str, outputs: int, inputs: int, bias: bool = False) -> "Projection":
        check_shared(f"The output size of {module} in {checkpoint.name}", outputs, checkpoint.ranks.count)
        return Projection(checkpoint.linear({module: checkpoint.shard(outputs)}, inputs, bias), checkpoint.ranks)

    def __call__(self, x: Tensor, *, float32: bool = False) -> Tensor:
        return self.ranks.all_gather(kernels.linear(x, self.weight, float32=float32))


def capped(logits: Tensor, scale: float, cap: float | None) -> Tensor:
    """From a head's own results, which may be overwritten."""
    if cap:
        return kernels.soft_cap(logits, cap, scale)
    return logits if scale == 1 else logits * scale


class Embedding:
    def __init__(self, matrix: Matrix, dtype: torch.dtype, ranks: TPGroup = ALONE) -> None:
        self._dtype, self._ranks, self._count = dtype, ranks, matrix.shape[0]
        self.table: Tensor | Weight
        if isinstance(matrix.values, Grouped) and matrix.order is None:
            self.table = matrix.weight(dtype)
        else:  # On a CPU a 16-bit table stays so: rows are widened as they are looked up.
            table = matrix.widened()
            is_narrow = table.is_cpu and table.itemsize < dtype.itemsize
            self.table = table.to(table.dtype if is_narrow else dtype, copy=table.is_cpu)

    @staticmethod
    def load(checkpoint: Checkpoint, module: str, vocab_size: int, size: int) -> "Embedding":
        matrix = checkpoint.matrix(module, checkpoint.shard(vocab_size), size)
        return Embedding(matrix, checkpoint.dtype, checkpoint.ranks)

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._ranks.count == 1:
            return self._rows(tokens)
        rows = self._rows(tokens % self._count)
        return self._ranks.all_reduce(rows.where(tokens[:, None] // self._count == self._ranks.index, 0))

    def _rows(self, indices: Tensor) -> Tensor:
        if isinstance(self.table, Weight):
            return kernels.look_up(indices, self.table, self._dtype)
        return kernels.take_rows(self.table, indices).to(self._dtype)
