"""What a format's reader is given, and what it must offer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treedraft.common import checks
from treedraft.errors import TreedraftError
from treedraft.weights.formats.random import Draw
from treedraft.weights.matrix import Matrix
from treedraft.weights.stored import Part, StoredTensor

FLOATS, E4M3 = (torch.bfloat16, torch.float16, torch.float32), torch.float8_e4m3fn
WORDS = (torch.int32,)
# Activations and keys stay in 16 bits here, so their scales are not used.
SPARE = (
    *("input_scale", "input_global_scale", "input_zero_point", "activation_scale", "output_scale", "weight_shape"),
    *("q_scale", "k_scale", "v_scale", "kv_scale", "prob_scale", "k_zero_point", "v_zero_point"),
)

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

    def shape_of(self, name: str, ndim: int | None = None) -> tuple[int, ...]:
        if not (stored := self.find(name)):
            raise self.error(f"lacks its {name}")
        if ndim not in (None, len(stored.shape)):
            raise self.error(f"has a {name} of the shape {list(stored.shape)}")
        return stored.shape

    def take(
        self, name: str, shape: tuple[int, ...], part: Part = (), dtypes: tuple[torch.dtype, ...] = FLOATS
    ) -> Tensor:
        return self.read(f"{self.module}.{name}", shape, part, dtypes)

    def take_rows(self, name: str, width: int, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        """The wanted rows of a tensor that has one for each output."""
        return self.take(name, (self.outputs, width), (self.rows,), dtypes)

    def scalar(self, name: str, dtypes: tuple[torch.dtype, ...] = FLOATS) -> Tensor:
        return self.take(name, (1,) * len(self.shape_of(name)), dtypes=dtypes).reshape(())

    def error(self, problem: str) -> TreedraftError:
        return TreedraftError(
            f"The quantised matrix {self.module} of {self.model} {problem}. "
            "Check that the weights and config.json belong together."
        )


class Format(ABC):
    """Made from a config's settings, of which it refuses any that it would not follow."""

    names: tuple[str, ...] = ()  # what vLLM's and SGLang's `--quantization` call it
    tensors: tuple[str, ...] = ()  # the last names of those that a matrix may have, beside `weight`

    @abstractmethod
    def read(self, linear: Linear) -> Matrix | None:
        """None if the tensors that are present show that this matrix was left as it was."""

    @abstractmethod
    def random(self, module: str, draw: Draw) -> Matrix | None:
        """Random weights, if published checkpoints quantise such a module."""


def mapping_of(settings: Settings, key: str) -> Settings:
    if not isinstance(mapping := settings.get(key) or {}, Mapping):
        checks.refuse(key, mapping, "a JSON object")
    return mapping
