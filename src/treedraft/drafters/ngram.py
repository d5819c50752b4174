from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter
from treedraft.drafters.shape import Shape
from treedraft.kernels.tables import Candidates


class Ngram(Drafter):
    """Guesses that the text goes on as it did before, from its `topk` best matches within itself."""

    def __init__(self, context: Context) -> None:
        self._sequences = context.sequences

    def propose(self, slots: Tensor, shape: Shape, num_fresh: int) -> Candidates:
        return kernels.match_ngrams(slots, self._sequences, shape.depth, shape.topk)
