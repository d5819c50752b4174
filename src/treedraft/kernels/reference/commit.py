"""Following the draws through each tree, and making that path the request's text."""

from itertools import pairwise

import torch
from torch import Tensor

from treedraft.common.constants import MAX_PATH
from treedraft.kernels.dispatch import operation
from treedraft.kernels.tables import ONE_OUTPUT, Accepted, Committed, Rows, Sampling, Sequences


@operation
def accept(tokens: Tensor, parents: Tensor, starts: Tensor, draws: Tensor) -> Accepted:
    """From each root, follows the first child that holds the drawn token, until there is none.

    tokens, parents and draws are [N], and starts [B + 1], as in `Rows`.
    """
    held, above, drawn = tokens.tolist(), parents.tolist(), draws.tolist()
    paths = []
    for start, stop in pairwise(starts.tolist()):
        path = [start] if stop > start else []
        for row in range(start + 1, stop):
            if above[row] == path[-1] and held[row] == drawn[path[-1]] and len(path) < MAX_PATH:
                path.append(row)
        paths.append([row - start for row in path])
    nodes = [path + [0] * (MAX_PATH - len(path)) for path in paths]
    return Accepted(tokens.new_tensor(nodes), tokens.new_tensor([len(path) for path in paths]))


@operation
def commit(draws: Tensor, accepted: Accepted, rows: Rows, sequences: Sequences, sampling: Sampling) -> Committed:
    """Appends the accepted path's draws to each slot's text. The last of them is the next root.

    A length stops at the request's end, so a round launched before the host saw it finish stays in bounds. For
    the same reason a draw of -1 is reported, but stored as token 0.
    """
    report = draws.new_zeros(len(accepted.counts), 2 + 3 * MAX_PATH)
    addresses, wanted, last_rows = (
        torch.zeros_like(draws),
        torch.full_like(draws, -1),
        torch.zeros_like(accepted.counts),
    )
    for request, (start, stop) in enumerate(pairwise(rows.starts.tolist())):
        if start == stop:
            continue
        slot, prefix, count = rows.slots[start], int(rows.prefixes[start]), int(accepted.counts[request])
        path = start + accepted.nodes[request, :count]
        gained = draws[path].clamp(min=0)
        sequences.tokens[slot, prefix + 1 : prefix + 1 + count] = gained
        sequences.lengths[slot] = min(prefix + count, int(sequences.ends[slot]) - 1)
        if sampling.adjusted[slot]:
            sampling.marks[int(slot)].index_add_(0, gained, torch.full_like(gained, ONE_OUTPUT))
        addresses[path], wanted[path] = rows.addresses[start : start + count], sampling.logprobs[slot]
        last_rows[request] = path[-1]
        report[request, 0], report[request, 1] = count, stop - start
        lists = report[request, 2:].view(3, MAX_PATH)
        lists[:2, :count] = torch.stack([draws[path], path])
        lists[2] = rows.depths[start:stop].bincount(minlength=MAX_PATH)
    return Committed(report, addresses, wanted, last_rows)


@operation
def compact_kv(cache: Tensor, accepted: Accepted, rows: Rows) -> None:
    """Moves each accepted path down to follow its prefix, in cache [layers, heads, addresses, width]."""
    if max(accepted.counts.tolist()) <= 1:  # roots stay where they are
        return
    steps = torch.arange(MAX_PATH, device=cache.device)
    moved = (steps < accepted.counts[:, None]) & (accepted.nodes != steps)
    sources = rows.addresses[(rows.starts[:-1, None] + accepted.nodes)[moved]]
    targets = rows.addresses[(rows.starts[:-1, None] + steps)[moved]]
    cache[:, :, targets] = cache[:, :, sources]
