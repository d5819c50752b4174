"""How deep a draft model goes, decided level by level. Only a CPU can read a level's chances without waiting."""

import numpy as np
from torch import Tensor

from treedraft.planner.feedback import DraftFeedback

_NEXT_CHANCE = 0.75  # that a drafter is expected to give the best child of a node that it has yet to expand
_MEMORY = 32  # rounds


class Trust:
    """The ratio of calibrated chances to raw ones, since a tree is not calibrated until it has grown."""

    def __init__(self) -> None:
        self._sums = np.ones(2)

    def learn(self, feedback: DraftFeedback) -> None:
        if (reached := feedback.reached).any():
            self._sums *= 1 - 1 / _MEMORY
            self._sums += feedback.chances[reached].sum(), feedback.raw_chances[reached].sum()

    @property
    def ratio(self) -> float:
        return float(self._sums[0] / self._sums[1])


class EarlyStop:
    """One round's `TreeShape.should_continue`: another level must raise the round's expected tokens a second."""

    def __init__(
        self, num_requests: int, num_speculating: int, seconds: np.ndarray, level_seconds: float, trust: float
    ) -> None:
        """`seconds` is the round's time for each budget, if it drafts one level."""
        self.depth = 1
        self.seconds = seconds
        """For the depth reached."""
        self._num_requests, self._num_speculating = num_requests, num_speculating
        self._level_seconds, self._trust = level_seconds, trust
        self._found = np.zeros(len(seconds) - 1)  # survivals, with enough zeros for any budget

    def __call__(self, survivals: Tensor) -> bool:
        """From the raw survivals [B, children] of the latest level. Requests that speculate come first."""
        level = np.minimum(survivals.numpy()[: self._num_speculating] * self._trust**self.depth, 1)
        self._found = np.append(self._found, level)
        hoped = np.append(self._found, level.max(1) * _NEXT_CHANCE * self._trust)
        longer = self.seconds + self._level_seconds
        if not self._best_rate(hoped, longer) > self._best_rate(self._found, self.seconds):
            return False
        self.depth, self.seconds = self.depth + 1, longer
        return True

    def _best_rate(self, survivals: np.ndarray, seconds: np.ndarray) -> float:
        best = np.sort(survivals)[::-1][: len(seconds) - 1]
        return float((np.append(self._num_requests, best).cumsum() / seconds).max())
