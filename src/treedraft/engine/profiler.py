"""Measures the planner's costs at start-up, by running steps on made-up requests."""

import logging
import math
import random
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from treedraft.common.constants import MAX_NODES, PAGE_SIZE, pages_for
from treedraft.kernels.rows import Segment
from treedraft.params import SamplingParams
from treedraft.planner.auto import AutoPlanner
from treedraft.planner.chunking import PrefillCosts
from treedraft.planner.cost_model import CostModel, DrafterCosts, LatencyTable, without_stalls
from treedraft.planner.plan import BatchStats, Plan, Planner
from treedraft.runner.records import PADDING, Decode, NewRequest, PageEdit, PromptChunk
from treedraft.runner.runner import Runner, Shapes, most_fresh
from treedraft.runner.stopwatch import Stopwatch

progress = logging.getLogger("treedraft.progress")

_SHORT, _LONG = 32, 2048  # tokens of context
_CPU_SECONDS = 5.0  # the sizes that are unmeasured by then are interpolated
_SLOW_STEP, _LEAST_SHARE = 0.25, 0.15  # a model whose plain step takes fewer seconds gets that much less of the time
# The most telling first. The CPU's 16-bit product takes up to 6 rows at a time with AVX2, and otherwise 12. The
# likeliest sizes come twice, since one that a stall has made look dear is seldom tried again.
_CPU_ROWS = (1, 8, 4, 6, 7, 2, 16, 1, 4, 6, 12, 13, 32, 12, 24, 64)
_CPU_CACHE_BYTES = 2**26  # of keys and values that are touched, and then stay in memory
_CPU_CONVEX_FROM = 4  # rows; as arithmetic takes over from memory, a further row never costs less than the last
_NEGLIGIBLE = 0.001  # of a round: the least that a term starts at, since corrections can only scale it


class _Prefill(NamedTuple):
    """How prompts' chunks are timed and sized."""

    grain: int  # rows by which a chunk grows
    counts: tuple[int, ...]  # of rows, to time at a short context
    long: tuple[int, int]  # rows and a long context
    max_gap: float  # plain steps that a pass may take


# The long context is timed in a graph, where the host's speed cannot enter. Under sustained load a GPU lowers its
# clock, and its passes then take an eighth longer than these.
_GPU_PREFILL = _Prefill(64, (128, 192, 256, 384, 512, 640, 1024), (256, 32768), 4.3)
_CPU_PREFILL = _Prefill(1, (24,), (24, 2048), 6.0)


class Profiler:
    """It writes over the KV cache, so it must come before any request."""

    def __init__(self, planner: Planner, runner: Runner, num_pages: int, max_model_len: int) -> None:
        self._planner, self._runner, self._max_model_len, slots = planner, runner, max_model_len, runner.slots
        self._buckets, self._is_padded = planner.buckets, planner.buckets.is_padded
        self._on_gpu = runner.device.type == "cuda"
        self._short, self._long = (min(size, max_model_len - 1) for size in (_SHORT, _LONG))
        cache = runner.target.stack.cache
        page_bytes = max(cache.bytes_per_page + cache.bytes_per_window_page, 1)
        self._num_pages = min(num_pages, 1100 if self._on_gpu else min(max(_CPU_CACHE_BYTES // page_bytes, 2), 8))
        self._num_window_pages = min(self._num_pages, cache.num_window_pages - 1)
        for stack in runner.stacks:  # memory that is touched for the first time, or holds denormal numbers, is slow
            stack.cache.clear(1 + self._num_pages)
        if states := runner.target.stack.states:
            states.clear(1 + slots.max_requests)
        self._text = random.Random(0).choices(range(min(slots.sampling.vocab_size, 500)), k=4096)
        # Equal tokens would go to the same experts, and make a large tree look as cheap as a small one.
        cells, seeded = runner.drafting.trees.tokens.shape, torch.Generator().manual_seed(0)
        self._drafts = torch.randint(slots.sampling.vocab_size, cells, generator=seeded).to(slots.device)
        self._deadline = math.inf if self._on_gpu else time.perf_counter() + _CPU_SECONDS

    def measure_prefill(self, max_batch_tokens: int) -> PrefillCosts:
        on_gpu, most = self._runner.device.type == "cuda", min(max_batch_tokens, self._max_model_len)
        grain, counts, (count, context), max_gap = _GPU_PREFILL if on_gpu else _CPU_PREFILL
        seconds = {count: self._prefill(count, 0) for count in sorted({min(count, most) for count in counts})}
        count = min(count, most)
        context = min(context, self._max_model_len - count)
        key_seconds = max(self._prefill(count, context) - seconds[count], 0) / (count * context) if context else 0
        seconds[1] = self._verify(self._planner.plain(BatchStats(1, 0)), self._short)
        if on_gpu:  # a graph's padding costs as much as its rows, but for attention
            seconds = {size - grain: seconds[size] for size in counts[:-1] if size in seconds} | seconds
        sizes = np.append(np.arange(2 * grain if on_gpu else 1, max_batch_tokens, grain), max_batch_tokens)
        return PrefillCosts(without_stalls(seconds, math.inf), key_seconds, sizes, max_gap)

    def measure_rounds(self, planner: AutoPlanner) -> CostModel:
        progress.info("Measuring the cost of rounds")
        step = self._verify(self._planner.plain(BatchStats(1, 0)), self._short)  # the first run is slow
        self._deadline -= _CPU_SECONDS * (1 - min(max(step / _SLOW_STEP, _LEAST_SHARE), 1))
        select, drafters = self._measure_drafting(planner)
        rows = self._measure_rows()

        # What requests and their contexts add is measured at one middling size.
        size = min(self._buckets.max_requests, 32 if self._on_gpu else 4)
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
        if not self._on_gpu:  # there a request costs what its rows do, and each row reads the context for itself
            requests, tree_extra = least, 3 * context
        by_context = (
            LatencyTable({size * self._long: context}),
            LatencyTable({3 * size * self._long: max(tree_extra, least)}),
        )
        return CostModel(rows, LatencyTable({size: requests}), *by_context, select, drafters)

    def _measure_rows(self) -> LatencyTable:
        counts = self._buckets.row_buckets if self._is_padded else _CPU_ROWS
        times: dict[int, float] = {}
        for count in counts:
            if (plan := self._plan_of(count)) and (len(times) < 2 or self._has_time(LatencyTable(times)(count))):
                times[count] = min(self._verify(plan, self._short), times.get(count, math.inf))
        measured = without_stalls(times, math.inf if self._on_gpu or self._buckets.has_experts else _CPU_CONVEX_FROM)
        return LatencyTable({count: measured(count) for count in (*counts, *self._buckets.row_buckets)})

    def _measure_drafting(self, planner: AutoPlanner) -> tuple[LatencyTable, list[DrafterCosts]]:
        """From each drafter's shallowest and deepest shapes."""
        count = len(planner.drafters)
        select: dict[int, float] = {}
        first: list[dict[int, float]] = [{} for _ in range(count)]
        further: list[dict[int, float]] = [{} for _ in range(count)]

        def draft(size: int, index: int, shapes: Shapes) -> float:
            """One drafter's part of a round of these shapes."""
            alone = [shape if other == index else None for other, shape in enumerate(shapes)]
            num_fresh = most_fresh(shapes) if self._runner.graphs else 2
            return self._fastest(partial(self._runner.draft, size, alone, num_fresh))

        for size in self._buckets.request_buckets if self._is_padded else {1, min(8, self._buckets.max_requests)}:
            choices = [each for each in planner.space.choices(BatchStats(size, size, True)) if each.levels]
            if not (choices := choices if self._on_gpu else choices[:4]):
                continue
            self._admit(size, size, self._short, sum(1 << i for i, shape in enumerate(choices[-1].shapes) if shape), 1)
            select[size] = draft(size, 0, [None] * count)
            for index in range(count):
                if shapes := {shape.depth: each.shapes for each in choices if (shape := each.shapes[index])}:
                    low, high = min(shapes), max(shapes)
                    seconds = {depth: draft(size, index, shapes[depth]) - select[size] for depth in {low, high}}
                    further[index][size] = max(seconds[high] - seconds[low], 0) / max(high - low, 1)
                    first[index][size] = max(
                        seconds[low] - (low - 1) * further[index][size], _NEGLIGIBLE * select[size]
                    )
        tables = [LatencyTable(seconds or {1: 0.0}) for seconds in (select, *first, *further)]
        return tables[0], list(map(DrafterCosts, tables[1 : 1 + count], tables[1 + count :]))

    def _plan_of(self, num_rows: int, size: int | None = None) -> Plan | None:
        """A plan that verifies so many rows without drafting, for a batch of `size` or else the smallest that can."""
        if self._is_padded:
            sizes = {plan.num_requests for plan in self._planner.all_plans if plan.num_rows == num_rows}
        else:
            fewest = -(-num_rows // self._planner.largest.nodes)
            sizes = {fewest} if fewest <= self._buckets.max_requests and num_rows <= self._buckets.max_rows else set()
        if not sizes or (size and size not in sizes):
            return None
        size = size or min(sizes)
        count = min(size, num_rows)
        return replace(self._planner.plain(BatchStats(count, 0)), num_requests=size, num_rows=num_rows)

    def _verify(self, plan: Plan, context: int) -> float:
        tokens, *others = self._runner.drafting.trees
        tokens[:, 1:] = self._drafts[:, 1:]
        for table, value in zip(others, (0, 1, 1, 1), strict=True):  # all children of the root
            table[:, 1:].fill_(value)
        count = plan.stats.num_requests
        self._admit(count, plan.num_requests, context, 0, min((plan.num_rows or count) // count, MAX_NODES))
        return self._fastest(partial(self._runner.verify, plan.num_requests, plan.num_rows, ()))

    def _prefill(self, num_rows: int, context: int) -> float:
        self._admit(1, 1, context + num_rows - 1, 0, 1)
        work = partial(self._runner.verify, 1, 1, [PromptChunk(Segment(1, context, context + num_rows - 1))])
        if self._runner.device.type == "cuda":
            work()  # keeps the GPU busy, as the step before would, so that the host's preparations are not timed
        return self._fastest(work, at_most=1 if self._runner.device.type == "cuda" else 2)

    def _admit(self, count: int, padded_count: int, context: int, drafter_bits: int, max_nodes: int) -> None:
        """Requests at their ends, so that rounds leave their lengths alone. They share pages if there are too few."""
        each, params = pages_for(context + self._planner.largest.nodes), SamplingParams(temperature=0)
        new, edits, decodes = [], [], [PADDING] * padded_count
        for index in range(count):
            text = (self._text * (1 + (index + context) // len(self._text)))[index : index + context + 1]
            new.append(
                NewRequest(1 + index, text, len(text), len(text), params, prediction=text[1:_LONG], state=1 + index)
            )
            pages, window_pages = (
                [1 + (index * each + page) % size for page in range(each)]
                for size in (self._num_pages, self._num_window_pages)
            )
            edits.append(PageEdit(1 + index, 0, pages, window=(0, window_pages)))
            decodes[index] = Decode(1 + index, drafter_bits, 0, min(each * PAGE_SIZE, self._max_model_len), max_nodes)
        self._runner.update_slots(new, edits, decodes, self._buckets.max_rows)

    def _fastest(self, work: Callable[[], object], at_most: int | None = None) -> float:
        """Of a few runs; slow work gets one."""
        times: list[float] = []
        while len(times) < (at_most or (3 if self._on_gpu else 2)) and sum(times) < 0.1:
            stopwatch = Stopwatch(self._runner.device)
            work()
            stopwatch.lap()
            stopwatch.wait()
            times.append(stopwatch.seconds(0))
        return min(times)

    def _has_time(self, seconds: float) -> bool:
        return time.perf_counter() + seconds < self._deadline
