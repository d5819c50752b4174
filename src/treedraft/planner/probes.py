import math
from dataclasses import dataclass

import numpy as np

_SHARE, _CATCH_UP_SHARE = 0.004, 0.02  # of the time
_LEAST_INTERVAL, _MOST_INTERVAL = 4, 100  # rounds; the most is before any back-off
_PATIENCE, _MOST_BACKOFF = 4, 3  # so many failures in a row add one more interval, up to so many times the first


@dataclass
class Probes:
    """When to try an idle drafter again, or plain decoding, to find out whether it would pay by now."""

    _idle_rounds: int = 0
    _did_well: bool = False
    _failures: int = 0
    _is_tried: bool = False

    def note_use(self) -> None:
        self._idle_rounds, self._did_well, self._failures = 0, False, 0

    def note_wait(self) -> None:
        """A round in which there was nothing to try still brings the next probe nearer, since matches may be rare."""
        self._idle_rounds += 1

    def is_due(self, cost: float, is_known: bool = True) -> bool:
        """Asked once in each idle round. `cost` is what a probe adds to a round's time, as a share of it."""
        self._idle_rounds += 1
        backoff = min(1 + self._failures / _PATIENCE, _MOST_BACKOFF)
        interval = max(backoff * min(cost / _SHARE, _MOST_INTERVAL), _LEAST_INTERVAL)
        if is_known and not self._did_well and self._idle_rounds < interval:
            return False
        self._idle_rounds, self._did_well = 0, False
        return True

    def is_overdue(self) -> bool:
        """Asked instead of `is_due`, where only its costs could change the plan: start-up may have timed them badly."""
        self._did_well = False
        return self.is_due(math.inf, self._is_tried)

    def note_result(self, chances: np.ndarray, hits: np.ndarray, catch_up_cost: float) -> None:
        """A probe that did clearly better than its chances said is followed up at once, or recovery would take many.

        One for which a draft model had much text to read, at `catch_up_cost` rounds' time, puts off the next: a useless
        one would otherwise read every prompt.
        """
        self._idle_rounds, self._is_tried = -int(catch_up_cost / _CATCH_UP_SHARE), True
        expected = float(chances.sum())
        self._did_well = bool(hits.sum() > expected + max(0.5, 2 * expected**0.5 - 1))
        self._failures = 0 if self._did_well else self._failures + 1
