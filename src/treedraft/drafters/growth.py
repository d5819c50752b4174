import functools
from collections.abc import Callable

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context
from treedraft.drafters.shape import TreeShape
from treedraft.kernels.tables import Candidates, Frontier, Rows
from treedraft.kernels.transfer import upload

_constant = functools.cache(upload)  # made before a graph is captured, and alive for as long as it is replayed


def grow(
    context: Context,
    roots: Rows,
    shape: TreeShape,
    logits_of: Callable[[Rows, int], Tensor],
    vocab_map: Tensor | None = None,
) -> Candidates:
    """The drafting loop of every neural drafter.

    `logits_of(rows, depth)` gives the draft logits after each row of a level. It is called once for each depth, from
    the roots at 0; a row's parent is an index into the rows of the call before. Each row's children are
    `shape.topk` consecutive candidates, best first.
    """
    sequences, sampling, topk = context.sequences, context.sampling, shape.topk
    candidates = Candidates.empty(len(roots.tokens), shape.num_candidates, context.device)
    frontier = Frontier(roots, roots.parents, torch.ones_like(roots.tokens, dtype=torch.float32))
    first = expanded = 0
    for depth, (width, picks) in enumerate(shape.levels):
        if depth and shape.should_continue:
            chances = candidates.chances[:, first : expanded * topk]
            if not shape.should_continue(frontier.survivals.repeat_interleave(topk).view_as(chances) * chances):
                return Candidates(*(table[:, : expanded * topk] for table in candidates))
        if depth:
            chosen = width if picks is None else _constant(picks, context.device)
            frontier = kernels.next_frontier(frontier, candidates, sequences, first, topk, chosen, expanded)
        first, expanded = expanded * topk, expanded + width
        logits = logits_of(frontier.rows, depth)
        kernels.add_children(logits, vocab_map, frontier, sequences, sampling, candidates, first, topk)
    if shape.named is None:
        return candidates
    return candidates._replace(tokens=candidates.tokens.where(_constant(shape.named, context.device, torch.bool), -1))
