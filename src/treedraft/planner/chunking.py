"""How much of a prompt to put in a pass while other requests decode."""

from dataclasses import dataclass

import numpy as np

from treedraft.planner.cost_model import LatencyTable

_MOST_PASSES = 3  # that the backlog would take at a chunk's size
_SLACK = 1.15  # by which a larger chunk's rows may be dearer than the cheapest


@dataclass(frozen=True)
class PrefillCosts:
    passes: LatencyTable  # by the rows of a pass, at a short context
    key_seconds: float  # for each key that a prompt's row attends to
    sizes: np.ndarray  # of the passes to choose among, rising
    max_gap: float  # plain steps that a pass may take

    def most_rows(self, num_requests: int) -> int:
        """Of a pass in which so many requests decode."""
        return num_requests + self.chunk_rows(num_requests, num_requests, 0, _MOST_PASSES * int(self.sizes[-1]))

    def chunk_rows(self, num_requests: int, tree_rows: int, position: int, backlog: int) -> int:
        """For a prompt from `position` on: of the sizes within the gap, one whose rows add least to a pass."""
        least = max(self.sizes[0] // 2 + 1, tree_rows - num_requests)  # large trees must not starve a prompt
        sizes = self.sizes[self.sizes >= min(tree_rows + least, self.sizes[-1])]
        counts = sizes - tree_rows
        seconds = self.passes(sizes) + self.key_seconds * counts * (position + counts / 2)
        num_allowed = max((seconds <= self.max_gap * self.passes(num_requests)).sum(), 1)
        per_row = ((seconds - self.passes(tree_rows)) / counts.clip(1, backlog))[:num_allowed]
        cheap = np.flatnonzero(per_row <= _SLACK * per_row.min().clip(min=0))[-1]
        return int(counts[min(max(cheap, np.searchsorted(counts, backlog / _MOST_PASSES)), num_allowed - 1)])
