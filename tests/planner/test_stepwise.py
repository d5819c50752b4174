"""What only a CPU does: it looks for matches, stops drafting early, and times plain rounds."""

import statistics
from unittest import mock

import numpy as np
import pytest
from planner_support import BLOCK, MATCHER, MODEL, PREDICTOR, chain_feedback, feedback_of, planner_with_costs, watch

from harness import COUNTING, SMALL, STORY, greedy, plain, sampled
from support import ON_GPU, assert_same, engine_of, make_llm, tokens_per_round, with_costs
from treedraft.kernels.tables import BudgetRule
from treedraft.planner.cost_model import CostModel, LatencyTable
from treedraft.planner.plan import BatchStats, Buckets, Plan, Timing
from treedraft.planner.stepwise import EarlyStop


@pytest.mark.parametrize(
    ("chance", "trust", "level_seconds", "depth"),
    [(0.99, 1, 0.1, 5), (0.6, 1, 0.1, 3), (0.1, 1, 0.1, 1), (0.99, 0.3, 0.1, 1), (0.99, 1, 1.0, 1)],
    ids=["until the cheap rows are full", "unsure", "lost", "overconfident", "dear"],
)
def test_another_level_is_drafted_only_if_it_pays(chance, trust, level_seconds, depth):
    seconds = LatencyTable({1: 1, 6: 1.05, 7: 2})(np.arange(1, 13))
    early_stop = EarlyStop(BatchStats(1, 1), seconds, level_seconds, trust)
    while early_stop([[chance**early_stop.depth, 0]]):
        pass
    assert early_stop.depth == depth
    assert early_stop.added_seconds == pytest.approx((depth - 1) * level_seconds)


@pytest.mark.skipif(ON_GPU, reason="a GPU plans the depth beforehand")
@pytest.mark.parametrize("most", [None, 2])
def test_a_draft_model_stops_where_it_is_unsure(most, monkeypatch):
    prompts, params = [COUNTING, STORY], [greedy(40), sampled(40, seed=0, temperature=2.0)]
    with make_llm(draft=SMALL, max_requests=1, max_draft_depth=most) as llm:
        rounds, model = watch(with_costs(llm, free_rows=8, level=0.1)), engine_of(llm).planner.drafters[0]._model
        monkeypatch.setattr(model, "logits", mock.Mock(wraps=model.logits))
        completions = llm.generate(prompts, params)
    assert_same(completions, plain(prompts, params))
    assert tokens_per_round(completions) > 2
    depths = [each.plan.depth for each in rounds]
    assert model.logits.call_count == sum(depths)
    assert [max(each.tree.depths) for each in rounds if each.plan.depth] == [depth for depth in depths if depth]
    assert max(depths) == most if most else len(set(depths)) >= 4


@pytest.mark.skipif(ON_GPU, reason="a GPU does not look for matches before it plans")
def test_a_draft_model_that_only_agreed_with_a_match_is_not_left_idle():
    with make_llm(draft=[SMALL, "ngram"], max_requests=1) as llm:
        planner, stats = engine_of(with_costs(llm, free_rows=6, level=0.1)).planner, BatchStats(1, 1, match_chance=0.5)
        depths, rng = np.arange(1, 5), np.random.default_rng(0)
        both, ngram = planner.space.choices(stats)[5], planner.space.choices(stats)[1]
        for choice, sources, chances in (both, 3, 0.9**depths), (ngram, 2, 0.3**depths):
            feedback = feedback_of(chances, chances, rng, depths, sources, [sources])
            for _ in range(40):
                planner.observe(Plan(stats, 1, choice.shapes, 5, None), Timing(0.1, 1, 6), feedback)
        plan = planner.plan(stats)
    assert plan.shapes[0]
    assert not plan.is_probe


@pytest.mark.parametrize(
    ("count", "chance", "believed"),
    [(1, 0.06, {1: 1.7, 2: 1.7, 4: 1.7, 8: 3.4}), (4, 0.5, {1: 1, 2: 1.15, 4: 1.45, 8: 2})],
    ids=["a slow start-up", "one slow size"],
)
def test_a_cpu_does_not_go_on_drafting_against_a_stale_time_for_plain_decoding(count, chance, believed):
    """Its drafts cost more than they gain, but plain decoding was timed at a bad moment."""
    planner = planner_with_costs([BLOCK, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 1, 0.09)
    true, drafted = LatencyTable({1: 1, 4: 1, 8: 2}), []
    planner.costs = CostModel(**vars(planner.costs) | {"rows": LatencyTable(believed)})
    for seed in range(100):
        plan = planner.plan(BatchStats(count, count))
        depth = plan.shapes[0].depth if plan.shapes[0] else 0
        rows = count * (1 + bool(depth))
        feedback = chain_feedback(depth, [chance], count, seed)
        planner.observe(plan, Timing(0.09 * depth, true(rows), rows), feedback)
        drafted.append(depth > 0)
    assert np.mean(drafted[15:]) < 0.15


@pytest.mark.parametrize(("worths", "budget"), [((), 2), ((1.9, 0.1), 2), ((0.1, 1.9), 0)])
def test_dear_rows_go_only_to_drafts_that_bring_a_calls_end_nearer(worths, budget):
    planner = planner_with_costs([MATCHER, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 1, 0)
    planner.costs = CostModel(**vars(planner.costs) | {"rows": LatencyTable({1: 3, 2: 4, 8: 10})})
    plan = planner.plan(BatchStats(2, 2, match_chance=0.9, is_closed=bool(worths), worths=worths))
    assert planner.revise(plan, lambda: [[1, 0.9, 0.8], [1]]).budget == budget


@pytest.mark.parametrize(("worths", "goes_on"), [((1.9, 0.1), True), ((0.1, 1.9), False)])
def test_no_further_level_is_drafted_for_a_request_that_is_far_ahead(worths, goes_on):
    early_stop = EarlyStop(BatchStats(2, 2, is_closed=True, worths=worths), [1] * 8, 0.1, 1)
    assert early_stop([[0.9], [0.01]]) == goes_on


@pytest.mark.skipif(ON_GPU, reason="a GPU sets the budget beforehand")
def test_worths_are_in_the_order_of_the_trees():
    prompts = [STORY, STORY, COUNTING]
    params = [greedy(40, speculate=False), sampled(40, seed=0, temperature=2.0), greedy(40)]
    with make_llm(draft=SMALL, max_requests=3) as llm:
        rounds = watch(with_costs(llm, free_rows=32, level=0.01))
        _, slow, quick = completions = llm.generate(prompts, params)
    assert_same(completions, plain(prompts, params))
    assert tokens_per_round([quick]) > tokens_per_round([slow]) > 1
    worths = [each.plan.stats.worths for each in rounds if each.plan.stats.num_speculating == 2]
    assert worths[0] == [1, 1, 1]
    of_slow, of_quick, of_plain = worths[-1]
    assert of_plain > 1.5 > of_slow > of_quick


@pytest.mark.parametrize("load", range(5, 9))
def test_a_drafter_is_hardly_probed_at_a_load_where_no_drafter_could_pay(load):
    planner = planner_with_costs([MODEL, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 1, 0.2)
    true = LatencyTable({1: 1, 4: 1, 64: 16})
    planner.costs = CostModel(**vars(planner.costs) | {"rows": LatencyTable({1: 1, 4: 1, 64: 16})})

    def drafts(count, seed):
        plan = planner.plan(BatchStats(count, count))
        feedback = chain_feedback(min(plan.depth, 1), [0.9], 1, seed)
        planner.observe(plan, Timing(0.2 * (plan.depth > 0), true(count), count), feedback)
        return plan.depth > 0

    assert [seed for seed in range(200) if drafts(load, seed)] == [0, 125]
    assert all(drafts(1, seed) for seed in range(8))


def test_a_cpu_never_tries_ngrams_where_nothing_matches():
    planner = planner_with_costs([MATCHER, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 16, 0.1)
    assert not any(planner.plan(BatchStats(1, 1, match_chance=0)).depth for _ in range(200))
    assert planner.plan(BatchStats(1, 1, match_chance=0.5)).depth
    assert planner.plan(BatchStats(1, 1, has_predictions=True)).depth


def test_weak_matches_that_keep_missing_are_seldom_tried_and_a_strong_one_at_once():
    planner = planner_with_costs([MATCHER, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 1.01, 0.1)
    rng, tried = np.random.default_rng(0), []
    for _ in range(260):
        plan = planner.plan(BatchStats(1, 1, match_chance=0.1))
        miss = feedback_of(np.array([0.1]), np.array([1e-4]), rng, np.array([1])) if plan.depth else None
        planner.observe(plan, Timing(0, 1, 1), miss)
        tried.append(plan.depth > 0)
    assert sum(tried[100:]) == 10
    assert any(planner.plan(BatchStats(1, 1, match_chance=0.9)).depth for _ in range(4))


def quick_planner(believed):
    """Its rounds take about a hundredth of a second."""
    planner = planner_with_costs([BLOCK, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 1, 1e-4)
    planner.costs = CostModel(**vars(planner.costs) | {"rows": LatencyTable(believed), "select": LatencyTable({1: 0})})
    return planner


def play(planner, true, num_rounds, match_chance=0.0):
    """Each round's rows, and whether it was studied. The drafter offers a chain whose chances are 0.8."""
    for seed in range(num_rounds):
        plan = planner.revise(
            planner.plan(BatchStats(1, 1, match_chance=match_chance)), lambda: [[0.8**depth for depth in range(8)]]
        )
        rows = 1 + plan.budget
        if is_studied := planner.studies(plan):
            timing = Timing(1e-4 * plan.depth, true(rows), rows)
            planner.observe(plan, timing, chain_feedback(plan.depth, [0.8], 1, seed))
        yield rows, is_studied


def test_few_quick_rounds_are_studied_and_all_slow_ones():
    for step, least, most in (0.008, 8, 16), (0.1, 100, 100):
        seconds = {1: step, 4: 1.1 * step, 8: 2.2 * step}
        rounds = list(play(quick_planner(seconds), LatencyTable(seconds), 500))[-100:]
        assert least <= sum(is_studied for _, is_studied in rounds) <= most
        assert statistics.median(rows for rows, _ in rounds) == 4


def test_slow_plain_rounds_seldom_compare_the_choices_again():
    seconds = {1: 0.1, 8: 0.8}
    planner = quick_planner(seconds)
    with mock.patch.object(planner, "_compare", wraps=planner._compare) as compare:
        rounds = list(play(planner, LatencyTable(seconds), 200))
    assert compare.call_count < len(rounds) / 4


def test_the_first_rounds_that_copy_are_all_studied_however_quick():
    seconds = {1: 0.008, 4: 0.009, 8: 0.018}
    studied = [each for _, each in play(quick_planner(seconds), LatencyTable(seconds), 300, match_chance=0.9)]
    assert all(studied[:150])
    assert sum(studied[-100:]) <= 16


def test_sizes_that_were_timed_at_a_bad_moment_are_tried_again():
    planner = quick_planner({1: 0.01, 2: 0.01, 3: 0.02, 4: 0.025, 8: 0.05})
    rows = [rows for rows, _ in play(planner, LatencyTable({1: 0.01, 4: 0.011, 8: 0.022}), 100)]
    assert (rows[20], rows[-1]) == (2, 4)
