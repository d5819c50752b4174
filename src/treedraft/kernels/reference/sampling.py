import math

import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.invariant import total
from treedraft.kernels.reference.scores import best_first, best_of, target_scores, with_noise
from treedraft.kernels.tables import Rows, Sampling, Sequences


@operation
def sample(logits: Tensor, rows: Rows, sequences: Sequences, sampling: Sampling) -> Tensor:
    """The token [N] that plain decoding would draw after each row, from float32 logits [N, V].

    It is -1 where no token is possible, as when the logits are NaN.
    """
    draws = []
    for row, slot in enumerate(rows.slots.tolist()):
        scores = target_scores(logits[row], row, rows, sequences, sampling)
        token = best_of(scores)
        if scores[token] == -math.inf:
            token = -1
        elif sampling.temperature[slot] > 0:
            token = _draw(scores, with_noise(scores, slice(None), row, rows, sampling), slot, sampling)
        draws.append(token)
    return rows.tokens.new_tensor(draws)


def filter_but_top_p(scores: Tensor, slot: int, sampling: Sampling) -> tuple[Tensor, Tensor]:
    """The unnormalised probabilities after top-k, which top-p works on, and the tokens that min-p also keeps."""
    kept = torch.ones_like(scores, dtype=torch.bool)
    if top_k := int(sampling.top_k[slot]):
        kept = torch.zeros_like(kept).index_fill_(0, best_first(scores, top_k), True)
    gaps = scores - scores.max()
    return gaps.exp().where(kept, 0).double(), kept & (scores >= scores.max() + sampling.log_min_p[slot])


def kept_by_filters(scores: Tensor, slot: int, sampling: Sampling) -> Tensor:
    """Whether each token is left after top-k, then top-p, then min-p."""
    masses, kept = filter_but_top_p(scores, slot, sampling)
    if sampling.top_p[slot] < 1:
        order = scores.argsort(descending=True, stable=True)
        ahead = torch.empty_like(masses).scatter_(0, order, masses[order].cumsum(0) - masses[order])
        kept &= (ahead == 0) | (ahead < sampling.top_p[slot] * total(masses[None])[0])
    return kept


def _draw(scores: Tensor, noisy: Tensor, slot: int, sampling: Sampling) -> int:
    """The highest noisy score among the tokens that top-k, then top-p, then min-p keep."""
    top_p = float(sampling.top_p[slot])
    if top_p == 1 and not sampling.top_k[slot] and sampling.log_min_p[slot] == -math.inf:
        return best_of(noisy)
    masses, allowed = filter_but_top_p(scores, slot, sampling)
    token = best_of(noisy.where(allowed, -math.inf))
    if top_p == 1:
        return token

    # Sorting for top-p is slow. Test the winner instead; if it fails, so does every token that ranks behind it.
    limit = top_p * total(masses[None])
    while True:
        ahead = scores > scores[token]
        ahead[:token] |= scores[:token] == scores[token]
        if not (ahead.any() and total(masses.where(ahead, 0)[None]) >= limit):
            return token
        token = best_of(noisy.where(ahead, -math.inf))
