"""Measures the planner's costs at start-up, by running the halves of rounds on made-up requests."""

import logging
import math
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import torch

from treedraft.engine.pages import pages_for
from treedraft.engine.request import Allocation, Request
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.layers.stack import Stack
from treedraft.limits import MAX_NODES, PAGE_SIZE
from treedraft.params import SamplingParams
from treedraft.planner.auto import AutoPlanner
from treedraft.planner.cost_model import CostModel, LatencyTable, SourceCosts, without_stalls
from treedraft.planner.plan import BatchStats, Plan
from treedraft.planner.search_space import DraftConfig
from treedraft.runner.round import Round
from treedraft.runner.slots import Slots
from treedraft.runner.stopwatch import Stopwatch

progress = logging.getLogger("treedraft.progress")

_SHORT, _LONG = 32, 2048  # tokens of context
_CPU_SECONDS = 5.0  # the sizes that are unmeasured by then are interpolated
# The most telling first. The CPU's product takes up to 6 rows at a time with AVX2, and otherwise 12. The likeliest
# sizes come twice, since one that a stall has made look dear is seldom tried again.
_CPU_ROWS = (1, 8, 6, 7, 16, 4, 12, 13, 32, 2, 6, 4, 1, 12, 24, 64)
_CPU_CONVEX_FROM = 4  # rows; as arithmetic takes over from memory, a further row never costs less than the last
_NEGLIGIBLE = 0.001  # of a round: the least that a term starts at, since corrections can only scale it


class Profiler:
    """It writes over the KV cache, so it must come before any request."""

    def __init__(
        self, planner: AutoPlanner, round_: Round, slots: Slots, stacks: Sequence[Stack], max_model_len: int
    ) -> None:
        self._planner, self._round, self._slots = planner, round_, slots
        self._limits, self._is_padded = planner.limits, planner.limits.is_padded
        self._short, self._long = (min(size, max_model_len - 1) for size in (_SHORT, _LONG))
        self._num_pages = min(stacks[0].cache.shape[2] // PAGE_SIZE - 1, 1100 if self._is_padded else 8)
        for stack in stacks:  # memory that is touched for the first time, or holds denormal numbers, is slow
            stack.clear(1 + self._num_pages)
        self._text = random.Random(0).choices(range(min(slots.sampling.vocab_size, 500)), k=4096)
        # Equal tokens would go to the same experts, and make a large tree look as cheap as a small one.
        cells, seeded = round_.drafting.trees.tokens.shape, torch.Generator().manual_seed(0)
        self._drafts = torch.randint(slots.sampling.vocab_size, cells, generator=seeded).to(slots.device)
        self._deadline = math.inf if self._is_padded else time.perf_counter() + _CPU_SECONDS

    def measure(self) -> CostModel:
        progress.info("Measuring the cost of rounds")
        self._verify(self._planner.plain(BatchStats(1, 0)), self._short)  # the first run is slow
        select, sources = self._measure_drafting()
        rows = self._measure_rows()

        # What requests and their contexts add is measured at one middling size.
        size = min(self._limits.max_requests, 32 if self._is_padded else 4)
        plain, trees = (
            self._planner.plain(BatchStats(size, 0)),
            self._plan_of(4 * size, size) if self._is_padded else None,
        )
        short = long = rows(size)
        if self._has_time(2 * short):
            short, long = self._verify(plain, self._short), self._verify(plain, self._long)
        tree_extra = self._verify(trees, self._long) - self._verify(trees, self._short) - (long - short) if trees else 0
        least = _NEGLIGIBLE * short
        requests, context = max(short - rows(size), least), max(long - short, least)
        if not self._is_padded:  # there a request costs what its rows do, and each row reads the context for itself
            requests, tree_extra = least, 3 * context
        by_context = (
            LatencyTable({size * self._long: context}),
            LatencyTable({3 * size * self._long: max(tree_extra, least)}),
        )
        return CostModel(rows, LatencyTable({size: requests}), *by_context, select, sources)

    def _measure_rows(self) -> LatencyTable:
        counts = self._limits.row_buckets if self._is_padded else _CPU_ROWS
        times: dict[int, float] = {}
        for count in counts:
            if (plan := self._plan_of(count)) and (len(times) < 2 or self._has_time(LatencyTable(times)(count))):
                times[count] = min(self._verify(plan, self._short), times.get(count, math.inf))
        measured = without_stalls(times, math.inf if self._is_padded or self._limits.has_experts else _CPU_CONVEX_FROM)
        return LatencyTable({count: measured(count) for count in (*counts, *self._limits.row_buckets)})

    def _measure_drafting(self) -> tuple[LatencyTable, list[SourceCosts]]:
        drafting = self._round.drafting
        select: dict[int, float] = {}
        times: list[dict[int, tuple[float, float]]] = [{} for _ in drafting.sources]
        for size in self._limits.request_buckets if self._is_padded else {1, min(8, self._limits.max_requests)}:
            load = BatchStats(size, size, has_predictions=True)
            choices = [choice for choice in self._planner.space.choices(load) if choice.levels]
            if choices := choices if self._is_padded else choices[:4]:
                seats = self._seats(size, self._short)
                plan = replace(self._planner.plain(load), shapes=choices[-1].shapes)
                self._round.inputs.write(seats, drafting.masks(seats, plan), plan)
                for index, by_size in enumerate(times):
                    by_size[size] = self._measure_source(index, size, choices)
                select[size] = self._fastest(partial(self._round.run, drafting.select, size))

        def curve(seconds: dict[int, float]) -> LatencyTable:
            return LatencyTable(seconds or {1: 0.0})

        return curve(select), [
            SourceCosts(*(curve({size: pair[part] for size, pair in by_size.items()}) for part in (0, 1)))
            for by_size in times
        ]

    def _measure_source(self, index: int, size: int, choices: list[DraftConfig]) -> tuple[float, float]:
        """The time of its first level and of each further one, from its shallowest and deepest shapes."""
        plain = self._planner.plain(BatchStats(size, size))
        plans = {
            shape.depth: replace(plain, shapes=choice.shapes) for choice in choices if (shape := choice.shapes[index])
        }
        if not plans:
            return 0.0, 0.0
        low, high = min(plans), max(plans)
        seconds = {
            depth: self._fastest(
                partial(self._round.run, self._round.drafting.propose, *self._round.proposals(plans[depth], 2)[index])
            )
            for depth in {low, high}
        }
        further = max(seconds[high] - seconds[low], 0) / max(high - low, 1)
        return seconds[low] - (low - 1) * further, further

    def _plan_of(self, num_rows: int, size: int | None = None) -> Plan | None:
        """A plan that verifies so many rows without drafting, for a batch of `size` or else the smallest that can."""
        if self._is_padded:
            sizes = {plan.num_requests for plan in self._planner.all_plans if plan.num_rows == num_rows}
        else:
            fewest = -(-num_rows // self._planner.largest.nodes)
            sizes = {fewest} if fewest <= self._limits.max_requests and num_rows <= self._limits.max_rows else set()
        if not sizes or (size and size not in sizes):
            return None
        size = size or min(sizes)
        count = min(size, num_rows)
        return replace(self._planner.plain(BatchStats(count, 0)), num_requests=size, num_rows=num_rows)

    def _verify(self, plan: Plan, context: int) -> float:
        seats, inputs = self._seats(plan.load.num_requests, context), self._round.inputs
        tokens, *others = self._round.drafting.trees
        tokens[:, 1:] = self._drafts[:, 1:]
        for table, value in zip(others, (0, 1, 1, 1), strict=True):  # all children of the root
            table[:, 1:].fill_(value)
        inputs.write(seats, [0] * len(seats), replace(plan, budget=self._limits.max_rows))
        inputs.node_limits[: len(seats)].fill_(min((plan.num_rows or len(seats)) // len(seats), MAX_NODES))
        return self._fastest(partial(self._round.run, self._round.verify, plan.num_requests, plan.num_rows))

    def _seats(self, count: int, context: int) -> list[ScheduledRequest]:
        """Requests at their ends, so that rounds leave their lengths alone. They share pages if there are too few."""
        seats, each, params = [], pages_for(context + self._planner.largest.nodes), SamplingParams(temperature=0)
        for index in range(count):
            text = self._text[index : index + context + 1]
            request = Request(text, len(text), len(text), params, 0, frozenset(), prediction=text[1:])
            pages = [1 + (index * each + page) % self._num_pages for page in range(each)]
            seats.append(ScheduledRequest(request, Allocation(1 + index, pages, 0, context, context)))
            self._slots.admit(seats[-1])
        return seats

    def _fastest(self, work: Callable[[], object]) -> float:
        """Of a few runs; slow work gets one."""
        times: list[float] = []
        while len(times) < (3 if self._is_padded else 2) and sum(times) < 0.1:
            stopwatch = Stopwatch(self._slots.device)
            work()
            stopwatch.lap()
            stopwatch.wait()
            times.append(stopwatch.seconds(0))
        return min(times)

    def _has_time(self, seconds: float) -> bool:
        return time.perf_counter() + seconds < self._deadline
