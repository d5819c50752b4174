"""The processes that share one model's weights, and the collectives between them."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed


@dataclass(frozen=True)
class Ranks:
    """This process's place among them. Every rank must make the same calls, with tensors of the same shapes."""

    index: int = 0
    count: int = 1
    group: distributed.ProcessGroup | None = None  # None for a process that is alone

    def sum(self, part: Tensor) -> Tensor:
        """Of every rank's part [N, size], added in rank order."""
        if self.group is None:
            return part
        total, *others = self._all(part).float()
        for other in others:
            total = total + other
        return total.to(part.dtype)

    def join(self, part: Tensor) -> Tensor:
        """Every rank's part [N, size] side by side, as [N, count * size]."""
        return part if self.group is None else self._all(part).transpose(0, 1).flatten(1)

    def _all(self, part: Tensor) -> Tensor:
        parts = torch.empty(self.count * len(part), *part.shape[1:], dtype=part.dtype, device=part.device)
        distributed.all_gather_into_tensor(parts, part.contiguous(), self.group)
        return parts.view(self.count, *part.shape)


ALONE = Ranks()
