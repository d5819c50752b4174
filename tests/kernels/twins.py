"""Runs an operation's Triton kernel beside its definition: on the GPU, or in Triton's interpreter."""

import random

import pytest
import torch

from support import ON_GPU
from treedraft import SamplingParams
from treedraft.common.constants import MAX_DEPTH, PAGE_SIZE
from treedraft.kernels import dispatch, flatten_trees, pack_grouped, rank_candidates, split_budget
from treedraft.kernels.grouped import Grouped
from treedraft.kernels.packing import fp8_codes
from treedraft.kernels.tables import BudgetRule, Candidates, Trees, Weight
from treedraft.runner.records import NewRequest, PageEdit
from treedraft.runner.slots import Slots

pytest.importorskip("triton")

CPU = torch.device("cpu")
DEVICE = torch.device("cuda", 0) if ON_GPU else CPU
HALF = torch.bfloat16 if ON_GPU else torch.float16  # the interpreter has no bfloat16 arithmetic


TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}


def relative_error(actual, expected):
    return float((actual.cpu().double() - expected.double()).norm() / expected.double().norm())


def random_weight(outputs, inputs, dtype, block=None, device=CPU):
    """With a `block`, in FP8 with any finite bit pattern, for `on_gpu` to pack. Also returns its values."""
    if block is None:
        matrix = (torch.randn(outputs, inputs, device=device) / inputs**0.5).to(dtype)
        return Weight(matrix), matrix.float()
    bits = torch.randint(256, (outputs, inputs), dtype=torch.uint8, device=device)
    matrix = bits.where(bits & 127 != 127, 0).view(torch.float8_e4m3fn)
    scales = torch.rand(-(-outputs // block[0]), -(-inputs // block[1]), device=device) / 60 / inputs**0.5
    values = matrix.float() * scales.kron(scales.new_ones(block))[:outputs, :inputs]
    return Weight(fp8_codes(matrix, scales, block)), values


def on_gpu(weight, dtype):
    """A copy in the layout of the Triton kernels."""
    weight = copied(weight)
    if isinstance(weight.matrix, Grouped):
        return twin(pack_grouped)(weight.matrix, dtype)._replace(bias=weight.bias)
    return weight


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


def twin(operation, backend="gpu"):
    dispatch.load(backend)
    return operation.twins[backend]


def copied(value, device=DEVICE):
    if isinstance(value, torch.Tensor):
        return value.to(device, copy=True)
    if isinstance(value, tuple):
        parts = [copied(part, device) for part in value]
        return type(value)(*parts) if hasattr(value, "_fields") else tuple(parts)
    return value


def both(operation, *args):
    """(result, arguments afterwards) of the kernel, then of the definition, each run on its own copy."""
    ours, theirs = copied(args), copied(args, CPU)
    return copied((twin(operation)(*ours), ours), CPU), (operation.reference(*theirs), theirs)


def assert_twins_agree(operation, *args, view=lambda result: result):
    ours, theirs = ((view(result), arguments) for result, arguments in both(operation, *args))
    assert_close(ours, theirs)
    dispatch.load("cpu")
    if "cpu" in operation.twins:
        in_c = copied(args, CPU)
        assert_close((view(twin(operation, "cpu")(*in_c)), in_c), theirs)
    return ours


def assert_close(ours, theirs):
    if isinstance(ours, tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_close(*pair)
    elif isinstance(ours, torch.Tensor):
        torch.testing.assert_close(ours, theirs, equal_nan=True, rtol=1e-4, atol=1e-6)


def filled_slots(texts, vocab_size, params=None, room=320, predictions=None):
    """Tables for these texts, half prompt and half output, on shuffled pages. Also the slots, and a page count."""
    tables = Slots(len(texts), max(map(len, texts)) + room, vocab_size, CPU)
    tables.sampling.marks.zero_()
    tables.sampling.bias.zero_()
    tables.sampling.allowed.zero_()
    counts = [(len(text) + room) // PAGE_SIZE + 1 for text in texts]
    pages = random.Random(0).sample(range(1, sum(counts) + 1), sum(counts))
    slots = list(range(len(texts), 0, -1))
    for index, (text, slot, count) in enumerate(zip(texts, slots, counts, strict=True)):
        settings = params[index] if params else SamplingParams(temperature=0)
        request = NewRequest(
            *(slot, text, (len(text) + 1) // 2, len(text) + room, settings, settings.seed or 0),
            *(settings.stop_token_ids or (), predictions[index] if predictions else (), settings.regex is not None),
        )
        tables.admit([request])
        tables.list_pages([PageEdit(slot, 0, [pages.pop() for _ in range(count)])])
    return tables, torch.tensor(slots, dtype=torch.int32), sum(counts) + 1


def random_candidates(rng, num_requests, count, vocab_size):
    """Trees with long paths, and with chances that often tie."""

    def table(cell, dtype):
        return torch.tensor([[cell(index) for index in range(count)] for _ in range(num_requests)], dtype=dtype)

    return Candidates(
        table(lambda _: rng.randrange(vocab_size), torch.int32),
        table(lambda index: rng.choice([index - 1, index - 1, rng.randint(-1, index - 1)]), torch.int32),
        table(lambda _: rng.choice([1, 1, 0.5, rng.random()]), torch.float32),
    )


def tree_rows(rng, tables, slots, sizes, padding=0):
    """Rows of a random tree of each size."""
    candidates = random_candidates(rng, len(sizes), 2 * max(sizes), min(tables.sampling.vocab_size, 6))
    return best_rows(candidates, tables, slots, sizes, padding)


def fan_rows(children, tables, slots, padding=0):
    """Rows of trees in which each root has these children."""
    tokens = ints([children] * len(slots))
    candidates = Candidates(tokens, torch.full_like(tokens, -1), torch.ones(tokens.shape))
    return best_rows(candidates, tables, slots, [1 + len(children)] * len(slots), padding)


def best_rows(candidates, tables, slots, sizes, padding):
    trees = Trees.roots(len(sizes), max(sizes), CPU)
    rank_candidates(candidates, trees, MAX_DEPTH, max(sizes), tables.sampling.vocab_size)
    starts = split_budget(trees, torch.tensor(sizes, dtype=torch.int32), torch.tensor([sum(sizes)]), BudgetRule())
    return flatten_trees(trees, starts, slots, tables.sequences, int(starts[-1]) + padding)
