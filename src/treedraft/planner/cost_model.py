"""The time of a round, as a sum of curves that are measured at start-up and corrected while running."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain, combinations
from typing import Any, NamedTuple

import numpy as np

from treedraft.planner.plan import BatchStats, Plan, Shapes, Timing

_PACE_RATE, _CURVE_RATE = 0.25, 0.1
_PROBE_RATE = 0.5  # of a plain round that was run only to be timed; they are too rare to learn from slowly
_LARGEST_ERROR = 0.25  # a stall elsewhere on the machine teaches nothing
_CLEARLY_QUICKER = 0.88
_DEAREST_LEVEL = 1.5  # times a drafter's first
_LONG_TEXT = 1024
_FAR = 1e9  # times a table's last size: one more point there carries the proportion


class LatencyTable:
    """Seconds at some sizes: straight between them and from 0, and in proportion beyond the last."""

    def __init__(self, seconds: Mapping[int, float]) -> None:
        points = [(0, 0.0), *((size, max(time, 1e-15)) for size, time in sorted(seconds.items()))]
        self._sizes, self._seconds = np.array([*points, np.multiply(points[-1], _FAR)]).T.copy()
        self._indices = np.arange(len(points) + 1.0).clip(max=len(points) - 1)

    def __call__(self, size: Any) -> Any:
        """Of one size, or of an array of them."""
        return np.interp(size, self._sizes, self._seconds)

    def correct(self, size: float, error: float) -> None:
        """Raises the curve at this size by about this share."""
        below, share = divmod(float(np.interp(size, self._sizes, self._indices)), 1)
        self._seconds[int(below)] *= 1 + error * (1 - share)
        self._seconds[int(below) + 1] *= 1 + error * share
        self._seconds[-1] = self._seconds[-2] * _FAR

    def rise_through(self, size: float) -> None:
        """Lowers smaller sizes and raises larger ones, until the whole curve rises."""
        at_size, split = self(size), self._sizes.searchsorted(size)
        below, above = self._seconds[:split][::-1], self._seconds[split:]
        below[:], above[:] = np.minimum.accumulate(below).clip(max=at_size), np.maximum.accumulate(above).clip(at_size)


def without_stalls(seconds: Mapping[int, float], convex_from: float) -> LatencyTable:
    """Lowers the times that must have been disturbed: no size is slower than a larger one, nor above a chord."""
    chords = [pair for pair in combinations(sorted(seconds), 2) if pair[0] >= convex_from]

    def least(size: int) -> float:
        between = [float(np.interp(size, (a, b), (seconds[a], seconds[b]))) for a, b in chords if a < size < b]
        return min(between + [time for more, time in seconds.items() if more >= size])

    return LatencyTable({size: least(size) for size in seconds})


class DrafterCosts(NamedTuple):
    """By the number of requests."""

    first: LatencyTable  # of drafting one level, or any number if it is not neural
    further: LatencyTable


@dataclass
class CostModel:
    rows: LatencyTable  # the target's pass, sampling and commit, at a short context
    requests: LatencyTable
    context: LatencyTable  # by the tokens in all contexts
    row_context: LatencyTable  # by the tokens that all rows beyond the roots attend to
    select: LatencyTable
    drafters: Sequence[DrafterCosts]
    pace: float = 1.0  # follows what slows everything alike, and so keeps it out of the curves

    def drafting(self, num_requests: int, choices: Sequence[Shapes]) -> np.ndarray:
        """For each of the choices."""
        seconds = [table(num_requests) for table in self._draft_tables()]
        return self.pace * np.dot([_draft_counts(shapes) for shapes in choices], seconds)

    def verifying(self, stats: BatchStats, num_rows: Any) -> Any:
        """For one number of rows, or for an array of them."""
        return self.pace * sum(table(size) for table, size, _ in self._verify_terms(stats, num_rows))

    def reading(self, drafter: int) -> float:
        """For a draft model to read one token of a long text: the target's time, in the ratio of their steps."""
        return self.pace * self.rows(_LONG_TEXT) / _LONG_TEXT * self.drafters[drafter].first(1) / self.rows(1)

    def learn(self, plan: Plan, timing: Timing) -> None:
        share = timing.verify_seconds / self.verifying(plan.stats, timing.num_rows)
        if share < 1 / 2:  # a busy spell has ended; left to the curves, each one would raise the pace for good
            self.pace = max(self.pace * share, min(self.pace, 1))
        elif plan.is_trial and share < _CLEARLY_QUICKER:  # if that was luck, the size is used and so soon corrected
            self.rows.correct(timing.num_rows, share - 1)
        phases = [(self._verify_terms(plan.stats, timing.num_rows), timing.verify_seconds)]
        if plan.depth:
            counts = zip(self._draft_tables(), _draft_counts(plan.shapes), strict=True)
            phases.append(
                ([(table, plan.num_requests, count) for table, count in counts if count], timing.draft_seconds)
            )
        rate = _PROBE_RATE if plan.is_probe and not plan.depth else _CURVE_RATE
        expected = excess = 0.0
        for terms, seconds in phases:
            parts = [self.pace * count * float(table(size)) for table, size, count in terms]
            total = sum(parts)
            error = min(max(seconds / total - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
            # Nothing makes work much quicker than it is, so then it was the measurement at start-up that stalled.
            correction = seconds / total - 1 if seconds < total / 2 else rate * error
            for (table, size, _), part in zip(terms, parts, strict=True):
                table.correct(size, correction * part / total)
            expected, excess = expected + total, excess + total * error
        self.pace *= 1 + _PACE_RATE * excess / expected
        if plan.is_probe:
            self._bound_further_levels(plan.num_requests)

    def _bound_further_levels(self, size: int) -> None:
        """A probe times only the first. Others that start-up timed in a stall would never be drafted, or corrected."""
        for first, further in self.drafters:
            most = _DEAREST_LEVEL * (self.select(size) + first(size))  # only their sum is ever timed
            further.correct(size, min(most / further(size) - 1, 0))

    def _draft_tables(self) -> list[LatencyTable]:
        return [self.select, *chain(*self.drafters)]

    def _verify_terms(self, stats: BatchStats, num_rows: Any) -> list[tuple[LatencyTable, Any, int]]:
        """Each table, the size to read it at, and how often it counts."""
        attended = stats.context * (num_rows / stats.num_requests - 1)
        return [
            (self.rows, num_rows, 1),
            (self.requests, stats.num_requests, 1),
            (self.context, stats.context, 1),
            (self.row_context, attended, 1),
        ]


def _draft_counts(shapes: Shapes) -> list[int]:
    """How often each of `_draft_tables` counts."""
    return [any(shapes), *chain(*((1, shape.depth - 1) if shape else (0, 0) for shape in shapes))]
