"""The planner may do anything without changing the output, and what it does is sensible."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from planner_support import PARAMS, PROMPTS, share_drafting, watch

from harness import (
    COPYING,
    COUNTING,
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
from support import DATA, assert_same, engine_of, make_llm, tokens_per_round, with_costs
from treedraft.kernels.tables import Rows

FAMILIES = {"ngram": "ngram", "model": SMALL} | {
    name: DATA / name for name in ("eagle1", "eagle3", "dflash-zlab", "dspark-deepspec")
}


@pytest.fixture(scope="module", params=[*FAMILIES, "team"])
def auto_llm(request):
    draft = FAMILIES.get(request.param, [SMALL, DATA / "eagle3", "ngram"])
    with make_llm(draft=draft, max_requests=2, kv_cache_tokens=256) as llm:
        yield llm


@both_modes
def test_a_planner_that_acts_at_random_leaves_the_output_alone(auto_llm, overlap, monkeypatch):
    planner, rng = engine_of(auto_llm).planner, random.Random(overlap)

    def at_random(stats):
        plans = planner.possible_plans(stats)
        if rng.random() < 0.3:
            return planner.plain(stats)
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
        for pause in (lambda stats: replace(pinned(stats), budget=0), planner.plain):
            planner.plan = lambda stats, pause=pause: (pause if len(rounds) in between else pinned)(stats)
            llm.generate([COPYING[4:]], greedy(26))
            runs.append([each.tree for index, each in enumerate(rounds[:13]) if index not in between])
            rounds.clear()
    assert len(runs[0]) == 5
    for busy, idle in zip(*runs, strict=True):
        assert (idle.tokens, idle.parents) == (busy.tokens, busy.parents)
        assert idle.chances == pytest.approx(busy.chances, abs=1e-3)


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


@both_modes
def test_what_a_resting_drafter_ingests_late_reaches_the_right_pages(overlap):
    """Requests end and take over each other's slots while it rests. A last one drafts behind their cached pages."""
    trees = []
    with make_llm(draft=DATA / "eagle3", tree="dynamic:2,2,6", max_requests=2) as llm:
        engine, rounds = engine_of(with_overlap(llm, overlap)), watch(llm)
        pinned, drafter = engine.planner.plan, engine.planner.drafters[0]
        drafter.ingest = mock.Mock(wraps=drafter.ingest)
        for pause in (engine.planner.plain, lambda stats: replace(pinned(stats), budget=0)):
            llm.reset_prefix_cache()
            engine.planner.plan = pause
            reply, *_ = llm.generate([COPYING[:20], STORY, COUNTING], [greedy(46), greedy(5), greedy(50)])
            assert (drafter.ingest.call_count < 12) == (not trees)
            engine.planner.plan = pinned
            rounds.clear()
            [again] = llm.generate([prompt := COPYING[:20] + reply.token_ids], greedy(32))
            assert again.cached_tokens == 64
            assert_same([again], plain([prompt], [greedy(32)]))
            assert_speculated([again])
            trees.append(rounds[0].tree)
    assert trees[0].tokens == trees[1].tokens
    assert trees[0].chances == pytest.approx(trees[1].chances, abs=1e-3)


def test_resting_rounds_that_are_padded_differently_are_ingested_apart():
    with make_llm(draft=DATA / "eagle3", tree="chain:1", cuda_graphs=False) as llm, torch.inference_mode():
        runner = engine_of(llm).runner
        runner.catch_up()  # with the rounds that timed the start-up
        runner.drafters[0].ingest = ingest = mock.Mock()
        for count in (2, 2, 1):
            rows = Rows.blank(count, runner.inputs.budget)
            runner.drafting.postpone(rows, [torch.zeros(count, 4, device=runner.device)] * len(runner.drafting.taps))
        runner.catch_up()
    assert [len(call.args[1]) for call in ingest.call_args_list] == [4, 1]


def test_of_the_requests_of_one_call_those_that_are_ahead_count_for_less():
    def least_worth(run):
        with mock.patch.object(planner, "observe", wraps=planner.observe) as observe:
            assert_speculated(completions := run())
        assert_same(completions, plain(prompts, params))
        return min(call.args[2].worths.min() for call in observe.call_args_list if call.args[2])

    def streamed():
        streams = list(map(llm.stream, prompts, params))
        for stream in streams:
            list(stream)
        return [stream.completion for stream in streams]

    prompts, params = [COUNTING, STORY], [greedy(30), sampled(30, seed=0, temperature=2.0)]
    with make_llm(draft=DATA / "eagle3", max_requests=2) as llm:
        planner = engine_of(llm).planner
        together = least_worth(lambda: llm.generate(prompts, params))
        apart = least_worth(streamed)
    assert together < apart / 2
