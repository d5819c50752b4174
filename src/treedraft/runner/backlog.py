"""The target's features from plain rounds, which resting drafters ingest later, many at once.

An ingest is some twenty small operations and reads its matrices whole, so it costs about as much for one row as for 32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_PATH
from treedraft.kernels.tables import Rows, Sequences


class Backlog:
    """Of consecutive rounds of one batch. It must be taken before any of their slots or pages serve another request."""

    def __init__(self, sequences: Sequences, max_rows: int) -> None:
        self._sequences, self._max_rows = sequences, max_rows
        self._features: list[Tensor] = []  # [N, taps * size] for each round

    def __bool__(self) -> bool:
        return bool(self._features)

    @property
    def is_full(self) -> bool:
        count = len(self._features)
        return count == MAX_PATH or (count + 1) * len(self._slots) > self._max_rows

    def takes(self, roots: Rows) -> bool:
        """Two plans may pad one batch differently."""
        return not self._features or len(roots.slots) == len(self._slots)

    def add(self, roots: Rows, streams: Sequence[Tensor]) -> None:
        """It copies them, since they may be a graph's results."""
        if not self._features:
            self._slots, self._firsts = roots.slots.clone(), roots.positions.clone()
        self._features.append(torch.cat(list(streams), 1))

    def take(self) -> tuple[Rows, Tensor, Tensor, Tensor]:
        """The arguments of `Drafter.ingest`, as if the rounds had been one pass over chunks of prompts."""
        features, self._features = self._features, []
        rows = kernels.chain_rows(self._sequences, self._slots, self._firsts, len(features))._replace(paths=None)
        return rows, torch.stack(features, 1).flatten(0, 1), self._slots, rows.starts[1:] - 1
