"""The planner may do anything without changing the output, and what it does is sensible."""

import itertools
import random
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
import torch

from harness import (
    COPYING,
    COUNTING,
    JSON,
    SMALL,
    STORY,
    assert_idle,
    assert_speculated,
    both_modes,
    greedy,
    plain,
    sampled,
    with_overlap,
)
from support import DATA, ON_GPU, assert_same, engine_of, make_llm, tokens_per_round, watch_steps, with_costs
from treedraft import LLM, kernels
from treedraft.common.constants import MAX_DEPTH, MAX_NODES
from treedraft.drafters.shape import parse_tree
from treedraft.engine.draft_lag import draft_lag
from treedraft.engine.profiler import Profiler
from treedraft.engine.request import Allocation, Request
from treedraft.engine.scheduler import ScheduledRequest
from treedraft.kernels.tables import BudgetRule, Merged, Trees
from treedraft.planner.auto import PlanAheadPlanner
from treedraft.planner.calibration import Calibration
from treedraft.planner.cost_model import CostModel, DrafterCosts, LatencyTable
from treedraft.planner.feedback import DraftFeedback
from treedraft.planner.plan import BatchStats, Buckets, PinnedPlanner, Plan, Timing
from treedraft.planner.stepwise import EarlyStop, StepwisePlanner

FAMILIES = {"ngram": "ngram", "model": SMALL} | {
    name: DATA / name for name in ("eagle1", "eagle3", "dflash-zlab", "dspark-deepspec")
}
PROMPTS = [COPYING, JSON, STORY]
PARAMS = [greedy(14, logprobs=1), sampled(14, seed=1, logprobs=1), sampled(14, seed=2, repetition_penalty=1.1)]
PINNED = "dynamic:3,4,12"
each_tree = pytest.mark.parametrize("tree", ["auto", PINNED])


def watch(llm):
    """A list that gains each round's plan, its drafts verified for each request, and its first request's tree."""
    rounds, drafting = [], engine_of(llm).runner.drafting

    def note(step):
        step.stopwatch.wait()
        if count := step.plan.stats.num_requests:
            drafts = [gain.num_drafts for gain in step.output.requests()[:count]]
            tree = Trees(*(table[0].tolist() for table in drafting.trees))
            rounds.append(SimpleNamespace(plan=step.plan, drafts=drafts, tree=tree))

    watch_steps(llm, note=note)
    return rounds


def share_drafting(rounds):
    return np.mean([each.plan.depth > 0 for each in rounds])


# Output


@pytest.fixture(scope="module", params=[*FAMILIES, "team"])
def auto_llm(request):
    draft = FAMILIES.get(request.param, [SMALL, DATA / "eagle3", "ngram"])
    with make_llm(draft=draft, max_requests=2, kv_cache_tokens=256) as llm:
        yield llm


@both_modes
def test_a_planner_that_acts_at_random_leaves_the_output_alone(auto_llm, overlap, monkeypatch):
    planner, rng = auto_llm._engine.planner, random.Random(overlap)

    def at_random(load):
        plans = planner.possible_plans(load)
        if rng.random() < 0.3:
            return planner.plain(load)
        shapes = rng.choice(list(dict.fromkeys(plan.shapes for plan in plans)))
        return replace(rng.choice(plans), shapes=shapes, is_probe=rng.random() < 0.2)

    monkeypatch.setattr(planner, "plan", at_random)
    params = [*PARAMS[:2], replace(PARAMS[2], prediction=plain([STORY], PARAMS[2])[0].token_ids[3:])]
    completions = with_overlap(auto_llm, overlap).generate(PROMPTS, params)
    assert_same(completions, plain(PROMPTS, PARAMS))
    assert_speculated(completions)
    assert_idle(auto_llm)


@both_modes
@pytest.mark.parametrize("family", FAMILIES)
def test_after_idle_rounds_a_drafter_proposes_what_it_would_have(family, overlap):
    """In the rounds between, the busy run drafts but verifies nothing, so both runs keep the same lengths."""
    between = {2, *range(4, 10), 11}
    with make_llm(draft=FAMILIES[family], tree="dynamic:2,2,6", max_requests=1, prefix_cache=False) as llm:
        planner, rounds = engine_of(with_overlap(llm, overlap)).planner, watch(llm)
        pinned, runs = planner.plan, []
        for pause in (lambda load: replace(pinned(load), budget=0), planner.plain):
            planner.plan = lambda load, pause=pause: (pause if len(rounds) in between else pinned)(load)
            llm.generate([COPYING[4:]], greedy(26))
            runs.append([each.tree for index, each in enumerate(rounds[:13]) if index not in between])
            rounds.clear()
    assert len(runs[0]) == 5
    for busy, idle in zip(*runs, strict=True):
        assert (idle.tokens, idle.parents) == (busy.tokens, busy.parents)
        assert idle.chances == pytest.approx(busy.chances, abs=1e-3)


# Backing off, and coming back


@both_modes
def test_a_useless_drafter_is_dropped_until_it_becomes_good(overlap, monkeypatch):
    with make_llm(SMALL, draft=SMALL, max_requests=1, cuda_graphs=False) as llm:
        [drafter, _], rounds = engine_of(llm).planner.drafters, watch(with_costs(with_overlap(llm, overlap), level=0.1))
        propose = drafter.propose

        def confidently_wrong(*arguments):
            candidates = propose(*arguments)
            return candidates._replace(tokens=512 + candidates.tokens % 64)  # ids that only pad the vocabulary

        monkeypatch.setattr(drafter, "propose", confidently_wrong)
        llm.generate([COUNTING], greedy(120))
        assert share_drafting(rounds[-60:]) <= 0.1
        monkeypatch.undo()
        completions = llm.generate([COUNTING], greedy(120))
        assert share_drafting(rounds[-8:]) == 1
    assert_same(completions, plain([COUNTING], greedy(120), SMALL))
    assert tokens_per_round(completions) > 1.5


def test_drafting_stops_under_load_and_comes_back_when_it_drops():
    with make_llm(SMALL, draft=SMALL, max_requests=16, cuda_graphs=False) as llm:
        rounds = watch(with_costs(llm, free_rows=16, level=0.1))
        llm.generate([COUNTING] * 16, [greedy(70), *[greedy(30)] * 15])
    assert share_drafting([each for each in rounds if len(each.drafts) == 16][-15:]) <= 0.15
    assert share_drafting([each for each in rounds if len(each.drafts) == 1]) >= 0.8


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


def test_trees_shrink_as_the_load_grows():
    sizes = []
    with make_llm(draft=DATA / "eagle3", cuda_graphs=False) as llm:
        rounds = watch(llm)
        for count in (1, 3, 8):
            llm.generate([STORY], sampled(16, seed=0, n=count))
            sizes.append(np.mean([each.drafts for each in rounds if len(each.drafts) == count]))
            rounds.clear()
    assert sizes[0] > sizes[1] > sizes[2] > 0
    assert sizes[2] <= 5


@each_tree
def test_easy_requests_get_more_of_the_budget(tree):
    with make_llm(draft="ngram", tree=tree, max_requests=2, verify_budget=4) as llm:
        rounds, hard = watch(llm), sampled(24, seed=0, temperature=3.0)
        llm.generate([COPYING, COPYING], [hard, greedy(24)])
    for_hard, for_easy = np.sum([each.drafts for each in rounds if len(each.drafts) == 2], 0)
    assert for_easy > 2 * for_hard


# Choosing the depth within a round


@pytest.mark.parametrize(
    ("chance", "trust", "level_seconds", "depth"),
    [(0.99, 1, 0.1, 5), (0.6, 1, 0.1, 3), (0.1, 1, 0.1, 1), (0.99, 0.3, 0.1, 1), (0.99, 1, 1.0, 1)],
    ids=["until the cheap rows are full", "unsure", "lost", "overconfident", "dear"],
)
def test_another_level_is_drafted_only_if_it_pays(chance, trust, level_seconds, depth):
    seconds = LatencyTable({1: 1, 6: 1.05, 7: 2})(np.arange(1, 13))
    early_stop = EarlyStop(BatchStats(1, 1), seconds, level_seconds, trust)
    while early_stop(np.array([[chance**early_stop.depth, 0]])):
        pass
    assert early_stop.depth == depth
    assert early_stop.seconds == pytest.approx(seconds + (depth - 1) * level_seconds)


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
        planner, load = engine_of(with_costs(llm, free_rows=6, level=0.1)).planner, BatchStats(1, 1, match_chance=0.5)
        depths, rng = np.arange(1, 5), np.random.default_rng(0)
        both, ngram = planner.space.choices(load)[5], planner.space.choices(load)[1]
        for choice, sources, chances in (both, 3, 0.9**depths), (ngram, 2, 0.3**depths):
            feedback = evidence_of(chances, chances, rng, depths, sources, [sources])
            for _ in range(40):
                planner.observe(Plan(load, 1, choice.shapes, 5, None), Timing(0.1, 1, 6), feedback)
        plan = planner.plan(load)
    assert plan.shapes[0]
    assert not plan.is_probe


# The options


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


# Learning, from made-up evidence


def evidence_of(raw_chances, true_chances, rng, depths, sources=1, masks=(1,)):
    """Of drafts that were all tried."""
    zeros, hit = np.zeros(len(depths), int), rng.random(len(depths)) < true_chances
    return DraftFeedback(masks, zeros, zeros + sources, depths, raw_chances, raw_chances, true_chances, zeros == 0, hit)


def calibrated(curves, raw_chances, depth):
    """What the engine makes of a chain of drafts from the first source, at this depth."""
    count = len(raw_chances)
    chains = Trees.roots(2 * count, 8, torch.device("cpu"))
    for node in range(1, depth + 1):
        chains.tokens[:, node], chains.parents[:, node], chains.depths[:, node] = 5, node - 1, node
        chains.chances[:count, node] = torch.tensor(raw_chances)
    ones = torch.ones(count, dtype=torch.int32)
    return Merged.of(kernels.merge_trees(chains, ones, torch.tensor(curves), ones - 1, 2)).chances[:, depth].numpy()


TRUE_CHANCES = {
    "worse-with-depth": lambda raw, depths: raw ** (2 + depths / 2),
    "never-sure": lambda raw, depths: raw**1.5 * (0.9 - 0.1 * depths),
}


@pytest.mark.parametrize("depth", [1, 3])
@pytest.mark.parametrize("truth", TRUE_CHANCES.values(), ids=TRUE_CHANCES)
def test_calibration_corrects_an_overconfident_source(truth, depth):
    def error(chances):
        bins = (chances * 10).astype(int)
        return np.abs(np.bincount(bins, chances - truth(fresh, depth))).sum() / len(chances)

    rng, calibration = np.random.default_rng(0), Calibration(2)
    untouched, fresh = calibration.curves.copy(), rng.beta(1, 0.7, 1000)
    for _ in range(300):
        raw, depths = rng.beta(1, 0.7, 24), rng.integers(1, 4, 24)
        calibration.forget()
        calibration.learn(evidence_of(raw, truth(raw, depths), rng, depths))
    assert error(calibrated(untouched, fresh, depth)) > 0.15
    assert error(calibrated(calibration.curves, fresh, depth)) < 0.03
    assert (calibration.curves != untouched).any(-1).sum() == 1  # other sources and temperatures have their own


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


# Plans for a GPU, which need nothing to run

MATCHER = SimpleNamespace(is_neural=False, lazy_prefill=False, follows_predictions=False, max_depth=MAX_DEPTH)
PREDICTOR = SimpleNamespace(**vars(MATCHER) | {"follows_predictions": True})
MODEL = SimpleNamespace(is_neural=True, lazy_prefill=True, follows_predictions=False, max_depth=MAX_DEPTH)
BLOCK = SimpleNamespace(is_neural=True, lazy_prefill=False, follows_predictions=False, max_depth=7)


def planner_with_costs(sources, limits, free_rows, level, tree="auto"):
    policy = PlanAheadPlanner if limits.is_padded else StepwisePlanner
    planner = policy(sources, limits) if tree == "auto" else PinnedPlanner(sources, limits, parse_tree(tree))
    with_costs(SimpleNamespace(_engine=SimpleNamespace(planner=planner)), free_rows, level)
    return planner


def chain_evidence(depth, chances, count, seed=0):
    """Of `count` requests, at each of whose levels the best node got children with these chances."""
    depths = np.tile(np.arange(1, depth + 1).repeat(len(chances)), count)
    each = np.resize(chances, len(depths))
    feedback = evidence_of(each, each, np.random.default_rng(seed), depths, masks=[1] * count)
    return replace(feedback, survivals=each * chances[0] ** (depths - 1)) if depth else None


def padded_plans(seed, tree, rule, budget=None):
    """A planner with random drafters, limits and costs, and its plans as loads and evidence come at random."""
    rng, noise = random.Random(seed), np.random.default_rng(seed)
    sources = [*rng.sample([MATCHER, MODEL, BLOCK], rng.randrange(4)), PREDICTOR]
    max_rows = rng.choice([1, 5, 40, 100, 512, 1024, 1024])
    limits = Buckets(min(rng.choice([1, 3, 8, 20, 70]), max_rows), max_rows, True, rule, budget)
    planner, plans = planner_with_costs(sources, limits, rng.choice([4, 64, 512]), rng.random() / 10, tree), []
    for _ in range(20):
        count = rng.randint(1, limits.max_requests)
        speculating = rng.choice([count, count, rng.randint(0, count)])
        load = BatchStats(count, speculating, speculating > 0 and rng.random() < 0.3, 100 * count)
        plan = planner.plan(load._replace(draft_lag=rng.choice([0, 0, 1, 1e6])))
        plans.append(plan)
        if drafting := [(1 << index, shape.depth) for index, shape in enumerate(plan.shapes) if shape]:
            bits, deepest = np.array(rng.choices(drafting, k=30)).T
            chances, masks = noise.random(30) ** rng.choice([0.2, 3, 50]), [sum(bit for bit, _ in drafting)]
            feedback = evidence_of(chances, chances, noise, noise.integers(1, deepest + 1), bits, masks)
            planner.observe(plan, Timing(0.1, 1, plan.num_rows), feedback)
    return planner, plans


def depths_of_a_drafter(is_right, num_rounds):
    """It says 60% whatever calibration finds. `is_right` tells by the round's number whether its guesses hit."""
    planner, depths = planner_with_costs([MODEL, PREDICTOR], Buckets(8, 64, True, BudgetRule(), None), 16, 0.1), []
    for number in range(num_rounds):
        plan = planner.plan(BatchStats(1, 1))
        depths.append(plan.shapes[0].depth if plan.shapes[0] else 0)
        if feedback := chain_evidence(depths[-1], [0.6], 1):
            feedback = replace(feedback, accepted=np.full(depths[-1], is_right(number)))
        planner.observe(plan, Timing(0.1, 1, 16), feedback)
    return depths


def test_a_sure_drafter_that_never_hits_is_dropped_without_calibration():
    assert np.count_nonzero(depths_of_a_drafter(lambda number: False, 80)[16:]) <= 3


def test_a_little_bad_luck_changes_no_plan():
    assert depths_of_a_drafter(lambda number: number % 5 > 2, 20) == depths_of_a_drafter(lambda number: True, 20)


def test_one_good_probe_clears_a_bad_record():
    depths = depths_of_a_drafter(lambda number: not 60 <= number < 260, 320)
    probe = next(number for number in range(260, 320) if depths[number])
    assert np.count_nonzero(depths[230:260]) <= 2
    assert min(depths[probe + 2 :]) == depths_of_a_drafter(lambda number: True, 20)[-1]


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
        feedback = chain_evidence(depth, [chance], count, seed)
        planner.observe(plan, Timing(0.09 * depth, true(rows), rows), feedback)
        drafted.append(depth > 0)
    assert np.mean(drafted[15:]) < 0.15


def test_a_cpu_never_tries_ngrams_where_nothing_matches():
    planner = planner_with_costs([MATCHER, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 16, 0.1)
    assert not any(planner.plan(BatchStats(1, 1, match_chance=0)).depth for _ in range(200))
    assert planner.plan(BatchStats(1, 1, match_chance=0.5)).depth
    assert planner.plan(BatchStats(1, 1, has_predictions=True)).depth


def test_rounds_without_a_match_bring_the_next_probe_nearer():
    planner = planner_with_costs([MATCHER, PREDICTOR], Buckets(8, 64, False, BudgetRule(), None), 2, 0.1)
    planner.costs.select, load = LatencyTable({1: 0.2}), BatchStats(1, 1, match_chance=0.5)
    for seed in range(6):
        planner.observe(planner.plan(load), Timing(0.2, 1, 2), chain_evidence(1, [0.001], 1, seed))
    assert not planner.plan(load).depth
    for _ in range(100):
        planner.plan(BatchStats(1, 1, match_chance=0))
    assert planner.plan(load).is_probe


def test_a_backlog_outweighs_a_small_gain():
    planner = planner_with_costs([MODEL, PREDICTOR], Buckets(8, 64, True, BudgetRule(), None), 16, 0.2)
    for seed in range(40):
        plan = planner.plan(BatchStats(1, 1))
        planner.observe(plan, Timing(0.1, 1, 16), chain_evidence(plan.depth, [0.4], 1, seed))
    assert [planner.plan(BatchStats(1, 1, draft_lag=each)).depth > 0 for each in (0, 1, 12)] == [True, True, False]


def test_the_backlog_at_the_end_of_each_request_does_not_put_off_probes_for_ever():
    planner = planner_with_costs([MODEL, MATCHER, PREDICTOR], Buckets(8, 64, True, BudgetRule(), None), 16, 0.5)
    num_probes = 0
    for left in [*range(50, 0, -1)] * 8:
        plan = planner.plan(BatchStats(1, 1, draft_lag=50 / left))
        depth = plan.shapes[0].depth if plan.shapes[0] else 0
        planner.observe(plan, Timing(0.1, 1, 16), chain_evidence(depth, [0.01], 1))
        num_probes += depth > 0
    assert 8 < num_probes < 16


@pytest.mark.parametrize(("num_output", "limit", "expected"), [(1, 51, 20), (25, 9000, 4), (4001, 9000, 1.25)])
def test_a_long_reply_is_expected_to_go_on(num_output, limit, expected):
    """Or the text that a resting draft model misses would in time rule it out, however much there is to come."""
    request = Request([0] * (1000 + num_output), 1000, 1000 + limit, greedy(limit), 0, frozenset())
    seat = ScheduledRequest(request, Allocation(1, [], 0, len(request.tokens) - 1))
    assert draft_lag([seat]) == pytest.approx(expected, rel=0.001)


def test_a_depth_that_proved_too_dear_is_seldom_tried_again():
    """Extrapolated from the first level, a third one seems to pay. The times are an H100's."""
    planner = planner_with_costs([BLOCK, PREDICTOR], Buckets(128, 1024, True, BudgetRule(), None), 1, 0.45)
    planner.costs.rows, depths = LatencyTable({128: 8.4, 192: 10.7, 256: 10.8, 384: 14.5, 512: 17.0, 1024: 29}), []
    for _ in range(200):
        plan = planner.plan(BatchStats(128, 128))
        planner.observe(plan, Timing(1, 10, plan.num_rows), chain_evidence(plan.depth, [0.7, 0.1, 0.04, 0.02], 32))
        depths.append(plan.depth)
    assert 0.85 < np.mean(np.array(depths) == 1) < 1


def graphs_of(planner, plan):
    graphs = {(plan.num_requests, plan.num_rows)}
    for index, (source, shape) in enumerate(zip(planner.drafters, plan.shapes, strict=True)):
        if shape:
            graphs.add((index, plan.num_requests, shape, source.lazy_prefill and plan.depth))
    return graphs


def rows_used(planner, plan, budget):
    """By the selection itself, when every request that speculates has a whole tree."""
    load, trees = plan.stats, Trees.roots(plan.num_requests, plan.nodes, torch.device("cpu"))
    chances = torch.rand(plan.num_requests, 1, generator=torch.Generator().manual_seed(0)) / 5 + 0.8
    trees.survivals.copy_(chances ** torch.arange(plan.nodes))
    rooms = torch.zeros(plan.num_requests, dtype=torch.int32)
    rooms[: load.num_requests], rooms[: load.num_speculating] = 1, plan.nodes
    rule = planner.buckets.rule_for(plan.num_requests)
    return int(kernels.split_budget(trees, rooms, torch.tensor([budget]), rule)[-1])


each_padded_tree = pytest.mark.parametrize("tree", ["auto", "chain:3", "dynamic:9,8,60"])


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
