import math
import random

import pytest
import torch
from twins import CPU, assert_twins_agree, filled_slots, random_candidates, tree_rows

from support import ON_GPU
from treedraft import SamplingParams, kernels
from treedraft.kernels.tables import BudgetRule, Trees

SEEDS = range(30 if ON_GPU else 4)


def ints(values):
    return torch.tensor(values, dtype=torch.int32)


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


@pytest.mark.parametrize("seed", SEEDS)
def test_the_budget_goes_to_the_highest_survivals(seed):
    rng = random.Random(seed)
    num_requests, width = rng.choice([1, 5, 300]), rng.choice([9, 32])
    trees = Trees.roots(num_requests, width, CPU)
    kernels.rank_candidates(random_candidates(rng, num_requests, 20, 50), trees, 8, width, 50)
    rooms = [rng.choice([0, 1, 4, width, 1000]) for _ in range(num_requests)]
    entrants = sorted(
        (-float(trees.survivals[request, node]), int(trees.depths[request, node]), request)
        for request, room in enumerate(rooms)
        for node in range(1, min(room, width))
        if trees.survivals[request, node] >= 0.125
    )
    for budget in (0, rng.randint(1, len(entrants) + 1), 10**6):
        starts, _ = assert_twins_agree(
            kernels.allot_nodes, trees, ints(rooms), ints([budget]), BudgetRule(min_survival=0.125)
        )
        winners = [request for *_, request in entrants[:budget]]
        assert starts.diff().tolist() == [min(room, 1 + winners.count(request)) for request, room in enumerate(rooms)]


@pytest.mark.parametrize("seed", SEEDS)
def test_lay_out(seed):
    rng = random.Random(seed)
    tables, slots, _ = filled_slots([[rng.randrange(50) for _ in range(length)] for length in (1, 60, 130)], 50)
    trees = Trees.roots(4, 40, CPU)
    kernels.rank_candidates(random_candidates(rng, 4, 60, 50), trees, 31, 40, 50)
    starts = kernels.allot_nodes(trees, ints([40, rng.randint(1, 40), 1, 0]), ints([1000]), BudgetRule())
    assert_twins_agree(kernels.lay_out, trees, starts, ints([*slots, 0]), tables.sequences, int(starts[-1]) + 3)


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

    _, (*_, sequences, _) = assert_twins_agree(kernels.commit, draws, accepted, rows, tables.sequences, tables.sampling)
    assert sequences.lengths[slots].tolist() == [61 + len(path), 5, 129]
    assert torch.equal(sequences.tokens[slots[0], 62 : 62 + len(path)], draws[path])

    cache = torch.randn(2, 2, num_pages * 64, 24)
    _, (moved, *_) = assert_twins_agree(kernels.move_keys, cache, accepted, rows)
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
