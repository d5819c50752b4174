"""The shapes and sizes that the planner chooses among. On a GPU, each is a graph to capture."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from treedraft.common.constants import MAX_DEPTH
from treedraft.drafters.shape import TreeShape
from treedraft.planner.plan import BatchStats, Buckets, DrafterTraits, Shapes

_DEPTHS = (1, 2, 3, 4, 5, 6, 8, 10, 12)
_DEEPEST = 10  # for a neural drafter without a limit of its own
_MATCH_DEPTH = 16  # for the drafters that match text
_LEAST_TOPK, _WIDEST = 4, 8


def most_planned_rows(num_requests: int) -> int:
    """Past 128 rows, no request is worth more than 16."""
    return max(16 * num_requests, 128)


class DraftConfig(NamedTuple):
    shapes: Shapes
    depth: int  # of the neural drafters
    matches_text: bool  # whether any other drafter drafts

    @property
    def levels(self) -> range:
        """Of `AcceptanceModel`; empty for plain decoding."""
        return range(0 if self.matches_text else 1, self.depth + 1)


class SearchSpace:
    def __init__(self, drafters: Sequence[DrafterTraits], buckets: Buckets, max_nodes: int, free_rows: int) -> None:
        """`free_rows` is how wide a drafter's pass can be at no extra cost."""
        self._drafters, self._buckets, self._free_rows = drafters, buckets, free_rows
        own_limits = [drafter.max_depth for drafter in drafters if drafter.is_neural]
        self.deepest = min(
            max((limit if limit < MAX_DEPTH else _DEEPEST for limit in own_limits), default=0), buckets.max_depth
        )
        """Of the neural drafters."""
        nodes = max(max_nodes, buckets.rule.min_len)
        self.largest = TreeShape(max(self.deepest, min(_MATCH_DEPTH, buckets.max_depth)), _WIDEST, nodes, _WIDEST)
        self._choices: dict[tuple[int, bool], list[DraftConfig]] = {}

    def choices(self, stats: BatchStats) -> list[DraftConfig]:
        """From the least drafting to the most."""
        key = self._buckets.padded_requests(stats.num_requests), stats.has_predictions
        if key not in self._choices:
            self._choices[key] = self._allowed(*key)
        return self._choices[key] if stats.num_speculating else [DraftConfig((), 0, False)]

    def row_counts(self, stats: BatchStats) -> np.ndarray:
        """The sizes that a drafting round may have."""
        buckets, least = self._buckets, self._buckets.least_rows(stats)
        size = buckets.padded_requests(stats.num_requests)
        most = min(stats.num_requests * min(self.largest.nodes, buckets.rule.max_len), buckets.max_rows)
        if buckets.budget is not None:
            return np.array([min(least + buckets.budget, most)])
        if not buckets.is_padded:
            return np.arange(least, most + 1)
        # Without experts up to 16 rows cost the same.
        most = max(min(most, most_planned_rows(size)), least)
        counts = [
            count for count in buckets.row_buckets if count >= max(least, min(most, 2 if buckets.has_experts else 16))
        ]
        return np.array([count for count, before in zip(counts, [0, *counts], strict=False) if before < most])

    def _allowed(self, size: int, has_predictions: bool) -> list[DraftConfig]:
        plain = DraftConfig((None,) * len(self._drafters), 0, False)
        depths = [depth for depth in (0, *_DEPTHS) if depth < self.deepest] + [self.deepest]
        fitted = dict.fromkeys(self._choice(size, depth, has_predictions) for depth in depths)
        drafting = [choice for choice in fitted if choice.levels]
        min_len = self._buckets.rule_for(size).min_len
        if not drafting or (self._buckets.budget == 0 and min_len <= 1):
            return [plain]
        if min_len > 1 or self._buckets.budget:  # what the user has asked to verify must be drafted
            neural = [choice for choice in drafting if choice.depth]
            enough = [
                each for each in neural if max(shape.num_candidates for shape in each.shapes if shape) >= min_len - 1
            ]
            return enough or drafting[-1:]
        return drafting if has_predictions else [plain, *drafting]

    def _choice(self, size: int, depth: int, has_predictions: bool) -> DraftConfig:
        buckets, nodes = self._buckets, self.largest.nodes
        width = min(max(self._free_rows // size, 1), _WIDEST, buckets.max_topk)
        topk = min(_LEAST_TOPK, buckets.max_topk)
        neural, matching = TreeShape(depth, max(width, topk), nodes, width), TreeShape(_MATCH_DEPTH, topk, nodes, topk)
        shapes = [
            buckets.fit(neural if drafter.is_neural else matching, size, drafter.max_depth)
            if has_predictions or not drafter.follows_predictions
            else None
            for drafter in self._drafters
        ]
        used = [
            (drafter.is_neural, shape.depth) for shape, drafter in zip(shapes, self._drafters, strict=True) if shape
        ]
        depth = max((depth for is_neural, depth in used if is_neural), default=0)
        return DraftConfig(tuple(shapes), depth, not all(is_neural for is_neural, _ in used))
