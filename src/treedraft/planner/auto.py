"""`tree="auto"`: the depth and budget with the most expected tokens a second, chosen anew for every round."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import TreeShape
from treedraft.planner.acceptance import AcceptanceModel
from treedraft.planner.calibration import Calibration
from treedraft.planner.cost_model import CostModel
from treedraft.planner.early_stop import EarlyStop, Trust
from treedraft.planner.feedback import DraftFeedback
from treedraft.planner.plan import BatchStats, Buckets, Plan, Planner, Timing
from treedraft.planner.probes import Probes
from treedraft.planner.search_space import DraftConfig, SearchSpace

_MARGIN = 0.005  # by which another choice must beat the present one, and drafting must beat plain decoding
_DOUBTFUL = 1.3  # a speed-up that a CPU's stale time for plain decoding could have made up
_MOST_READING = 0.5  # of plain decoding's time; a draft model that needs more to catch up is not even probed


class AutoPlanner(Planner):
    costs: CostModel  # measured once the engine can run

    def __init__(self, drafters: Sequence[Drafter], buckets: Buckets) -> None:
        self.space = SearchSpace(drafters, buckets)
        super().__init__(drafters, buckets, self.space.largest)
        self._neural = sum(drafter.is_neural << index for index, drafter in enumerate(drafters))
        self._calibration = Calibration(len(drafters))
        self.calibration = self._calibration.curves
        # Matches come in bursts, during which a neural drafter adds little. Only a CPU can look ahead without waiting.
        self.wants_matching = not buckets.is_padded
        self._gains = [AcceptanceModel(self.space.deepest, self._neural) for _ in range(3)]  # by `BatchStats.matching`
        # What it adds to a match is noisy, and stays as last seen while it rests. What it finds by itself is a floor.
        self._neural_alone = (
            AcceptanceModel(self.space.deepest, self._neural) if self.wants_matching and self._neural else None
        )
        # A draft model's levels are dear, so there it also chooses their number as it goes.
        self._deepens = [drafter.lazy_prefill for drafter in drafters if drafter.is_neural] == [True]
        self._deepens &= buckets.rule.min_len <= 1 and not (buckets.is_padded or buckets.has_ranks)
        self._trust = Trust()
        self._probes = {is_neural: Probes() for is_neural in (True, False)}
        self._plain_probes = Probes()
        self._present = range(0)  # the levels of the latest best choice
        self._num_rounds = 0

    def plan(self, stats: BatchStats) -> Plan:
        choices, size = self.space.choices(stats), stats.num_requests
        plain_rate = size / self.costs.verifying(stats, self.buckets.padded_rows(size) or size)
        # For each token gained, since catching up serves all the rounds that the requests have left.
        reading = stats.draft_lag * sum(
            self.costs.reading(i) for i, each in enumerate(self.drafters) if each.lazy_prefill
        )
        if reading * plain_rate > _MOST_READING:
            choices = [choice for choice in choices if not choice.depth] or choices
        if not choices[-1].levels:
            return self.plain(stats)
        if self.wants_matching and not (stats.matching or choices[-1].depth or choices[0].levels):  # nobody has a guess
            self._probes[False].note_wait()
            self._plain_probes.note_use(size)
            return self.plain(stats)
        gains, rows = self._gains[stats.matching], self.space.row_counts(stats)
        # tokens, seconds and rates are [choices, row counts].
        levels, drafts = [choice.levels for choice in choices], (rows - size) / stats.num_speculating
        accepted = gains.expected(levels, drafts)
        if self._neural_alone:
            accepted = np.maximum(accepted, self._neural_alone.expected(levels, drafts))
        tokens = size + stats.num_speculating * accepted
        drafting = np.array([self.costs.drafting(self.buckets.padded_requests(size), each.shapes) for each in choices])
        seconds = drafting[:, None] + self.costs.verifying(stats, rows)
        rates = tokens / seconds

        scores = 1 / (1 / rates.max(1) + [reading if choice.depth else 0 for choice in choices])
        if not choices[0].levels:
            scores[0] = (1 + _MARGIN) * plain_rate
        best = int((scores * [1 + _MARGIN * (choice.levels == self._present) for choice in choices]).argmax())
        self._present = choices[best].levels
        chosen = self._best_or_probe(stats, choices, best, (drafting - drafting[best]) / seconds[best].min())
        if not choices[chosen].levels:
            self._plain_probes.note_use(size)
            return self.plain(stats)
        if chosen == best and not choices[0].levels and self._is_plain_due(stats, scores[best] / plain_rate):
            return replace(self.plain(stats), is_probe=True)

        budget = int(rows[rates[chosen].argmax()]) - self.buckets.least_rows(stats)
        plan = replace(self._with_budget(stats, choices[chosen].shapes, budget), is_probe=chosen != best)
        if self.buckets.is_padded or self.buckets.budget is not None:
            return plan
        plan = replace(plan, budget=len(rows) - 1, seconds=seconds[chosen])  # a CPU can read this round's survivals
        if self._deepens and choices[chosen].depth and not plan.is_probe:
            return self._with_open_depth(plan, choices[-1], seconds[chosen] - drafting[chosen])
        return plan

    def revise(self, plan: Plan, read_survivals: Callable[[], np.ndarray]) -> Plan:
        plan = plan.as_drafted()
        if plan.seconds is None:
            return plan
        survivals, given = read_survivals(), max(self.buckets.rule_for(plan.num_requests).min_len, 1)
        best = np.sort(survivals[:, given:], None)[::-1][: plan.budget]
        tokens = survivals[:, :given].sum() + np.append(0, best.cumsum())
        return replace(plan, budget=int((tokens / plan.seconds[: len(tokens)]).argmax()), seconds=None)

    def observe(self, plan: Plan, timing: Timing, feedback: DraftFeedback | None) -> None:
        self._num_rounds += 1
        if not plan.prefill_rows:  # or prompts would be learned as rounds
            self.costs.learn(plan, timing)
        self._calibration.forget()
        if feedback is None:
            return
        depths = [
            shape.depth
            for shape, drafter in zip(plan.shapes, self.drafters, strict=True)
            if shape and drafter.is_neural
        ]
        self._gains[plan.stats.matching].learn(feedback, max(depths, default=0), self._num_rounds)
        if self._neural_alone and depths:
            self._neural_alone.learn(neural := feedback.of(self._neural), max(depths), self._num_rounds)
            self._trust.learn(neural)
        self._calibration.learn(feedback)
        if plan.is_probe:
            catch_up = timing.catch_up_seconds / timing.verify_seconds
            probed = feedback.reached & (feedback.sources & ~self._neural == 0) if depths else feedback.reached
            self._probes[bool(depths)].note_result(feedback.chances[probed], feedback.hit[probed], catch_up)

    def possible_plans(self, stats: BatchStats) -> list[Plan]:
        drafting = [choice.shapes for choice in self.space.choices(stats) if choice.levels]
        if not drafting:
            return [self.plain(stats)]
        budgets = (self.space.row_counts(stats) - self.buckets.least_rows(stats)).tolist()
        plans = [self._with_budget(stats, shapes, budgets[0]) for shapes in drafting]
        return [self.plain(stats), *plans, *(self._with_budget(stats, drafting[-1], budget) for budget in budgets)]

    def _with_open_depth(self, plan: Plan, deepest: DraftConfig, verifying: np.ndarray) -> Plan:
        def shapes(**changes: Any) -> tuple[TreeShape | None, ...]:
            pairs = zip(deepest.shapes, self.drafters, strict=True)
            return tuple(
                replace(shape, **changes) if shape and drafter.is_neural else shape for shape, drafter in pairs
            )

        one, two = (self.costs.drafting(plan.num_requests, shapes(depth=depth)) for depth in (1, 2))
        early_stop = EarlyStop(
            plan.num_requests, plan.stats.num_speculating, verifying + one, two - one, self._trust.ratio
        )
        return replace(plan, shapes=shapes(should_continue=early_stop), early_stop=early_stop)

    def _is_plain_due(self, stats: BatchStats, speed_up: float) -> bool:
        """A CPU's times drift, and while drafting goes on, nothing else would time what it has to beat."""
        if self.buckets.is_padded or speed_up > _DOUBTFUL:
            return False
        return self._plain_probes.is_due(1 - 1 / speed_up, True, stats.num_requests)

    def _best_or_probe(self, stats: BatchStats, choices: Sequence[DraftConfig], best: int, costs: np.ndarray) -> int:
        """`costs` is what each choice would add to the round's time, as a share of it."""
        gains = self._gains[stats.matching]
        for is_neural, probes in self._probes.items():
            using = [index for index, each in enumerate(choices) if (each.depth if is_neural else each.matches_text)]
            if best in using:
                probes.note_use(stats.num_requests)
            elif using and probes.is_due(costs[using[0]], gains.is_settled(is_neural), stats.num_requests):
                return using[0]
        return best
