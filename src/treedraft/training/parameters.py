"""`Ops` with gradients: float32 parameters, under the names that they have in a checkpoint."""

import zlib
from collections.abc import Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from treedraft.drafters.ops import Joiner, Op
from treedraft.weights.checkpoint import Checkpoint


class Parameters(nn.Module):
    """Read from a drafter's checkpoint if there is one, and otherwise drawn."""

    def __init__(self, source: Checkpoint | None, device: torch.device, seed: int) -> None:
        super().__init__()
        self.source, self._device, self._seed = source, device, seed
        self.by_module: dict[str, nn.Parameter] = {}
        self._listed = nn.ParameterList()

    def has(self, module: str) -> bool:
        return self.source is not None and self.source.has(f"{module}.weight", usually=False)

    def linear(self, module: str, outputs: int, inputs: int) -> Op:
        if self.source:
            values = self.source.matrix(module, outputs, inputs).widened()
        else:
            generator = torch.Generator(self._device).manual_seed(self._seed ^ zlib.crc32(module.encode()))
            values = torch.randn(outputs, inputs, generator=generator, device=self._device) * inputs**-0.5
        return partial(F.linear, weight=self._add(module, values))

    def norm(self, module: str, size: int, eps: float) -> Op:
        weight = self._add(module, self.source.norm(module, size) if self.source else torch.ones(size))
        return lambda x: F.rms_norm(x.float(), (size,), weight, eps)

    def norms(self, modules: Sequence[str], size: int, eps: float) -> Joiner:
        norms = [self.norm(module, size, eps) for module in modules]
        return lambda parts: torch.cat([norm(part) for norm, part in zip(norms, parts, strict=True)], 1)

    def frozen(self, module: str, outputs: int, inputs: int) -> Tensor | None:
        """A matrix that is not trained, if the checkpoint has it."""
        return self.source.matrix(module, outputs, inputs).widened() if self.source and self.has(module) else None

    def _add(self, module: str, values: Tensor) -> nn.Parameter:
        self.by_module[module] = nn.Parameter(values.to(self._device, torch.float32, copy=True))
        self._listed.append(self.by_module[module])
        return self.by_module[module]
