"""Shared by the planner's tests: a view of an engine's rounds, and planners that need no model."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from harness import COPYING, JSON, STORY, greedy, sampled
from support import engine_of, fix_costs, watch_steps
from treedraft.common.constants import MAX_DEPTH
from treedraft.drafters.shape import parse_tree
from treedraft.kernels.tables import Trees
from treedraft.planner.auto import PlanAheadPlanner
from treedraft.planner.feedback import DraftFeedback
from treedraft.planner.plan import PinnedPlanner
from treedraft.planner.stepwise import StepwisePlanner

PROMPTS = [COPYING, JSON, STORY]
PARAMS = [greedy(14, logprobs=1), sampled(14, seed=1, logprobs=1), sampled(14, seed=2, repetition_penalty=1.1)]
PINNED = "dynamic:3,4,12"
each_tree = pytest.mark.parametrize("tree", ["auto", PINNED])
MATCHER = SimpleNamespace(
    is_neural=False, lazy_prefill=False, stops_early=False, follows_predictions=False, max_depth=MAX_DEPTH
)
PREDICTOR = SimpleNamespace(**vars(MATCHER) | {"follows_predictions": True})
MODEL = SimpleNamespace(**vars(MATCHER) | {"is_neural": True, "lazy_prefill": True, "stops_early": True})
BLOCK = SimpleNamespace(**vars(MATCHER) | {"is_neural": True, "max_depth": 7})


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


def planner_with_costs(sources, buckets, free_rows, level, tree="auto"):
    policy = PlanAheadPlanner if buckets.is_padded else StepwisePlanner
    planner = policy(sources, buckets) if tree == "auto" else PinnedPlanner(sources, buckets, parse_tree(tree))
    fix_costs(planner, free_rows, level)
    return planner


def feedback_of(raw_chances, true_chances, rng, depths, sources=1, masks=(1,)):
    """Of drafts that were all tried."""
    zeros, hit = np.zeros(len(depths), int), rng.random(len(depths)) < true_chances
    return DraftFeedback(masks, zeros, zeros + sources, depths, raw_chances, raw_chances, true_chances, zeros == 0, hit)


def chain_feedback(depth, chances, count, seed=0):
    """Of `count` requests, at each of whose levels the best node got children with these chances."""
    depths = np.tile(np.arange(1, depth + 1).repeat(len(chances)), count)
    each = np.resize(chances, len(depths))
    feedback = feedback_of(each, each, np.random.default_rng(seed), depths, masks=[1] * count)
    return replace(feedback, survivals=each * chances[0] ** (depths - 1)) if depth else None
