"""Every plan obeys the user's options for the budget."""

import numpy as np
import pytest
from planner_support import PARAMS, PROMPTS, each_tree, watch

from harness import COPYING, SMALL, assert_idle, greedy, plain, sampled
from support import assert_same, make_llm


@each_tree
def test_easy_requests_get_more_of_the_budget(tree):
    with make_llm(draft="ngram", tree=tree, max_requests=2, verify_budget=4) as llm:
        rounds, hard = watch(llm), sampled(24, seed=0, temperature=3.0)
        llm.generate([COPYING, COPYING], [hard, greedy(24)])
    for_hard, for_easy = np.sum([each.drafts for each in rounds if len(each.drafts) == 2], 0)
    assert for_easy > 2 * for_hard


def verified_drafts(tree, **options):
    """Each round's drafts by request, with a drafter that always has some."""
    with make_llm(SMALL, draft=SMALL, tree=tree, **({"max_requests": 3} | options)) as llm:
        rounds = watch(llm)
        assert_same(llm.generate(PROMPTS, PARAMS), plain(PROMPTS, PARAMS, SMALL))
        assert_idle(llm)
    return rounds


@each_tree
@pytest.mark.parametrize("budget", [0, 1, 4])
def test_verify_budget_fixes_the_drafts_of_a_round(tree, budget):
    assert {sum(each.drafts) for each in verified_drafts(tree, verify_budget=budget, survival_eps=0)} == {budget}


@each_tree
def test_min_verify_len_is_given_outside_the_budget(tree):
    rounds = verified_drafts(tree, min_verify_len=4, verify_budget=0)
    assert {count for each in rounds for count in each.drafts} == {3}


@each_tree
def test_min_verify_len_holds_when_nothing_is_likely_enough(tree):
    rounds = verified_drafts(tree, min_verify_len=9, survival_eps=1)
    assert min(count for each in rounds for count in each.drafts) == 8


@each_tree
def test_with_a_min_verify_len_of_zero_the_first_winner_pays_for_the_root(tree):
    rounds = verified_drafts(tree, min_verify_len=0, verify_budget=3, survival_eps=0, max_requests=1)
    assert {tuple(each.drafts) for each in rounds} == {(2,)}


@each_tree
@pytest.mark.parametrize("most", [1, 3])
def test_max_verify_len_caps_each_request(tree, most):
    assert max(max(each.drafts) for each in verified_drafts(tree, max_verify_len=most)) == most - 1


@each_tree
def test_survival_eps_keeps_unlikely_drafts_out(tree):
    rounds = verified_drafts(tree, survival_eps=0.3, verify_budget=100, max_requests=1)
    likely = [sum(survival >= 0.3 for survival in each.tree.survivals[1:]) for each in rounds]
    assert [each.drafts[0] for each in rounds] == likely
    assert any(
        0 < count < sum(token >= 0 for token in each.tree.tokens) for count, each in zip(likely, rounds, strict=True)
    )


@each_tree
@pytest.mark.parametrize(
    "options",
    [
        {"max_batch_tokens": 1, "min_verify_len": 5},
        {"max_batch_tokens": 2, "verify_budget": 1000, "min_verify_len": 0},
        {"max_batch_tokens": 7, "min_verify_len": 4, "max_verify_len": 4},
        {"max_batch_tokens": 5, "min_verify_len": 0, "max_verify_len": 2, "survival_eps": 1},
        {"max_batch_tokens": 70, "min_verify_len": 256, "max_requests": 1},
        {"max_batch_tokens": 9, "min_verify_len": 0, "verify_budget": 0},
    ],
    ids=lambda options: "-".join(map(str, options.values())),
)
def test_odd_options_still_fit_a_pass(tree, options):
    rounds = verified_drafts(tree, **options)
    assert max(len(each.drafts) + sum(each.drafts) for each in rounds) <= options["max_batch_tokens"]
