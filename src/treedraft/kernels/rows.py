"""Rows for stretches of the text that slots already hold."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import numpy as np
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
    """Causal rows for runs whose bounds the host knows. It makes most fields, since launches delay a first token."""
    assert all(run.stop <= sequences.width for run in runs)
    lengths = [run.stop - run.start for run in runs]
    bounds, device = [0, *accumulate(lengths)], sequences.tokens.device
    index, (slots, prefixes, _, shared) = np.arange(bounds[-1]), np.repeat(np.array(runs), lengths, 0).T
    depths = index - np.repeat(bounds[:-1], lengths)
    positions, parents = prefixes + depths, np.where(depths > 0, index - 1, -1)
    places = slots * sequences.width + positions  # in the flat table
    factors, offsets = (positions >= shared) * PAGE_SIZE, (positions >= shared) * (positions % PAGE_SIZE)
    fields = slots, prefixes, depths, positions, parents, places, places // PAGE_SIZE, factors, offsets
    cells = np.zeros((len(fields) + 1, -(-max(len(index), len(bounds)) // 4) * 4), np.int32)  # each 16-byte aligned
    cells[:-1, : len(index)], cells[-1, : len(bounds)] = fields, bounds
    table = upload(cells, device)
    slots, prefixes, depths, positions, parents, places, pages, factors, offsets = table[:-1, : len(index)]
    tokens = sequences.tokens.view(-1).index_select(0, places)
    addresses = offsets.addcmul(sequences.pages.view(-1).index_select(0, pages), factors)  # 0 in a shared page
    return Rows(tokens, slots, prefixes, depths, positions, addresses, parents, table[-1, : len(bounds)], None)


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
