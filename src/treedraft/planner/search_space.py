"""The shapes and sizes that the planner chooses among. On a GPU, each is a graph to capture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import Shape
from treedraft.limits import MAX_DEPTH
from treedraft.planner.plan import BatchStats, Buckets

_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12)
_DEEPEST = 10  # for a neural drafter without a limit of its own
_MATCH_DEPTH = 16  # for the sources that match text
_LEAST_TOPK, _WIDEST = 4, 8


class DraftConfig(NamedTuple):
    shapes: tuple[Shape | None, ...]  # for each source
    depth: int  # of the neural sources
    matches_text: bool  # whether any other source drafts

    @property
    def levels(self) -> range:
        """Of `AcceptanceModel`; empty for plain decoding."""
        return range(0 if self.matches_text else 1, self.depth + 1)


class SearchSpace:
    def __init__(self, sources: Sequence[Drafter], limits: Buckets) -> None:
        self._sources, self._limits = sources, limits
        own_limits = [source.max_depth for source in sources if source.is_neural]
        self.deepest = min(
            max((limit if limit < MAX_DEPTH else _DEEPEST for limit in own_limits), default=0), limits.max_depth
        )
        """Of the neural sources."""
        nodes = max(64 if limits.is_padded else 32, limits.rule.min_len)
        self.largest = Shape(max(self.deepest, min(_MATCH_DEPTH, limits.max_depth)), _WIDEST, nodes, _WIDEST)
        self._choices: dict[tuple[int, bool], list[DraftConfig]] = {}

    def choices(self, load: BatchStats) -> list[DraftConfig]:
        """From the least drafting to the most."""
        key = self._limits.padded_requests(load.num_requests), load.has_predictions
        if key not in self._choices:
            self._choices[key] = self._allowed(*key)
        return self._choices[key] if load.num_speculating else [DraftConfig((), 0, False)]

    def row_counts(self, load: BatchStats) -> np.ndarray:
        """The sizes that a drafting round may have."""
        limits, least = self._limits, self._limits.least_rows(load)
        size = limits.padded_requests(load.num_requests)
        most = min(load.num_requests * min(self.largest.nodes, limits.rule.max_len), limits.max_rows)
        if limits.budget is not None:
            return np.array([min(least + limits.budget, most)])
        if not limits.is_padded:
            return np.arange(least, most + 1)
        # Without experts up to 16 rows cost the same. Past 128 no request is worth more than 16.
        most = max(min(most, max(16 * size, 128)), least)
        counts = [
            count for count in limits.row_buckets if count >= max(least, min(most, 2 if limits.has_experts else 16))
        ]
        return np.array([count for count, before in zip(counts, [0, *counts], strict=False) if before < most])

    def _allowed(self, size: int, has_predictions: bool) -> list[DraftConfig]:
        plain = DraftConfig((None,) * len(self._sources), 0, False)
        depths = [depth for depth in (0, *_DEPTHS) if depth < self.deepest] + [self.deepest]
        fitted = dict.fromkeys(self._choice(size, depth, has_predictions) for depth in depths)
        drafting = [choice for choice in fitted if choice.levels]
        min_len = self._limits.rule_for(size).min_len
        if not drafting or (self._limits.budget == 0 and min_len <= 1):
            return [plain]
        if min_len > 1 or self._limits.budget:  # what the user has asked to verify must be drafted
            neural = [choice for choice in drafting if choice.depth]
            enough = [
                each for each in neural if max(shape.num_candidates for shape in each.shapes if shape) >= min_len - 1
            ]
            return enough or drafting[-1:]
        return drafting if has_predictions else [plain, *drafting]

    def _choice(self, size: int, depth: int, has_predictions: bool) -> DraftConfig:
        limits, nodes = self._limits, self.largest.nodes
        # A level is as wide as the drafter's pass can be at no extra cost.
        free_rows = 32 if limits.is_padded and not limits.has_experts else 2
        width = min(max(free_rows // size, 1), _WIDEST, limits.max_topk)
        topk = min(_LEAST_TOPK, limits.max_topk)
        neural, matching = Shape(depth, max(width, topk), nodes, width), Shape(_MATCH_DEPTH, topk, nodes, topk)
        shapes = [
            limits.fit(neural if source.is_neural else matching, size, source.max_depth) for source in self._sources
        ]
        if not has_predictions:
            shapes[-1] = None
        used = [(source.is_neural, shape.depth) for shape, source in zip(shapes, self._sources, strict=True) if shape]
        depth = max((depth for is_neural, depth in used if is_neural), default=0)
        return DraftConfig(tuple(shapes), depth, not all(is_neural for is_neural, _ in used))
