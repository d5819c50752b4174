"""What a round shows about its drafts, whether or not they were verified."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treedraft.kernels.tables import Merged
from treedraft.limits import MAX_PATH


@dataclass(frozen=True)
class Evidence:
    """The candidates of a sample of the batch's requests, flat."""

    masks: Sequence[int]  # for each of those requests, the sources that drafted
    kinds: np.ndarray  # of the candidate's request, for calibration
    sources: np.ndarray
    depths: np.ndarray
    raw_chances: np.ndarray
    chances: np.ndarray
    survivals: np.ndarray
    tried: np.ndarray  # its parent was accepted, so the right token for its place is known
    hit: np.ndarray  # it was tried, and holds that token

    @staticmethod
    def gather(
        cells: Tensor, masks: Sequence[int], kinds: Sequence[int], gained: Sequence[Sequence[int]]
    ) -> "Evidence":
        """From `Merged` cells, and for each of their requests the tokens that it went on to gain."""
        merged = Merged.of(cells[:, : len(masks)])
        live = merged.tokens.numpy() >= 0
        requests = live.nonzero()[0]
        tokens, parents, chances, raw_chances, depths, sources = (field.numpy()[live] for field in merged)
        flat = (live.cumsum() - 1).reshape(live.shape)
        above = np.where(parents < 0, len(tokens), flat[requests, parents])  # the roots share one extra place

        truth = np.full((len(masks), MAX_PATH), -1)
        for row, drawn in zip(truth, gained, strict=True):
            row[: len(drawn)] = drawn
        right = truth[requests, depths - 1]
        # Products along paths, by doubling the distance that each node has covered.
        survivals, hit, ancestors = (
            np.append(chances, 1),
            np.append(tokens == right, True),
            np.append(above, len(tokens)),
        )
        for _ in range(int(depths.max(initial=0)).bit_length()):
            survivals, hit, ancestors = survivals * survivals[ancestors], hit & hit[ancestors], ancestors[ancestors]
        tried = hit[above] & (right >= 0)
        return Evidence(
            masks, np.asarray(kinds)[requests], sources, depths, raw_chances, chances, survivals[:-1], tried, hit[:-1]
        )
