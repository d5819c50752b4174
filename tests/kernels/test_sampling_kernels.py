import random
from dataclasses import replace

import numpy as np
import pytest
import scipy.stats
import torch
from twins import CPU, assert_close, assert_twins_agree, both, copied, fan_rows, filled_slots, tree_rows, twin

from support import ON_GPU
from treedraft import SamplingParams, kernels
from treedraft.kernels.reference.scores import gumbel_noise
from treedraft.kernels.rows import root_rows
from treedraft.kernels.tables import Candidates, Frontier, Thresholds

VOCAB = 128256 if ON_GPU else 4500
SETTINGS = [
    SamplingParams(temperature=0),
    SamplingParams(temperature=0, repetition_penalty=3, frequency_penalty=2, presence_penalty=-1),
    SamplingParams(seed=-5),
    SamplingParams(seed=2**64 - 1, temperature=2, top_k=3),
    SamplingParams(seed=2, temperature=3, top_p=0.2),
    SamplingParams(seed=3, temperature=3, min_p=0.3),
    SamplingParams(seed=4, temperature=4, top_k=50, top_p=0.5, min_p=0.01, frequency_penalty=-0.5),
    SamplingParams(seed=5, logit_bias={0: 100, 1: 99, 2: -100}, stop_token_ids=[0], min_tokens=6),
]


@pytest.fixture
def batch():
    rng = random.Random(0)
    tables, slots, _ = filled_slots([[rng.randrange(6) for _ in range(8)] for _ in SETTINGS], VOCAB, SETTINGS)
    return rng, tables, slots


def peaked_logits(rows, columns=VOCAB):
    logits = torch.randn(rows, columns) * 2
    logits[:, :6] += 8  # the tokens that the texts and trees hold, so that penalties matter
    return logits


@pytest.mark.parametrize("ties", [False, True])
def test_sample(batch, ties):
    rng, tables, slots = batch
    rows = tree_rows(rng, tables, slots, [40 if ON_GPU else 4] * len(slots), padding=1)
    logits = peaked_logits(len(rows.tokens))
    draws, _ = assert_twins_agree(
        kernels.sample, logits.round() if ties else logits, rows, tables.sequences, tables.sampling
    )
    assert len(draws.unique()) > 4


@pytest.mark.parametrize(
    "filters", [{"top_k": 2}, {"top_k": 30, "top_p": 0.35}, {"top_k": VOCAB // 3}, {"top_p": 0.05}, {"min_p": 0.5}]
)
def test_filters_find_tokens_that_tie_across_groups(filters):
    settings = [SamplingParams(seed=seed, **filters) for seed in range(64 if ON_GPU else 2)]
    tables, slots, _ = filled_slots([[1]] * len(settings), VOCAB, settings)
    logits = torch.randn(len(slots), VOCAB).round(decimals=1).clamp(max=2.2)  # flat, so that the first winner fails
    assert_twins_agree(kernels.sample, logits, root_rows(tables.sequences, slots), tables.sequences, tables.sampling)


def under_grammars(settings):
    """Tables and slots for these settings, each with a grammar whose masks allow nothing yet."""
    settings = [replace(one, regex="a", min_tokens=0) for one in settings]
    return filled_slots([[1, 2, 3, 4]] * len(settings), VOCAB, settings)[:2]


def allow(tables, allowed):
    """Packs booleans [N, V] into the first rows' masks."""
    bits = np.pad(allowed.numpy(), ((0, 0), (0, -allowed.shape[1] % 32)))
    tables.sampling.allowed[: len(bits)] = torch.from_numpy(np.packbits(bits, 1, "little").view(np.int32))


def test_each_row_draws_under_its_own_mask():
    tables, slots = under_grammars(SETTINGS)
    tables.sampling.constrained[slots[2]] = 0
    rows = tree_rows(random.Random(0), tables, slots, [40 if ON_GPU else 4] * len(slots), padding=1)
    logits, allowed = peaked_logits(len(rows.tokens)), torch.rand(len(rows.tokens), VOCAB) < 0.3
    allowed[::3] = False  # leaving one token, which is fewer than top-k asks for
    allowed[::6, 63], allowed[3::6, -1] = True, True  # a word's sign bit, and the last word
    allow(tables, allowed)
    draws, _ = assert_twins_agree(kernels.sample, logits, rows, tables.sequences, tables.sampling)

    is_constrained = tables.sampling.constrained[rows.slots] != 0
    assert allowed[torch.arange(len(draws)), draws][is_constrained].all()
    tables.sampling.constrained.zero_()
    masked = logits.masked_fill(~allowed & is_constrained[:, None], -torch.inf)
    assert torch.equal(draws, kernels.sample(masked, rows, tables.sequences, tables.sampling))


def test_a_row_with_nothing_allowed_draws_no_token():
    tables, slots = under_grammars(SETTINGS)
    rows = fan_rows([1], tables, slots)
    logits, state = peaked_logits(len(rows.tokens)), (rows, tables.sequences, tables.sampling)
    for draws, _ in both(kernels.sample, logits, *state):
        assert (draws == -1).all()
    for _, (_, draws, *_) in both(
        kernels.lossy_accept, logits, torch.zeros_like(rows.tokens), *state, Thresholds(0, 0)
    ):
        assert not draws.any()


@pytest.mark.parametrize("thresholds", [Thresholds(0, 1), Thresholds(1, 0)])
@pytest.mark.parametrize(("forbidden", "expected"), [([2], 3), ([3], 2), ([2, 3], 0)])
def test_relaxing_takes_no_child_that_a_grammar_forbids(thresholds, forbidden, expected):
    tables, slots, _ = filled_slots([[1, 1]], 4, [SamplingParams(regex="a")])
    allow(tables, torch.tensor([[token not in forbidden for token in range(4)]]))
    rows, logits = fan_rows([3, 2], tables, slots), torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 3).log()
    arguments = logits, torch.zeros_like(rows.tokens), rows, tables.sequences, tables.sampling, thresholds
    _, (_, draws, *_) = assert_twins_agree(kernels.lossy_accept, *arguments)
    assert draws.tolist() == [expected, 0, 0]


def test_drafters_do_not_read_the_targets_masks():
    tables, slots = under_grammars(SETTINGS[:1])
    roots, logits = root_rows(tables.sequences, slots), peaked_logits(1)
    frontier, candidates = Frontier(roots, roots.parents, torch.ones(1)), Candidates.empty(1, 1, CPU)
    arguments = logits, None, frontier, tables.sequences, tables.sampling, candidates, 0, 1
    for _, (*_, drafted, _, _) in both(kernels.add_children, *arguments):
        assert drafted.tokens.item() == logits.argmax()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
def test_logits_without_a_possible_token_draw_none(batch, value):
    _, tables, slots = batch
    logits = torch.full((len(slots), VOCAB), value)
    for draws, _ in both(kernels.sample, logits, root_rows(tables.sequences, slots), tables.sequences, tables.sampling):
        assert ((draws >= 0) & (draws < VOCAB) if value > 0 else draws == -1).all()


@pytest.mark.parametrize("thresholds", [Thresholds(0.05, 1), Thresholds(1, 0.3), Thresholds(0, 0), Thresholds(1, 1)])
def test_relaxing_swaps_only_sampled_draws_and_only_for_children(batch, thresholds):
    rng, tables, slots = batch
    rows = tree_rows(rng, tables, slots, [40] * len(slots), 2) if ON_GPU else fan_rows([0, 2, 3], tables, slots, 2)
    logits = peaked_logits(len(rows.tokens)).round()
    draws = kernels.sample(logits, rows, tables.sequences, tables.sampling)
    _, (_, relaxed, *_) = assert_twins_agree(
        kernels.lossy_accept, logits, draws, rows, tables.sequences, tables.sampling, thresholds
    )
    changed = (relaxed != draws).nonzero()[:, 0].tolist()
    assert bool(changed) == (thresholds != (1, 1))
    for row in changed:
        assert row < rows.starts[-1]
        assert tables.sampling.temperature[rows.slots[row]] > 0
        assert relaxed[row] in rows.tokens[rows.parents == row]


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, 2),
        ({"top_k": 2}, 0),
        ({"top_k": 3}, 2),
        ({"top_p": 0.65}, 0),
        ({"top_p": 0.75}, 2),
        ({"top_k": 3, "top_p": 0.75}, 0),
        ({"min_p": 0.6}, 0),
        ({"min_p": 0.4}, 2),
        ({"stop_token_ids": [2], "min_tokens": 5}, 3),
        ({"temperature": 0}, 0),
    ],
)
def test_relaxing_takes_no_child_that_is_ruled_out(settings, expected):
    tables, slots, _ = filled_slots([[1, 1]], 4, [SamplingParams(**settings)])
    rows, logits = fan_rows([3, 2], tables, slots), torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 3).log()
    arguments = logits, torch.zeros_like(rows.tokens), rows, tables.sequences, tables.sampling, Thresholds(0, 0)
    _, (_, draws, *_) = assert_twins_agree(kernels.lossy_accept, *arguments)
    assert draws.tolist() == [expected, 0, 0]


def test_relaxing_counts_a_repeated_child_once():
    tables, slots, _ = filled_slots([[1]] * 8, 2, [SamplingParams(seed=seed) for seed in range(8)])
    rows = fan_rows([1] * 5, tables, slots)
    logits, draws = torch.tensor([0.9, 0.1]).log().repeat(len(rows.tokens), 1), torch.zeros_like(rows.tokens)
    arguments = logits, draws, rows, tables.sequences, tables.sampling, Thresholds(1, 0.5)
    _, (_, relaxed, *_) = assert_twins_agree(kernels.lossy_accept, *arguments)
    assert relaxed.sum() < 4  # each with chance 1 / 9; five times the probability would make it certain


@pytest.mark.parametrize(
    ("thresholds", "expected"),
    [
        (Thresholds(1, 1), [0.4, 0.3, 0.2, 0.1]),
        (Thresholds(0.19, 1), [0, 0, 0.9, 0.1]),
        (Thresholds(0.21, 0.5), [0.4 * 4 / 7, 0.3 * 4 / 7, 0.4, 0.2]),
        (Thresholds(1, 0.25), [0, 0, 2 / 3, 1 / 3]),
    ],
)
def test_thresholds_accept_at_the_stated_frequencies(thresholds, expected):
    tables, slots, _ = filled_slots([[1]], 4, [SamplingParams()])
    root, rows = root_rows(tables.sequences, slots), fan_rows([3, 2], tables, slots)
    logits, counts, trials = torch.tensor([[0.4, 0.3, 0.2, 0.1]] * 3).log(), torch.zeros(4), 1200
    for seed in range(trials):
        tables.sampling.seeds.fill_(seed)
        draws = kernels.sample(logits, root, tables.sequences, tables.sampling).repeat(3)
        kernels.lossy_accept(logits, draws, rows, tables.sequences, tables.sampling, thresholds)
        counts[draws[0]] += 1
    for count, chance in zip(counts.tolist(), expected, strict=True):
        assert scipy.stats.binomtest(int(count), trials, chance).pvalue > 0.001


def test_noise_is_gumbel_into_its_upper_tail():
    noise = torch.stack([gumbel_noise(seed, position, 100_000) for seed in range(5) for position in range(8)]).double()
    assert scipy.stats.kstest(noise.flatten(), "gumbel_r").pvalue > 0.01
    tail = noise[noise > 9] - 9  # about 500 values, exponentially distributed
    assert scipy.stats.kstest(tail, "expon").pvalue > 0.01
    assert len(tail.unique()) == len(tail)  # 24-bit uniforms would collide here
    assert (torch.corrcoef(noise) - torch.eye(40)).abs().max() < 0.02


def test_top_logprobs():
    logits, wanted = peaked_logits(4).round(decimals=1), torch.tensor([3, -1, 0, 20], dtype=torch.int32)
    tokens = torch.tensor([9, 0, VOCAB - 1, 2], dtype=torch.int32)
    for (ids, values), _ in both(kernels.top_logprobs, logits, tokens, wanted):
        for row in (0, 2, 3):
            expected = [int(tokens[row]), *logits[row].argsort(descending=True, stable=True)[: wanted[row]].tolist()]
            assert ids[row, : len(expected)].tolist() == expected
            assert_close(values[row, : len(expected)], logits[row].double().log_softmax(0)[expected].float())


def asking(settings):
    return [replace(one, logprobs=0, logprobs_mode="processed_logprobs") for one in settings]


@pytest.mark.parametrize("ties", [False, True])
def test_processing_changes_the_accepted_rows_of_those_who_ask(ties):
    rng, settings = random.Random(0), [*asking(SETTINGS), SETTINGS[6]]
    tables, slots, _ = filled_slots([[rng.randrange(6) for _ in range(8)] for _ in settings], VOCAB, settings)
    rows = fan_rows([3, 2], tables, slots, padding=1)
    logits, state = peaked_logits(len(rows.tokens)), (rows, tables.sequences, tables.sampling)
    logits[:, 2] += 100 * (rows.depths == 0) * (rows.slots % 2)  # these roots draw their second child
    logits = logits.round() if ties else logits
    draws = kernels.sample(logits, *state)
    _, (scores, *_) = assert_twins_agree(kernels.process_logits, logits, draws, *state)

    is_reached = (rows.depths == 0) | (draws[rows.parents] == rows.tokens)
    is_plain = (rows.slots == slots[0]) | (rows.slots == slots[2])  # their scores are their logits
    expected = is_reached & (tables.sampling.processed[rows.slots] != 0) & ~is_plain
    assert torch.equal((scores != logits).any(1), expected)
    assert (expected & (rows.depths == 1)).sum() >= 2
    assert scores[torch.arange(len(draws)), draws].isfinite().all()
    assert scores[rows.starts[3]].isfinite().sum() == 3


def test_processing_follows_the_grammar_and_never_drops_the_draw():
    tables, slots = under_grammars(asking([SamplingParams(top_k=2)] * 2))
    allow(tables, (torch.arange(VOCAB) % 2 == 0).expand(2, -1))
    rows, logits = root_rows(tables.sequences, slots), -torch.arange(VOCAB).float().repeat(2, 1)
    arguments = logits, torch.tensor([-1, 6], dtype=torch.int32), rows, tables.sequences, tables.sampling
    _, (scores, *_) = assert_twins_agree(kernels.process_logits, *arguments)
    assert [row.isfinite().nonzero()[:, 0].tolist() for row in scores] == [[0, 2], [0, 2, 6]]


@pytest.mark.parametrize("vocabulary", ["mapped", "mapped by request", "padded larger", "padded smaller"])
@pytest.mark.parametrize("chosen", [3, torch.tensor([2, 0], dtype=torch.int32)])
def test_two_levels_of_drafting(batch, vocabulary, chosen):
    _, tables, slots = batch
    columns = {"padded larger": VOCAB + 64, "padded smaller": VOCAB - 64}.get(vocabulary, 3000)
    vocab_map = (
        torch.cat([torch.arange(6), 6 + torch.randperm(VOCAB - 6)[:2994]]).int() if vocabulary == "mapped" else None
    )
    if vocabulary == "mapped by request":
        columns, vocab_map = 16, torch.rand(len(slots), 40).argsort()[:, :32].int()[:, 16:]
    roots = root_rows(tables.sequences, slots)
    frontier, sequences = Frontier(roots, roots.parents, torch.ones(len(slots))), tables.sequences
    candidates = Candidates(*(table.zero_() for table in Candidates.empty(len(slots), 12, CPU)))
    for first in (0, 3):
        logits = peaked_logits(len(frontier.candidates), columns)
        logits[:, VOCAB:] = 100
        arguments = logits, vocab_map, frontier, sequences, tables.sampling, candidates, first, 3
        assert_twins_agree(kernels.add_children, *arguments)
        kernels.add_children(*arguments)
        assert candidates.tokens.max() < VOCAB
        arguments = frontier, candidates, sequences, first, 3, chosen, 1 + first
        assert_twins_agree(kernels.next_frontier, *arguments)
        frontier = kernels.next_frontier(*arguments)


def test_a_drafter_with_the_targets_logits_guesses_its_draw(batch):
    _, tables, slots = batch
    unfiltered = slots[[0, 1, 2, 7]]
    roots = root_rows(tables.sequences, unfiltered)
    logits, frontier, sequences, sampling, candidates = copied(
        (
            torch.randn(4, VOCAB),
            Frontier(roots, roots.parents, torch.ones(4)),
            tables.sequences,
            tables.sampling,
            Candidates.empty(4, 1, CPU),
        )
    )
    twin(kernels.add_children)(logits, None, frontier, sequences, sampling, candidates, 0, 1)
    assert torch.equal(candidates.tokens[:, 0], twin(kernels.sample)(logits, frontier.rows, sequences, sampling))
