"""The target's layers over trees and prompts at once. Only attention tells the two apart."""

import operator
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.common.constants import MAX_ROUND_ROWS, PAGE_SIZE
from treedraft.kernels.rows import Segment
from treedraft.kernels.tables import Part, Rows
from treedraft.kernels.transfer import upload
from treedraft.models.decoder import Decoder
from treedraft.runner.graphs import Graphs
from treedraft.runner.slots import Slots

# A few rows after a long context cannot occupy a GPU, unless each span of their keys is read apart, as for trees.
LONG_CONTEXT = 6144
_GRAPH_ROWS = 64, 128, 192, 256, 384, 512, 640, 768  # where products' tiles end, so that padding adds no tile


class _Size(NamedTuple):
    """Of a pass, or the most that a graph can take. Attention's grids follow from it."""

    rows: int
    requests: int
    tree_rows: int
    segments: int  # with one for padding
    by_page: bool

    def holds(self, other: "_Size") -> bool:
        return self.by_page == other.by_page and all(map(operator.ge, self, other))


def _graph_sizes(max_requests: int, max_rows: int, is_long: bool) -> Iterator[_Size]:
    """The passes that take less time to run than to launch, smallest first."""
    for rows in (count for count in _GRAPH_ROWS if count <= max_rows):
        for fewer, requests in pairwise((0, 4, 16, 64, 128, 256)):
            if fewer < min(max_requests, rows) and rows <= requests + 512:
                yield _Size(rows, requests, min(max(4 * requests, 64), rows), 4, False)
        if is_long and rows <= 512:
            yield _Size(rows, 64, min(256, rows), rows // PAGE_SIZE + 3, True)


class MixedPasses:
    def __init__(self, target: Decoder, taps: Sequence[int], slots: Slots, max_rows: int) -> None:
        self._target, self._taps, self._device = target, taps, slots.device
        sizes = _graph_sizes(slots.max_requests, max_rows, slots.sequences.width > LONG_CONTEXT)
        self.buffers = {size: self._blank(size) for size in sizes}

    def forward(
        self, trees: Rows, prompts: Rows, segments: Sequence[Segment], graphs: Graphs | None, is_scored: bool = False
    ) -> tuple[Tensor, list[Tensor]]:
        """As `Decoder.forward`, for the trees' rows and then the prompts'. Any padding follows.

        The last stream holds the prompts' rows only if the pass `is_scored`. Such a pass has no graph.
        """
        first, count = len(trees.tokens), len(trees.tokens) + len(prompts.tokens)
        by_page = count <= MAX_ROUND_ROWS and max(each.stop for each in segments) > LONG_CONTEXT
        lengths = [n for each in segments for n in (_pages(each) if by_page else [each.stop - each.start])]
        needed = _Size(count, len(trees.starts) - 1, first, len(lengths) + 1, by_page)
        size = next((each for each in self.buffers if each.holds(needed)), None) if graphs and not is_scored else None
        rows = self.buffers[size] if size else self._blank(needed)
        assert rows.parts and rows.paths is not None and trees.paths is not None  # noqa: PT018

        # A prompt's row is a root to everything but a GPU's attention, which finds each segment by its start.
        as_roots = prompts._replace(prefixes=prompts.positions, depths=torch.zeros_like(prompts.depths))
        padding = trees.tokens.new_zeros(len(rows.tokens) - count)
        for name in "tokens", "slots", "prefixes", "depths", "positions", "addresses":
            torch.cat([getattr(trees, name), getattr(as_roots, name), padding], out=getattr(rows, name))
        rows.paths[:first] = trees.paths
        tree_starts, segment_starts = (part.starts for part in rows.parts)
        tree_starts.fill_(first)[: len(trees.starts)] = trees.starts  # their own padding is one more tree
        starts = list(accumulate(lengths, initial=first))
        segment_starts.copy_(upload(starts + [len(rows.tokens)] * (len(segment_starts) - len(starts)), self._device))
        if graphs and size:
            return graphs.replay(self.layers, size)
        return self._target.forward(rows, self._taps, read=None if is_scored else _trees(rows))

    def layers(self, size: _Size) -> tuple[Tensor, list[Tensor]]:
        return self._target.forward(self.buffers[size], self._taps, read=_trees(self.buffers[size]))

    def _blank(self, size: _Size) -> Rows:
        rows = Rows.blank(size.rows, upload([0, size.rows], self._device))
        assert rows.paths is not None
        trees = Part(rows.starts.new_zeros(size.requests + 2), rows.paths[: size.tree_rows])
        prompts = Part(rows.starts.new_zeros(size.segments + 1), rows.paths if size.by_page else None)
        return rows._replace(parts=(trees, prompts))


def _trees(rows: Rows) -> Rows:
    """The first rows of a pass, as far as its trees may go. Any past their end count as padding, and get no tasks."""
    assert rows.parts
    starts, paths = rows.parts[0]
    assert paths is not None
    tokens, slots, prefixes, depths, positions, addresses, parents = (field[: len(paths)] for field in rows[:7])
    return Rows(tokens, slots, prefixes, depths, positions, addresses, parents, starts, paths)


def _pages(segment: Segment) -> list[int]:
    """Its rows in each page. Such rows have the same whole pages before them, like the nodes of a tree."""
    starts = range(segment.start // PAGE_SIZE * PAGE_SIZE, segment.stop, PAGE_SIZE)
    return [min(start + PAGE_SIZE, segment.stop) - max(start, segment.start) for start in starts]
