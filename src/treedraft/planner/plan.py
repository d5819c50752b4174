"""What the engine and a planner tell each other, and the planner for a tree that the user has pinned."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from treedraft.common.constants import MAX_CHILDREN, MAX_DEPTH, MAX_ROUND_ROWS
from treedraft.drafters.shape import TreeShape
from treedraft.kernels.tables import BudgetRule
from treedraft.planner.feedback import DraftFeedback

_REQUEST_BUCKETS = (1, 2, 4, 8, 16, 32, 64, 128, 256, 512)
_ROW_BUCKETS = (1, 2, 4, 8, 16, 32, 48, 64, 96, 128, 160, 192, 256, 320, 384, 448, 512, 768)

Shapes = tuple[TreeShape | None, ...]  # for each drafter; None proposes nothing
Survivals = Sequence[Sequence[float]]  # of each request's nodes, root first


class DrafterTraits(Protocol):
    """All that a planner knows of a `Drafter`."""

    is_neural: bool
    lazy_prefill: bool
    stops_early: bool
    follows_predictions: bool
    max_depth: int


class BatchStats(NamedTuple):
    """The batch that a round is planned for."""

    num_requests: int
    num_speculating: int
    has_predictions: bool = False
    context: int = 0  # tokens, over all requests
    match_chance: float = 0.0  # of the next token, by matching text; found out only if the planner `wants_matching`
    draft_lag: float = 0.0  # tokens that a draft model has yet to read, for each that the requests may still gain
    is_closed: bool = False  # all are of one call and none waits, so that it ends with its slowest request
    worths: Sequence[float] = ()  # then their `token_worths`, if there are at most SAMPLE and the planner wants them


@dataclass(frozen=True)
class Plan:
    stats: BatchStats
    num_requests: int  # with padding
    shapes: Shapes
    budget: int  # drafts to verify, over the whole batch
    num_rows: int | None  # with padding; None for as many as there are nodes
    is_probe: bool = False  # drafts, or does not, only to find out whether that would pay
    is_trial: bool = False  # verifies one draft more than seems to pay, to time that size again
    prefill_rows: int = 0  # of prompts, which the engine has added to the pass

    @property
    def sizes(self) -> tuple[int, Shapes, int | None]:
        """All that chooses its graphs."""
        return self.num_requests, self.shapes, self.num_rows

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
    """What every plan must respect."""

    max_requests: int
    max_rows: int
    is_padded: bool  # then sizes are rounded up to a few buckets, each of which can have its graphs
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
        return next(size for size in (0, *self.request_buckets) if size >= count) if self.is_padded else count

    def padded_rows(self, count: int) -> int | None:
        return next(size for size in self.row_buckets if size >= count) if self.is_padded else None

    def fit(self, shape: TreeShape, num_requests: int, max_depth: int) -> TreeShape | None:
        """The shape cut so that drafting it for so many requests takes bounded scratch. The budget bounds the rest."""
        rows = MAX_ROUND_ROWS // num_requests
        # One more than `max_len` nodes may compete for the budget.
        nodes = min(self.max_rows, self.rule.max_len + 1) if self.rule.max_len > 1 else 1
        return shape.within(nodes, min(max_depth, self.max_depth, 2 * rows - 1), rows)

    def rule_for(self, num_requests: int) -> BudgetRule:
        return self.rule.within(self.max_rows // num_requests)

    def least_rows(self, stats: BatchStats) -> int:
        """Rows that a drafting round spends outside the budget."""
        return stats.num_requests * max(self.rule_for(self.padded_requests(stats.num_requests)).min_len, 1)

    def most_rows(self, plan: Plan) -> int:
        """That its trees may have, without padding."""
        size = plan.stats.num_requests
        return min(self.least_rows(plan.stats) + plan.budget, size * plan.nodes) if plan.depth else size

    @property
    def max_mixed_rows(self) -> int:
        """Of the trees in a pass that has prompts too. Their logits are scratch that no graph shares."""
        return max(self.max_requests, self.max_rows // 2)


class Planner(ABC):
    calibration: np.ndarray | None = None
    """Curves for `kernels.merge_trees`, from a planner that learns from feedback."""
    wants_matching = False
    """Whether `BatchStats.match_chance` is worth finding out."""
    wants_worths = False
    """Likewise `BatchStats.worths`."""

    def __init__(self, drafters: Sequence[DrafterTraits], buckets: Buckets, largest: TreeShape) -> None:
        self.drafters, self.buckets, self.largest = drafters, buckets, largest

    @property
    def chooses_sizes(self) -> bool:
        """Or else the user has fixed the trees, the budget or the least that a request verifies."""
        return self.calibration is not None and self.buckets.budget is None and self.buckets.rule.min_len <= 1

    @abstractmethod
    def plan(self, stats: BatchStats) -> Plan: ...

    @abstractmethod
    def possible_plans(self, stats: BatchStats) -> list[Plan]:
        """Plans that between them have every shape and size that `plan` may give for this batch."""

    def revise(self, plan: Plan, read_survivals: Callable[[], Survivals]) -> Plan:
        """After drafting, settles what the plan left open. Reading the trees' survivals waits for the device."""
        return plan

    def studies(self, plan: Plan) -> bool:
        """Whether it wants to `observe` this round. Asked once for each."""
        return self.calibration is not None

    def observe(self, plan: Plan, timing: Timing, feedback: DraftFeedback | None) -> None:  # noqa: B027 (optional)
        """Hears how a round went."""

    @cached_property
    def all_plans(self) -> list[Plan]:
        """One plan for each combination of graphs, largest first."""
        plans = {
            plan.sizes: plan
            for count in range(1, self.buckets.max_requests + 1)
            for stats in (
                BatchStats(count, 0),
                BatchStats(count, count),
                BatchStats(count, count, has_predictions=True),
            )
            for plan in self.possible_plans(stats)
        }
        return sorted(plans.values(), key=lambda plan: (plan.num_rows, plan.num_requests, plan.depth), reverse=True)

    def plain(self, stats: BatchStats) -> Plan:
        size, rows = self.buckets.padded_requests(stats.num_requests), self.buckets.padded_rows(stats.num_requests)
        return Plan(stats, size, (None,) * len(self.drafters), 0, rows)

    def _with_budget(self, stats: BatchStats, shapes: Shapes, budget: int, is_probe: bool = False) -> Plan:
        """Unless the user has fixed the budget, it is raised to fill the padding."""
        buckets, least = self.buckets, self.buckets.least_rows(stats)
        budget = min(budget if buckets.budget is None else buckets.budget, buckets.max_rows - least)
        nodes = min(max(shape.nodes for shape in shapes if shape), buckets.rule.max_len)
        num_rows = buckets.padded_rows(min(least + budget, stats.num_requests * nodes))
        if num_rows and buckets.budget is None:
            budget = max(budget, num_rows - least)
        return Plan(stats, buckets.padded_requests(stats.num_requests), shapes, budget, num_rows, is_probe)


class PinnedPlanner(Planner):
    """Grows every tree to the shape that the user chose, as far as a round's rows allow."""

    def plan(self, stats: BatchStats) -> Plan:
        size = self.buckets.padded_requests(stats.num_requests)
        shapes = [
            self.buckets.fit(self.largest, size, each.max_depth)
            if each.follows_predictions <= stats.has_predictions
            else None
            for each in self.drafters
        ]
        if not (stats.num_speculating and any(shapes) and stats.num_requests < self.buckets.max_rows):
            return self.plain(stats)
        return self._with_budget(stats, tuple(shapes), stats.num_requests * self.largest.nodes)

    def possible_plans(self, stats: BatchStats) -> list[Plan]:
        return [self.plan(stats)]
