"""Measures the planner's costs at start-up, by running rounds on made-up requests."""

import logging
import random
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from treedraft.engine.pages import pages_for
from treedraft.engine.planning.auto import AutoPlanner
from treedraft.engine.planning.costs import Costs, Curve, SourceCosts
from treedraft.engine.planning.plan import Load, Plan
from treedraft.engine.request import Request, Residence
from treedraft.engine.round import Round
from treedraft.engine.scheduler import Seat
from treedraft.engine.slots import Slots
from treedraft.engine.stopwatch import Stopwatch
from treedraft.limits import MAX_NODES
from treedraft.params import SamplingParams

progress = logging.getLogger("treedraft.progress")

_SHORT = 32  # tokens of context
_SECONDS = 5.0  # after which the sizes that are still unmeasured are interpolated
_CPU_ROWS = (1, 8, 16, 4, 32, 2, 6, 12, 3, 24, 64)  # the most telling first


class Rehearsal:
    def __init__(self, planner: AutoPlanner, round_: Round, slots: Slots, num_pages: int, max_model_len: int) -> None:
        self._planner, self._round, self._slots, self._num_pages = planner, round_, slots, num_pages
        self._limits, self._longest = planner.limits, max_model_len - 1
        self._plans = planner.all_plans if planner.limits.is_padded else []
        self._text = random.Random(0).choices(range(min(slots.sampling.vocab_size, 500)), k=4096)
        self._start = time.perf_counter()

    def measure(self) -> Costs:
        progress.info("Measuring the cost of rounds")
        short = min(_SHORT, self._longest)
        self._verify_seconds(self._plan_with(1), short)  # first use is slow
        select, sources = self._measure_drafting(short)
        rows: dict[int, float] = {}
        for count in self._limits.row_buckets if self._limits.is_padded else _CPU_ROWS:
            expected = Curve(rows)(count) if rows else 0
            if (plan := self._plan_with(count)) and (len(rows) < 2 or self._has_time(expected)):
                rows[count] = self._verify_seconds(plan, short)
        # A slow run is noise, and more rows are never quicker.
        measured = Curve({count: min(seconds for more, seconds in rows.items() if more >= count) for count in rows})
        knots = {*rows, *self._limits.row_buckets, *(() if self._limits.is_padded else _CPU_ROWS)}

        size = self._limits.padded_requests(min(self._limits.max_requests, 32 if self._limits.is_padded else 4))
        long = min(self._longest, 2048 if self._limits.is_padded else 256)
        plain, trees = self._planner.plain(Load(size, 0)), self._plan_with(min(4 * size, self._limits.max_rows), size)
        base = slow = measured(size)
        extra, wide = 0.0, trees.num_rows if trees and trees.num_rows else size
        if self._has_time(3 * base):
            base, slow = self._verify_seconds(plain, short), self._verify_seconds(plain, long)
        if trees and self._limits.is_padded:
            extra = self._verify_seconds(trees, long) - self._verify_seconds(trees, short) - (slow - base)
        return Costs(
            rows=Curve({count: measured(count) for count in knots}),
            requests=Curve({size: max(base - measured(size), 0.001 * base)}),
            context=Curve({size * long: max(slow - base, 0.001 * base)}),
            row_context=Curve({max(wide - size, size) * long: max(extra, 0.001 * base)}),
            select=select,
            sources=sources,
        )

    def _measure_drafting(self, context: int) -> tuple[Curve, list[SourceCosts]]:
        drafting, run = self._round.drafting, self._round.run
        select: dict[int, float] = {}
        times: list[tuple[dict[int, float], dict[int, float]]] = [({}, {}) for _ in drafting.sources]
        for size in self._limits.request_buckets if self._limits.is_padded else {1, min(8, self._limits.max_requests)}:
            load = Load(size, size, has_predictions=True)
            choices = [choice for choice in self._planner.choices(load) if choice.levels]
            if not choices:
                continue
            deep = choices[-1] if self._limits.is_padded else choices[min(3, len(choices) - 1)]
            seats, plan = self._seats(size, context), replace(self._planner.plain(load), shapes=deep.shapes)
            self._round.inputs.write(seats, drafting.masks(seats, plan), plan)
            for index, (first, further) in enumerate(times):
                shallow = next((choice for choice in choices if choice.shapes[index]), deep)
                seconds = {}
                for shapes in {shallow.shapes, deep.shapes}:
                    sizes = next(
                        (each for each in self._round.proposals(replace(plan, shapes=shapes), 2) if each[0] == index),
                        None,
                    )
                    if sizes and (shape := shapes[index]):
                        seconds[shape.depth] = self._fastest(lambda sizes=sizes: run(drafting.propose, *sizes))  # type: ignore[misc]
                low, high = min(seconds, default=1), max(seconds, default=1)
                further[size] = max(seconds.get(high, 0) - seconds.get(low, 0), 0) / max(high - low, 1)
                first[size] = seconds.get(low, 0) - (low - 1) * further[size]
            select[size] = self._fastest(lambda size=size: run(drafting.select, size))  # type: ignore[misc]
        unused = {1: 0.0}
        return Curve(select or unused), [
            SourceCosts(Curve(first or unused), Curve(further or unused)) for first, further in times
        ]

    def _plan_with(self, num_rows: int, num_requests: int | None = None) -> Plan | None:
        """A plan that verifies so many rows without drafting: for the fewest requests that can, unless given."""
        width = self._round.drafting.trees.tokens.shape[1]
        sizes = [plan.num_requests for plan in self._plans if plan.num_rows == num_rows]
        if not self._limits.is_padded and num_rows <= min(self._limits.max_rows, self._limits.max_requests * width):
            sizes = [num_requests or -(-num_rows // width)]
        if not sizes or (num_requests and num_requests not in sizes):
            return None
        size = num_requests or min(sizes)
        count = min(size, num_rows)
        return replace(
            self._planner.plain(Load(count, count)), num_requests=size, budget=num_rows - count, num_rows=num_rows
        )

    def _verify_seconds(self, plan: Plan | None, context: int) -> float:
        assert plan is not None
        seats, trees = self._seats(plan.load.num_requests, context), self._round.drafting.trees
        for table, value in zip(trees, (1, 0, 1, 0.5, 0.5), strict=True):  # every draft a child of the root
            table[:, 1:].fill_(value)
        least = self._limits.rule_for(plan.num_requests).min_len * len(seats)
        node_limit = MAX_NODES if plan.num_rows and plan.num_rows >= least and plan.budget else 1
        budget = max(plan.budget - max(least - len(seats), 0), 0)
        self._round.inputs.write(seats, [0] * len(seats), replace(plan, budget=budget))
        self._round.inputs.node_limits[: len(seats)].fill_(node_limit)
        lengths = self._slots.sequences.lengths.clone()

        def verify() -> None:
            self._round.run(self._round.verify, plan.num_requests, plan.num_rows)
            self._slots.sequences.lengths.copy_(lengths)

        return self._fastest(verify)

    def _seats(self, count: int, context: int) -> list[Seat]:
        """Requests that share the pool's pages if there are too few: nothing that they compute is kept."""
        seats, each = [], pages_for(context + self._planner.largest.nodes)
        for index in range(count):
            text = self._text[index : index + context] + self._text[index : index + 1]
            request = Request(
                text, len(text), len(text) + 1, SamplingParams(temperature=0), 0, frozenset(), prediction=text[:context]
            )
            pages = [1 + (index * each + page) % self._num_pages for page in range(each)]
            seats.append(Seat(request, Residence(1 + index, pages, 0, context, context)))
            self._slots.admit(seats[-1])
        return seats

    def _fastest(self, work: Callable[[], object]) -> float:
        """Of up to three runs; slow work gets one."""
        times: list[float] = []
        while len(times) < 3 and (sum(times) < 0.1 if self._limits.is_padded else sum(times) < 0.1 and len(times) < 2):
            stopwatch = Stopwatch(self._slots.device)
            work()
            stopwatch.lap()
            stopwatch.wait()
            times.append(stopwatch.seconds(0))
        return float(np.min(times))

    def _has_time(self, seconds: float) -> bool:
        return self._limits.is_padded or time.perf_counter() - self._start + seconds < _SECONDS
