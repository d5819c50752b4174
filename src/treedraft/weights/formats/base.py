"""What a format's reader is given, and what it must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.weights.matrix import Matrix
from treedraft.weights.stored import Part, StoredTensor

FLOATS, E4M3 = (torch.bfloat16, torch.float16, torch.float32), torch.float8_e4m3fn

Settings = Mapping[str, Any]  # a config's `quantization_config`


class Linear(NamedTuple):
    """The tensors of one linear layer, by their last names, and the part of its matrix that is wanted."""

    module: str
    model: str
    outputs: int
    inputs: int
    rows: slice
    columns: slice
    tensors: Mapping[str, StoredTensor]  # of the whole model
    read: Callable[[str, tuple[int, ...], Part, tuple[torch.dtype, ...]], Tensor]

    def find(self, name: str) -> StoredTensor | None:
        return self.tensors.get(f"{self.module}.{name}")

    def shape_of(self, name: str) -> tuple[int, ...]:
        if stored := self.find(name):
            return stored.shape
        raise self.error(f"lacks its {name}")

    def take(
        self, name: str, shape: tuple[int, ...], part: Part = (), dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> Tensor:
        return self.read(f"{self.module}.{name}", shape, part, dtypes)

    def error(self, problem: str) -> TreedraftError:
        return TreedraftError(
            f"The quantised matrix {self.module} of {self.model} {problem}. "
            "Check that the weights and config.json belong together."
        )


class Format(ABC):
    """Made from a config's settings, of which it refuses any that it would not follow."""

    @abstractmethod
    def read(self, linear: Linear) -> Matrix | None:
        """None if the tensors that are present show that this matrix was left as it was."""

    @abstractmethod
    def random(self, module: str, shape: tuple[int, int], generator: torch.Generator) -> Matrix | None:
        """Weights of about 0.02, if published checkpoints quantise such a module."""
