"""Times are interpolated, corrected, and not misled by stalls."""

import random

import numpy as np
import pytest

from harness import SMALL
from support import ON_GPU, engine_of
from treedraft import LLM
from treedraft.drafters.shape import parse_tree
from treedraft.engine.profiler import Profiler
from treedraft.planner.cost_model import CostModel, DrafterCosts, LatencyTable
from treedraft.planner.plan import BatchStats, Plan, Timing


def test_a_table_is_straight_between_its_sizes_and_in_proportion_beyond():
    table, sizes = LatencyTable({4: 3, 2: 2}), np.array([1, 2, 3, 4, 400])
    assert table(sizes) == pytest.approx([1, 2, 2.5, 3, 300])
    table.correct(40, 0.5)
    assert table(sizes) == pytest.approx([1, 2, 3.25, 4.5, 450])
    table.correct(2.5, 0.4)
    assert table(sizes) == pytest.approx([1.3, 2.6, 3.775, 4.95, 495])


def test_costs_correct_a_wrong_table():
    def table(rows, level):
        nothing, drafter = LatencyTable({1: 0}), DrafterCosts(LatencyTable({1: level}), LatencyTable({1: level}))
        return CostModel(LatencyTable(rows), nothing, nothing, nothing, nothing, [drafter])

    def seconds(costs, shapes, num_rows):
        return costs.drafting(1, [shapes])[0], costs.verifying(BatchStats(1, 1), num_rows)

    true, believed = table({1: 0.02, 16: 0.022, 64: 0.06}, 0.001), table({1: 0.01, 16: 0.03, 64: 0.03}, 0.004)
    cases = [((parse_tree(f"chain:{depth}"),), num_rows) for depth in (1, 5) for num_rows in (1, 16, 64)]
    for shapes, num_rows in random.Random(0).choices(cases, k=600):
        believed.learn(
            Plan(BatchStats(1, 1), 1, shapes, num_rows - 1, num_rows),
            Timing(*seconds(true, shapes, num_rows), num_rows),
        )
    for case in cases:
        assert seconds(believed, *case) == pytest.approx(seconds(true, *case), rel=0.1)

    believed.learn(Plan(BatchStats(1, 1), 1, (None,), 0, 1), Timing(0, 100, 1))  # a stall elsewhere on the machine
    assert believed.verifying(BatchStats(1, 1), 1) == pytest.approx(0.02, rel=0.15)


@pytest.mark.parametrize("num_rows", [2, 3, 4, 6])
def test_a_lucky_round_never_makes_drafts_look_cheaper_than_none(num_rows):
    nothing, stats = LatencyTable({1: 0}), BatchStats(1, 1)
    costs = CostModel(LatencyTable({1: 1, 2: 1, 4: 1.5, 6: 2}), nothing, nothing, nothing, nothing, [])
    trial = Plan(stats, 1, (), num_rows - 1, None, is_trial=True)
    costs.learn(trial, Timing(0, 0.6 * costs.rows(num_rows), num_rows))
    costs.rows.rise_through(num_rows)
    seconds = [costs.rows(count) for count in range(1, 8)]
    assert seconds == sorted(seconds)


def test_a_passing_stall_does_not_leave_larger_trees_overpriced():
    nothing, stats, seconds = LatencyTable({1: 0}), BatchStats(1, 1), {1: 6, 16: 6.1, 32: 6.2, 64: 6.45}
    costs = CostModel(LatencyTable(seconds), nothing, nothing, nothing, nothing, [])
    for slowdown in [1.6] * 30 + [1] * 500:
        costs.learn(Plan(stats, 1, (), 15, 16), Timing(0, slowdown * seconds[16], 16))
    assert [costs.verifying(stats, rows) for rows in seconds] == pytest.approx(list(seconds.values()), rel=0.02)


def test_a_probe_of_one_level_corrects_further_ones_that_were_timed_in_a_stall():
    nothing, slow = LatencyTable({1: 0}), DrafterCosts(LatencyTable({1: 0.5}), LatencyTable({1: 0.5}))
    costs = CostModel(LatencyTable({1: 1}), nothing, nothing, nothing, nothing, [slow])
    costs.learn(Plan(BatchStats(1, 1), 1, (parse_tree("chain:1"),), 0, 1, is_probe=True), Timing(0.1, 1, 1))
    assert 0.35 < costs.drafting(1, [(parse_tree("chain:4"),)])[0] < 0.6


@pytest.mark.parametrize("spell", [1, 20])
@pytest.mark.parametrize("sizes", [[1], [2, 4, 6]])
def test_busy_spells_do_not_make_untried_work_look_ever_dearer(sizes, spell):
    seconds, nothing, rng = {1: 0.03, 2: 0.04, 4: 0.06, 6: 0.08, 16: 0.2}, LatencyTable({1: 0}), random.Random(0)
    drafter = DrafterCosts(LatencyTable({1: 0.005}), nothing)
    costs, stats = CostModel(LatencyTable(seconds), nothing, nothing, nothing, nothing, [drafter]), BatchStats(1, 1)
    for _ in range(1000 // spell):
        slowdown = rng.choice([1, 3])
        for rows in rng.choices(sizes, k=spell):
            costs.learn(Plan(stats, 1, (None,), rows - 1, rows), Timing(0, slowdown * seconds[rows], rows))
            costs.rows.rise_through(rows)
    believed = costs.verifying(stats, 16) / 0.2, costs.drafting(1, [(parse_tree("chain:1"),)])[0] / 0.005
    assert all(1 / 3 < each < 4 for each in believed)


@pytest.mark.skipif(ON_GPU, reason="a GPU's times are steady")
@pytest.mark.parametrize("stalled", [(1, 16), (4, 4)], ids=["16 rows", "4 requests"])
def test_a_stall_at_start_up_does_not_make_more_rows_look_cheap(stalled, monkeypatch):
    def verify(self, plan, context):
        rows = plan.num_rows or plan.num_requests
        return max(0.12, 0.02 * rows) * (1.7 if (plan.num_requests, rows) == stalled else 1)

    monkeypatch.setattr(Profiler, "_verify", verify)
    with LLM(SMALL, draft="none") as llm:
        plain, tree = engine_of(llm).planner.costs.verifying(BatchStats(16, 16, context=1000), np.array([16, 24]))
    assert tree / plain == pytest.approx(1.5, rel=0.03)
