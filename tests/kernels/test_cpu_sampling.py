"""The C sampler beside its definition, on more cases than Triton's interpreter has time for."""

import random

import pytest
import torch
from twins import CPU, assert_close, copied, filled_slots, ints, tree_rows, twin

from treedraft import SamplingParams, kernels
from treedraft.kernels.reference.scores import gumbel_noise
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Frontier

pytestmark = pytest.mark.cpu

SIZES = 7, 64, 131, 5003  # under one vector, whole searches, and with tails
LOGITS = {
    "peaked": lambda x: 4 * x,
    "flat": lambda x: 0.1 * x,
    "tied": torch.round,
    "rising": lambda x: x.sort().values,  # each one enters top-k's heap
    "not finite": lambda x: x.where(x > -1, torch.nan).where(x < 2.5, torch.inf).where(x.abs() > 0.5, -torch.inf),
}


def random_params(rng, size):
    choices = {
        "temperature": [0, 1e-4, 0.6, 2],
        "top_k": [1, 2, 40, size // 2, size - 1],
        "top_p": [1e-6, 0.33, 0.87, 0.999],
        "min_p": [0.02, 0.5, 1],
        "repetition_penalty": [0.5, 1.7],
        "frequency_penalty": [-1, 2],
        "presence_penalty": [-1, 1.5],
        "logit_bias": [{0: 5, size - 1: 3, 2: -100}],
    }
    settings = {name: rng.choice(values) for name, values in choices.items() if rng.random() < 0.4}
    settings |= rng.choice([{}, {}, {"regex": "a"}, {"stop_token_ids": [0, 3], "min_tokens": 6}])
    return SamplingParams(seed=rng.getrandbits(64), **settings)


def random_pass(size, kind, count=48):
    rng = random.Random(size)
    torch.manual_seed(size)
    texts = [[rng.randrange(6) for _ in range(8)] for _ in range(count)]
    tables, slots, _ = filled_slots(texts, size, [random_params(rng, size) for _ in texts])
    tables.sampling.allowed.random_(-(2**31), 2**31)
    rows = tree_rows(rng, tables, slots, [5] * count)
    return LOGITS[kind](torch.randn(len(rows.tokens), size)), rows, tables.sequences, tables.sampling


@pytest.mark.parametrize("kind", LOGITS)
@pytest.mark.parametrize("size", SIZES)
def test_draws_are_the_definitions(size, kind):
    arguments = random_pass(size, kind)
    draws = twin(kernels.sample, "cpu")(*arguments)
    assert draws.tolist() == kernels.sample.reference(*arguments).tolist()
    assert len(draws.unique()) > 4


@pytest.mark.parametrize("kind", ["peaked", "tied"])
@pytest.mark.parametrize("size", SIZES)
def test_children_are_the_definitions(size, kind):
    logits, rows, sequences, sampling = random_pass(size, kind)
    frontier, count = Frontier(rows, rows.parents, torch.ones(len(logits))), min(size - 1, 16)
    vocab_map = torch.randperm(size)[1:].int()
    blank = Candidates.empty(len(logits), count, CPU)
    ours, theirs = (
        (logits[:, 1:], vocab_map, frontier, sequences, sampling, copied(blank, CPU), 0, count) for _ in "ab"
    )
    twin(kernels.add_children, "cpu")(*ours)
    kernels.add_children.reference(*theirs)
    is_tame = sampling.temperature[rows.slots] != 1e-4  # such scores are too large for the noise's last digits
    assert_close(*(tuple(table[is_tame] for table in arguments[5]) for arguments in (ours, theirs)))


def test_the_noise_is_the_definitions_to_its_last_digits():
    """Under logits that cancel it, only its errors are left to make one token's chance higher than the next's."""
    size = 200_000
    tables, slots, _ = filled_slots([[1, 2]], size, [SamplingParams(seed=3)])
    roots, candidates = root_rows(tables.sequences, slots), Candidates.empty(1, 1, CPU)
    frontier, logits = Frontier(roots, roots.parents, torch.ones(1)), -gumbel_noise(3, 2, size)[None]
    twin(kernels.add_children, "cpu")(logits, None, frontier, tables.sequences, tables.sampling, candidates, 0, 1)
    assert candidates.chances.item() * size == pytest.approx(1, abs=3e-6)


def test_a_map_or_a_draft_with_tokens_that_do_not_exist_touches_no_table():
    tables, slots, _ = filled_slots([[1, 2]], 8, [SamplingParams(temperature=0, logit_bias={3: 5})])
    rows, candidates = tree_rows(random.Random(0), tables, slots, [2]), Candidates.empty(1, 6, CPU)
    tables.sequences.tokens[slots[0], 2:] = 2**31 - 1
    frontier, vocab_map = Frontier(rows, rows.parents, torch.ones(2)), ints([2**31 - 1, -(2**31), 3])
    arguments = torch.zeros(2, 3), vocab_map, frontier, tables.sequences, tables.sampling, candidates, 0, 3
    twin(kernels.add_children, "cpu")(*arguments)
    assert candidates.tokens.tolist() == [[3, 2**31 - 1, -(2**31)] * 2]
