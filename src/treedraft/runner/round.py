"""One round: draft, select, verify, sample, accept, commit. Plain decoding is the round whose trees are roots."""

from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from treedraft import kernels
from treedraft.distributed.group import TPGroup
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.kernels.tables import Accepted, Committed, Rows, Thresholds
from treedraft.kernels.transfer import download
from treedraft.models.decoder import Decoder
from treedraft.planner.plan import Plan, Planner
from treedraft.runner.drafting import Drafting
from treedraft.runner.graphs import Graphs
from treedraft.runner.inputs import Inputs
from treedraft.runner.output import Scores, StepOutput
from treedraft.runner.relay import Relaying, relayed
from treedraft.runner.slots import Slots
from treedraft.runner.stopwatch import Stopwatch


class Launched(NamedTuple):
    plan: Plan  # as it was drafted
    outcome: StepOutput  # on the device
    candidates: Tensor | None  # `Merged` cells on their way to the host, if the planner learns from them
    stopwatch: Stopwatch  # drafting, then verifying


class Round(Relaying):
    def __init__(
        self,
        target: Decoder,
        planner: Planner,
        slots: Slots,
        max_model_len: int,
        thresholds: Thresholds | None,
        ranks: TPGroup,
    ) -> None:
        self.graphs: Graphs | None = None
        self._ranks = ranks
        self._target, self._planner, self._slots, self._thresholds = target, planner, slots, thresholds
        self._sequences, self._sampling, self._device = slots.sequences, slots.sampling, slots.device
        self.inputs = Inputs(planner.limits.max_requests, max_model_len, slots.device)
        self.drafting = Drafting(planner, self.inputs, slots.sampling.vocab_size)

    def launch(self, seats: Sequence[ScheduledRequest], masks: Sequence[int], plan: Plan, num_fresh: int) -> Launched:
        self.inputs.write(seats, masks, plan)
        stopwatch, candidates = Stopwatch(self._device), None
        if plan.depth:
            self.drafting.refresh_curves()
            for sizes in self.proposals(plan, num_fresh).values():
                self.run(self.drafting.propose, *sizes)
            plan = plan.as_drafted()
            cells = self.run(self.drafting.select, plan.num_requests)
            candidates = None if self._planner.curves is None else download(cells)
            if plan.seconds is not None:
                self.inputs.budget.fill_(self._best_budget(plan, plan.seconds))
        stopwatch.lap()
        if any(seat.allocation.cursor for seat in seats):
            self._constrain(seats, plan)  # timed with verifying, since its cost too grows with the rows
        outcome = self.run(self.verify, plan.num_requests, plan.num_rows)
        stopwatch.lap()
        return Launched(plan, outcome, candidates, stopwatch)

    def capture(self, graphs: Graphs, plan: Plan) -> None:
        """Captures those of the plan's graphs that are new."""
        self.inputs.write([], [], plan)
        for part in self.parts(plan):
            graphs.capture(*part)

    def parts(self, plan: Plan) -> Iterator[tuple[Any, ...]]:
        """A function and its sizes for each of the plan's graphs."""
        yield self.verify, plan.num_requests, plan.num_rows
        for sizes in self.proposals(plan, None).values():
            yield self.drafting.propose, *sizes
            yield self.drafting.select, plan.num_requests

    def run(self, function: Callable[..., Any], *sizes: Hashable) -> Any:
        """Runs `verify`, `drafting.propose` or `drafting.select`, on every rank."""
        return self._run(function.__name__, *sizes)

    @relayed
    def _run(self, name: str, *sizes: Hashable) -> Any:
        function: Callable[..., Any] = self.verify if name == "verify" else getattr(self.drafting, name)
        return function(*sizes) if self.graphs is None else self.graphs.replay(function, *sizes)

    @relayed
    def catch_up(self, runs: Sequence[Segment]) -> None:
        self.drafting.catch_up(segment_rows(self._sequences, runs))

    def verify(self, num_requests: int, num_rows: int | None) -> StepOutput:
        slots, trees = self.inputs.slots[:num_requests], self.drafting.trees.part(0, num_requests)
        tokens, parents, depths, starts = self._ranks.broadcast(*trees[:3], self._allot(num_requests))
        trees = trees._replace(tokens=tokens, parents=parents, depths=depths)
        rows = kernels.flatten_trees(trees, starts, slots, self._sequences, num_rows or int(starts[-1]))
        hidden, streams = self._target.forward(rows, self.drafting.taps)
        accepted, committed, outcome = self.conclude(hidden, rows)
        kernels.compact_kv(self._target.stack.cache, accepted, rows)
        self.drafting.ingest(rows._replace(addresses=committed.addresses), streams, slots, committed.last_rows)
        return outcome

    def conclude(self, hidden: Tensor, rows: Rows) -> tuple[Accepted, Committed, StepOutput]:
        """Sample, accept and commit, from the target's last hidden states. Prefill ends with this too."""
        logits = self._target.logits(hidden)
        draws = kernels.sample(logits, rows, self._sequences, self._sampling)
        if self._thresholds:
            kernels.lossy_accept(logits, draws, rows, self._sequences, self._sampling, self._thresholds)
        [draws] = self._ranks.broadcast(draws)
        accepted = kernels.accept(rows.tokens, rows.parents, rows.starts, draws)
        committed = kernels.commit(draws, accepted, rows, self._sequences, self._sampling)
        scores = Scores(*kernels.top_logprobs(logits, draws, committed.logprobs_wanted))
        return accepted, committed, StepOutput(committed.report, scores)

    def _constrain(self, seats: Sequence[ScheduledRequest], plan: Plan) -> None:
        """Masks the rows that `verify` is about to lay out. If there are drafts, it waits for them."""
        if not plan.depth:
            self._slots.constrain_roots(seats)
            return
        trees = self.drafting.trees.part(0, len(seats))
        starts, tokens, parents = self._allot(plan.num_requests).tolist(), trees.tokens.tolist(), trees.parents.tolist()
        while (index := self._slots.constrain(seats, starts, tokens, parents)) is not None:
            self.inputs.node_limits[index].fill_(1)
            starts = self._allot(plan.num_requests).tolist()

    def _allot(self, num_requests: int) -> Tensor:
        trees, rule = self.drafting.trees.part(0, num_requests), self._planner.limits.rule_for(num_requests)
        return kernels.split_budget(trees, self._rooms(num_requests), self.inputs.budget, rule)

    def _rooms(self, num_requests: int) -> Tensor:
        inputs = self.inputs
        lengths = self._sequences.lengths[inputs.slots[:num_requests]]
        return (inputs.capacities[:num_requests] - lengths).minimum(inputs.node_limits[:num_requests])

    def proposals(self, plan: Plan, num_fresh: int | None) -> dict[int, tuple[Hashable, ...]]:
        """Each source's arguments for `Drafting.propose`. A graph reads as many fresh tokens as a round gains."""
        if num_fresh is None or self.graphs is not None:
            num_fresh = plan.depth + 1
        return {
            index: (index, plan.num_requests, shape, num_fresh if source.reads_text else 1)
            for index, (source, shape) in enumerate(zip(self.drafting.sources, plan.shapes, strict=True))
            if shape
        }

    def _best_budget(self, plan: Plan, seconds: np.ndarray) -> int:
        """From this round's survivals, which only a CPU can read without waiting."""
        rule, size = self._planner.limits.rule_for(plan.num_requests), plan.num_requests
        survivals = self.drafting.trees.survivals[:size].numpy().clip(min=0)
        nodes = np.arange(survivals.shape[1])
        survivals[nodes >= self._rooms(size).numpy().clip(max=rule.max_len)[:, None]] = 0
        given = max(rule.min_len, 1)
        best = np.sort(survivals[:, given:], None)[::-1][: plan.budget]
        tokens = survivals[:, :given].sum() + np.append(0, best.cumsum())
        return int((tokens / seconds[: len(tokens)]).argmax())
