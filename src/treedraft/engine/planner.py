"""The size of each round."""

from dataclasses import dataclass

from treedraft.drafters.shape import Shape

_REQUEST_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768, 1024)


@dataclass(frozen=True)
class Plan:
    num_requests: int  # with padding
    shape: Shape | None  # None proposes nothing
    budget: int  # drafts to verify, over the whole batch
    num_rows: int | None  # with padding; None for as many as there are nodes

    @property
    def room(self) -> int:
        """Places past its committed length that a request's drafter or tree may write."""
        return max(self.shape.nodes, 1 + (self.shape.depth - 1) * self.shape.topk) if self.shape else 1


class Planner:
    """Gives every request the same shape, cut to fit a round's rows."""

    def __init__(self, shape: Shape | None, is_auto: bool, max_requests: int, max_rows: int, is_padded: bool) -> None:
        self._shape, self._max_rows, self._is_padded = shape, max_rows, is_padded
        self._buckets = [size for size in _REQUEST_BUCKETS if size < max_requests] + [max_requests]
        # Past this many rows the target's time grows with them, and a fixed shape would lose to plain decoding.
        self._cheap_rows = (256 if is_padded else 16) if is_auto else max_rows
        self.max_nodes = shape.nodes if shape else 1

    def plan(self, num_requests: int, may_draft: bool) -> Plan:
        size = next(size for size in self._buckets if size >= num_requests) if self._is_padded else num_requests
        shape = self._shape.within(min(self._max_rows, self._cheap_rows) // size) if self._shape and may_draft else None
        num_rows = size * (shape.nodes if shape else 1)
        return Plan(size, shape, num_rows - num_requests if shape else 0, num_rows if self._is_padded else None)

    def all_plans(self) -> list[Plan]:
        """One plan for each size that rounds are padded to, largest first."""
        plans = [self.plan(size, may_draft) for size in self._buckets for may_draft in (True, False)]
        return sorted(plans, key=lambda plan: plan.budget + plan.num_requests, reverse=True)
