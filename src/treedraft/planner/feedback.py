"""What a round shows about its drafts, whether or not they were verified."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from treedraft.common.constants import MAX_PATH

NUM_TEMPERATURE_BINS = 3
_RECENT = 16  # rounds by which a request's speed is judged
_LEAD = 4  # tokens ahead of the last of the requests that it is awaited with, for which one's worth falls by e
_FAR_AHEAD = 0.05  # of its worth, at which that fall ends


def temperature_bin(temperature: float) -> int:
    """The requests of a bin share their calibration."""
    return (temperature > 0.1) + (temperature > 0.85)


@dataclass(frozen=True)
class DraftFeedback:
    """The candidates of a sample of the batch's requests, flat."""

    drafter_bits: Sequence[int]  # for each of those requests, the drafters that drafted
    temperature_bins: np.ndarray  # of the candidate's request, for calibration
    drafters: np.ndarray  # a bit for each that proposed it
    depths: np.ndarray
    raw_chances: np.ndarray
    chances: np.ndarray
    survivals: np.ndarray
    reached: np.ndarray  # its parent was accepted, so the right token for its place is known
    accepted: np.ndarray  # it was reached, and holds that token
    worths: np.ndarray | float = 1.0  # of a token of its request, beside the sample's mean of 1
    novelty: float = 0.0  # the share of those requests for which this was the first round

    @property
    def weights(self) -> np.ndarray:
        """Of each candidate as evidence: by its worth, but a few that are worth much never count as many."""
        worths = np.broadcast_to(self.worths, self.reached.shape)
        return worths * (worths.sum() / max(worths @ worths, 1e-30))

    def of(self, drafters: int) -> "DraftFeedback":
        """As if only the drafters with these bits had drafted."""
        found = self.drafters & drafters > 0
        fields = {name: value[found] if isinstance(value, np.ndarray) else value for name, value in vars(self).items()}
        fields |= {
            "drafter_bits": [mask & drafters for mask in self.drafter_bits],
            "drafters": self.drafters[found] & drafters,
        }
        return DraftFeedback(**fields)

    @staticmethod
    def gather(
        cells: np.ndarray,
        drafter_bits: Sequence[int],
        temperatures: Sequence[float],
        histories: Sequence[Sequence[int]],
        gained: Sequence[Sequence[int]],
        outputs: Sequence[int] = (),
    ) -> "DraftFeedback":
        """From `Merged` cells; and for each request, its drafts accepted in each round and the tokens just gained.

        If the requests are awaited together, `outputs` has the length of each one's so far.
        """
        live = cells[0, : len(gained)] >= 0
        owners = live.nonzero()[0]
        tokens, parents, chances, raw_chances, depths, drafters = cells[:, : len(gained)][:, live]
        chances, raw_chances = chances.view(np.float32), raw_chances.view(np.float32)
        flat = (live.cumsum() - 1).reshape(live.shape)
        above = np.where(parents < 0, len(tokens), flat[owners, parents])  # the roots share one extra place

        truth = np.full((len(gained), MAX_PATH), -1)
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
        novelty = sum(len(history) <= 1 for history in histories) / len(histories)
        bins = np.array([temperature_bin(each) for each in temperatures])
        return DraftFeedback(
            drafter_bits,
            bins[owners],
            drafters,
            depths,
            raw_chances,
            chances,
            survivals[:-1],
            reached,
            hit[:-1],
            token_worths(histories, outputs)[owners],
            novelty,
        )


def token_worths(histories: Sequence[Sequence[int]], outputs: Sequence[int]) -> np.ndarray:
    """A token is worth the rounds that it saves its request, which is less for one that gains many in each.

    Counting all tokens alike would lengthen every round for the sake of the requests that are fast already. Of
    those that are awaited together, one that is ahead saves only its own rows by ending early.
    """
    recent = [history[-_RECENT:] or [0] for history in histories]
    rounds = np.array([len(accepted) / (len(accepted) + sum(accepted)) for accepted in recent])
    if outputs:
        rounds *= _FAR_AHEAD + np.exp((min(outputs) - np.array(outputs)) / _LEAD)
    return rounds / rounds.mean()
