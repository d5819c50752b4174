"""The device's half of a step: draft, select, verify, sample, accept, commit. Plain decoding has trees of one root."""

import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from treedraft import kernels
from treedraft.common.constants import SCRATCH_SLOT
from treedraft.distributed.channel import Call
from treedraft.distributed.driver import Driver
from treedraft.drafters.base import Drafter
from treedraft.drafters.shape import TreeShape
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.kernels.tables import BudgetRule, Rows, Thresholds
from treedraft.kernels.transfer import download
from treedraft.layers.stack import Stack
from treedraft.models.decoder import Decoder
from treedraft.runner.drafting import Drafting
from treedraft.runner.graphs import Graphs
from treedraft.runner.mixed import MixedPasses
from treedraft.runner.records import Decode, NewRequest, PageEdit, PromptChunk, PromptScores, Scores, StepOutput
from treedraft.runner.slots import Inputs, Slots

Method = TypeVar("Method", bound=Callable[..., Any])
Shapes = Sequence[TreeShape | None]  # for each drafter; None proposes nothing

_SCORED_AT_ONCE = 256  # bounds the scratch for the logits of prompts


def most_fresh(shapes: Shapes) -> int:
    """The most tokens that a round of these shapes can gain, and so leave for a draft model to read."""
    return 1 + max((shape.depth for shape in shapes if shape), default=0)


def _on_every_rank(method: Method) -> Method:
    """Rank 0 sends the arguments, which are plain data given by position, and the other ranks make the same call."""

    @functools.wraps(method)
    def call(self: "Runner", *arguments: Any) -> Any:
        if self.driver is None:
            return method(self, *arguments)
        with self.driver.ordering(Call(method.__name__, arguments)):
            return method(self, *arguments)

    return cast(Method, call)


@dataclass(eq=False)
class Runner:
    """All that a rank has. Rank 0 alone decides: its trees and its draws are broadcast over the others'."""

    target: Decoder
    drafters: Sequence[Drafter]
    slots: Slots
    largest: TreeShape  # of any tree
    rule: BudgetRule
    max_rows: int  # of a round
    max_batch_tokens: int
    calibration: np.ndarray | None = None
    thresholds: Thresholds | None = None
    driver: Driver | None = None  # on rank 0 of several, once the others are waiting for calls
    graphs: Graphs | None = field(default=None, init=False)

    def __post_init__(self) -> None:
        slots, self.device = self.slots, self.slots.device
        self.inputs = Inputs(slots.max_requests, self.device)
        self.drafting = Drafting(
            self.drafters, slots, self.inputs, self.largest, self.calibration, self.max_batch_tokens
        )
        self.mixed = MixedPasses(self.target, self.drafting.taps, slots, self.max_batch_tokens)

    @property
    def stacks(self) -> list[Stack]:
        return [self.target.stack, *(stack for drafter in self.drafters for stack in drafter.stacks)]

    @_on_every_rank
    def update_slots(
        self, new: Sequence[NewRequest], edits: Sequence[PageEdit], decodes: Sequence[Decode], budget: int
    ) -> None:
        self.drafting.expect(decodes, bool(new))
        self.slots.admit(new)
        self.slots.list_pages(edits, self.target.stack.cache.window_table)
        if states := self.target.stack.states:
            for request in new:
                states.admit(request.slot, request.state, request.snapshot)
            for edit in edits:
                states.plan_snapshots(edit.slot, edit.snapshots)
        self.inputs.write(decodes, budget)

    @_on_every_rank
    def catch_up(self) -> None:
        self.drafting.catch_up()

    @_on_every_rank
    def prefill_drafters(self, segments: Sequence[Segment]) -> None:
        for drafter in self.drafters:
            if drafter.lazy_prefill:
                drafter.prefill(segment_rows(self.slots.sequences, segments))

    @_on_every_rank
    def draft(self, num_requests: int, shapes: Shapes, num_fresh: int) -> Tensor | None:
        """Fills the trees. If they are calibrated, returns their `Merged` cells, on the way to the host.

        A draft model first reads `num_fresh` tokens, which in a graph must be `most_fresh` of the plan's shapes.
        """
        self.drafting.calibrate()
        for is_captured, function, *sizes in self._draft_calls(num_requests, shapes, num_fresh):
            cells = self._run(function, *sizes) if is_captured else function(*sizes)
        return None if self.calibration is None else download(cells)

    @_on_every_rank
    def verify(self, num_requests: int, num_rows: int | None, prompts: Sequence[PromptChunk]) -> StepOutput:
        """One pass of the target, over the trees and any prompts. Sizes include padding; None is for no padding."""
        resting = self._round, num_requests, num_rows, True
        if self.drafting.is_resting and not prompts and (not self.graphs or self.graphs.has(*resting)):
            output, features = self._run(*resting)
            self.drafting.postpone(*features)
            return output
        self.drafting.catch_up()
        if not prompts:
            return self._run(self._round, num_requests, num_rows)[0]
        # A prompt's last token is a root, so a chunk may be empty. A pass over no rows could not be launched.
        segments = [segment for segment, _ in prompts if segment.stop > segment.start] or [Segment(SCRATCH_SLOT, 0, 1)]
        rows, trees, first = segment_rows(self.slots.sequences, segments), None, 0
        is_scored = any(wanted is not None for _, wanted in prompts)
        if num_requests:
            trees = self._flatten_trees(num_requests, num_rows)
            hidden, streams = self.mixed.forward(trees, rows, segments, self.graphs, is_scored)
            first = len(trees.tokens)
        else:  # one row stands in for the trees
            one = segment_rows(self.slots.sequences, [segments[0]._replace(stop=segments[0].start + 1)])
            hidden, streams = self.target.forward(rows, self.drafting.taps, read=None if is_scored else one)
        theirs = slice(first, first + len(rows.tokens))
        if streams:  # before the trees', since a root needs the features of the token before it
            features = [stream[theirs] for stream in streams]
            self.drafting.ingest(rows, features, rows.slots[rows.starts[:-1]], rows.starts[1:] - 1)
        prompt_scores = list(self._score(hidden[theirs], prompts))
        if trees is None:
            return StepOutput(None, None, prompt_scores)
        in_windows = self.target.stack.cache.in_windows(trees)
        output = self._sample_and_commit(trees, in_windows, hidden[:first], [stream[:first] for stream in streams])
        return output._replace(prompt_scores=prompt_scores)

    def read_trees(self, num_requests: int, has_drafts: bool) -> tuple[list[int], list[list[int]], list[list[int]]]:
        """Each request's first row in the coming pass, and its tokens and parents. With drafts it waits for them."""
        if not has_drafts:
            return list(range(num_requests + 1)), [[-1]] * num_requests, [[-1]] * num_requests
        trees = self.drafting.batch_trees(num_requests)
        return self._split_budget(num_requests).tolist(), trees.tokens.tolist(), trees.parents.tolist()

    def survivals(self, num_requests: int) -> list[list[float]]:
        """Of each request's nodes that could be verified. Only a CPU can read them without waiting."""
        survivals, max_nodes = self.drafting.batch_trees(num_requests).survivals, self._max_nodes(num_requests)
        return [
            [survival for survival in row[: min(most, self.rule.max_len)] if survival >= 0]
            for row, most in zip(survivals.tolist(), max_nodes.tolist(), strict=True)
        ]

    def graph_calls(self, num_requests: int, shapes: Shapes, num_rows: int | None) -> Iterator[tuple[Any, ...]]:
        """A function and its sizes for each graph of such a round."""
        yield self._round, num_requests, num_rows
        if any(shapes):
            yield from (call[1:] for call in self._draft_calls(num_requests, shapes, most_fresh(shapes)) if call[0])
        elif self.drafting.taps:
            yield self._round, num_requests, num_rows, True

    def close(self) -> None:
        """Ends the other ranks, once the passes that need them have run."""
        if self.driver:
            try:
                if self.device.type == "cuda":
                    torch.cuda.synchronize(self.device)
            finally:
                self.graphs = None
                self.driver.close()

    def _run(self, function: Callable[..., Any], *sizes: Hashable) -> Any:
        return self.graphs.replay(function, *sizes) if self.graphs else function(*sizes)

    def _draft_calls(self, num_requests: int, shapes: Shapes, num_fresh: int) -> Iterator[tuple[Any, ...]]:
        """Whether it can be captured, a function and its sizes."""
        for index, (drafter, shape) in enumerate(zip(self.drafters, shapes, strict=True)):
            if shape:
                fresh = num_fresh if drafter.lazy_prefill else 1
                yield drafter.is_captured, self.drafting.propose, index, num_requests, shape, fresh
        yield True, self.drafting.select, num_requests

    def _round(
        self, num_requests: int, num_rows: int | None, is_resting: bool = False
    ) -> tuple[StepOutput, tuple[Rows, list[Tensor]] | None]:
        """If drafters are resting, it returns the features that they would have ingested."""
        rows = self._flatten_trees(num_requests, num_rows)
        in_windows = self.target.stack.cache.in_windows(rows)
        hidden, streams = self.target.forward(rows, self.drafting.taps, in_windows)
        output = self._sample_and_commit(rows, in_windows, hidden, () if is_resting else streams)
        return output, (rows, streams) if is_resting else None

    def _flatten_trees(self, num_requests: int, num_rows: int | None) -> Rows:
        slots, trees = self.inputs.slots[:num_requests], self.drafting.batch_trees(num_requests)
        tokens, parents, depths, starts = self.target.ranks.broadcast(*trees[:3], self._split_budget(num_requests))
        trees = trees._replace(tokens=tokens, parents=parents, depths=depths)
        return kernels.flatten_trees(trees, starts, slots, self.slots.sequences, num_rows or int(starts[-1]))

    def _split_budget(self, num_requests: int) -> Tensor:
        trees, rule = self.drafting.batch_trees(num_requests), self.rule.within(self.max_rows // num_requests)
        return kernels.split_budget(trees, self._max_nodes(num_requests), self.inputs.budget, rule)

    def _max_nodes(self, num_requests: int) -> Tensor:
        lengths = self.slots.sequences.lengths.index_select(0, self.inputs.slots[:num_requests])
        return (self.inputs.capacities[:num_requests] - lengths).minimum(self.inputs.max_nodes[:num_requests])

    def _sample_and_commit(self, rows: Rows, in_windows: Rows, hidden: Tensor, streams: Sequence[Tensor]) -> StepOutput:
        sequences, sampling, logits = self.slots.sequences, self.slots.sampling, self.target.logits(hidden)
        sampled = kernels.sample(logits, rows, sequences, sampling)
        if self.thresholds:
            kernels.lossy_accept(logits, sampled, rows, sequences, sampling, self.thresholds)
        [sampled] = self.target.ranks.broadcast(sampled)
        kernels.process_logits(logits, sampled, rows, sequences, sampling)
        accepted = kernels.accept(rows.tokens, rows.parents, rows.starts, sampled)
        committed = kernels.commit(sampled, accepted, rows, sequences, sampling)
        scores = Scores(*kernels.top_logprobs(logits, sampled, committed.logprobs_wanted))
        self.target.stack.commit(rows, in_windows, accepted)
        self.drafting.commit(rows, accepted.counts)
        if streams:
            slots = self.inputs.slots[: len(accepted.counts)]
            self.drafting.ingest(rows._replace(addresses=committed.addresses), streams, slots, committed.last_rows)
        return StepOutput(committed.report, scores)

    def _score(self, hidden: Tensor, prompts: Sequence[PromptChunk]) -> Iterator[PromptScores]:
        row = 0
        for index, ((slot, start, stop, _), wanted) in enumerate(prompts):
            for first in range(start, stop, _SCORED_AT_ONCE) if wanted is not None else ():
                tokens = self.slots.sequences.tokens[slot, first + 1 : min(first + _SCORED_AT_ONCE, stop) + 1].clone()
                logits = self.target.logits(hidden[row + first - start :][: len(tokens)])
                self.slots.process_prompt_logits(logits, slot)
                scores = Scores(*kernels.top_logprobs(logits, tokens, torch.full_like(tokens, wanted or 0)))
                yield PromptScores(index, first + 1, scores.downloaded())
            row += stop - start
