from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import Shape
from treedraft.kernels.tables import BudgetRule
from treedraft.limits import MAX_CHILDREN, MAX_DEPTH, MAX_ROUND_ROWS
from treedraft.planner.early_stop import EarlyStop
from treedraft.planner.feedback import DraftFeedback

_REQUEST_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 192, 256, 384, 512, 768)


class BatchStats(NamedTuple):
    """The batch that a round is planned for."""

    num_requests: int
    num_speculating: int
    has_predictions: bool = False
    context: int = 0  # tokens, over all requests
    matching: int = 0  # where known: whether its text matches nothing just now (0), a little (1), or is copying (2)
    backlog: float = 0.0  # tokens that a draft model has yet to read, for each that the requests may still gain


@dataclass(frozen=True)
class Plan:
    load: BatchStats
    num_requests: int  # with padding
    shapes: tuple[Shape | None, ...]  # for each source; None proposes nothing
    budget: int  # drafts to verify, over the whole batch
    num_rows: int | None  # with padding; None for as many as there are nodes
    is_probe: bool = False  # drafts, or does not, only to find out whether that would pay
    seconds: np.ndarray | None = None  # the round's time for each budget up to `budget`, if that is still to be chosen
    early_stop: EarlyStop | None = None  # if a draft model's depth is still to be chosen; its shape has the ceiling

    def as_drafted(self) -> "Plan":
        """With the depth that the draft model reached."""
        if (early_stop := self.early_stop) is None:
            return self
        shapes = tuple(
            replace(shape, depth=early_stop.depth, should_continue=None) if shape and shape.should_continue else shape
            for shape in self.shapes
        )
        return replace(self, shapes=shapes, seconds=early_stop.seconds, early_stop=None)

    @cached_property
    def depth(self) -> int:
        return max((shape.depth for shape in self.shapes if shape), default=0)

    @cached_property
    def nodes(self) -> int:
        return max((shape.nodes for shape in self.shapes if shape), default=1)


class Timing(NamedTuple):
    """What a round took."""

    draft_seconds: float
    verify_seconds: float
    num_rows: int
    catch_up_seconds: float = 0.0  # for a draft model to read text, before the round


@dataclass(frozen=True)
class Buckets:
    """What every plan must respect. On a GPU, sizes are padded to a few buckets, each of which has its graphs."""

    max_requests: int
    max_rows: int
    is_padded: bool
    rule: BudgetRule
    budget: int | None  # fixed by the user
    max_depth: int = MAX_DEPTH
    max_topk: int = MAX_CHILDREN
    has_experts: bool = False  # then even the first rows are not free, since each reads experts of its own
    has_ranks: bool = False  # then other processes repeat each pass, and must know its shapes beforehand

    @cached_property
    def request_buckets(self) -> list[int]:
        return [size for size in _REQUEST_BUCKETS if size < self.max_requests] + [self.max_requests]

    @cached_property
    def row_buckets(self) -> list[int]:
        return [size for size in _ROW_BUCKETS if size < self.max_rows] + [self.max_rows]

    def padded_requests(self, count: int) -> int:
        return next(size for size in self.request_buckets if size >= count) if self.is_padded else count

    def padded_rows(self, count: int) -> int | None:
        return next(size for size in self.row_buckets if size >= count) if self.is_padded else None

    def fit(self, shape: Shape, num_requests: int, max_depth: int) -> Shape | None:
        """The shape cut so that drafting it for so many requests takes bounded scratch. The budget bounds the rest."""
        rows = MAX_ROUND_ROWS // num_requests
        # One more than `max_len` nodes may compete for the budget.
        nodes = min(self.max_rows, self.rule.max_len + 1) if self.rule.max_len > 1 else 1
        return shape.within(nodes, min(max_depth, self.max_depth, 2 * rows - 1), rows)

    def rule_for(self, num_requests: int) -> BudgetRule:
        return self.rule._replace(min_len=min(self.rule.min_len, self.max_rows // num_requests))

    def least_rows(self, load: BatchStats) -> int:
        """Rows that a drafting round spends outside the budget."""
        return load.num_requests * max(self.rule_for(self.padded_requests(load.num_requests)).min_len, 1)


class Planner(ABC):
    """`sources` are the drafters, and last the source that follows predictions."""

    curves: np.ndarray | None = None
    """Calibration for `kernels.merge_trees`, from a planner that learns from evidence."""
    wants_matching = False
    """Whether `BatchStats.matching` is worth finding out."""

    def __init__(self, sources: Sequence[Drafter], limits: Buckets, largest: Shape) -> None:
        self.sources, self.limits, self.largest = sources, limits, largest

    @abstractmethod
    def plan(self, load: BatchStats) -> Plan: ...

    @abstractmethod
    def possible_plans(self, load: BatchStats) -> list[Plan]:
        """Plans that between them have every shape and size that `plan` may give for this load."""

    def observe(self, plan: Plan, timing: Timing, feedback: DraftFeedback | None) -> None:  # noqa: B027 (optional)
        """Hears how a round went, if it has `curves`."""

    @cached_property
    def all_plans(self) -> list[Plan]:
        """One plan for each combination of graphs, largest first."""
        plans = {
            (plan.num_requests, plan.shapes, plan.num_rows): plan
            for count in range(1, self.limits.max_requests + 1)
            for load in (BatchStats(count, 0), BatchStats(count, count), BatchStats(count, count, has_predictions=True))
            for plan in self.possible_plans(load)
        }
        return sorted(plans.values(), key=lambda plan: (plan.num_rows, plan.num_requests, plan.depth), reverse=True)

    def plain(self, load: BatchStats) -> Plan:
        size, rows = self.limits.padded_requests(load.num_requests), self.limits.padded_rows(load.num_requests)
        return Plan(load, size, (None,) * len(self.sources), 0, rows)

    def _with_budget(self, load: BatchStats, shapes: tuple[Shape | None, ...], budget: int) -> Plan:
        """Unless the user has fixed the budget, it is raised to fill the padding."""
        limits, least = self.limits, self.limits.least_rows(load)
        budget = min(budget if limits.budget is None else limits.budget, limits.max_rows - least)
        nodes = min(max(shape.nodes for shape in shapes if shape), limits.rule.max_len)
        num_rows = limits.padded_rows(min(least + budget, load.num_requests * nodes))
        if num_rows and limits.budget is None:
            budget = max(budget, num_rows - least)
        return Plan(load, limits.padded_requests(load.num_requests), shapes, budget, num_rows)
