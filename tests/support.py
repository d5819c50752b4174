"""Shared by the tests. They run on the GPU where there is one, and on the CPU otherwise."""

import json
import weakref
from pathlib import Path

import pytest
import torch

from treedraft import LLM
from treedraft.bench.figures import tokens_per_round as tokens_per_round
from treedraft.engine.engine import Engine
from treedraft.engine.profiler import Profiler
from treedraft.planner.cost_model import CostModel, DrafterCosts, LatencyTable

DATA = Path(__file__).parent / "data"
TARGET = DATA / "qwen3"
ON_GPU = torch.cuda.is_available()
ENDLESS = {"$ref": "#/$defs/endless"}  # compiles, but no text fits it
DEAD_END = {"type": "array", "items": ENDLESS, "minItems": 1, "$defs": {"endless": ENDLESS}}


def make_llm(model=TARGET, profiled=ON_GPU, **options):
    """A small engine: on a GPU in the checkpoint's bfloat16 and with graphs, unless the options say otherwise.

    Its costs are fixed, so it runs the passes that measure them only if it is `profiled`, or plans for a named drafter.
    """
    defaults = {"max_requests": 8, "max_batch_tokens": 512}
    if "memory_fraction" not in options:
        defaults["kv_cache_tokens"] = 16384
    is_planned = options.get("tree", "auto") == "auto"
    with pytest.MonkeyPatch.context() as patch:
        if not profiled and not (is_planned and options.get("draft", "none") != "none"):
            for name in "measure_rounds", "measure_prefill":
                patch.setattr(Profiler, name, lambda *arguments: None)
        llm = LLM(model, **(defaults | options))
    engine_of(llm).prefill_costs = None  # they come from the clock
    return with_costs(llm) if is_planned else llm


def engine_of(llm):
    return llm._engine


def request_of(stream):
    return stream._job.request


def jobs_of(llm, prompts, params):
    return llm._jobs([llm._encoder.prompt(prompt) for prompt in prompts], params)


def watch_steps(llm, patch=None, note=lambda step: step):
    """A list that gains each step, or a note of it, as it is launched."""
    steps, engine = [], weakref.proxy(engine_of(llm))  # a cycle would keep a closed engine's weights

    def launch():
        if step := Engine._launch(engine):
            steps.append(note(step))
        return step

    (patch.setattr if patch else setattr)(engine_of(llm), "_launch", launch)
    return steps


class FixedCosts(CostModel):
    def learn(self, plan, timing):
        pass


def with_costs(llm, *sizes, **named):
    fix_costs(engine_of(llm).planner, *sizes, **named)
    return llm


def fix_costs(planner, free_rows=32, level=0.03):
    """Makes `tree="auto"` independent of the clock.

    A pass of up to `free_rows` rows takes about a second, and longer ones in proportion. `level` is the time of one
    level of a neural drafter. Catching up takes no time, which would put off probes.
    """
    nothing = LatencyTable({1: 0})

    def flat(seconds):
        return LatencyTable({1: seconds, 1024: seconds})

    sources = [
        DrafterCosts(flat(level), flat(level)) if each.is_neural else DrafterCosts(flat(0.002), nothing)
        for each in planner.drafters
    ]
    planner.costs = FixedCosts(LatencyTable({1: 1, free_rows: 1.05}), nothing, nothing, nothing, flat(0.002), sources)
    observe = type(planner).observe.__get__(weakref.proxy(planner))  # a cycle would keep a closed engine's drafters
    planner.observe = lambda plan, timing, feedback: observe(plan, timing._replace(catch_up_seconds=0), feedback)


def reference(name, filename="expected.json"):
    return json.loads((DATA / name / filename).read_text())


def assert_same(actual, expected):
    """Two lists of completions agree bit for bit."""
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        assert ours.token_ids == theirs.token_ids
        assert (ours.text, ours.finish_reason) == (theirs.text, theirs.finish_reason)
        assert ours.logprobs == theirs.logprobs
        assert ours.prompt_logprobs == theirs.prompt_logprobs
