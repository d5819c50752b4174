from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.shape import TreeShape
from treedraft.kernels.tables import Candidates, Predictions


class Ngram(Drafter):
    """Guesses that the text goes on as it did before, or as its prediction does, from the `topk` best matches."""

    is_neural = False

    def __init__(self, context: Context, predictions: Predictions | None = None) -> None:
        self._sequences, self._predictions = context.sequences, predictions
        self.follows_predictions = predictions is not None

    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        return kernels.match_ngrams(slots, self._sequences, self._predictions, shape.depth, shape.topk)
