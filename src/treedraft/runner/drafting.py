"""The first half of a round: every source proposes, and their candidates become one ranked tree for each request."""

from collections.abc import Sequence
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import Shape
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.tables import Candidates, Merged, Rows, Trees
from treedraft.kernels.transfer import upload
from treedraft.limits import SCRATCH_SLOT
from treedraft.planner.feedback import SAMPLE
from treedraft.planner.plan import Plan, Planner
from treedraft.runner.inputs import Inputs

_COPYING = 0.7  # the chance at which a match is taken for copying: four tokens long


class Drafting:
    def __init__(self, planner: Planner, inputs: Inputs, vocab_size: int) -> None:
        self.sources: Sequence[Drafter] = planner.sources
        self.taps = [tap for source in self.sources for tap in source.taps]
        self.reading = sum(source.reads_text << index for index, source in enumerate(self.sources))
        """A bit for each source that reads text."""
        self._inputs, self._vocab_size, self._max_depth = inputs, vocab_size, planner.largest.depth
        self._max_requests, device = planner.limits.max_requests, inputs.slots.device
        width = -(-planner.largest.nodes // 16) * 16
        self.trees = Trees.roots(self._max_requests, width, device)
        self._shortlists = Trees.roots(len(self.sources) * self._max_requests, width, device)
        self._host_curves: np.ndarray | None = planner.curves
        self._curves = None if planner.curves is None else torch.tensor(planner.curves, device=device)

    def masks(self, seats: Sequence[ScheduledRequest], plan: Plan) -> list[int]:
        """For each request, a bit for each source that drafts for it."""
        planned = sum(1 << index for index, shape in enumerate(plan.shapes) if shape)
        predicting = 1 << len(self.sources) - 1
        masks = []
        for index, seat in enumerate(seats):
            mask = planned if seat.request.prediction else planned & ~predicting
            # To probe a draft model for a request, it must first read all of its text. A few requests will do.
            if plan.is_probe and index > min(len(seats), SAMPLE) // 16:
                mask &= ~self.reading
            masks.append(mask if seat.request.params.speculate else 0)
        return masks

    def room(self, plan: Plan) -> int:
        """Places past its committed length that a request's drafters or tree may write."""
        return max(
            [
                plan.nodes,
                *(source.room(shape) for source, shape in zip(self.sources, plan.shapes, strict=True) if shape),
            ]
        )

    def matching(self, seats: Sequence[ScheduledRequest]) -> int:
        """`BatchStats.matching`, by how sure the sources that match text are. It waits for the device."""
        slots = upload([seat.allocation.slot for seat in seats], self._inputs.slots.device)
        sources = self.sources if any(seat.request.prediction for seat in seats) else self.sources[:-1]
        guesses = [source.propose(slots, Shape(1, 1, 2, 1), 1) for source in sources if not source.is_neural]
        by_request = zip(*(each.chances.tolist() for each in guesses), strict=True)
        chance = sum(max(chain(*chances), default=0) for chances in by_request) / len(seats)
        return (chance > 0) + (chance >= _COPYING)

    def refresh_curves(self) -> None:
        if self._curves is not None and self._host_curves is not None:
            self._curves.copy_(upload(self._host_curves, self._curves.device, torch.float32))

    def shortlists(self, index: int, num_requests: int) -> Trees:
        first = index * self._max_requests
        return self._shortlists.part(first, first + num_requests)

    def propose(self, index: int, num_requests: int, shape: Shape, num_fresh: int) -> None:
        """Fills one source's shortlists."""
        is_active = self._inputs.masks[:num_requests] & (1 << index) > 0
        slots = self._inputs.slots[:num_requests].where(is_active, SCRATCH_SLOT)
        shortlists = self.shortlists(index, num_requests)
        candidates = self.sources[index].propose(slots, shape, num_fresh)
        kernels.rank_candidates(candidates, shortlists, shape.depth, shape.nodes, self._vocab_size)

    def select(self, num_requests: int) -> Tensor:
        """Fills `trees` from the shortlists, and returns the `Merged` cells of the first requests."""
        masks, kinds = self._inputs.masks[:num_requests], self._inputs.kinds[:num_requests]
        cells = kernels.merge_trees(self._shortlists, masks, self._curves, kinds, len(self.sources))
        trees, candidates = self.trees.part(0, num_requests), Candidates(*Merged.of(cells)[:3])
        kernels.rank_candidates(candidates, trees, self._max_depth, trees.tokens.shape[1], self._vocab_size)
        return cells[:, :SAMPLE].contiguous()

    def ingest(self, rows: Rows, streams: Sequence[Tensor], slots: Tensor, last_rows: Tensor) -> None:
        """Hands each source its share of the target's residual streams, which are in the order of `taps`."""
        remaining = iter(streams)
        for source in self.sources:
            if source.taps:
                source.ingest(rows, torch.cat([next(remaining) for _ in source.taps], 1), slots, last_rows)

    def catch_up(self, rows: Rows) -> None:
        for source in self.sources:
            if source.reads_text:
                source.catch_up(rows)
