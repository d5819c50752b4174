"""The processes that share one model's weights, and the collectives between them."""

from dataclasses import dataclass

import torch
from torch import Tensor, distributed

from treedraft import kernels

_all_gather = getattr(distributed, "all_gather_single", distributed.all_gather_into_tensor)  # renamed after 2.11

_MOST_GATHERED = 2**20  # bytes; beyond them a second collective costs less than the traffic that it saves


@dataclass(frozen=True)
class TPGroup:
    """This process's place among them. Every rank must make the same calls, with tensors of the same shapes.

    The collectives only move data, and can be captured in CUDA graphs.
    """

    index: int = 0
    count: int = 1
    group: distributed.ProcessGroup | None = None  # None for a process that is alone

    def all_reduce(self, part: Tensor) -> Tensor:
        """Of every rank's part [N, size], added in rank order. NCCL would choose its order by the size."""
        if self.group is None:
            return part
        cells = part.contiguous().view(-1)
        if self.count * cells.nbytes <= _MOST_GATHERED or len(cells) % self.count:
            return kernels.add_parts(self._all(cells)).view(part.shape)
        # Each rank adds up one stretch of the cells, so it receives two parts' worth, whatever the count.
        stretches = torch.empty_like(cells)
        distributed.all_to_all_single(stretches, cells, group=self.group)
        return self._all(kernels.add_parts(stretches.view(self.count, -1))).view(part.shape)

    def all_gather(self, part: Tensor) -> Tensor:
        """Every rank's part [N, size] side by side, as [N, count * size]."""
        return part if self.group is None else self._all(part).transpose(0, 1).flatten(1)

    def broadcast(self, *tensors: Tensor) -> tuple[Tensor, ...]:
        """Rank 0's values for these tensors, which have one dtype."""
        if self.group is None:
            return tensors
        cells = torch.cat([tensor.flatten() for tensor in tensors])
        distributed.broadcast(cells, group=self.group, group_src=0)
        pieces = cells.split([tensor.numel() for tensor in tensors])
        return tuple(piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True))

    def warm_up(self, device: torch.device) -> None:
        """Runs each collective. NCCL takes its buffers at first use, which must come before the cache is sized."""
        for num_rows in (1, _MOST_GATHERED // self.count):
            self.broadcast(self.all_reduce(torch.zeros(num_rows, self.count, device=device)))

    def _all(self, part: Tensor) -> Tensor:
        parts = torch.empty(self.count * len(part), *part.shape[1:], dtype=part.dtype, device=part.device)
        _all_gather(parts, part.contiguous(), self.group)
        return parts.view(self.count, *part.shape)


ALONE = TPGroup()
