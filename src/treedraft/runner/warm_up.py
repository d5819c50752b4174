"""The first passes, on the scratch slot: they compile kernels, size the scratch, check the model and become graphs."""

import logging
import math
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from treedraft.common.constants import MAX_ROUND_ROWS, SCRATCH_SLOT
from treedraft.errors import TreedraftError
from treedraft.kernels.rows import Segment, segment_rows
from treedraft.runner.graphs import Graphs
from treedraft.runner.mixed import LONG_CONTEXT
from treedraft.runner.records import PADDING, PromptChunk
from treedraft.runner.runner import Runner, Shapes

progress = logging.getLogger("treedraft.progress")

Rounds = Sequence[tuple[int, Shapes, int | None]]  # each plan's requests, shapes and rows; the largest first

_MOST_THREADS = 8  # part of each compilation holds the GIL
_CAN_PARSE_IN_THREADS = sys.version_info >= (3, 11, 8)  # before it, Triton's calls of `ast.parse` would race
_PROMPT_RATIO = 0.88  # between the sizes compiled for; fine enough to meet every tiling
_WHOLE_TILE = 128  # rows, whose tilings serve too few other sizes for that
_CROWD = 64  # trees or prompts in one pass; for more, with its padding, attention lists its tasks with a wider kernel
_SHORT_PROMPT = 20  # tokens; over two pages, the queries of a usual group then fill most of two tiles
_TRIAL_TOKENS = 8  # several, since one may be padding, whose embedding is zero


def compiler_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS) if _CAN_PARSE_IN_THREADS else 1


def capture_graphs(runner: Runner, rounds: Rounds, *, is_first: bool = True) -> None:
    """A capture runs nothing, so only the first needs the runner's inputs to be padding."""
    graphs, calls = Graphs(), _graph_calls(runner, rounds)
    with _abridged(runner):  # a kernel cannot be compiled during a capture
        for function, *sizes in calls if is_first else ():
            function(*sizes)
    for index, call in enumerate(calls):
        progress.info("Capturing graphs: %d%%", 100 * index // len(calls))
        graphs.capture(*call)
    runner.graphs = graphs


def _graph_calls(runner: Runner, rounds: Rounds) -> list[tuple[Any, ...]]:
    calls = dict.fromkeys(call for each in rounds for call in runner.graph_calls(*each))
    return [*calls, *((runner.mixed.layers, size) for size in reversed(runner.mixed.buffers))]


@contextmanager
def _abridged(runner: Runner) -> Iterator[None]:
    with ExitStack() as abridging:
        for stack in runner.stacks:
            abridging.enter_context(stack.abridged())
        yield


@dataclass(frozen=True)
class WarmUp:
    """Every rank runs these by itself, while the runner's inputs are still all padding."""

    runner: Runner
    rounds: Rounds
    max_batch_tokens: int
    max_mixed_rows: int  # of the trees in a pass with prompts
    max_len: int

    def compile(self, num_threads: int) -> None:
        """For every plan, and for prompts of any length. Otherwise each kernel is compiled when it is first needed."""
        from treedraft.kernels.gpu.launching import compile_ahead  # a CPU installation has no Triton

        def every_pass() -> None:
            steps = range(1 + math.ceil(math.log(1 / self.max_batch_tokens, _PROMPT_RATIO)))
            counts = {math.ceil(self.max_batch_tokens * _PROMPT_RATIO**step) for step in steps}
            counts |= {min(count, self.max_batch_tokens) for count in (_WHOLE_TILE, _CROWD)}
            for count in sorted(counts, reverse=True):
                self._run_prompts(count)
                if min(count, self.runner.slots.max_requests) >= _CROWD:
                    self._run_crowd(count)
            for function, *sizes in _graph_calls(self.runner, self.rounds):
                function(*sizes)
            self._run_resting()

        with _abridged(self.runner):
            compile_ahead(every_pass, self.runner.device, num_threads)

    def measure_scratch(self) -> int:
        """Runs the largest steps, and returns the bytes to keep for them."""

        def peak_of(work: Callable[[], object]) -> int:
            torch.cuda.empty_cache()
            before = torch.cuda.memory_reserved()
            work()
            return torch.cuda.memory_reserved() - before

        def run_largest_rounds() -> None:
            deepest = max(self.rounds, key=lambda each: each[0] * max(shape.depth if shape else 0 for shape in each[1]))
            calls = _graph_calls(self.runner, [self.rounds[0], deepest])
            for function, *sizes in calls[: len(calls) - len(self.runner.mixed.buffers) + 2]:  # and two with prompts
                function(*sizes)

        # Graphs keep a pool of their own, so the two peaks add up.
        scratch = peak_of(lambda: self._run_prompts(self.max_batch_tokens)) + peak_of(run_largest_rounds)
        torch.cuda.empty_cache()
        return scratch

    def check_logits(self, name: str) -> None:
        """Refuses a model that could answer nothing. All ranks reach the same verdict."""
        target = self.runner.target
        rows = segment_rows(self.runner.slots.sequences, [Segment(SCRATCH_SLOT, 0, _TRIAL_TOKENS)])
        stride = target.config.vocab_size // (2 * _TRIAL_TOKENS)  # the last ids are often untrained
        rows.tokens.copy_(rows.positions * stride)
        hidden, _ = target.forward(rows)
        logits = target.logits(hidden[-1:].clone())
        if not logits.isfinite().all():
            remedy = 'Use dtype="bfloat16" or "float32"' if hidden.dtype == torch.float16 else "Download it again"
            raise TreedraftError(f"The logits of {name} are not finite: its weights overflow or are damaged. {remedy}.")
        if logits.min() == logits.max():
            raise TreedraftError(f"The logits of {name} are all equal: its weights are damaged. Download it again.")

    def _run_prompts(self, count: int) -> None:
        """So many rows of prompts: for a draft model, alone, with the most trees, and after a long context."""
        runner, num_rows = self.runner, min(count, self.max_mixed_rows)
        segments = [Segment(SCRATCH_SLOT, 0, min(self.max_len, count - done)) for done in range(0, count, self.max_len)]
        runner.prefill_drafters(segments)
        if count == self.max_batch_tokens:  # a shorter pass has a prompt's end, and so a tree
            self._verify(0, 0, segments)
        self._verify(min(size for size, _, _ in self.rounds), num_rows, segments)
        if (length := min(count, MAX_ROUND_ROWS - 1, self.max_len - LONG_CONTEXT)) > 0:
            # Each page of a prompt then counts as a request, and how many there are decides how attention reads them.
            for parts in {1, min(runner.slots.max_requests, max(length // _SHORT_PROMPT, 1), _CROWD // 2 - 1)}:
                start = LONG_CONTEXT - length // parts // 2 * (parts > 1)
                self._verify(1, 1, [Segment(SCRATCH_SLOT, start, start + length // parts)] * parts)

    def _run_crowd(self, count: int) -> None:
        """About so many rows of many short prompts: for a draft model, which gets no padding, and beside many trees."""
        segment = Segment(SCRATCH_SLOT, 0, min(max(count // (_CROWD + 1), 1), self.max_len))
        if self.runner.slots.max_requests > _CROWD:
            self.runner.prefill_drafters([segment] * (_CROWD + 1))
        self._verify(_CROWD, min(count, self.max_mixed_rows), [segment] * _CROWD)

    def _run_resting(self) -> None:
        """A plain round, whose features any drafter ingests later."""
        self.runner.drafting.expect([PADDING], has_arrivals=False)
        self.runner.verify(1, 1, ())
        self.runner.catch_up()

    def _verify(self, num_requests: int, num_rows: int, segments: Sequence[Segment]) -> None:
        """Twice, since prompts go through the last layers only beside a chunk that is scored, even an empty one."""
        for scored in [PromptChunk(Segment(SCRATCH_SLOT, 0, 0), 0)], []:
            self.runner.verify(num_requests, num_rows, [*map(PromptChunk, segments), *scored])
