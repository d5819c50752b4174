import math
import random
from collections import Counter

import pytest
import torch
from twins import CPU, assert_twins_agree, filled_slots, ints, random_candidates, tree_rows

from support import ON_GPU
from treedraft import SamplingParams, kernels
from treedraft.kernels.tables import BudgetRule, Trees

SEEDS = range(30 if ON_GPU else 4)


def ranked_by_hand(tokens, parents, chances, max_depth, vocab_size):
    """(survival, depth, tokens on the path) of each sound candidate, best first."""
    nodes = {-1: (torch.tensor(1.0), 0, ())}
    for index, (token, parent, chance) in enumerate(
        zip(tokens.tolist(), parents.tolist(), chances.tolist(), strict=True)
    ):
        if parent in nodes and 0 <= token < vocab_size and nodes[parent][1] < max_depth:
            survival, depth, path = nodes[parent]
            nodes[index] = survival * (0 if math.isnan(chance) else min(max(chance, 0), 1)), depth + 1, (*path, token)
    return sorted(
        ((float(survival), *rest) for survival, *rest in nodes.values()), key=lambda node: (-node[0], node[1])
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_ranking_keeps_the_best_sound_candidates(seed):
    rng = random.Random(seed)
    count, width = rng.choice([(3, 8), (40, 13), (968, 128)][: 3 if ON_GPU else 2])
    candidates = random_candidates(rng, 2, count, 50)
    for table, bad in zip(
        candidates, ([-1, 50, 2**31 - 1], [-2, count, 2**31 - 1], [math.nan, -1, 7, math.inf, 0]), strict=True
    ):
        for _ in range(count // 10):
            table[rng.randrange(2), rng.randrange(count)] = rng.choice(bad)
    max_depth, max_nodes = rng.randint(2, 16), rng.randint(2, width)
    _, (_, trees, *_) = assert_twins_agree(
        kernels.rank_candidates, candidates, Trees.roots(2, width, CPU), max_depth, max_nodes, 50
    )
    for request in range(2):
        tokens, parents, depths, survivals, _ = (table[request].tolist() for table in trees)
        paths = [()]
        for token, parent in zip(tokens[1:], parents[1:], strict=True):
            if token >= 0:
                paths.append((*paths[parent], token))
        expected = ranked_by_hand(*(table[request] for table in candidates), max_depth, 50)[:max_nodes]
        assert list(zip(survivals, depths, paths, strict=False)) == expected


def allotted_by_hand(trees, max_nodes, budget, rule):
    survivals, depths = trees.survivals.tolist(), trees.depths.tolist()
    sizes = [min(room, sum(survival >= 0 for survival in row)) for room, row in zip(max_nodes, survivals, strict=True)]
    entrants = sorted(
        (-survivals[request][node], depths[request][node], request)
        for request, size in enumerate(sizes)
        for node in range(1, size)[: rule.max_len]
        if survivals[request][node] >= rule.min_survival
    )
    wins = Counter(request for *_, request in entrants[:budget])
    return [min(max(rule.min_len + wins[request], 1), rule.max_len, size) for request, size in enumerate(sizes)]


@pytest.mark.parametrize("seed", range(60 if ON_GPU else 15))
def test_the_budget_goes_to_the_highest_survivals(seed):
    rng = random.Random(seed)
    num_requests, width = [1, 5, 300][seed % 3], rng.choice([2, 9, 32])
    candidates, trees = random_candidates(rng, num_requests, 20, 50), Trees.roots(num_requests, width, CPU)
    if seed % 4 == 0:
        candidates.chances.fill_(rng.choice([0, 0.5, 1]))
    kernels.rank_candidates(candidates, trees, 8, width, 50)
    max_nodes = [rng.choice([0, 1, 4, width, 1000, 1000]) for _ in range(num_requests)]
    for budget in (0, 1, rng.randint(1, 2 * num_requests), rng.randint(1, 8 * num_requests), 10**6):
        min_len = rng.choice([0, 1, 1, 3])
        rule = BudgetRule(min_len, max(min_len, rng.choice([1, 3, 6, 256])), rng.choice([0.0, 0.0, 0.125, 1.0]))
        starts, _ = assert_twins_agree(kernels.split_budget, trees, ints(max_nodes), ints([budget]), rule)
        assert starts.diff().tolist() == allotted_by_hand(trees, max_nodes, budget, rule)
        for parents, count in zip(trees.parents.tolist(), starts.diff().tolist(), strict=True):
            assert all(0 <= parents[node] < node for node in range(1, count))


@pytest.mark.parametrize("seed", SEEDS)
def test_flatten_trees(seed):
    rng = random.Random(seed)
    tables, slots, _ = filled_slots([[rng.randrange(50) for _ in range(length)] for length in (1, 60, 130)], 50)
    trees = Trees.roots(4, 40, CPU)
    kernels.rank_candidates(random_candidates(rng, 4, 60, 50), trees, 31, 40, 50)
    starts = kernels.split_budget(trees, ints([40, rng.randint(1, 40), 1, 0]), ints([1000]), BudgetRule())
    assert_twins_agree(kernels.flatten_trees, trees, starts, ints([*slots, 0]), tables.sequences, int(starts[-1]) + 3)


@pytest.mark.parametrize(("firsts", "width"), [(None, 1), ([0, 50, 120], 32)])
def test_chain_rows(firsts, width):
    tables, slots, _ = filled_slots([list(range(length)) for length in (1, 60, 130)], 200)
    rows, _ = assert_twins_agree(kernels.chain_rows, tables.sequences, slots, firsts and ints(firsts), width)
    assert rows.positions[::width].tolist() == (firsts or [0, 59, 129])


@pytest.mark.parametrize("seed", SEEDS)
def test_accept_commit_and_move(seed):
    rng = random.Random(seed)
    params = [SamplingParams(frequency_penalty=1, logprobs=2), SamplingParams(), SamplingParams()]
    tables, slots, num_pages = filled_slots([[1] * length for length in (62, 5, 128)], 6, params)
    tables.sequences.ends[slots[2]] = 130
    rows = tree_rows(rng, tables, slots, [30, 1, 50], padding=2)
    rows = rows._replace(starts=torch.cat([rows.starts, rows.starts[-1:]]))  # and a padding request
    draws = torch.full_like(rows.tokens, 5)
    for row in rng.sample(range(int(rows.starts[-1])), int(rows.starts[-1])):
        if rows.parents[row] >= 0:
            draws[rows.parents[row]] = rows.tokens[row]

    accepted, _ = assert_twins_agree(kernels.accept, rows.tokens, rows.parents, rows.starts, draws)
    assert accepted.counts[[1, 3]].tolist() == [1, 0]
    path = accepted.nodes[0, : accepted.counts[0]]
    assert len(path) > 1
    assert torch.equal(rows.parents[path[1:]], path[:-1])
    assert torch.equal(rows.tokens[path[1:]], draws[path[:-1]])
    assert not (rows.parents[: rows.starts[1]] == path[-1]).any()

    committed, (*_, sequences, _) = assert_twins_agree(
        kernels.commit, draws, accepted, rows, tables.sequences, tables.sampling
    )
    for by_depth, depths in zip(
        committed.report[:3, -32:], rows.depths.tensor_split(rows.starts[1:-1].long())[:3], strict=True
    ):
        assert by_depth.tolist() == [depths.tolist().count(depth) for depth in range(32)]
    assert sequences.lengths[slots].tolist() == [61 + len(path), 5, 129]
    assert torch.equal(sequences.tokens[slots[0], 62 : 62 + len(path)], draws[path])

    cache = torch.randn(2, 2, num_pages * 64, 24)
    _, (moved, *_) = assert_twins_agree(kernels.compact_kv, cache, accepted, rows)
    assert torch.equal(moved[:, :, rows.addresses[: len(path)]], cache[:, :, rows.addresses[path]])


@pytest.mark.parametrize("seed", SEEDS)
def test_ngram_matching(seed):
    rng = random.Random(seed)
    texts = [[rng.randrange(rng.choice([2, 6])) for _ in range(length)] for length in (1, 2, 30, 5000)] + [[3] * 40]
    tables, slots, _ = filled_slots(texts, 6)
    assert_twins_agree(kernels.match_ngrams, slots, tables.sequences, None, rng.randint(1, 8), rng.choice([1, 4, 16]))


def test_ngrams_branch_where_matches_disagree():
    tables, slots, _ = filled_slots([[1, 2, 3, 4, 9, 7, 2, 3, 5, 9, 1, 2]], 10)
    candidates, _ = assert_twins_agree(kernels.match_ngrams, slots, tables.sequences, None, 2, 2)
    assert candidates.tokens.tolist() == [[3, -1, 4, 5]]
    assert candidates.parents.tolist() == [[-1, -1, 0, 0]]
    assert candidates.chances[0, 2] > candidates.chances[0, 3] > 0  # the longer match is likelier


@pytest.mark.parametrize("seed", SEEDS)
def test_matching_predictions(seed):
    rng = random.Random(seed)
    texts, predictions = (
        [[rng.randrange(3) for _ in range(length)] for length in lengths]
        for lengths in ((1, 2, 30, 90, 3000), (1, 40, 0, 2500, 20))
    )
    tables, slots, _ = filled_slots(texts, 6, predictions=predictions)
    depth, count = rng.randint(1, 8), rng.choice([1, 4, 16])
    candidates, _ = assert_twins_agree(kernels.match_ngrams, slots, tables.sequences, tables.predictions, depth, count)
    assert (candidates.tokens[2] == -1).all()


PASSAGE = list(range(20, 40))
REPEATED = [*PASSAGE, 1, 2, 3, *PASSAGE, 4, 5, 6, *PASSAGE, 7, 8, 9]


@pytest.mark.parametrize(
    ("prediction", "output", "expected"),
    [
        pytest.param([1, 2, 3, 4], [], [1, 2, 3], id="at the start"),
        pytest.param(PASSAGE, [20, 21, 5], [-1, -1, -1], id="inside an edit"),
        pytest.param(PASSAGE, [20, 21, 5, 5, 5, 22], [23, 24, 25], id="after an insertion"),
        pytest.param(PASSAGE, [20, 21, 30], [31, 32, 33], id="after a deletion"),
        pytest.param(REPEATED, REPEATED[:20], [1, 2, 3], id="first of three passages"),
        pytest.param(REPEATED, REPEATED[:43], [4, 5, 6], id="second of three passages"),
        pytest.param(REPEATED, [0, 0, *REPEATED[:66]], [7, 8, 9], id="third of three passages, shifted"),
        pytest.param(PASSAGE, PASSAGE[:-1], [39, -1, -1], id="near the end"),
        pytest.param(PASSAGE, PASSAGE, [-1, -1, -1], id="at the end"),
    ],
)
def test_a_prediction_goes_on_from_the_right_place(prediction, output, expected):
    prompt = [40] * len(output) + [41]  # the longer half of the text
    tables, slots, _ = filled_slots([prompt + output], 50, predictions=[prediction])
    candidates, _ = assert_twins_agree(kernels.match_ngrams, slots, tables.sequences, tables.predictions, 3, 1)
    assert candidates.tokens.tolist() == [expected]
