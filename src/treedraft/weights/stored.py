"""A tensor in a file, before it is read."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.weights.matrix import Matrix

Part = tuple[slice, ...]  # of a tensor; () is all of it
RowReader = Callable[[slice, torch.device], Matrix]


class StoredTensor(NamedTuple):
    shape: tuple[int, ...]
    read: Callable[[Part], Tensor]
    dtype: torch.dtype | str = ""  # or the file's name for a type that PyTorch lacks
    read_rows: RowReader | None = None  # if it holds codes and their scales together

    @staticmethod
    def of_codes(shape: tuple[int, int], kind: str, read_rows: RowReader) -> "StoredTensor":
        """A matrix that stays packed, unless it is taken as a tensor. All of one `kind` have the same form."""

        def read(part: Part) -> Tensor:
            rows, *columns = part or (slice(0, shape[0]),)
            return read_rows(rows, torch.device("cpu")).widened()[:, *columns]

        return StoredTensor(shape, read, kind, read_rows)
