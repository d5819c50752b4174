"""What a round shows about its drafts, whether or not they were verified."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from treedraft.engine.request import Request
from treedraft.kernels.tables import Merged
from treedraft.limits import MAX_PATH

SAMPLE = 32  # most requests of a round that the planner hears about
NUM_KINDS = 3
_RECENT = 16  # rounds by which a request's speed is judged


def kind_of(temperature: float) -> int:
    """Requests of a kind share their calibration."""
    return (temperature > 0.1) + (temperature > 0.85)


@dataclass(frozen=True)
class DraftFeedback:
    """The candidates of a sample of the batch's requests, flat."""

    masks: Sequence[int]  # for each of those requests, the sources that drafted
    kinds: np.ndarray  # of the candidate's request, for calibration
    sources: np.ndarray
    depths: np.ndarray
    raw_chances: np.ndarray
    chances: np.ndarray
    survivals: np.ndarray
    reached: np.ndarray  # its parent was accepted, so the right token for its place is known
    hit: np.ndarray  # it was tried, and holds that token
    worths: np.ndarray | float = 1.0  # of a token of its request, beside the sample's mean of 1
    novelty: float = 0.0  # the share of those requests for which this was the first round

    def of(self, sources: int) -> "DraftFeedback":
        """As if only the sources with these bits had drafted."""
        found = self.sources & sources > 0
        fields = {name: value[found] if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}
        fields |= {"masks": [mask & sources for mask in self.masks], "sources": self.sources[found] & sources}
        return DraftFeedback(**fields)

    @staticmethod
    def gather(
        cells: Tensor, masks: Sequence[int], requests: Sequence[Request], gained: Sequence[Sequence[int]]
    ) -> "DraftFeedback":
        """From `Merged` cells, and for each of their requests the tokens that it went on to gain."""
        merged = Merged.of(cells[:, : len(masks)])
        live = merged.tokens.numpy() >= 0
        owners = live.nonzero()[0]
        tokens, parents, chances, raw_chances, depths, sources = (field.numpy()[live] for field in merged)
        flat = (live.cumsum() - 1).reshape(live.shape)
        above = np.where(parents < 0, len(tokens), flat[owners, parents])  # the roots share one extra place

        truth = np.full((len(masks), MAX_PATH), -1)
        for row, drawn in zip(truth, gained, strict=True):
            row[: len(drawn)] = drawn
        right = truth[owners, depths - 1]
        # Products along paths, by doubling the distance that each node has covered.
        survivals, hit, ancestors = (
            np.append(chances, 1),
            np.append(tokens == right, True),
            np.append(above, len(tokens)),
        )
        for _ in range(int(depths.max(initial=0)).bit_length()):
            survivals, hit, ancestors = survivals * survivals[ancestors], hit & hit[ancestors], ancestors[ancestors]
        reached = hit[above] & (right >= 0)
        novelty = sum(len(request.speculation.accepted_per_round) <= 1 for request in requests) / len(requests)
        kinds = np.array([kind_of(request.params.temperature) for request in requests])
        return DraftFeedback(
            masks,
            kinds[owners],
            sources,
            depths,
            raw_chances,
            chances,
            survivals[:-1],
            reached,
            hit[:-1],
            _worths(requests)[owners],
            novelty,
        )


def _worths(requests: Sequence[Request]) -> np.ndarray:
    """A token is worth the rounds that it saves its request, which is less for one that gains many in each.

    Counting all tokens alike would lengthen every round for the sake of the requests that are fast already.
    """
    recent = [request.speculation.accepted_per_round[-_RECENT:] or [0] for request in requests]
    rounds = np.array([len(accepted) / (len(accepted) + sum(accepted)) for accepted in recent])
    return rounds / rounds.mean()
