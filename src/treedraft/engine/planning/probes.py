from dataclasses import dataclass

import numpy as np

_SHARE = 0.004  # of the time
_LEAST_INTERVAL = 4  # rounds


@dataclass
class Probes:
    """When to let an idle source draft again, to find out whether it would pay by now."""

    _idle_rounds: int = 0
    _did_well: bool = False

    def note_use(self) -> None:
        self._idle_rounds = 0

    def is_due(self, cost: float, is_known: bool) -> bool:
        """Asked once in each idle round. `cost` is what a probe adds to a round's time, as a share of it."""
        self._idle_rounds += 1
        if is_known and not self._did_well and self._idle_rounds < max(cost / _SHARE, _LEAST_INTERVAL):
            return False
        self._idle_rounds, self._did_well = 0, False
        return True

    def note_result(self, chances: np.ndarray, hits: np.ndarray) -> None:
        """A probe that did clearly better than its chances said is followed up at once."""
        expected = float(chances.sum())
        self._did_well = bool(hits.sum() > expected + max(0.5, 2 * expected**0.5 - 1))
