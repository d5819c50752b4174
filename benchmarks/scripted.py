"""Scripted acceptance, for timing the planner with random weights. It is no part of the engine.

The wrapper runs EAGLE-3's whole computation, throws its guesses away, and plants the tokens of a recorded plain run
at stated rates. A request is known by its prompt's first token.
"""

import functools

import torch

from treedraft.common.constants import MAX_CHILDREN
from treedraft.drafters.eagle import Eagle3
from treedraft.kernels.tables import Candidates

# How often the right token is a node's first, second, third and fourth child
TYPICAL = (0.70, 0.10, 0.04, 0.02)
EASY = (0.90, 0.04, 0.02, 0.01)
HARD = (0.20, 0.08, 0.04, 0.02)
NEVER = (0.0, 0.0, 0.0, 0.0)


class Script:
    def __init__(self, count, length, device):
        self.tokens = torch.zeros(count, length + 64, dtype=torch.int32, device=device)
        self.ranks = torch.zeros_like(self.tokens)
        self.chances = torch.zeros(count, MAX_CHILDREN, device=device)

    def set_texts(self, texts):
        self.tokens[:, : len(texts[0])] = torch.tensor(texts)

    def set_rates(self, rates, claimed=None):
        """Request i gets `rates[i % len(rates)]`, and reports them as its confidence unless it claims otherwise."""
        count = len(self.tokens)
        table = torch.tensor([rates[index % len(rates)] for index in range(count)])
        draws = torch.rand(self.tokens.shape, generator=torch.Generator().manual_seed(0))
        ranks = torch.searchsorted(table.cumsum(1), draws, right=True)
        self.ranks.copy_(ranks.where(ranks < 4, -1))
        self.chances[:, :4] = table if claimed is None else torch.tensor(claimed)

    def drafter(self):
        script = self

        class Scripted(Eagle3):
            def propose(self, slots, shape, num_fresh):
                super().propose(slots, shape, num_fresh)
                sequences = self._context.sequences
                parents, depths, ranks = layout(shape, slots.device)
                requests = sequences.tokens[slots, :1] % len(script.tokens)
                places = (sequences.lengths[slots, None] + depths).clamp(max=script.tokens.shape[1] - 1)
                right = script.tokens[requests, places]
                tokens = right.where(script.ranks[requests, places] == ranks, right ^ (ranks + 1))
                return Candidates(tokens, parents.repeat(len(slots), 1), script.chances[requests, ranks])

        return Scripted


@functools.cache
def layout(shape, device):
    """Parent, depth and rank of each candidate of the tree that the typical rates would grow."""
    rates, cells, frontier = (*TYPICAL, *[0] * MAX_CHILDREN), [], [(1.0, -1)]
    for depth, level in enumerate(shape.levels, 1):
        children = []
        for survival, parent in sorted(frontier, reverse=True)[: level.width]:
            for rank in range(shape.topk):
                children.append((survival * rates[rank], len(cells)))
                cells.append((parent, depth, rank))
        frontier = children
    return torch.tensor(cells, dtype=torch.int32, device=device).T.contiguous()
