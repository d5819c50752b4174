"""A draft model must read the text that it has missed before it proposes."""

import pytest
from planner_support import MODEL, PREDICTOR, chain_feedback, planner_with_costs, watch

from harness import COUNTING, SMALL, greedy, plain
from support import assert_same, make_llm, with_costs
from treedraft.engine.draft_lag import draft_lag
from treedraft.engine.request import Allocation, Request
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.tables import BudgetRule
from treedraft.planner.plan import BatchStats, Buckets, Timing


@pytest.mark.parametrize(("max_tokens", "is_cached", "reads"), [(8, False, False), (120, False, True), (8, True, True)])
def test_a_draft_model_reads_a_long_prompt_only_if_that_can_pay(max_tokens, is_cached, reads):
    prompt = (COUNTING * 40)[:580]
    with make_llm(SMALL, draft=SMALL, max_requests=1, cuda_graphs=False) as llm:
        if is_cached:
            llm.generate([prompt], greedy(1))
        rounds = watch(with_costs(llm, free_rows=8, level=0.1))
        completions = llm.generate([prompt], greedy(max_tokens))
    assert any(each.plan.depth for each in rounds) == reads
    assert (completions[0].speculation.accepted > 0) == reads
    assert_same(completions, plain([prompt], greedy(max_tokens), SMALL))


def test_a_backlog_outweighs_a_small_gain():
    planner = planner_with_costs([MODEL, PREDICTOR], Buckets(8, 64, True, BudgetRule(), None), 16, 0.2)
    for seed in range(40):
        plan = planner.plan(BatchStats(1, 1))
        planner.observe(plan, Timing(0.1, 1, 16), chain_feedback(plan.depth, [0.4], 1, seed))
    assert [planner.plan(BatchStats(1, 1, draft_lag=each)).depth > 0 for each in (0, 1, 12)] == [True, True, False]


@pytest.mark.parametrize(("num_output", "limit", "expected"), [(1, 51, 20), (25, 9000, 4), (4001, 9000, 1.25)])
def test_a_long_reply_is_expected_to_go_on(num_output, limit, expected):
    """Or the text that a resting draft model misses would in time rule it out, however much there is to come."""
    request = Request([0] * (1000 + num_output), 1000, 1000 + limit, greedy(limit), 0, frozenset())
    scheduled = ScheduledRequest(request, Allocation(1, [], 0, len(request.tokens) - 1))
    assert draft_lag([scheduled]) == pytest.approx(expected, rel=0.001)
