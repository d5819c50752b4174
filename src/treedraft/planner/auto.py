"""`tree="auto"`: the depth and budget with the most expected tokens a second, chosen anew for every round."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treedraft.planner.acceptance import AcceptanceModel
from treedraft.planner.calibration import Calibration
from treedraft.planner.cost_model import CostModel
from treedraft.planner.feedback import DraftFeedback
from treedraft.planner.plan import BatchStats, Buckets, DrafterTraits, Plan, Planner, Timing
from treedraft.planner.probes import Probes
from treedraft.planner.search_space import DraftConfig, SearchSpace

# By which another choice must beat the present one, and drafting must beat plain decoding. Noise decides closer calls.
_MARGIN = 0.005
# Of plain decoding's time. A draft model that needs more to catch up is not even probed, since a probe reads it all.
_MOST_READING = 0.5
# Of n requests that gain g drafts a round, the slowest gains about this times sqrt(g log n) fewer, over a short reply.
_BAD_LUCK = 0.08


class Comparison(NamedTuple):
    """Of the choices for a batch."""

    best: int
    speed_up: float  # that it promises over plain decoding, if that is a choice
    budgets: list[int]  # the best for each, or what its probe verifies
    costs: list[float]  # what each would add to the round's time, as a share of it
    seconds: np.ndarray  # [choices, row counts]
    could_pay: bool  # a fine neural drafter, in place of ours


class AutoPlanner(Planner):
    """What both policies share: the search over depths and budgets, and learning from each round."""

    costs: CostModel  # measured once the engine can run
    _study_seconds = 0.0  # that learning from a probe adds to it, unless that is hidden behind the device's work

    def __init__(self, drafters: Sequence[DrafterTraits], buckets: Buckets, max_nodes: int, free_rows: int) -> None:
        self.space = SearchSpace(drafters, buckets, max_nodes, free_rows)
        super().__init__(drafters, buckets, self.space.largest)
        self._neural = sum(drafter.is_neural << index for index, drafter in enumerate(drafters))
        self._calibration = Calibration(len(drafters))
        self.calibration = self._calibration.curves
        self._acceptance = AcceptanceModel(self.space.deepest, self._neural)
        self._probes = {is_neural: Probes() for is_neural in (True, False)}
        self._present = range(0)  # the levels of the latest best choice
        self._num_rounds = 0

    def observe(self, plan: Plan, timing: Timing, feedback: DraftFeedback | None) -> None:
        self._num_rounds += 1
        if not plan.prefill_rows:  # or prompts would be learned as rounds
            self.costs.learn(plan, timing)
        self._calibration.forget()
        if feedback is None:
            return
        depth = self._neural_depth(plan)
        self._acceptance_for(plan.stats).learn(feedback, depth, self._num_rounds)
        self._calibration.learn(feedback)
        if plan.is_probe:
            catch_up = timing.catch_up_seconds / timing.verify_seconds
            reached = feedback.reached
            self._probes[depth > 0].note_result(feedback.chances[reached], feedback.accepted[reached], catch_up)

    def possible_plans(self, stats: BatchStats) -> list[Plan]:
        drafting = [choice.shapes for choice in self.space.choices(stats) if choice.levels]
        if not drafting:
            return [self.plain(stats)]
        budgets = (self.space.row_counts(stats) - self.buckets.least_rows(stats)).tolist()
        plans = [self._with_budget(stats, shapes, budgets[0]) for shapes in drafting]
        return [self.plain(stats), *plans, *(self._with_budget(stats, drafting[-1], budget) for budget in budgets)]

    def _choices(self, stats: BatchStats) -> list[DraftConfig]:
        choices = self.space.choices(stats)
        if stats.draft_lag and self._reading(stats) * self._plain_rate(stats) > _MOST_READING:
            return [choice for choice in choices if not choice.depth] or choices
        return choices

    def _compare(self, stats: BatchStats, choices: Sequence[DraftConfig]) -> Comparison:
        size, rows = stats.num_requests, self.space.row_counts(stats)
        drafting = self.costs.drafting(self.buckets.padded_requests(size), [choice.shapes for choice in choices])
        verifying, plain_rate = self.costs.verifying(stats, rows), self._plain_rate(stats)
        verifying = verifying.clip(min=size / plain_rate)  # or drift could make useless drafts look like a saving
        # These are [choices, row counts].
        accepted = self._expected(stats, [choice.levels for choice in choices], (rows - size) / stats.num_speculating)
        if stats.is_closed:
            accepted = (accepted - _BAD_LUCK * np.sqrt(math.log(size) * accepted)).clip(min=0)
        seconds = drafting[:, None] + verifying
        all_rates = (size + stats.num_speculating * accepted) / seconds
        picks, rates = all_rates.argmax(1), all_rates.max(1)

        if stats.draft_lag:
            rates = 1 / (1 / rates + self._reading(stats) * np.array([choice.depth > 0 for choice in choices]))
        if not choices[0].levels:
            rates[0] = (1 + _MARGIN) * plain_rate
        best = int((rates * [1 + _MARGIN * (choice.levels == self._present) for choice in choices]).argmax())
        self._present = choices[best].levels
        added = drafting - drafting[best] + [self._study_seconds * (choice.depth > 0) for choice in choices]
        if self.buckets.is_padded and not choices[best].levels:
            # The root's draw shows whether first guesses were right, so a neural drafter's probe needs no more rows.
            picks *= [not choice.depth for choice in choices]
            added += (verifying[picks] - size / plain_rate).clip(min=0)
        budgets, speed_up = rows[picks] - self.buckets.least_rows(stats), rates[best] / plain_rate
        costs = added / seconds[best].min()
        speed_up, could_pay = math.inf if choices[0].levels else speed_up, self._could_pay(stats, choices, seconds)
        return Comparison(best, speed_up, budgets.tolist(), costs.tolist(), seconds, could_pay)

    def _choose(self, stats: BatchStats, choices: Sequence[DraftConfig], compared: Comparison) -> int:
        """The best choice, or a probe."""
        acceptance = self._acceptance_for(stats)
        for is_neural, probes in self._probes.items():
            using = [index for index, each in enumerate(choices) if (each.depth if is_neural else each.matches_text)]
            if compared.best in using:
                probes.note_use()
            elif using and is_neural and not compared.could_pay:
                if probes.is_overdue():
                    return using[0]
            elif using and probes.is_due(compared.costs[using[0]], acceptance.is_settled(is_neural)):
                return using[0]
        return compared.best

    def _could_pay(self, stats: BatchStats, choices: Sequence[DraftConfig], seconds: np.ndarray) -> bool:
        return True

    def _plan_of(self, stats: BatchStats, choice: DraftConfig, budget: int, is_probe: bool) -> Plan:
        return self._with_budget(stats, choice.shapes, budget, is_probe) if choice.levels else self.plain(stats)

    def _acceptance_for(self, stats: BatchStats) -> AcceptanceModel:
        return self._acceptance

    def _expected(self, stats: BatchStats, levels: list[range], drafts: np.ndarray) -> np.ndarray:
        return self._acceptance_for(stats).expected(levels, drafts)

    def _neural_depth(self, plan: Plan) -> int:
        pairs = zip(plan.shapes, self.drafters, strict=True)
        return max((shape.depth for shape, drafter in pairs if shape and drafter.is_neural), default=0)

    def _plain_rate(self, stats: BatchStats) -> float:
        size = stats.num_requests
        return size / self.costs.verifying(stats, self.buckets.padded_rows(size) or size)

    def _reading(self, stats: BatchStats) -> float:
        """Seconds of draft models' prefill for each token gained, since it serves all the rounds that are left."""
        return stats.draft_lag * sum(self.costs.reading(i) for i, each in enumerate(self.drafters) if each.lazy_prefill)


class PlanAheadPlanner(AutoPlanner):
    """For a GPU: the depth and the budget come from earlier rounds alone, so the host never waits."""

    def __init__(self, drafters: Sequence[DrafterTraits], buckets: Buckets) -> None:
        super().__init__(drafters, buckets, max_nodes=64, free_rows=2 if buckets.has_experts else 32)

    def plan(self, stats: BatchStats) -> Plan:
        choices = self._choices(stats)
        if not choices[-1].levels:
            return self.plain(stats)
        compared = self._compare(stats, choices)
        chosen = self._choose(stats, choices, compared)
        return self._plan_of(stats, choices[chosen], compared.budgets[chosen], chosen != compared.best)
