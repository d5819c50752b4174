"""`tree="auto"`: the depth and budget with the most expected tokens a second, chosen anew for every round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import Shape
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

    def __init__(self, sources: Sequence[Drafter], limits: Buckets) -> None:
        self.space = SearchSpace(sources, limits)
        super().__init__(sources, limits, self.space.largest)
        self._neural = sum(source.is_neural << index for index, source in enumerate(sources))
        self._calibration = Calibration(len(sources))
        self.curves = self._calibration.curves
        # Matches come in bursts, during which a neural drafter adds little. Only a CPU can look ahead without waiting.
        self.wants_matching = not limits.is_padded
        self._gains = [AcceptanceModel(self.space.deepest, self._neural) for _ in range(3)]  # by `BatchStats.matching`
        # What it adds to a match is noisy, and stays as last seen while it rests. What it finds by itself is a floor.
        self._neural_alone = (
            AcceptanceModel(self.space.deepest, self._neural) if self.wants_matching and self._neural else None
        )
        # A draft model's levels are dear, so there it also chooses their number as it goes.
        self._deepens = [source.reads_text for source in sources if source.is_neural] == [True]
        self._deepens &= limits.rule.min_len <= 1 and not (limits.is_padded or limits.has_ranks)
        self._trust = Trust()
        self._probes = {is_neural: Probes() for is_neural in (True, False)}
        self._plain_probes = Probes()
        self._present = range(0)  # the levels of the latest best choice
        self._num_rounds = 0

    def plan(self, load: BatchStats) -> Plan:
        choices, size = self.space.choices(load), load.num_requests
        plain_rate = size / self.costs.verifying(load, self.limits.padded_rows(size) or size)
        # For each token gained, since catching up serves all the rounds that the requests have left.
        reading = load.backlog * sum(self.costs.reading(i) for i, each in enumerate(self.sources) if each.reads_text)
        if reading * plain_rate > _MOST_READING:
            choices = [choice for choice in choices if not choice.depth] or choices
        if not choices[-1].levels:
            return self.plain(load)
        if self.wants_matching and not (load.matching or choices[-1].depth or choices[0].levels):  # nobody has a guess
            self._probes[False].note_wait()
            self._plain_probes.note_use(size)
            return self.plain(load)
        gains, rows = self._gains[load.matching], self.space.row_counts(load)
        # tokens, seconds and rates are [choices, row counts].
        levels, drafts = [choice.levels for choice in choices], (rows - size) / load.num_speculating
        accepted = gains.expected(levels, drafts)
        if self._neural_alone:
            accepted = np.maximum(accepted, self._neural_alone.expected(levels, drafts))
        tokens = size + load.num_speculating * accepted
        drafting = np.array([self.costs.drafting(self.limits.padded_requests(size), each.shapes) for each in choices])
        seconds = drafting[:, None] + self.costs.verifying(load, rows)
        rates = tokens / seconds

        scores = 1 / (1 / rates.max(1) + [reading if choice.depth else 0 for choice in choices])
        if not choices[0].levels:
            scores[0] = (1 + _MARGIN) * plain_rate
        best = int((scores * [1 + _MARGIN * (choice.levels == self._present) for choice in choices]).argmax())
        self._present = choices[best].levels
        chosen = self._best_or_probe(load, choices, best, (drafting - drafting[best]) / seconds[best].min())
        if not choices[chosen].levels:
            self._plain_probes.note_use(size)
            return self.plain(load)
        if chosen == best and not choices[0].levels and self._is_plain_due(load, scores[best] / plain_rate):
            return replace(self.plain(load), is_probe=True)

        budget = int(rows[rates[chosen].argmax()]) - self.limits.least_rows(load)
        plan = replace(self._with_budget(load, choices[chosen].shapes, budget), is_probe=chosen != best)
        if self.limits.is_padded or self.limits.budget is not None:
            return plan
        plan = replace(plan, budget=len(rows) - 1, seconds=seconds[chosen])  # a CPU can read this round's survivals
        if self._deepens and choices[chosen].depth and not plan.is_probe:
            return self._with_open_depth(plan, choices[-1], seconds[chosen] - drafting[chosen])
        return plan

    def observe(self, plan: Plan, timing: Timing, feedback: DraftFeedback | None) -> None:
        self._num_rounds += 1
        self.costs.learn(plan, timing)
        self._calibration.forget()
        if feedback is None:
            return
        depths = [
            shape.depth for shape, source in zip(plan.shapes, self.sources, strict=True) if shape and source.is_neural
        ]
        self._gains[plan.load.matching].learn(feedback, max(depths, default=0), self._num_rounds)
        if self._neural_alone and depths:
            self._neural_alone.learn(neural := feedback.of(self._neural), max(depths), self._num_rounds)
            self._trust.learn(neural)
        self._calibration.learn(feedback)
        if plan.is_probe:
            catch_up = timing.catch_up_seconds / timing.verify_seconds
            probed = feedback.reached & (feedback.sources & ~self._neural == 0) if depths else feedback.reached
            self._probes[bool(depths)].note_result(feedback.chances[probed], feedback.hit[probed], catch_up)

    def possible_plans(self, load: BatchStats) -> list[Plan]:
        drafting = [choice.shapes for choice in self.space.choices(load) if choice.levels]
        if not drafting:
            return [self.plain(load)]
        budgets = (self.space.row_counts(load) - self.limits.least_rows(load)).tolist()
        plans = [self._with_budget(load, shapes, budgets[0]) for shapes in drafting]
        return [self.plain(load), *plans, *(self._with_budget(load, drafting[-1], budget) for budget in budgets)]

    def _with_open_depth(self, plan: Plan, deepest: DraftConfig, verifying: np.ndarray) -> Plan:
        def shapes(**changes: Any) -> tuple[Shape | None, ...]:
            pairs = zip(deepest.shapes, self.sources, strict=True)
            return tuple(replace(shape, **changes) if shape and source.is_neural else shape for shape, source in pairs)

        one, two = (self.costs.drafting(plan.num_requests, shapes(depth=depth)) for depth in (1, 2))
        early_stop = EarlyStop(
            plan.num_requests, plan.load.num_speculating, verifying + one, two - one, self._trust.ratio
        )
        return replace(plan, shapes=shapes(should_continue=early_stop), early_stop=early_stop)

    def _is_plain_due(self, load: BatchStats, speed_up: float) -> bool:
        """A CPU's times drift, and while drafting goes on, nothing else would time what it has to beat."""
        if self.limits.is_padded or speed_up > _DOUBTFUL:
            return False
        return self._plain_probes.is_due(1 - 1 / speed_up, True, load.num_requests)

    def _best_or_probe(self, load: BatchStats, choices: Sequence[DraftConfig], best: int, costs: np.ndarray) -> int:
        """`costs` is what each choice would add to the round's time, as a share of it."""
        gains = self._gains[load.matching]
        for is_neural, probes in self._probes.items():
            using = [index for index, each in enumerate(choices) if (each.depth if is_neural else each.matches_text)]
            if best in using:
                probes.note_use(load.num_requests)
            elif using and probes.is_due(costs[using[0]], gains.is_settled(is_neural), load.num_requests):
                return using[0]
        return best
