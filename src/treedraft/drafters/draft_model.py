import logging

from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context, Drafter, grow
from treedraft.drafters.shape import TreeShape
from treedraft.errors import TreedraftError
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Rows
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.weights.tokenizer import first_difference

logger = logging.getLogger(__name__)

_MOST_PADDING = 1024  # by which the vocabulary sizes of models with one tokenizer are known to differ


class DraftModel(Drafter):
    """A smaller language model with the target's tokenizer."""

    lazy_prefill = stops_early = True

    def __init__(self, context: Context, model: Decoder) -> None:
        self._context, self._model = context, model
        self.stacks, self.manifest = [model.stack], model.manifest

    def prefill(self, rows: Rows) -> None:
        self._forward(rows)

    def propose(self, slots: Tensor, shape: TreeShape, num_fresh: int) -> Candidates:
        sequences = self._context.sequences
        roots = root_rows(sequences, slots)

        def logits_of(rows: Rows, depth: int) -> Tensor:
            if depth > 0:
                return self._model.logits(self._forward(rows))
            # The first pass also reads the fresh tokens. Reading some again is harmless, and keeps its shape fixed.
            firsts = (roots.positions - (num_fresh - 1)).clamp(min=0)
            recent = kernels.chain_rows(sequences, slots, firsts, num_fresh)
            return self._model.logits(self._forward(recent)[recent.starts[:-1] + roots.positions - firsts])

        return grow(self._context, roots, shape, logits_of)

    def _forward(self, rows: Rows) -> Tensor:
        if self._model.config.vocab_size < self._context.sampling.vocab_size:  # it is padded less than the target
            rows = rows._replace(tokens=rows.tokens.clamp(max=self._model.config.vocab_size - 1))
        return self._model.forward(rows)[0]


def check_same_tokenizer(draft: ModelFiles, target: ModelFiles) -> None:
    """Refuses a draft model whose ids mean other text. Added tokens may differ, as they do within model families."""
    remedy = "Use a draft model of the same family."
    ours, theirs = draft.pieces(), target.pieces()
    if not ours or not theirs:
        sizes = draft.config.vocab_size, target.config.vocab_size
        if abs(sizes[0] - sizes[1]) > _MOST_PADDING:
            raise TreedraftError(f"{draft.name} has {sizes[0]} token ids, and {target.name} has {sizes[1]}. {remedy}")
        logger.info("Without both tokenizers, %s is taken to use the ids of %s.", draft.name, target.name)
    elif difference := first_difference(ours, theirs):
        raise TreedraftError(f"{draft.name} has another tokenizer than {target.name}: {difference}. {remedy}")
