from collections.abc import Sequence

import torch

from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.transfer import upload
from treedraft.limits import PAGE_SIZE, SCRATCH_SLOT
from treedraft.planner.feedback import kind_of
from treedraft.planner.plan import Plan
from treedraft.runner.relay import Relaying, relayed


class Inputs(Relaying):
    """All that the host tells the device about a round, by request. Graphs read this buffer; one copy fills it."""

    def __init__(self, max_requests: int, max_model_len: int, device: torch.device) -> None:
        self._max_model_len = max_model_len
        self._cells = torch.zeros(6, -(-max_requests // 4) * 4, dtype=torch.int32, device=device)
        self.slots, self.masks, self.kinds, self.capacities, self.node_limits, budgets = self._cells
        self.budget = budgets[:1]

    def write(self, seats: Sequence[ScheduledRequest], masks: Sequence[int], plan: Plan) -> None:
        columns, nodes = [(SCRATCH_SLOT, 0, 0, 0, 0, plan.budget)] * plan.num_requests, plan.nodes
        for index, ((request, allocation), mask) in enumerate(zip(seats, masks, strict=True)):
            capacity = min(len(allocation.pages) * PAGE_SIZE, self._max_model_len)
            kind = kind_of(request.params.temperature)
            takes_drafts = mask and (allocation.cursor is None or allocation.cursor.takes_drafts)
            columns[index] = allocation.slot, mask, kind, capacity, nodes if takes_drafts else 1, plan.budget
        self._fill(columns)

    @relayed
    def _fill(self, columns: Sequence[tuple[int, ...]]) -> None:
        self._cells[:, : len(columns)] = upload(columns, self._cells.device).T
