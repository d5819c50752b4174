"""The target's layers over trees and prompts at once. Only attention tells the two apart."""

from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from treedraft.kernels.rows import Segment
from treedraft.kernels.tables import Part, Rows
from treedraft.kernels.transfer import upload
from treedraft.limits import MAX_ROUND_ROWS, PAGE_SIZE
from treedraft.models.decoder import Decoder
from treedraft.runner.graphs import Graphs
from treedraft.runner.slots import Slots

# A few rows after a long context cannot occupy a GPU, unless each span of their keys is read apart, as for trees.
LONG_CONTEXT = 6144
# Passes that take less time to run than to launch have graphs. Attention's grids follow the number of requests.
_GRAPH_ROWS, _GRAPH_REQUESTS = (128, 256, 384, 512), (4, 16, 64, 128)
_GRAPH_SEGMENTS = 4  # of which the last is padding


class _Size(NamedTuple):
    rows: int
    requests: int
    tree_rows: int  # at most


class MixedPasses:
    def __init__(self, target: Decoder, taps: Sequence[int], slots: Slots, max_rows: int) -> None:
        self._target, self._taps, self._device = target, taps, slots.device
        self.sizes = [
            _Size(rows, requests, min(max(4 * requests, 64), rows))
            for rows in _GRAPH_ROWS
            for requests, fewer in zip(_GRAPH_REQUESTS, (0, *_GRAPH_REQUESTS), strict=False)
            if fewer < slots.max_requests and rows <= max_rows
        ]
        self._buffers: dict[_Size, Rows] = {}

    def forward(
        self, trees: Rows, prompts: Rows, segments: Sequence[Segment], graphs: Graphs | None
    ) -> tuple[Tensor, list[Tensor]]:
        """As `Decoder.forward`, for the trees' rows and then the prompts'. Any padding follows."""
        first, num_requests, device = len(trees.tokens), len(trees.starts) - 1, self._device
        count, lengths = first + len(prompts.tokens), [each.stop - each.start for each in segments]
        by_page = count <= MAX_ROUND_ROWS and max(each.stop for each in segments) > LONG_CONTEXT
        needed, size = _Size(count, num_requests, first), None
        if graphs and not by_page and len(segments) < _GRAPH_SEGMENTS:
            size = next((each for each in self.sizes if all(map(int.__ge__, each, needed))), None)
        if size:
            lengths += [size.rows - count] + [0] * (_GRAPH_SEGMENTS - 1 - len(segments))
        elif by_page:
            lengths = [length for each in segments for length in _pages(each)]
        rows = self._buffers[size] if size else _blank(needed, len(lengths), by_page, device)

        # A prompt's row is a root to everything but a GPU's attention, which finds each segment by its start.
        as_roots = prompts._replace(prefixes=prompts.positions, depths=torch.zeros_like(prompts.depths))
        padding = trees.tokens.new_zeros(len(rows.tokens) - count)
        for name in "tokens", "slots", "prefixes", "depths", "positions", "addresses":
            torch.cat([getattr(trees, name), getattr(as_roots, name), padding], out=getattr(rows, name))
        assert rows.parts is not None
        assert rows.paths is not None
        assert trees.paths is not None
        rows.paths[:first] = trees.paths
        rows.parts[0].starts.fill_(first)[: num_requests + 1] = trees.starts  # their padding is one more tree
        rows.parts[1].starts.copy_(upload(list(accumulate(lengths, initial=first)), device))
        return graphs.replay(self.layers, size) if graphs and size else self._target.forward(rows, self._taps)

    def layers(self, size: _Size) -> tuple[Tensor, list[Tensor]]:
        if size not in self._buffers:
            self._buffers[size] = _blank(size, _GRAPH_SEGMENTS, False, self._device)
        return self._target.forward(self._buffers[size], self._taps)


def _blank(size: _Size, num_segments: int, by_page: bool, device: torch.device) -> Rows:
    rows = Rows.blank(size.rows, upload([0, size.rows], device))
    assert rows.paths is not None
    trees = Part(rows.starts.new_zeros(size.requests + 2), rows.paths[: size.tree_rows])
    return rows._replace(parts=(trees, Part(rows.starts.new_zeros(num_segments + 1), rows.paths if by_page else None)))


def _pages(segment: Segment) -> list[int]:
    """Its rows in each page. Such rows have the same whole pages before them, like the nodes of a tree."""
    starts = range(segment.start // PAGE_SIZE * PAGE_SIZE, segment.stop, PAGE_SIZE)
    return [min(start + PAGE_SIZE, segment.stop) - max(start, segment.start) for start in starts]
