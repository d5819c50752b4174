"""Growing trees level by level from a drafter's logits."""

import math

import torch
from torch import Tensor

from treedraft.kernels.dispatch import operation
from treedraft.kernels.reference.scores import adjusted_scores, best_first, with_noise
from treedraft.kernels.tables import Candidates, Frontier, Rows, Sampling, Sequences


@operation
def add_children(
    logits: Tensor,
    vocab_map: Tensor | None,
    frontier: Frontier,
    sequences: Sequences,
    sampling: Sampling,
    candidates: Candidates,
    first: int,
    count: int,
) -> None:
    """Writes each frontier row's `count` best children into its request's candidates, from index `first` on.

    Children are ranked under the noise that the target will use. Column j of logits [N, draft vocabulary] is target
    token `vocab_map[j]`, or j; columns past the target's vocabulary are padding. The map may have a row for each
    request.
    """
    rows = frontier.rows
    width = len(logits) // len(candidates.tokens)
    logits = logits[:, : sampling.vocab_size]
    maps = None if vocab_map is None else vocab_map.expand(len(candidates.tokens), -1)
    for row in range(len(logits)):
        ids = slice(logits.shape[1]) if maps is None else maps[row // width]
        scores = adjusted_scores(logits[row], ids, row, rows, sequences, sampling)
        scores = with_noise(scores, ids, row, rows, sampling)
        best = best_first(scores, count)
        start = first + row % width * count
        cells = row // width, slice(start, start + count)
        candidates.tokens[cells] = (best if isinstance(ids, slice) else ids[best]).where(scores[best] > -math.inf, -1)
        candidates.parents[cells] = frontier.candidates[row]
        candidates.chances[cells] = scores.softmax(0)[best].nan_to_num(0.0)


@operation
def next_frontier(
    frontier: Frontier,
    candidates: Candidates,
    sequences: Sequences,
    first: int,
    count: int,
    chosen: int | Tensor,
    offset: int,
) -> Frontier:
    """The next level, out of the children that `add_children` wrote at `first`, `count` for each row.

    `chosen` is how many of each request's best to take, or their indices among its children. They are placed from
    `offset` past the prefix.
    """
    above = frontier.rows
    assert above.paths is not None
    num_requests, device = len(candidates.tokens), above.tokens.device
    width = len(above.tokens) // num_requests
    children = slice(first, first + width * count)
    survivals = frontier.survivals.view(-1, width).repeat_interleave(count, 1) * candidates.chances[:, children]
    if isinstance(chosen, int):
        picks = survivals.argsort(dim=1, descending=True, stable=True)[:, :chosen]
    else:
        picks = chosen.long().expand(num_requests, -1)

    starts = torch.arange(num_requests + 1, dtype=torch.int32, device=device)
    parents = (starts[:-1, None] * width + picks // count).flatten().int()
    offsets = (offset + torch.arange(picks.shape[1], dtype=torch.int32, device=device)).repeat(num_requests)
    slots, prefixes, depths = above.slots[parents], above.prefixes[parents], above.depths[parents] + 1
    tokens = candidates.tokens[:, children].gather(1, picks).flatten().clamp(min=0)
    sequences.tokens[slots, prefixes + offsets] = tokens
    rows = Rows(
        tokens=tokens,
        slots=slots,
        prefixes=prefixes,
        depths=depths,
        positions=prefixes + depths,
        addresses=sequences.addresses(slots, prefixes + offsets),
        parents=parents,
        starts=starts * picks.shape[1],
        paths=above.paths[parents].scatter_(1, depths[:, None].long(), offsets[:, None]),
    )
    return Frontier(rows, first + picks.flatten().int(), survivals.gather(1, picks).flatten())
