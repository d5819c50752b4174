"""From candidates to the rows that the target verifies."""

from itertools import pairwise

import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.tables import Candidates, Rows, Sequences, Trees


@operation
def rank_candidates(candidates: Candidates, trees: Trees, max_depth: int, max_nodes: int, vocab_size: int) -> None:
    """Fills `trees` with each request's root and its best `max_nodes - 1` candidates.

    The order is by survival, then the shallower, then the earlier, so a parent always precedes its children.
    """
    # Index 0 is the root from here on.
    tokens, parents = (torch.nn.functional.pad(table, (1, 0), value=-1) for table in candidates[:2])
    chances = torch.nn.functional.pad(candidates.chances.nan_to_num(0.0).clamp(0, 1), (1, 0))
    parents, index = parents.long() + 1, torch.arange(tokens.shape[1], device=tokens.device)
    sound = (tokens >= 0) & (tokens < vocab_size) & (parents >= 0) & (parents < index)
    parents = parents.where(sound, 0)
    survivals = torch.where(index == 0, 1.0, -1.0).expand_as(chances)
    depths = torch.zeros_like(tokens)
    for depth in range(1, max_depth + 1):
        inherited = survivals.gather(1, parents)
        reached = sound & (inherited >= 0) & (survivals < 0)
        if not reached.any():
            break
        survivals, depths = torch.where(reached, inherited * chances, survivals), depths.masked_fill(reached, depth)

    order = by_survival(survivals, depths)
    nodes = order.argsort(1)
    order = order[:, :max_nodes]
    used = survivals.gather(1, order) >= 0
    drafts = used & (order > 0)
    for table, blank in zip(trees, (-1, -1, 0, -1, 0), strict=True):
        table.fill_(blank)
    filled = slice(None), slice(order.shape[1])
    trees.tokens[filled] = tokens.gather(1, order).where(drafts, -1)
    trees.parents[filled] = nodes.gather(1, parents.gather(1, order)).where(drafts, -1)
    trees.depths[filled] = depths.gather(1, order)
    trees.survivals[filled] = survivals.gather(1, order)
    trees.chances[filled] = chances.gather(1, order).where(drafts, 0)


@operation
def flatten_trees(trees: Trees, starts: Tensor, slots: Tensor, sequences: Sequences, num_rows: int) -> Rows:
    """The allotted nodes as `num_rows` flat rows. Node i of a slot goes i places past its committed length."""
    rows = Rows.blank(num_rows, starts)
    assert rows.paths is not None
    for request, (start, stop) in enumerate(pairwise(starts.tolist())):
        if start == stop:
            continue
        span, count, slot = slice(start, stop), stop - start, slots[request]
        prefix = int(sequences.lengths[slot])
        parents, depths = trees.parents[request, :count], trees.depths[request, :count]
        sequences.tokens[slot, prefix + 1 : prefix + count] = trees.tokens[request, 1:count]
        rows.tokens[span] = sequences.tokens[slot, prefix : prefix + count]
        rows.slots[span], rows.prefixes[span] = slot, prefix
        rows.depths[span], rows.positions[span] = depths, prefix + depths
        rows.addresses[span] = sequences.addresses(slot, prefix + torch.arange(count, device=slot.device))
        rows.parents[span] = torch.where(parents < 0, -1, start + parents)
        for node, (parent, depth) in enumerate(zip(parents.tolist(), depths.tolist(), strict=True)):
            if node:
                rows.paths[start + node] = rows.paths[start + parent]
                rows.paths[start + node, depth] = node
    return rows


def by_survival(survivals: Tensor, depths: Tensor) -> Tensor:
    by_depth = depths.argsort(dim=1, stable=True)
    return by_depth.gather(1, survivals.gather(1, by_depth).argsort(dim=1, descending=True, stable=True))
