"""A first pass over a few tokens, so that a model that could answer nothing does not start."""

import torch

from treedraft.errors import TreedraftError
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.kernels.tables import Sequences
from treedraft.limits import SCRATCH_SLOT
from treedraft.models.decoder import Decoder

_LENGTH = 8  # several tokens, since one may be padding, whose embedding is zero


def check_logits(name: str, target: Decoder, sequences: Sequences) -> None:
    """Every rank must call it, and all reach the same verdict."""
    rows = segment_rows(sequences, [Segment(SCRATCH_SLOT, 0, _LENGTH)])
    rows.tokens.copy_(rows.positions * (target.config.vocab_size // (2 * _LENGTH)))  # the last ids are often untrained
    hidden, _ = target.forward(rows)
    logits = target.logits(hidden[-1:].clone())
    if not logits.isfinite().all():
        remedy = 'Use dtype="bfloat16" or "float32"' if hidden.dtype == torch.float16 else "Download it again"
        raise TreedraftError(f"The logits of {name} are not finite: its weights overflow or are damaged. {remedy}.")
    if logits.min() == logits.max():
        raise TreedraftError(f"The logits of {name} are all equal: its weights are damaged. Download it again.")
