"""An idle drafter is tried again in time."""

import numpy as np
import pytest
from planner_support import BLOCK, MATCHER, MODEL, PREDICTOR, chain_feedback, planner_with_costs

from treedraft.kernels.tables import BudgetRule
from treedraft.planner.cost_model import LatencyTable
from treedraft.planner.plan import BatchStats, Buckets, Timing
from treedraft.planner.probes import Probes


def test_rounds_without_a_match_bring_the_next_probe_nearer():
    planner = planner_with_costs([MATCHER, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 2, 0.1)
    planner.costs.select, stats = LatencyTable({1: 0.2}), BatchStats(1, 1, match_chance=0.5)
    for seed in range(6):
        planner.observe(planner.plan(stats), Timing(0.2, 1, 2), chain_feedback(1, [0.001], 1, seed))
    assert not planner.plan(stats).depth
    for _ in range(300):
        planner.plan(BatchStats(1, 1, match_chance=0))
    assert planner.plan(stats).is_probe


def test_the_backlog_at_the_end_of_each_request_does_not_put_off_probes_for_ever():
    planner = planner_with_costs([MODEL, MATCHER, PREDICTOR], Buckets(8, 64, True, BudgetRule(), None), 16, 0.5)
    num_probes = 0
    for left in [*range(50, 0, -1)] * 24:
        plan = planner.plan(BatchStats(1, 1, draft_lag=50 / left))
        depth = plan.shapes[0].depth if plan.shapes[0] else 0
        planner.observe(plan, Timing(0.1, 1, 16), chain_feedback(depth, [0.01], 1))
        num_probes += depth > 0
    assert 8 < num_probes < 16


@pytest.mark.parametrize(("cost", "first"), [(0.04, 10), (2, 100)])
def test_probes_that_keep_failing_grow_rarer_until_the_drafter_is_used(cost, first):
    def next_wait():
        wait = next(count for count in range(1, 400) if probes.is_due(cost))
        probes.note_result(np.array([0.1]), np.array([False]), 0)
        return wait

    probes = Probes()
    waits = [next_wait() for _ in range(12)]
    probes.note_use()
    assert (waits[0], waits[-1], next_wait()) == (first, 3 * first, first)


def test_a_probe_of_a_drafter_that_nearly_pays_verifies_nothing_more():
    """Twice the rows would gain 0.3 for 0.2 of a step, were it not for the drafting."""
    planner = planner_with_costs([BLOCK, PREDICTOR], Buckets(64, 512, True, BudgetRule(), None), 64, 0.2)
    planner.costs.rows, stats, plans = LatencyTable({64: 1, 128: 1.2, 512: 5}), BatchStats(64, 64), []
    for seed in range(300):
        plans.append(plan := planner.plan(stats))
        timing = Timing(0.2 * plan.depth, planner.costs.verifying(stats, plan.num_rows), plan.num_rows)
        planner.observe(plan, timing, chain_feedback(plan.depth, [0.3], 32, seed))
    assert {(plan.is_probe, plan.num_rows) for plan in plans if plan.depth} == {(True, 64)}
