"""The first half of a round: every drafter proposes, and their candidates become one ranked tree for each request."""

from collections.abc import Sequence
from itertools import chain
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import MAX_ROUND_ROWS, SAMPLE, SCRATCH_SLOT
from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import TreeShape
from treedraft.kernels.tables import Candidates, Merged, Rows, Trees
from treedraft.kernels.transfer import upload
from treedraft.runner.backlog import Backlog
from treedraft.runner.records import Decode
from treedraft.runner.slots import Inputs, Slots

_UNASKED = 0.5  # the match chance of a drafter that is too slow to be asked twice
_ONE_GUESS = TreeShape(1, 1, 2, 1)


class FeatureReader(Protocol):
    """As in `Drafter`."""

    taps: Sequence[int]

    def ingest(self, rows: Rows, features: Tensor, slots: Tensor, last_rows: Tensor) -> None: ...


class Drafting:
    def __init__(
        self,
        drafters: Sequence[Drafter],
        slots: Slots,
        inputs: Inputs,
        largest: TreeShape,
        calibration: np.ndarray | None,
        max_batch_tokens: int,
    ) -> None:
        """`calibration` is the planner's own array, which it goes on changing."""
        self._drafters, self._inputs, self._device = drafters, inputs, slots.device
        self._max_requests, self._vocab_size, self._max_depth = (
            slots.max_requests,
            slots.sampling.vocab_size,
            largest.depth,
        )
        self.taps = [tap for drafter in drafters for tap in drafter.taps]
        self._readers: list[FeatureReader] = [drafter for drafter in drafters if drafter.taps]
        self.backlog = Backlog(slots.sequences, min(max_batch_tokens, MAX_ROUND_ROWS))
        self._can_rest, self._slots = bool(self._readers), list[int]()
        self.is_resting = False  # whether the coming round's features may wait in the backlog
        self.lazy_bits = sum(drafter.lazy_prefill << index for index, drafter in enumerate(drafters))
        self.prediction_bits = sum(drafter.follows_predictions << index for index, drafter in enumerate(drafters))
        width = -(-largest.nodes // 16) * 16
        self.trees = Trees.roots(self._max_requests, width, self._device)
        self._drafter_trees = Trees.roots(len(drafters) * self._max_requests, width, self._device)
        self._parts: dict[tuple[int | None, int], Trees] = {}  # views, by drafter and size: making one is slow
        self._host_calibration = calibration
        self.calibration = None if calibration is None else torch.as_tensor(calibration, device=self._device)

    def add_reader(self, reader: FeatureReader) -> None:
        """It gets features as a drafter does, but always at once. Not where passes are captured in graphs."""
        self._readers.append(reader)
        self._can_rest = False
        self.taps += reader.taps  # in place, since the runner's passes hold this list

    def expect(self, decodes: Sequence[Decode], has_arrivals: bool) -> None:
        """Hears of a round before the tables change for it."""
        if self._can_rest:
            slots = [each.slot for each in decodes]
            self.is_resting = not any(each.drafter_bits or each.max_nodes > 1 for each in decodes)
            if has_arrivals or slots != self._slots or not self.is_resting:
                self.catch_up()
            self._slots = slots

    def lookahead(self, shapes: Sequence[TreeShape | None]) -> int:
        """Places past its committed length that a request's drafters or tree may write."""
        pairs = zip(self._drafters, shapes, strict=True)
        return max(max(shape.nodes, drafter.lookahead(shape)) for drafter, shape in pairs if shape)

    def match_chance(self, slots: Sequence[int], has_predictions: bool) -> float:
        """How sure the drafters that match text are of their next token, on average. It waits for the device."""
        matchers = [
            each for each in self._drafters if not each.is_neural and each.follows_predictions <= has_predictions
        ]
        guesses = [
            each.propose(upload(slots, self._device), _ONE_GUESS, 1).chances.tolist()
            if each.is_captured
            else [[_UNASKED]] * len(slots)
            for each in matchers
        ]
        return sum(max(chain(*chances), default=0) for chances in zip(*guesses, strict=True)) / len(slots)

    def calibrate(self) -> None:
        """A CPU's tensor is the planner's array itself."""
        if self.calibration is not None and self._host_calibration is not None and not self.calibration.is_cpu:
            self.calibration.copy_(upload(self._host_calibration, self._device, torch.float32))

    def batch_trees(self, num_requests: int, drafter: int | None = None) -> Trees:
        """The merged ones, or a drafter's own."""
        if (trees := self._parts.get((drafter, num_requests))) is None:
            table, first = (self.trees, 0) if drafter is None else (self._drafter_trees, drafter * self._max_requests)
            trees = self._parts[drafter, num_requests] = table.part(first, first + num_requests)
        return trees

    def propose(self, index: int, num_requests: int, shape: TreeShape, num_fresh: int) -> None:
        """Fills one drafter's trees."""
        is_active = self._inputs.drafter_bits[:num_requests] & (1 << index) > 0
        slots = self._inputs.slots[:num_requests].where(is_active, SCRATCH_SLOT)
        trees = self.batch_trees(num_requests, index)
        candidates = self._drafters[index].propose(slots, shape, num_fresh)
        kernels.rank_candidates(candidates, trees, shape.depth, shape.nodes, self._vocab_size)

    def select(self, num_requests: int) -> Tensor:
        """Merges the drafters' trees into `trees`, and returns the `Merged` cells of the first requests."""
        bits, bins = self._inputs.drafter_bits[:num_requests], self._inputs.temperature_bins[:num_requests]
        cells = kernels.merge_trees(self._drafter_trees, bits, self.calibration, bins, len(self._drafters))
        trees, candidates = self.batch_trees(num_requests), Candidates(*Merged.of(cells)[:3])
        kernels.rank_candidates(candidates, trees, self._max_depth, trees.tokens.shape[1], self._vocab_size)
        return cells if num_requests <= SAMPLE else cells[:, :SAMPLE].contiguous()

    def ingest(self, rows: Rows, streams: Sequence[Tensor], slots: Tensor, last_rows: Tensor) -> None:
        """Hands each drafter its share of the target's residual streams, which are in the order of `taps`."""
        remaining = iter(streams)
        for reader in self._readers:
            reader.ingest(rows, kernels.join_columns(tuple(next(remaining) for _ in reader.taps)), slots, last_rows)

    def postpone(self, roots: Rows, streams: Sequence[Tensor]) -> None:
        """In place of `ingest`, while it `is_resting`."""
        if not self.backlog.takes(roots):
            self.catch_up()
        self.backlog.add(roots, streams)
        if self.backlog.is_full:
            self.catch_up()

    def catch_up(self) -> None:
        if self.backlog:
            rows, features, slots, last_rows = self.backlog.take()
            size = features.shape[1] // len(self.taps)
            shares = features.split([size * len(reader.taps) for reader in self._readers], 1)
            for reader, share in zip(self._readers, shares, strict=True):
                reader.ingest(rows, share.contiguous(), slots, last_rows)

    def commit(self, rows: Rows, counts: Tensor) -> None:
        for drafter in self._drafters:
            drafter.commit(rows, counts)
