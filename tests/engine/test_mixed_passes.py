"""Prompts ride in the passes of the requests that are decoding, and change nothing for either."""

from dataclasses import replace

import numpy as np
import pytest

from harness import (
    DRAFTERS,
    SMALL,
    STORY,
    acceptance,
    assert_idle,
    assert_speculated,
    both_modes,
    drain,
    greedy,
    plain,
    prompt_of,
    sampled,
    with_overlap,
)
from support import ON_GPU, assert_same, engine_of, make_llm, watch_steps
from treedraft import LLM
from treedraft.planner.chunking import PrefillCosts
from treedraft.planner.cost_model import LatencyTable
from treedraft.runner.mixed import _graph_sizes, _Size

LENGTHS = [30, 1, 200, 64, 65, 2, 130, 17]


def arrive_one_a_step(llm, prompts, params):
    streams = []
    for prompt, one in zip(prompts, params, strict=True):
        streams.append(llm.stream(prompt, one))
        engine_of(llm).step()
    return drain(streams)


@both_modes
def test_under_steady_arrivals_every_pass_advances_every_stream(overlap):
    prompts, params = [prompt_of(length, length) for length in LENGTHS], [greedy(10, logprobs=1)] * len(LENGTHS)
    with with_overlap(make_llm(SMALL, draft="none"), overlap) as llm:
        steps = watch_steps(llm)
        assert_same(arrive_one_a_step(llm, prompts, params), plain(prompts, params, SMALL))
    assert len(steps) == len(LENGTHS) - 1 + 10
    assert [step.plan.prefill_rows for step in steps[: len(LENGTHS)]] == LENGTHS


@both_modes
@pytest.mark.parametrize("drafter", DRAFTERS)
def test_drafters_guess_as_well_beside_prompts_as_alone(drafter, overlap):
    prompts = [prompt_of(length, length) for length in LENGTHS]
    params = [sampled(24, seed, temperature=0.5, logprobs=2, prompt_logprobs=1) for seed in range(len(prompts))]
    with with_overlap(make_llm(draft=DRAFTERS[drafter], tree="dynamic:3,2,6"), overlap) as llm:
        together = arrive_one_a_step(llm, prompts, params)
        alone = [llm.generate([prompt], one)[0] for prompt, one in zip(prompts, params, strict=True)]
        assert_idle(llm)
    assert_same(together, plain(prompts, params))
    assert acceptance(together) == acceptance(alone)
    assert_speculated(together)


def test_trees_that_could_fill_a_pass_leave_half_of_it_to_a_prompt():
    prompts, params = [STORY, prompt_of(100)], [greedy(200), greedy(2)]
    with make_llm(SMALL, draft=SMALL, tree="dynamic:4,8,33", max_batch_tokens=33, max_requests=2) as llm:
        running = llm.stream(STORY, params[0])
        next(running)
        steps = watch_steps(llm)
        arrival = llm.generate(prompts[1:], params[1])
        list(running)
    assert [step.plan.prefill_rows for step in steps[:6]] == [18] * 5 + [10]
    assert_same([running.completion, *arrival], plain(prompts, params, SMALL))


def test_idle_slots_take_no_rows_from_the_drafts_beside_a_prompt():
    with make_llm(SMALL, draft=SMALL, tree="chain:3", max_requests=32, max_batch_tokens=64) as llm:
        running = llm.stream(STORY, greedy(100))
        next(running)
        steps = watch_steps(llm)
        llm.generate([prompt_of(170)], greedy(1))
        assert [step.output.requests()[0].num_drafts for step in steps if step.chunks] == [3, 3, 3]


@pytest.mark.parametrize("options", [{"tree": "chain:3"}, {"min_verify_len": 4}, {}], ids=["tree", "least", "planned"])
def test_only_planned_drafts_give_way_to_a_small_chunk_and_are_then_not_drafted(options):
    with make_llm(SMALL, draft=SMALL, max_requests=2, **options) as llm:
        running = llm.stream(STORY, greedy(200))
        next(running)
        engine_of(llm).prefill_costs = replace(H100, sizes=np.arange(1, 513), max_gap=0)
        steps = watch_steps(llm)
        llm.generate([prompt_of(20)], greedy(1))
    drafts = [(bool(step.plan.depth), step.output.requests()[0].num_drafts >= 3) for step in steps[1:] if step.chunks]
    assert set(drafts) == {(bool(options), bool(options))}
    gained = max(len(step.output.requests()[0].tokens) for step in steps[1:] if step.chunks)
    assert (gained > 1) == bool(options)


H100 = PrefillCosts(
    LatencyTable({1: 5.5, 128: 6.9, 256: 8.4, 384: 11.3, 512: 12.7, 640: 21, 1024: 24}),
    *(1.3e-6, np.arange(128, 4097, 128), 4),
)


@pytest.mark.parametrize(
    ("tree_rows", "position", "backlog", "total"),
    [(1, 0, 10**6, 640), (1, 32000, 10**6, 256), (32, 0, 600, 256), (32, 0, 1200, 512), (250, 10**6, 9, 512)],
    ids=["up to the gap", "less after a long context", "the cheapest rows", "a third at least", "as many as drafts"],
)
def test_a_chunk_is_sized_from_the_costs(tree_rows, position, backlog, total):
    assert tree_rows + H100.chunk_rows(1, tree_rows, position, backlog) == total


def test_by_default_only_a_running_stream_limits_a_chunk():
    with LLM(SMALL, draft="none", max_requests=2, max_batch_tokens=2048, kv_cache_tokens=8192) as llm:
        engine, steps = engine_of(llm), watch_steps(llm)
        engine.prefill_costs = replace(engine.prefill_costs, max_gap=0)  # whatever the clock said, the least
        running = llm.stream(prompt_of(1000), greedy(50))
        next(running)
        llm.generate([prompt_of(300, 1)], greedy(1))
    sizes = [step.plan.prefill_rows for step in steps if step.chunks]
    assert (sizes[0], sizes[1], sum(sizes)) == (1000, 127 if ON_GPU else 1, 1300)


def test_the_prompts_of_one_call_fill_whole_passes_while_others_of_it_decode():
    with LLM(SMALL, draft="none", max_requests=2, max_batch_tokens=512, kv_cache_tokens=8192) as llm:
        engine, steps = engine_of(llm), watch_steps(llm)
        engine.prefill_costs = replace(engine.prefill_costs, max_gap=0)
        llm.generate([prompt_of(100), prompt_of(1000, 1)], greedy(9))
    assert [step.plan.prefill_rows for step in steps if step.chunks] == [512, 511, 77]


class RecordedGraphs:
    """Stands in for CUDA graphs: it runs only what was captured."""

    def __init__(self):
        self.captured, self.replayed = set(), set()

    def capture(self, function, *sizes):
        function(*sizes)
        self.captured.add((function, sizes))

    def has(self, function, *sizes):
        return (function, sizes) in self.captured

    def replay(self, function, *sizes):
        assert (function, sizes) in self.captured
        self.replayed.add(function.__name__)
        return function(*sizes)


@pytest.mark.skipif(ON_GPU, reason="there every test has real graphs")
@pytest.mark.parametrize("tree", ["auto", "chain:2"])
@pytest.mark.parametrize("drafters", ["model", "model ngram", "eagle3"])
def test_padding_and_graphs_are_wired_as_on_a_gpu(drafters, tree, monkeypatch):
    monkeypatch.setattr("treedraft.engine.startup._is_padded", lambda device: True)
    monkeypatch.setattr("treedraft.runner.warm_up.Graphs", RecordedGraphs)
    draft = [DRAFTERS[name] for name in drafters.split()]
    prompts = [prompt_of(length, length) for length in [150, *LENGTHS]]  # the first pass has no tree
    params = [sampled(20, seed, logprobs=1) for seed in range(len(prompts))]
    params[6] = replace(params[6], regex="[a-z ]+", ignore_eos=False)
    with make_llm(draft=draft, tree=tree, max_requests=6, max_batch_tokens=128, max_model_len=256) as llm:
        monkeypatch.undo()
        engine_of(llm).runner.graphs.replayed.clear()  # of the profiler's
        completions = arrive_one_a_step(llm, prompts, params)
        assert engine_of(llm).overlap
        assert engine_of(llm).runner.graphs.replayed == {"propose", "select", "_round", "layers"}
        assert_idle(llm)
    assert_same(completions, plain(prompts, params))
    assert_speculated(completions)


def test_padding_for_a_graph_adds_no_tile_to_the_products():
    sizes = list(_graph_sizes(256, 4096, is_long=False))
    for requests, padded in (1, 1), (40, 64), (65, 128), (129, 256):
        for rows in range(requests + 1, 513):
            size = next(each for each in sizes if each.holds(_Size(rows, padded, requests, 2, False)))
            assert size.rows == rows + -rows % (64 if rows <= 192 else 128)


def test_chunks_after_a_long_context_replay_graphs_of_their_own(monkeypatch):
    monkeypatch.setattr("treedraft.runner.mixed.LONG_CONTEXT", 100)
    if not ON_GPU:
        monkeypatch.setattr("treedraft.engine.startup._is_padded", lambda device: True)
        monkeypatch.setattr("treedraft.runner.warm_up.Graphs", RecordedGraphs)
    prompts, params, replayed = [STORY, prompt_of(400)], [greedy(20, logprobs=1), greedy(4, logprobs=1)], []
    with make_llm(draft=DRAFTERS["eagle3"], tree="chain:2", max_requests=2, max_batch_tokens=128) as llm:
        graphs = engine_of(llm).runner.graphs
        replay = graphs.replay
        monkeypatch.setattr(graphs, "replay", lambda *call: replayed.append(call[-1]) or replay(*call))
        completions = arrive_one_a_step(llm, prompts, params)
        monkeypatch.undo()
    assert sum(getattr(size, "by_page", False) for size in replayed) == 4
    assert_same(completions, plain(prompts, params))
