"""What a drafter's pass starts from. PyTorch would take many launches for each, which a GPU pays for at every level."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treedraft.common.constants import MAX_PATH
from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.norm import rms_norm
from treedraft.kernels.tables import Rows, Sequences


@operation
def chain_rows(sequences: Sequences, slots: Tensor, firsts: Tensor | None, width: int) -> Rows:
    """`width` rows (at most MAX_PATH) for each of slots [B], from positions firsts [B], or else from its root."""
    firsts = sequences.lengths[slots] if firsts is None else firsts
    steps = torch.arange(max(len(slots) * width + 1, MAX_PATH), dtype=torch.int32, device=slots.device)
    index = steps[: len(slots) * width]
    if width > 1:
        slots, firsts = slots.repeat_interleave(width), firsts.repeat_interleave(width)
    depths = index % width
    positions = firsts + depths
    return Rows(
        tokens=sequences.tokens[slots, positions],
        slots=slots,
        prefixes=firsts,
        depths=depths,
        positions=positions,
        addresses=sequences.addresses(slots, positions),
        parents=torch.where(depths > 0, index - 1, -1),
        starts=steps[: len(index) + 1 : width].contiguous(),
        paths=steps[:MAX_PATH].repeat(len(index), 1),
    )


@operation
def take_rows(table: Tensor, indices: Tensor) -> Tensor:
    """Of a table [count, size], at indices [N]."""
    return table.index_select(0, indices)


@operation
def join_columns(parts: tuple[Tensor, ...], gains: Sequence[Tensor] = (), eps: float = 0.0) -> Tensor:
    """Parts [N, size] side by side. With gains, each first goes through an RMS norm of its own."""
    return torch.cat([rms_norm(*pair, eps) for pair in zip(parts, gains, strict=True)] if gains else parts, 1)
