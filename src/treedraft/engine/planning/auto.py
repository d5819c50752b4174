"""`tree="auto"`: the depth and budget with the most expected tokens a second, chosen anew for every round."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import Shape
from treedraft.engine.planning.calibration import Calibration
from treedraft.engine.planning.costs import Costs
from treedraft.engine.planning.evidence import Evidence
from treedraft.engine.planning.gains import Gains
from treedraft.engine.planning.plan import Limits, Load, Plan, Planner, Timing
from treedraft.limits import MAX_DEPTH

_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12)
_DEEPEST = 10  # for a neural drafter without a limit of its own
_MATCH_DEPTH, _MATCHES = 16, 4  # for the sources that match text
_MARGIN = 0.005  # by which another depth must beat the present one
_PROBE_SHARE = 0.004  # of the time, spent on finding out whether an idle source would pay
_PROBE_INTERVAL = 4  # fewest rounds between probes that fail


class Choice(NamedTuple):
    shapes: tuple[Shape | None, ...]
    depth: int  # of the neural sources
    levels: range  # of `Gains`; empty for plain decoding


class AutoPlanner(Planner):
    costs: Costs  # measured once the engine can run

    def __init__(self, sources: Sequence[Drafter], limits: Limits) -> None:
        nodes = max(64 if limits.is_padded else 32, limits.rule.min_len)
        limited = (
            source.max_depth if source.max_depth < MAX_DEPTH else _DEEPEST for source in sources if source.is_neural
        )
        deepest = max(limited, default=0)
        super().__init__(sources, limits, Shape(max(deepest, _MATCH_DEPTH), 8, nodes, 8))
        self._depths = [depth for depth in _DEPTHS if depth < deepest] + [deepest] * (deepest > 0)
        self._neural = sum(source.is_neural << index for index, source in enumerate(sources))
        self._calibration = Calibration(len(sources))
        self.curves = self._calibration.curves
        # Matches come in bursts, during which a neural drafter adds little. Only a CPU can look ahead without waiting.
        self.wants_matching = not limits.is_padded
        self._gains = [Gains(deepest, self._neural) for _ in range(3)]
        self._choices: dict[tuple[int, bool], list[Choice]] = {}
        self._levels = range(0)  # of the last plan that was no probe
        self._num_rounds = 0
        self._idle_rounds, self._probe_hit = [0, 0], [False, False]  # of the sources that match text, and the neural

    def plan(self, load: Load) -> Plan:
        choices = self.choices(load)
        if not choices[-1].levels:
            return self.plain(load)
        gains, size = self._gains[load.matching], self.limits.padded_requests(load.num_requests)
        rows = self._row_counts(load)
        drafts = (rows - load.num_requests) / load.num_speculating
        tokens = load.num_requests + load.num_speculating * gains.expected(
            [choice.levels for choice in choices], drafts
        )
        drafting = np.array([self.costs.drafting(size, choice.shapes) for choice in choices])
        seconds = drafting[:, None] + self.costs.verifying(load, rows)
        rates = tokens / seconds
        scores = rates.max(1) * [1 + _MARGIN * (choice.levels == self._levels) for choice in choices]
        if not choices[0].levels:
            plain_rate = load.num_requests / self.costs.verifying(load, self.plain(load).num_rows or load.num_requests)
            scores[0] = plain_rate * (1 + _MARGIN * (1 + (not self._levels)))
        best = int(scores.argmax())
        self._levels = choices[best].levels

        probe = self._probe(choices, best, gains, (drafting - drafting[best]) / seconds[best].min())
        index = best if probe is None else probe
        if not choices[index].levels:
            return self.plain(load)
        plan = self._with_budget(load, choices[index].shapes, int(rows[rates[index].argmax()] - self._least_rows(load)))
        if not self.limits.is_padded and self.limits.budget is None:  # there, this round's own survivals can be read
            plan = replace(plan, budget=len(rows) - 1, seconds=seconds[index])
        return replace(plan, is_probe=probe is not None)

    def observe(self, plan: Plan, timing: Timing, evidence: Evidence | None) -> None:
        self._num_rounds += 1
        self.costs.learn(plan, timing)
        self._calibration.forget()
        if evidence is not None:
            shapes = [
                shape for shape, source in zip(plan.shapes, self.sources, strict=True) if shape and source.is_neural
            ]
            depth = max((shape.depth for shape in shapes), default=0)
            self._gains[plan.load.matching].learn(evidence, depth, self._num_rounds)
            self._calibration.learn(evidence)
            if plan.is_probe:  # a probe that did better than expected is followed up at once
                new = evidence.tried & (evidence.sources & ~self._neural == 0 if depth else evidence.sources > 0)
                expected = evidence.chances[new].sum()
                self._probe_hit[depth > 0] = evidence.hit[new].sum() > expected + max(0.5, 2 * expected**0.5 - 1)

    def possible_plans(self, load: Load) -> list[Plan]:
        drafting = [choice.shapes for choice in self.choices(load) if choice.levels]
        if not drafting:
            return [self.plain(load)]
        budgets = (self._row_counts(load) - self._least_rows(load)).tolist()
        plans = [self._with_budget(load, shapes, budgets[0]) for shapes in drafting]
        return [self.plain(load), *plans, *(self._with_budget(load, drafting[-1], budget) for budget in budgets)]

    def choices(self, load: Load) -> list[Choice]:
        """From the least drafting to the most."""
        key = self.limits.padded_requests(load.num_requests), load.has_predictions
        if key not in self._choices:
            self._choices[key] = self._list_choices(*key)
        return self._choices[key] if load.num_speculating else [Choice((), 0, range(0))]

    def _list_choices(self, size: int, has_predictions: bool) -> list[Choice]:
        nodes = min(self.limits.nodes_each(size), self.largest.nodes)
        # A level is as wide as the drafter's pass can be at no extra cost.
        width = min(max((64 if self.limits.is_padded else 2) // size, 1), 8)
        choices = [Choice((None,) * len(self.sources), 0, range(0))]
        for depth in (depth for depth in (0, *self._depths) if depth < nodes):
            neural, matching = Shape(depth, max(width, 4), nodes, width), Shape(_MATCH_DEPTH, _MATCHES, nodes, _MATCHES)
            shapes = [
                (neural if source.is_neural else matching).within(nodes, source.max_depth) for source in self.sources
            ]
            if not has_predictions:
                shapes[-1] = None
            if any(shapes):
                matches_text = any(
                    shape and not source.is_neural for shape, source in zip(shapes, self.sources, strict=True)
                )
                choices.append(Choice(tuple(shapes), depth, range(0 if matches_text else 1, depth + 1)))
        # Predictions are always followed, and what the user has asked to verify must be drafted.
        min_len = self.limits.rule_for(size).min_len
        if min_len > 1 or self.limits.budget:
            enough = [
                each for each in choices if any(each.shapes) and each.depth * max(width, 4) >= max(min_len - 1, 1)
            ]
            return enough or choices[-1:]
        if self.limits.budget == 0:
            return choices[:1]
        return choices[1:] if has_predictions and len(choices) > 1 else choices

    def _row_counts(self, load: Load) -> np.ndarray:
        """The sizes that a drafting round may have."""
        limits, least = self.limits, self._least_rows(load)
        size = limits.padded_requests(load.num_requests)
        most = min(
            load.num_requests * min(limits.nodes_each(size), self.largest.nodes, limits.rule.max_len), limits.max_rows
        )
        if limits.budget is not None:
            return np.array([min(least + limits.budget, most)])
        if not limits.is_padded:
            return np.arange(least, most + 1)
        # Each size is a graph to capture, so those that nothing would choose are left out.
        most = max(min(most, max(16 * size, 128)), least)
        counts = [count for count in limits.row_buckets if count >= least and (count >= 16 or count >= most)]
        return np.array([count for count, before in zip(counts, [0, *counts], strict=False) if before < most])

    def _probe(self, choices: list[Choice], best: int, gains: Gains, extra: np.ndarray) -> int | None:
        """The choice to try instead of the best, if some source is idle and it is time to look at it again.

        `extra` is what each choice would add to the round's time, as a share of it.
        """
        for is_neural in (True, False):
            using = [
                index for index, choice in enumerate(choices) if (choice.depth if is_neural else 0 in choice.levels)
            ]
            self._idle_rounds[is_neural] = 0 if not using or best in using else self._idle_rounds[is_neural] + 1
            if self._idle_rounds[is_neural]:
                is_due = self._idle_rounds[is_neural] >= max(extra[using[0]] / _PROBE_SHARE, _PROBE_INTERVAL)
                if is_due or self._probe_hit[is_neural] or not gains.is_settled(is_neural):
                    self._idle_rounds[is_neural], self._probe_hit[is_neural] = 0, False
                    return using[0]
        return None
