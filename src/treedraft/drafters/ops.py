"""What a drafter's network is built from, so that serving and training share one definition of it."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from torch import Tensor

from treedraft import kernels
from treedraft.layers.linear import Projection
from treedraft.weights.checkpoint import Checkpoint


class Op(Protocol):
    def __call__(self, x: Tensor, /) -> Tensor: ...


class Joiner(Protocol):
    def __call__(self, parts: tuple[Tensor, ...], /) -> Tensor: ...


class Ops(Protocol):
    """Modules by their names in a checkpoint. Training's are in `training/parameters.py`."""

    def has(self, module: str) -> bool: ...

    def linear(self, module: str, outputs: int, inputs: int) -> Op: ...

    def norm(self, module: str, size: int, eps: float) -> Op: ...

    def norms(self, modules: Sequence[str], size: int, eps: float) -> Joiner:
        """One for each input, with their results side by side."""


class Norm(NamedTuple):
    weight: Tensor
    eps: float

    def __call__(self, x: Tensor) -> Tensor:
        return kernels.rms_norm(x, self.weight, self.eps)


class Norms(NamedTuple):
    weights: tuple[Tensor, ...]
    eps: float

    def __call__(self, parts: tuple[Tensor, ...]) -> Tensor:
        return kernels.join_columns(parts, self.weights, self.eps)


class ServingOps(NamedTuple):
    checkpoint: Checkpoint

    def has(self, module: str) -> bool:
        return self.checkpoint.has(f"{module}.weight", usually=False)

    def linear(self, module: str, outputs: int, inputs: int) -> Op:
        return Projection.load(self.checkpoint, module, outputs, inputs)

    def norm(self, module: str, size: int, eps: float) -> Op:
        return Norm(self.checkpoint.norm(module, size), eps)

    def norms(self, modules: Sequence[str], size: int, eps: float) -> Joiner:
        return Norms(tuple(self.checkpoint.norm(module, size) for module in modules), eps)
