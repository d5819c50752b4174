"""Matrices whose rows the ranks share, and whose results every rank gets whole."""

from typing import NamedTuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.distributed.group import ALONE, TPGroup
from treedraft.kernels.tables import Weight
from treedraft.weights.checkpoint import Checkpoint, check_shared


class Projection(NamedTuple):
    weight: Weight
    ranks: TPGroup

    @staticmethod
    def load(checkpoint: Checkpoint, module: str, outputs: int, inputs: int, bias: bool = False) -> "Projection":
        check_shared(f"The output size of {module} in {checkpoint.name}", outputs, checkpoint.ranks.count)
        return Projection(checkpoint.linear({module: checkpoint.shard(outputs)}, inputs, bias), checkpoint.ranks)

    def __call__(self, x: Tensor, *, float32: bool = False) -> Tensor:
        return self.ranks.all_gather(kernels.linear(x, self.weight, float32=float32))


class Embedding:
    def __init__(self, table: Tensor, dtype: torch.dtype, ranks: TPGroup = ALONE) -> None:
        # A 16-bit table stays so: rows are widened as they are looked up.
        self.table = table.to(dtype if dtype.itemsize <= table.itemsize else table.dtype, copy=table.is_cpu)
        self._dtype, self._ranks = dtype, ranks

    @staticmethod
    def load(checkpoint: Checkpoint, module: str, vocab_size: int, size: int) -> "Embedding":
        table = checkpoint.take(f"{module}.weight", checkpoint.shard(vocab_size), size)
        return Embedding(table, checkpoint.dtype, checkpoint.ranks)

    def __call__(self, tokens: Tensor) -> Tensor:
        if self._ranks.count == 1:
            return self.table.index_select(0, tokens).to(self._dtype)
        rows = self.table.index_select(0, tokens % len(self.table)).to(self._dtype)
        return self._ranks.all_reduce(rows.where(tokens[:, None] // len(self.table) == self._ranks.index, 0))
