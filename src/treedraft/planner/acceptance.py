"""How many tokens a budget is expected to gain, from the survivals of recent rounds."""

import numpy as np

from treedraft.planner.feedback import DraftFeedback

_BINS = 32  # of survival, four to each halving
_MEMORY = 16  # rounds of one request; a larger sample is forgotten sooner
_RECORD = 32  # rounds of one request, over which first guesses are held against their chances
_ENOUGH = 6  # rounds of one request, to judge a drafter by


class AcceptanceModel:
    """Histograms of one request's survivals, by level: the neural depth that it takes to find a node.

    Level 0 is what the other drafters find. Levels below the deepest that was drafted drift from what was last seen of
    them to an extrapolation. That runs high, so they are drafted again in time, but not in every other round.
    """

    def __init__(self, max_depth: int, neural_drafters: int) -> None:
        self._neural = neural_drafters
        self._cells = np.zeros((3, max_depth + 1, _BINS))  # nodes, their survivals, and those weighted by worth
        self._reach = np.ones(max_depth + 1)  # the survival of all that neural drafters find at each depth
        self._last_rounds, self._samples = [0, 0], [0, 0]  # when level 0, and the others, were last seen; how often
        self._record = np.zeros(2)  # of the neural drafters' first guesses: the sum of their chances, and the hits

    def is_settled(self, neural: bool) -> bool:
        """Until then it is probed in every round, so that a bad start does not shelve a good drafter."""
        return self._samples[neural] >= _ENOUGH

    def learn(self, feedback: DraftFeedback, depth: int, now: int) -> None:
        """`depth` is how deep the neural drafters drafted, in round number `now`."""
        survivals = feedback.survivals
        levels = np.where(feedback.drafters & ~self._neural, 0, feedback.depths)
        cells = levels * _BINS + (-4 * np.log2(survivals.clip(min=1e-30))).astype(int).clip(0, _BINS - 1)
        weights = None, survivals, survivals * feedback.worths
        seen = np.reshape([np.bincount(cells, each, self._cells[0].size) for each in weights], self._cells.shape)
        for neural, rows in (False, slice(1)), (True, slice(1, depth + 1)):
            sample = sum(
                bool(mask & self._neural if neural else mask & ~self._neural) for mask in feedback.drafter_bits
            )
            if sample == 0:
                continue
            last, self._last_rounds[neural] = self._last_rounds[neural], now
            self._samples[neural] += sample
            # The past counts for less after a pause, and for new requests, which the last batch's stragglers would hold
            # to shallow trees. A small sample never rules alone, or one probe would set the plan.
            staleness = max((now - last) * sample**0.5 / _MEMORY, feedback.novelty)
            weight = max(min(staleness, 1 - 0.6 / sample**0.5), sample / self._samples[neural])
            self._cells[:, rows] += weight * (seen[:, rows] / sample - self._cells[:, rows])
            if neural:
                found = feedback.drafters & self._neural > 0
                reach = np.bincount(feedback.depths[found], survivals[found], depth + 1)[rows]
                before = max(self._reach[depth], 1e-30)
                self._reach[rows] += weight * (reach / sample - self._reach[rows])
                drift = max((now - last) / (_MEMORY * sample**0.5), feedback.novelty, sample / self._samples[neural])
                self._extrapolate(depth, self._reach[depth] / before, drift)
                first = found & feedback.reached & (feedback.depths == 1)
                promised, hits = np.array([survivals[first], feedback.accepted[first]]) @ feedback.weights[first]
                self._record = self._record * (1 - 1 / _RECORD) ** sample + (promised, hits)

    def expected(self, levels: list[range], drafts: np.ndarray) -> np.ndarray:
        """For each range of levels, the worth of what is accepted when a request verifies its best `drafts`."""
        counts, survivals, worths = self._cells.reshape(3, -1)
        order = (-survivals / counts.clip(min=1e-30)).argsort()
        cell_levels = order // _BINS
        # Far less than its promise at the first level means the same again at each further one.
        credit = self._credit()
        worths = worths[order] * np.where(cell_levels > 0, credit * min(2 * credit, 1) ** (cell_levels - 1.0), 1)
        bounds = np.array([(each.start, each.stop) for each in levels])
        used = (cell_levels >= bounds[:, :1]) & (cell_levels < bounds[:, 1:])
        totals = np.zeros((2, len(levels), len(order) + 1))
        totals[:, :, 1:] = (used * counts[order]).cumsum(1), (used * worths).cumsum(1)
        return np.array([np.interp(drafts, *curve) for curve in totals.swapaxes(0, 1)])

    def _credit(self) -> float:
        """Below 1 only while hits fall clearly short: calibration takes dozens of rounds to doubt a sure drafter."""
        promised, hits = self._record
        return min((hits + 2 * hits**0.5 + 1) / max(promised, 1e-30), 1)

    def _extrapolate(self, depth: int, change: float, drift: float) -> None:
        """This depth's reach has just moved by the factor `change`. The more it did, the less the past counts."""
        ratio = min(self._reach[depth] / max(self._reach[depth - 1], 1e-30), 1)
        factors = ratio ** np.arange(1, len(self._reach) - depth)
        kept, below = max(1 - max(drift, abs(change - 1)), 0), slice(depth + 1, None)
        self._reach[below] = kept * change * self._reach[below] + (1 - kept) * self._reach[depth] * factors
        counts, sums = self._cells[0], self._cells[1:]
        counts[below] = kept * counts[below] + (1 - kept) * counts[depth]
        sums[:, below] = kept * change * sums[:, below] + (1 - kept) * sums[:, depth, None] * factors[:, None]
