"""How much of a prompt to put in a pass while other requests decode."""

from dataclasses import dataclass

import numpy as np

from treedraft.planner.cost_model import LatencyTable

_NEARLY_FREE = 1.4  # plain steps: up to here a pass mostly waits for the weights
_SPREAD = 3  # a pass takes at least this share of the backlog, as a divisor


@dataclass(frozen=True)
class PrefillCosts:
    passes: LatencyTable  # by the rows of a pass, at a short context
    key_seconds: float  # for each key that a prompt's row attends to
    sizes: np.ndarray  # of the passes to choose among, rising: multiples of a GEMM's tile
    max_gap: float  # plain steps that a pass may take

    def most_rows(self, num_requests: int) -> int:
        """Of a pass in which so many requests decode."""
        return num_requests + self.chunk_rows(num_requests, num_requests, 0, _SPREAD * int(self.sizes[-1]))

    def chunk_rows(self, num_requests: int, tree_rows: int, position: int, backlog: int) -> int:
        """For a prompt from `position` on. A short backlog is spread over several passes, to ride on their weights."""
        sizes = self.sizes[self.sizes >= min(tree_rows + self.sizes[0] // 2 + 1, self.sizes[-1])]
        counts, step = sizes - tree_rows, self.passes(num_requests)
        seconds = self.passes(sizes) + self.key_seconds * counts * (position + counts / 2)
        wanted = max((seconds <= _NEARLY_FREE * step).sum() - 1, np.searchsorted(counts, backlog / _SPREAD))
        return int(counts[max(min(wanted, (seconds <= self.max_gap * step).sum() - 1), 0)])
