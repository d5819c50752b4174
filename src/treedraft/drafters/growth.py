from collections.abc import Callable

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Context
from treedraft.drafters.shape import Shape
from treedraft.kernels.tables import Candidates, Frontier, Rows


def grow(
    context: Context,
    roots: Rows,
    shape: Shape,
    logits_of: Callable[[Rows, int], Tensor],
    vocab_map: Tensor | None = None,
) -> Candidates:
    """The drafting loop of every neural drafter.

    `logits_of(rows, depth)` gives the draft logits after each row of a level. It is called once for each depth, from
    the roots at 0; a row's parent is an index into the rows of the call before.
    """
    sequences, sampling = context.sequences, context.sampling
    candidates = Candidates.empty(len(roots.tokens), shape.num_candidates, context.device)
    frontier = Frontier(roots, roots.parents, torch.ones_like(roots.tokens, dtype=torch.float32))
    first, offset, width = 0, 1, 1
    for depth in range(shape.depth):
        logits = logits_of(frontier.rows, depth)
        kernels.add_children(logits, vocab_map, frontier, sequences, sampling, candidates, first, shape.topk)
        if depth + 1 < shape.depth:
            frontier = kernels.next_frontier(frontier, candidates, sequences, first, shape.topk, shape.topk, offset)
            first, offset, width = first + width * shape.topk, offset + shape.topk, shape.topk
    return candidates
