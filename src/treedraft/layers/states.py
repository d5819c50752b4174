"""The states of a stack's recurrent layers. The scheduler says which are slots', and which are snapshots."""

from collections.abc import Mapping

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import CONV_TAPS
from treedraft.kernels import dispatch
from treedraft.kernels.tables import Accepted, DeltaSpec, Rows, States


class RecurrentStates:
    def __init__(self, spec: DeltaSpec, num_layers: int, dtype: torch.dtype, page_table: Tensor) -> None:
        self._spec, self._num_layers = spec, num_layers
        self._dtype = dtype if dispatch.uses_triton(page_table) else torch.float32  # all that the C reads
        self._indices, self._snapshots = page_table.new_zeros(len(page_table)), torch.zeros_like(page_table)
        self.allocate(1, 0)

    def allocate(self, num_states: int, num_rows: int) -> None:
        """For rounds of so many rows. The tensors are left uninitialised: a text's first token reads no state."""
        spec, device = self._spec, self._indices.device
        shapes = [
            ((num_states, spec.value_heads, spec.size, spec.size), torch.float32),
            ((num_states, CONV_TAPS, spec.channels), self._dtype),
            ((num_rows, spec.channels), self._dtype),
            ((num_rows, spec.record_size), torch.float32),
        ]
        tensors = [torch.empty(self._num_layers, *shape, dtype=dtype, device=device) for shape, dtype in shapes]
        self._all, self.nbytes = self._with_tables(*tensors), sum(each.nbytes for each in tensors)
        self.by_layer = list(map(self._with_tables, *tensors))
        self.num_states, self.bytes_per_state = num_states, sum(each[:, 0].nbytes for each in tensors[:2])
        self.clear(1)

    def clear(self, num_states: int) -> None:
        """Zeroes the first states."""
        for tensor in self._all[:2]:
            tensor[:, :num_states].zero_()

    def admit(self, slot: int, state: int, snapshot: int) -> None:
        """Gives a slot its state, which starts as a copy of the snapshot if there is one."""
        self._indices[slot].fill_(state)
        self._snapshots[slot].zero_()
        for tensor in self._all[:2] if snapshot else ():
            tensor[:, state] = tensor[:, snapshot]

    def plan_snapshots(self, slot: int, by_page: Mapping[int, int]) -> None:
        for page, snapshot in by_page.items():
            self._snapshots[slot, page].fill_(snapshot)

    def commit(self, rows: Rows, accepted: Accepted) -> None:
        kernels.commit_states(self._all, accepted, rows, self._spec)

    def _with_tables(self, matrices: Tensor, tails: Tensor, inputs: Tensor, records: Tensor) -> States:
        return States(matrices, tails, inputs, records, self._indices, self._snapshots)
