"""The time of a round, as a sum of curves that are measured at start-up and corrected while running."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from treedraft.drafters.shape import TreeShape
from treedraft.planner.plan import BatchStats, Plan, Timing

_PACE_RATE, _CURVE_RATE = 0.25, 0.1
_PROBE_RATE = 0.5  # of a plain round that was run only to be timed
_LARGEST_ERROR = 0.25  # a stall elsewhere on the machine teaches nothing
_LONG_TEXT = 1024


class LatencyTable:
    """Seconds at some sizes: straight between them and from 0, and in proportion beyond the last.

    Every round reads and corrects several at single sizes, where a call of NumPy costs more than the arithmetic.
    """

    def __init__(self, seconds: Mapping[int, float]) -> None:
        self._sizes = [0, *sorted(seconds)]
        self._seconds = [0.0, *(max(seconds[size], 1e-15) for size in sorted(seconds))]

    def __call__(self, size: Any) -> Any:
        """Of one size, or of an array of them."""
        if isinstance(size, np.ndarray):
            return np.interp(size, self._sizes, self._seconds) * np.maximum(size / self._sizes[-1], 1)
        return sum(self._seconds[index] * share for index, share in self._around(size)) * max(size / self._sizes[-1], 1)

    def correct(self, size: float, error: float) -> None:
        """Raises the curve at this size by about this share."""
        for index, share in self._around(size):
            self._seconds[index] *= 1 + error * share

    def rise_through(self, size: float) -> None:
        """Makes no smaller size slower than this one, and no larger one quicker."""
        at_size, points = self(size), zip(self._sizes, self._seconds, strict=True)
        self._seconds = [min(time, at_size) if each < size else max(time, at_size) for each, time in points]

    def _around(self, size: float) -> list[tuple[int, float]]:
        """The index of the point on each side, and its share in the value between them."""
        above = bisect_left(self._sizes, size, 1, len(self._sizes) - 1)
        share = min((size - self._sizes[above - 1]) / (self._sizes[above] - self._sizes[above - 1]), 1)
        return [(above - 1, 1 - share), (above, share)]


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


_Work = list[tuple[LatencyTable, Any, float]]  # a curve, the size to read it at, and a multiple


@dataclass
class CostModel:
    rows: LatencyTable  # the target's pass, sampling and commit, at a short context
    requests: LatencyTable
    context: LatencyTable  # by the tokens in all contexts
    row_context: LatencyTable  # by the tokens that all rows beyond the roots attend to
    select: LatencyTable
    drafters: Sequence[DrafterCosts]
    pace: float = 1.0  # follows what slows everything alike, and so keeps it out of the curves

    def drafting(self, num_requests: int, shapes: Sequence[TreeShape | None]) -> float:
        return self._total(self._draft_work(num_requests, shapes))

    def verifying(self, stats: BatchStats, num_rows: Any) -> Any:
        """For one number of rows, or for an array of them."""
        return self._total(self._verify_work(stats, num_rows))

    def reading(self, drafter: int) -> float:
        """For a draft model to read one token of a long text: the target's time, in the ratio of their steps."""
        return self.pace * self.rows(_LONG_TEXT) / _LONG_TEXT * self.drafters[drafter].first(1) / self.rows(1)

    def learn(self, plan: Plan, timing: Timing) -> None:
        phases = [(self._verify_work(plan.stats, timing.num_rows), timing.verify_seconds)]
        if plan.depth:
            phases.append((self._draft_work(plan.num_requests, plan.shapes), timing.draft_seconds))
        rate = _PROBE_RATE if plan.is_probe and not plan.depth else _CURVE_RATE
        expected = excess = 0.0
        for work, seconds in phases:
            total = self._total(work)
            error = min(max(seconds / total - 1, -_LARGEST_ERROR), _LARGEST_ERROR)
            # Nothing makes work much quicker than it is, so then it was the measurement at start-up that stalled.
            correction = seconds / total - 1 if seconds < total / 2 else rate * error
            for curve, size, multiple in work:
                curve.correct(size, correction * self.pace * multiple * curve(size) / total)
            expected, excess = expected + total, excess + total * error
        self.pace *= 1 + _PACE_RATE * excess / expected
        if plan.num_rows is None:  # a CPU, whose drift could make drafts that are never right look like a saving
            self.rows.rise_through(timing.num_rows)

    def _draft_work(self, num_requests: int, shapes: Sequence[TreeShape | None]) -> _Work:
        work: _Work = [(self.select, num_requests, 1)] if any(shapes) else []
        for costs, shape in zip(self.drafters, shapes, strict=True):
            if shape:
                work += [(costs.first, num_requests, 1), (costs.further, num_requests, shape.depth - 1)]
        return work

    def _verify_work(self, stats: BatchStats, num_rows: Any) -> _Work:
        attended = stats.context * (num_rows / stats.num_requests - 1)
        return [
            (self.rows, num_rows, 1),
            (self.requests, stats.num_requests, 1),
            (self.context, stats.context, 1),
            (self.row_context, attended, 1),
        ]

    def _total(self, work: _Work) -> Any:
        return self.pace * sum(multiple * curve(size) for curve, size, multiple in work)
