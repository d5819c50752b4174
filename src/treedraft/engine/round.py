"""One round: draft, select, verify, sample, accept, commit. Plain decoding is the round whose trees are roots."""

from collections.abc import Sequence

import torch
from torch import Tensor

from treedraft import kernels
from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import Shape
from treedraft.engine.graphs import Graphs
from treedraft.engine.outcome import Outcome, Scores
from treedraft.engine.planner import Plan
from treedraft.engine.scheduler import Seat
from treedraft.engine.slots import Slots
from treedraft.kernels.tables import Accepted, Committed, Rows, Trees
from treedraft.kernels.transfer import upload
from treedraft.limits import PAGE_SIZE, SCRATCH_SLOT
from treedraft.models.decoder import Decoder


class Round:
    def __init__(
        self,
        target: Decoder,
        drafter: Drafter | None,
        slots: Slots,
        max_requests: int,
        max_nodes: int,
        max_model_len: int,
    ) -> None:
        self.graphs: Graphs | None = None
        self._target, self._drafter, self._max_model_len = target, drafter, max_model_len
        self._sequences, self._sampling, self._device = slots.sequences, slots.sampling, slots.device
        # Graphs read these fixed buffers, and the host fills all inputs with one copy.
        self._trees = Trees.roots(max_requests, max_nodes, slots.device)
        self._inputs = torch.zeros(-(-max_requests // 4) * 4 * 5, dtype=torch.int32, device=slots.device).view(5, -1)
        self._slots, self._drafting_slots, self._capacities, self._node_limits, self._budget = self._inputs

    def launch(self, seats: Sequence[Seat], plan: Plan, num_fresh: int) -> Outcome:
        self._write_inputs(seats, plan)
        if self.graphs is None:
            if plan.shape:
                self._draft(plan.num_requests, plan.shape, num_fresh)
            return self._verify(plan.num_requests, plan.num_rows)
        if plan.shape:
            self.graphs.replay(self._draft, plan.num_requests, plan.shape, plan.shape.depth + 1)
        return self.graphs.replay(self._verify, plan.num_requests, plan.num_rows)

    def capture(self, graphs: Graphs, plan: Plan) -> None:
        self._write_inputs([], plan)
        graphs.capture(self._verify, plan.num_requests, plan.num_rows)
        if plan.shape:
            graphs.capture(self._draft, plan.num_requests, plan.shape, plan.shape.depth + 1)

    def _draft(self, num_requests: int, shape: Shape, num_fresh: int) -> None:
        assert self._drafter is not None
        candidates = self._drafter.propose(self._drafting_slots[:num_requests], shape, num_fresh)
        kernels.rank_candidates(
            candidates, self._trees.first(num_requests), shape.depth, shape.nodes, self._sampling.vocab_size
        )

    def _verify(self, num_requests: int, num_rows: int | None) -> Outcome:
        slots, trees = self._slots[:num_requests], self._trees.first(num_requests)
        rooms = (self._capacities[:num_requests] - self._sequences.lengths[slots]).minimum(
            self._node_limits[:num_requests]
        )
        starts = kernels.allot_nodes(trees, rooms, self._budget[:1], 0.0)
        rows = kernels.lay_out(trees, starts, slots, self._sequences, num_rows or int(starts[-1]))
        hidden, features = self._target.forward(rows, self._drafter.taps if self._drafter else ())
        accepted, committed, outcome = self.conclude(hidden, rows)
        kernels.move_keys(self._target.stack.cache, accepted, rows)
        if self._drafter and features is not None:
            self._drafter.ingest(rows._replace(addresses=committed.addresses), features, slots, committed.last_rows)
        return outcome

    def conclude(self, hidden: Tensor, rows: Rows) -> tuple[Accepted, Committed, Outcome]:
        """Sample, accept and commit, from the target's last hidden states. Prefill ends with this too."""
        logits = self._target.logits(hidden)
        draws = kernels.sample(logits, rows, self._sequences, self._sampling)
        accepted = kernels.accept(rows.tokens, rows.parents, rows.starts, draws)
        committed = kernels.commit(draws, accepted, rows, self._sequences, self._sampling)
        scores = Scores(*kernels.top_logprobs(logits, draws, committed.logprobs_wanted))
        return accepted, committed, Outcome(committed.report, scores)

    def _write_inputs(self, seats: Sequence[Seat], plan: Plan) -> None:
        columns = [(SCRATCH_SLOT, SCRATCH_SLOT, 0, 0, plan.budget)] * plan.num_requests
        for index, (request, residence) in enumerate(seats):
            shape = plan.shape if request.params.speculate else None
            capacity = min(len(residence.pages) * PAGE_SIZE, self._max_model_len)
            drafting_slot, node_limit = (residence.slot, shape.nodes) if shape else (SCRATCH_SLOT, 1)
            columns[index] = residence.slot, drafting_slot, capacity, node_limit, plan.budget
        self._inputs[:, : plan.num_requests] = upload(columns, self._device).T
