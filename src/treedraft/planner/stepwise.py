"""The policy for a CPU, which can read this round's matches, levels and survivals without waiting."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain, repeat
from typing import Any

import numpy as np

from treedraft.planner.acceptance import AcceptanceModel
from treedraft.planner.auto import AutoPlanner, Comparison
from treedraft.planner.feedback import DraftFeedback
from treedraft.planner.plan import BatchStats, Buckets, DrafterTraits, Plan, Shapes, Survivals, Timing
from treedraft.planner.probes import Probes
from treedraft.planner.search_space import DraftConfig

_COPYING = 0.7  # the chance at which a match is taken for copying: four to nine tokens long
_DOUBTFUL = 1.3  # a speed-up that a stale time for plain decoding could have made up
_NEXT_CHANCE = 0.75  # that a drafter is expected to give the best child of a node that it has yet to expand
_MISSES, _REST = 8, 15  # after so many misses in a row, weak matches that do not pay wait for these rounds
_TRUST_MEMORY, _TRIAL_INTERVAL = 32, 48  # rounds
# Learning from a round takes about a millisecond, so of quick rounds only one in so many seconds is studied.
_STRIDE_SECONDS, _LONGEST_STRIDE = 0.08, 10
_COPYING_STUDIES = 150  # rounds: how sure a long match is decides a tree's size, and takes that many to learn
_PLAIN_STUDIES = 20  # for which a comparison is kept, since plain rounds teach little
_RAMP = 4  # studied rounds for each step by which the stride grows at first
_FINE_CHANCE = 0.9  # of a drafter about as good as any

Draft = tuple[float, float]  # its survival, and what a token of its request is worth


class StepwisePlanner(AutoPlanner):
    """Looks for a match before it plans, stops a drafter level by level, and sets the budget after drafting."""

    wants_matching = wants_worths = True
    _study_seconds = 0.002  # with the comparison that follows

    def __init__(self, drafters: Sequence[DrafterTraits], buckets: Buckets) -> None:
        super().__init__(drafters, buckets, max_nodes=32, free_rows=2)
        # Matches come in bursts, during which a neural drafter adds little.
        self._with_match, self._when_copying = (AcceptanceModel(self.space.deepest, self._neural) for _ in range(2))
        # What it adds to a match is noisy, and stays as last seen while it rests. What it finds by itself is a floor.
        self._neural_alone = AcceptanceModel(self.space.deepest, self._neural)
        self._stops_early = [drafter.stops_early for drafter in drafters if drafter.is_neural] == [True]
        self._stops_early &= buckets.rule.min_len <= 1 and not buckets.has_ranks
        # Sums of calibrated and of raw chances. By raw ones alone, a poor drafter's tree would grow too deep.
        self._trust = [1.0, 1.0]
        self._plain_probes = Probes()
        self._misses = self._rest = 0
        self._stride, self._unstudied = 1, 0  # rounds from one that is studied to the next, and since the last
        self._until_trial, self._num_copying = _TRIAL_INTERVAL, 0
        self._outlooks: dict[object, tuple[Comparison, float]] = {}
        # What `plan` leaves for `revise`: the round's time for each budget, and the neural drafter's depth.
        self._seconds: list[float] | None = None
        self._early_stop: EarlyStop | None = None

    def plan(self, stats: BatchStats) -> Plan:
        choices = self._choices(stats)
        if not choices[-1].levels:
            return self.plain(stats)
        self._rest -= 1
        has_guess = stats.match_chance >= _COPYING if self._rest >= 0 else stats.match_chance > 0
        if not (has_guess or choices[-1].depth or choices[0].levels):  # spare the search
            self._probes[False].note_wait()
            self._plain_probes.note_use()
            return self.plain(stats)
        compared, level_seconds = self._outlook(stats, choices)
        chosen = self._choose(stats, choices, compared)
        choice, is_probe = choices[chosen], chosen != compared.best
        if self._misses >= _MISSES and (is_probe or not choice.levels):
            self._rest = _REST
        if not choice.levels:
            self._plain_probes.note_use()
            return self.plain(stats)
        # A CPU's times drift, and while drafting goes on, nothing else would time what it has to beat.
        if not is_probe and compared.speed_up <= _DOUBTFUL and self._plain_probes.is_due(1 - 1 / compared.speed_up):
            return replace(self.plain(stats), is_probe=True)
        if self.buckets.budget is not None:
            return self._plan_of(stats, choice, compared.budgets[chosen], is_probe)
        shapes, self._seconds, self._early_stop = choice.shapes, compared.seconds[chosen].tolist(), None
        if self._stops_early and choice.depth and not is_probe:
            spared = (choice.depth - 1) * level_seconds
            self._seconds = [time - spared for time in self._seconds]
            self._early_stop = EarlyStop(stats, self._seconds, level_seconds, self._trust[0] / self._trust[1])
            shapes = self._with_neural(choices[-1].shapes, should_continue=self._early_stop)
        return Plan(stats, stats.num_requests, shapes, len(self._seconds) - 1, None, is_probe)

    def revise(self, plan: Plan, read_survivals: Callable[[], Survivals]) -> Plan:
        seconds, self._seconds, shapes, added = self._seconds, None, plan.shapes, 0.0
        if seconds is None:
            return plan
        if early_stop := self._early_stop:
            shapes = self._with_neural(shapes, depth=early_stop.depth, should_continue=None)
            added = early_stop.added_seconds
        survivals, least = read_survivals(), max(self.buckets.rule_for(plan.num_requests).min_len, 1)
        trees = list(_with_worths(survivals, plan.stats))
        given = sum(worth * sum(row[:least]) for row, worth in trees)
        drafts = [(survival, worth) for row, worth in trees for survival in row[least:]]
        budget, _ = _best_budget(given, drafts, seconds, added)
        # A size that was timed at a bad moment would otherwise never be used, and so never be timed again.
        is_trial = self._until_trial <= 0 and budget < min(len(drafts), len(seconds) - 1)
        return Plan(plan.stats, plan.num_requests, shapes, budget + is_trial, None, plan.is_probe, is_trial)

    def studies(self, plan: Plan) -> bool:
        self._unstudied, self._until_trial = self._unstudied + 1, self._until_trial - 1
        is_copying = plan.depth > 0 and plan.stats.match_chance >= _COPYING
        self._num_copying += is_copying
        is_early = is_copying and self._num_copying <= _COPYING_STUDIES
        return self._unstudied >= self._stride or is_early or self._is_news(plan)

    def observe(self, plan: Plan, timing: Timing, feedback: DraftFeedback | None) -> None:
        lifetime = math.ceil(self._stride / 3) if feedback else _PLAIN_STUDIES
        if self._is_news(plan) or self._num_rounds % lifetime == 0:
            self._outlooks.clear()
        before = self.costs.rows(timing.num_rows)
        super().observe(plan, timing, feedback)
        if plan.is_trial:  # one that found a size much cheaper is followed up at once
            self._until_trial = 0 if self.costs.rows(timing.num_rows) < 0.95 * before else _TRIAL_INTERVAL
        quickness = round(_STRIDE_SECONDS / (self.costs.pace * self.costs.rows(plan.num_requests)))
        self._stride, self._unstudied = max(min(quickness, _LONGEST_STRIDE, 1 + self._num_rounds // _RAMP), 1), 0
        if not plan.prefill_rows:  # trials bring down again what a stall has raised
            self.costs.rows.rise_through(timing.num_rows)
        if feedback:
            self._misses, self._rest = (0, 0) if feedback.accepted.any() else (self._misses + 1, self._rest)
        if feedback and (depth := self._neural_depth(plan)):
            self._neural_alone.learn(neural := feedback.of(self._neural), depth, self._num_rounds)
            if (reached := neural.reached).any():
                pairs = zip(self._trust, (neural.chances, neural.raw_chances), strict=True)
                self._trust = [old * (1 - 1 / _TRUST_MEMORY) + float(new[reached].sum()) for old, new in pairs]

    def _is_news(self, plan: Plan) -> bool:
        if not plan.depth:
            return plan.is_probe
        is_neural = self._neural_depth(plan) > 0
        is_unknown = not self._acceptance_for(plan.stats).is_settled(is_neural)
        return plan.is_probe or plan.is_trial or is_unknown or (is_neural and self._misses >= _MISSES // 2)

    def _outlook(self, stats: BatchStats, choices: Sequence[DraftConfig]) -> tuple[Comparison, float]:
        """With the time of a further level. Between quick rounds little is learned, so it serves for several."""
        lag = stats.draft_lag and round(2 * math.log2(stats.draft_lag))
        key = stats[:3], stats.is_closed, self._acceptance_for(stats), len(choices), lag
        if key not in self._outlooks:
            level_seconds = 0.0
            if self._stops_early and choices[-1].depth:
                shapes = [self._with_neural(choices[-1].shapes, depth=depth) for depth in (1, 2)]
                level_seconds = float(np.diff(self.costs.drafting(stats.num_requests, shapes))[0])
            self._outlooks[key] = self._compare(stats, choices), level_seconds
        return self._outlooks[key]

    def _could_pay(self, stats: BatchStats, choices: Sequence[DraftConfig], seconds: np.ndarray) -> bool:
        """Once arithmetic bounds a pass, a draft's row costs nearly what its token saves."""
        depths = np.array([choice.depth for choice in choices])
        levels = np.arange(seconds.shape[1] - 1) // stats.num_speculating + 1  # of each further row's draft
        gains = np.insert(_FINE_CHANCE**levels * (levels <= depths[:, None]), 0, stats.num_requests, 1).cumsum(1)
        return bool(((seconds / gains)[depths > 0] + self._reading(stats) < 1 / self._plain_rate(stats)).any())

    def _acceptance_for(self, stats: BatchStats) -> AcceptanceModel:
        if stats.match_chance >= _COPYING:
            return self._when_copying
        return self._with_match if stats.match_chance else self._acceptance

    def _expected(self, stats: BatchStats, levels: list[range], drafts: np.ndarray) -> np.ndarray:
        accepted = super()._expected(stats, levels, drafts)
        return np.maximum(accepted, self._neural_alone.expected(levels, drafts)) if self._neural else accepted

    def _with_neural(self, shapes: Shapes, **changes: Any) -> Shapes:
        pairs = zip(shapes, self.drafters, strict=True)
        return tuple(replace(shape, **changes) if shape and drafter.is_neural else shape for shape, drafter in pairs)


class EarlyStop:
    """One round's `TreeShape.should_continue`: another level must raise the round's expected tokens a second."""

    def __init__(self, stats: BatchStats, seconds: Sequence[float], level_seconds: float, trust: float) -> None:
        """`seconds` is the round's time for each budget, with one level. `trust` scales raw chances."""
        self.depth, self.added_seconds = 1, 0.0
        self._stats, self._seconds, self._level_seconds, self._trust = stats, seconds, level_seconds, trust
        self._found: list[Draft] = []

    def __call__(self, survivals: Survivals) -> bool:
        """From the raw survivals [B, children] of the latest level. Requests that speculate come first."""
        scale, hoped, size = self._trust**self.depth, [], self._stats.num_requests
        for children, worth in _with_worths(survivals[: self._stats.num_speculating], self._stats):
            level = [(min(survival * scale, 1), worth) for survival in children]
            self._found += level
            hoped.append((max(level)[0] * _NEXT_CHANCE * self._trust, worth))
        _, now = _best_budget(size, self._found, self._seconds, self.added_seconds)
        _, then = _best_budget(size, self._found + hoped, self._seconds, self.added_seconds + self._level_seconds)
        if then > now:
            self.depth, self.added_seconds = self.depth + 1, self.added_seconds + self._level_seconds
        return then > now


def _with_worths(survivals: Survivals, stats: BatchStats) -> Iterator[tuple[Sequence[float], float]]:
    return zip(survivals, chain(stats.worths, repeat(1)), strict=False)


def _best_budget(given: float, drafts: list[Draft], seconds: Sequence[float], added: float) -> tuple[int, float]:
    """And its tokens a second. It goes to the best survivals, whatever their worth.

    `seconds` is for each budget from 0. This runs in every round, on so few numbers that NumPy's calls would cost more.
    """
    tokens = accumulate((survival * worth for survival, worth in sorted(drafts, reverse=True)), initial=given)
    rates = [count / (time + added) for count, time in zip(tokens, seconds, strict=False)]
    return rates.index(best := max(rates)), best
