"""Rows for stretches of the text that slots already hold."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import PAGE_SIZE
from treedraft.kernels.tables import Rows, Sequences
from treedraft.kernels.transfer import upload


class Segment(NamedTuple):
    """Positions `start` to `stop` of a slot, of which those before `shared` are in pages that it must not write."""

    slot: int
    start: int
    stop: int
    shared: int = 0


def segment_rows(sequences: Sequences, runs: Sequence[Segment]) -> Rows:
    """Causal rows for runs whose bounds the host knows."""
    device = sequences.tokens.device
    bounds = [0, *accumulate(run.stop - run.start for run in runs)]
    starts = upload(bounds, device)
    index = torch.arange(bounds[-1], dtype=torch.int32, device=device)
    owners = torch.searchsorted(starts, index, right=True) - 1
    slots, prefixes, _, shared = (field[owners] for field in upload(runs, device).T)
    depths = index - starts[owners]
    positions = prefixes + depths
    addresses = sequences.addresses(slots, positions) * (positions >= shared)
    parents = torch.where(depths > 0, index - 1, -1)
    return Rows(
        sequences.tokens[slots, positions], slots, prefixes, depths, positions, addresses, parents, starts, None
    )


def readdressed(rows: Rows, page_table: Tensor) -> Rows:
    """The same rows, writing to their places in another table's pages.

    Rows that spared a shared page now write to it. They have their whole window, so they store the same bits again.
    """
    offsets = rows.depths if rows.paths is None else rows.paths.gather(1, rows.depths.long()[:, None])[:, 0]
    places = rows.prefixes + offsets
    return rows._replace(
        addresses=(places % PAGE_SIZE).add(page_table[rows.slots, places // PAGE_SIZE], alpha=PAGE_SIZE)
    )


def root_rows(sequences: Sequences, slots: Tensor) -> Rows:
    return kernels.chain_rows(sequences, slots, None, 1)
