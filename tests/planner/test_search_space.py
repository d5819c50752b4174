"""Plans for a GPU fit its graphs. They need nothing to run."""

import itertools
import random

import numpy as np
import pytest
import torch
from planner_support import BLOCK, MATCHER, MODEL, PREDICTOR, feedback_of, planner_with_costs

from treedraft import kernels
from treedraft.common.constants import MAX_NODES
from treedraft.kernels.tables import BudgetRule, Trees
from treedraft.planner.plan import BatchStats, Buckets, Timing

each_padded_tree = pytest.mark.parametrize("tree", ["auto", "chain:3", "dynamic:9,8,60"])


def padded_plans(seed, tree, rule, budget=None):
    """A planner with random drafters, limits and costs, and its plans as loads and feedback come at random."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    sources = [*rng.sample([MATCHER, MODEL, BLOCK], rng.randrange(4)), PREDICTOR]
    max_rows = rng.choice([1, 5, 40, 100, 512, 1024, 1024])
    buckets = Buckets(min(rng.choice([1, 3, 8, 20, 70]), max_rows), max_rows, True, rule, budget)
    planner, plans = planner_with_costs(sources, buckets, rng.choice([4, 64, 512]), rng.random() / 10, tree), []
    for _ in range(20):
        count = rng.randint(1, buckets.max_requests)
        speculating = rng.choice([count, count, rng.randint(0, count)])
        stats = BatchStats(count, speculating, speculating > 0 and rng.random() < 0.3, 100 * count)
        plan = planner.plan(stats._replace(draft_lag=rng.choice([0, 0, 1, 1e6])))
        plans.append(plan)
        if drafting := [(1 << index, shape.depth) for index, shape in enumerate(plan.shapes) if shape]:
            bits, deepest = np.array(rng.choices(drafting, k=30)).T
            chances, masks = noise.random(30) ** rng.choice([0.2, 3, 50]), [sum(bit for bit, _ in drafting)]
            feedback = feedback_of(chances, chances, noise, noise.integers(1, deepest + 1), bits, masks)
            planner.observe(plan, Timing(0.1, 1, plan.num_rows), feedback)
    return planner, plans


def graphs_of(planner, plan):
    graphs = {(plan.num_requests, plan.num_rows)}
    for index, (source, shape) in enumerate(zip(planner.drafters, plan.shapes, strict=True)):
        if shape:
            graphs.add((index, plan.num_requests, shape, source.lazy_prefill and plan.depth))
    return graphs


def rows_used(planner, plan, budget):
    """By the selection itself, when every request that speculates has a whole tree."""
    stats, trees = plan.stats, Trees.roots(plan.num_requests, plan.nodes, torch.device("cpu"))
    chances = torch.rand(plan.num_requests, 1, generator=torch.Generator().manual_seed(0)) / 5 + 0.8
    trees.survivals.copy_(chances ** torch.arange(plan.nodes))
    max_nodes = torch.zeros(plan.num_requests, dtype=torch.int32)
    max_nodes[: stats.num_requests], max_nodes[: stats.num_speculating] = 1, plan.nodes
    rule = planner.buckets.rule_for(plan.num_requests)
    return int(kernels.split_budget(trees, max_nodes, torch.tensor([budget]), rule)[-1])


@each_padded_tree
def test_every_plan_has_its_graphs_and_fits_its_rows(tree):
    options = itertools.product([0, 1, 2, 7, 100], [1, 2, 16, MAX_NODES], [None, None, 0, 5, 5000])
    for seed, (least, most, budget) in enumerate(each for each in options if each[0] <= each[1]):
        planner, plans = padded_plans(seed, tree, BudgetRule(least, most), budget)
        captured = set().union(*(graphs_of(planner, plan) for plan in planner.all_plans))
        for plan in plans:
            assert graphs_of(planner, plan) <= captured
            assert rows_used(planner, plan, plan.budget) <= plan.num_rows <= planner.buckets.max_rows


@each_padded_tree
def test_padding_is_spent_on_real_nodes(tree):
    for seed in range(30):
        planner, plans = padded_plans(seed, tree, BudgetRule())
        for plan in plans:
            assert rows_used(planner, plan, plan.budget) == min(plan.num_rows, rows_used(planner, plan, 10**6))


@each_padded_tree
@pytest.mark.parametrize("budget", [None, 5000])
def test_no_plan_has_more_rows_than_max_verify_len_can_use(tree, budget):
    for seed in range(10):
        planner, plans = padded_plans(seed, tree, BudgetRule(max_len=2), budget)
        for plan in plans:
            assert plan.num_rows <= planner.buckets.padded_rows(
                min(2 * plan.stats.num_requests, planner.buckets.max_rows)
            )
