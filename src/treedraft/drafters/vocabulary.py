"""How a drafter's tokens relate to the target's."""

import logging
from typing import Any, NamedTuple

import torch
from torch import Tensor

from treedraft.errors import TreedraftError
from treedraft.kernels.packing import in_8_bits
from treedraft.layers.linear import Embedding, Projection
from treedraft.models.decoder import Decoder
from treedraft.models.files import ModelFiles
from treedraft.weights.checkpoint import Checkpoint

logger = logging.getLogger(__name__)

_MOST_PADDING = 1024  # by which the vocabulary sizes of models with one tokenizer are known to differ


class DraftVocabulary(NamedTuple):
    embed: Embedding  # by target id
    head: Projection
    target_ids: Tensor | None  # of the head's rows, if it covers only some tokens


def load_vocabulary(
    checkpoint: Checkpoint,
    target: Decoder,
    hidden_size: int,
    draft_vocab_size: int,
    embed_name: str = "embed_tokens",
    head_name: str = "lm_head",
) -> DraftVocabulary:
    """The drafter's embedding and head. Where it has none, or an unrounded copy, it takes the target's."""
    vocab_size, other_width = target.config.vocab_size, hidden_size != target.config.hidden_size
    embed, head = target.embed, target.head
    if other_width or checkpoint.has(f"{embed_name}.weight", usually=False):
        own = Embedding.load(checkpoint, embed_name, vocab_size, hidden_size)
        embed = embed if _is_copy(own.table, embed.table) else own
    reduced = draft_vocab_size != vocab_size
    if other_width or reduced or checkpoint.has(f"{head_name}.weight", usually=False):
        own_head = Projection.load(checkpoint, head_name, draft_vocab_size, hidden_size)
        head = head if _is_copy(own_head.weight.matrix, head.weight.matrix) else own_head
    head = head._replace(weight=in_8_bits(head.weight))  # even the target's, since it is read at every level
    has_map = reduced or checkpoint.has("d2t", usually=False)
    return DraftVocabulary(embed, head, _target_ids(checkpoint, draft_vocab_size, vocab_size) if has_map else None)


def _is_copy(ours: object, theirs: object) -> bool:
    return isinstance(ours, Tensor) and isinstance(theirs, Tensor) and ours.dtype == theirs.dtype and ours.equal(theirs)


def _target_ids(checkpoint: Checkpoint, draft_vocab_size: int, vocab_size: int) -> Tensor:
    offsets = checkpoint.take("d2t", draft_vocab_size, floating=False)
    ids = offsets + torch.arange(draft_vocab_size, device=offsets.device)
    is_valid = bool(ids.min() >= 0) and bool(ids.max() < vocab_size) and len(ids.unique()) == len(ids)
    if checkpoint.has("t2d", usually=False):
        is_valid &= torch.equal(checkpoint.take("t2d", vocab_size, floating=False).nonzero()[:, 0], ids)
    if not is_valid:
        raise TreedraftError(
            f"The vocabulary map of {checkpoint.name} is broken: j + d2t[j] must be distinct ids below {vocab_size}, "
            "the ones that t2d marks. Use a drafter that was trained for this model."
        )
    return ids.int()


def check_same_tokenizer(draft: ModelFiles, target: ModelFiles) -> None:
    """Refuses a draft model whose ids mean other text. Added tokens may differ, as they do within model families."""
    remedy = "Use a draft model of the same family."
    if draft.tokenizer is None or target.tokenizer is None:
        sizes = draft.config.vocab_size, target.config.vocab_size
        if abs(sizes[0] - sizes[1]) > _MOST_PADDING:
            raise TreedraftError(f"{draft.name} has {sizes[0]} token ids, and {target.name} has {sizes[1]}. {remedy}")
        logger.info("Without both tokenizers, %s is taken to use the ids of %s.", draft.name, target.name)
        return
    ours, theirs = _pieces(draft.tokenizer), _pieces(target.tokenizer)
    for token in sorted(ours.keys() & theirs.keys()):
        if ours[token] != theirs[token]:
            raise TreedraftError(
                f"{draft.name} has another tokenizer than {target.name}: "
                f"id {token} is {ours[token]!r} in one and {theirs[token]!r} in the other. {remedy}"
            )


def _pieces(tokenizer: Any) -> dict[int, str]:
    added = tokenizer.get_added_vocab()
    return {token: piece for piece, token in tokenizer.get_vocab().items() if piece not in added}
