import math

import torch
from torch import Tensor

from treedraft.common.constants import MAX_LOGPROBS
from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.scores import best_first


@operation
def top_logprobs(logits: Tensor, tokens: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """Ids and raw logprobs, both [N, 1 + MAX_LOGPROBS]: of tokens [N], then of each row's `wanted` [N] likeliest.

    All other cells are undefined, as are the rows that want -1.
    """
    ids = tokens.new_empty(len(tokens), 1 + MAX_LOGPROBS)
    values = torch.empty_like(ids, dtype=torch.float32)
    for row, count in enumerate(wanted.tolist()):
        if count >= 0:
            ids[row, 0] = tokens[row].clamp(min=0)
            if count:
                ids[row, 1 : 1 + count] = best_first(logits[row].where(~logits[row].isnan(), -math.inf), count)
            values[row, : 1 + count] = logits[row].log_softmax(0)[ids[row, : 1 + count]]
    return ids, values
