from dataclasses import dataclass

import numpy as np

_SHARE, _CATCH_UP_SHARE = 0.004, 0.02  # of the time
_LEAST_INTERVAL, _MOST_INTERVAL = 4, 100  # rounds


@dataclass
class Probes:
    """When to try an idle drafter again, or plain decoding, to find out whether it would pay by now."""

    _idle_rounds: int = 0
    _did_well: bool = False
    _fewest_requests: int = 1  # since it last drafted

    def note_use(self, num_requests: int) -> None:
        self._idle_rounds, self._did_well, self._fewest_requests = 0, False, num_requests

    def note_wait(self) -> None:
        """A round in which there was nothing to try still brings the next probe nearer."""
        self._idle_rounds += 1

    def is_due(self, cost: float, is_known: bool, num_requests: int) -> bool:
        """Asked once in each idle round. `cost` is what a probe adds to a round's time, as a share of it."""
        self._idle_rounds += 1
        interval = min(max(cost / _SHARE, _LEAST_INTERVAL), _MOST_INTERVAL)
        self._fewest_requests = min(self._fewest_requests, num_requests)
        if num_requests >= 2 * self._fewest_requests:  # most of the batch is new
            interval = _LEAST_INTERVAL
        if is_known and not self._did_well and self._idle_rounds < interval:
            return False
        self.note_use(num_requests)
        return True

    def note_result(self, chances: np.ndarray, hits: np.ndarray, catch_up_cost: float) -> None:
        """A probe that did clearly better than its chances said is followed up at once.

        One for which a draft model had much text to read, at `catch_up_cost` rounds' time, puts off the next.
        """
        self._idle_rounds = -int(catch_up_cost / _CATCH_UP_SHARE)
        expected = float(chances.sum())
        self._did_well = bool(hits.sum() > expected + max(0.5, 2 * expected**0.5 - 1))
