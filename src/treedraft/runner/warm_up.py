"""A GPU's first passes, on the scratch slot: they compile its kernels, and show how much memory a step needs."""

import math
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from treedraft.kernels.rows import Segment
from treedraft.layers.stack import Stack
from treedraft.limits import SCRATCH_SLOT
from treedraft.planner.plan import Plan
from treedraft.runner.prefill import Prefill
from treedraft.runner.round import Round
from treedraft.runner.slots import Slots

_MOST_THREADS = 8  # part of each compilation holds the GIL
_CAN_PARSE_IN_THREADS = sys.version_info >= (3, 11, 8)  # before it, Triton's calls of `ast.parse` would race
_PROMPT_RATIO = 0.75  # between the sizes compiled for; fine enough to meet every tiling


def compiler_threads() -> int:
    return min(torch.get_num_threads(), _MOST_THREADS) if _CAN_PARSE_IN_THREADS else 1


@dataclass(frozen=True)
class WarmUp:
    prefill: Prefill
    round: Round
    slots: Slots
    plans: Sequence[Plan]  # the largest first
    max_batch_tokens: int
    max_len: int
    max_requests: int

    def compile(self, stacks: Sequence[Stack], num_threads: int) -> None:
        """For every plan, and for prompts of any length. Otherwise each kernel is compiled when it is first needed."""
        from treedraft.kernels.gpu.launching import compile_ahead  # a CPU installation has no Triton

        def every_pass() -> None:
            for step in range(1 + math.ceil(math.log(1 / self.max_batch_tokens, _PROMPT_RATIO))):
                self._read_prompts(math.ceil(self.max_batch_tokens * _PROMPT_RATIO**step))
            for function, *sizes in dict.fromkeys(part for plan in self.plans for part in self.round.parts(plan)):
                function(*sizes)

        with ExitStack() as abridging:
            for stack in stacks:
                abridging.enter_context(stack.abridged())
            compile_ahead(every_pass, self.slots.device, num_threads)

    def measure_scratch(self) -> int:
        """Runs the largest steps, and returns the bytes to keep for them."""

        def peak_of(work: Callable[[], object]) -> int:
            torch.cuda.empty_cache()
            before = torch.cuda.memory_reserved()
            work()
            return torch.cuda.memory_reserved() - before

        # Graphs keep a pool of their own, so the two peaks add up.
        scratch = peak_of(lambda: self._read_prompts(self.max_batch_tokens)) + peak_of(self._run_largest_rounds)
        torch.cuda.empty_cache()
        return scratch

    def _read_prompts(self, count: int) -> None:
        runs = [Segment(SCRATCH_SLOT, 0, min(self.max_len, count - done)) for done in range(0, count, self.max_len)]
        self.prefill.draw(self.prefill.read(runs), [(SCRATCH_SLOT, 0)] * min(count, self.max_requests))
        self.slots.sequences.lengths[SCRATCH_SLOT].zero_()
        self.round.catch_up(runs)

    def _run_largest_rounds(self) -> None:
        for plan in self.plans[0], max(self.plans, key=lambda plan: plan.num_requests * plan.depth):
            self.round.launch([], [], plan, plan.depth + 1)
