"""Interrupts, threads, dropped streams, and a host that must not wait."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from unittest import mock

import pytest
import torch

from harness import (
    DRAFTERS,
    PROMPTS,
    SMALL,
    STORY,
    assert_idle,
    assert_speculated,
    both_modes,
    drain,
    greedy,
    plain,
    prompt_of,
    sampled,
    small_oracle,
    with_overlap,
)
from support import assert_same, engine_of, make_llm
from treedraft import LLM, TreedraftError


@pytest.fixture(scope="module")
def llm():
    with small_oracle(max_batch_tokens=128) as llm:
        yield llm


def before_second_call(patch, owner, name, action):
    original, calls = getattr(owner, name), []

    def wrapper(*arguments):
        calls.append(arguments)
        if len(calls) == 2:
            action()
        return original(*arguments)

    patch.setattr(owner, name, wrapper)


def interrupt():
    raise KeyboardInterrupt


@both_modes
@pytest.mark.parametrize(
    ("part", "method"),
    [
        ("runner", "update_slots"),
        ("runner", "draft"),
        ("runner", "verify"),
        ("scheduler", "publish"),
        ("scheduler", "remove"),
    ],
)
def test_usable_after_an_interrupt_in_the_middle_of_a_step(llm, part, method, overlap, monkeypatch):
    prompts = [prompt_of(length, variant=f"{length} {method} {overlap}") for length in (70, 200, 30)]
    params = sampled(12, seed=1, frequency_penalty=0.5, logprobs=1)
    with monkeypatch.context() as patch:
        before_second_call(patch, getattr(engine_of(with_overlap(llm, overlap)), part), method, interrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate(prompts, params)
    assert_idle(llm)
    completions = llm.generate(prompts, params)
    assert_same(completions, plain(prompts, params, SMALL))
    assert_speculated(completions)


@pytest.mark.parametrize("failure", [KeyboardInterrupt, MemoryError])
def test_a_stream_that_another_call_cuts_raises(llm, monkeypatch, failure):
    cut, closed = llm.stream(STORY, greedy(200)), llm.stream(STORY, greedy(200))
    next(cut)
    closed.close()
    with monkeypatch.context() as patch:
        patch.setattr(engine_of(llm).runner, "verify", mock.Mock(side_effect=failure))
        with pytest.raises(failure):
            llm.generate([STORY], greedy(20))
    with pytest.raises(TreedraftError, match="cut short"):
        list(cut)
    assert (cut.completion.finish_reason, list(closed)) == ("abort", [])


def test_a_call_that_another_thread_cuts_raises(monkeypatch):
    llm = make_llm(SMALL, draft="none")

    def close_meanwhile():
        (thread := threading.Thread(target=llm.close)).start()
        thread.join()

    before_second_call(monkeypatch, LLM, "_advance", close_meanwhile)
    with pytest.raises(TreedraftError, match="cut short"):
        llm.generate([STORY], greedy(20))


def test_each_call_is_a_group_of_its_own(llm, monkeypatch):
    groups, add = [], engine_of(llm).add
    monkeypatch.setattr(engine_of(llm), "add", lambda request: groups.append(request.group) or add(request))
    llm.generate(PROMPTS[:2], greedy(1))
    drain([llm.stream(STORY, greedy(1)), llm.stream(STORY, greedy(1))])
    assert groups[0] == groups[1]
    assert len(set(groups)) == 3


@both_modes
def test_several_threads(llm, overlap):
    params = [sampled(20, seed, logprobs=1) for seed in range(8)]
    start = threading.Barrier(8)

    def call(index):
        start.wait()
        if index % 2:
            return drain([llm.stream(PROMPTS[index], params[index])])[0]
        return llm.generate([PROMPTS[index]], params[index])[0]

    with_overlap(llm, overlap)
    with ThreadPoolExecutor(8) as pool:
        completions = list(pool.map(call, range(8)))
    assert_same(completions, plain(PROMPTS, params, SMALL))
    assert_speculated(completions)
    assert_idle(llm)


class ImpatientLock:
    """For one thread, to which a lock that is taken means a deadlock."""

    def __init__(self):
        lock = threading.Lock()
        self.acquire, self.release = lock.acquire, lock.release

    def __enter__(self):
        assert self.acquire(blocking=False), "deadlock"

    def __exit__(self, *_):
        self.release()


def relayed(stream):
    with stream:
        yield from stream


@pytest.mark.filterwarnings("error::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize("wrap", [iter, relayed])
def test_a_stream_collected_in_the_middle_of_a_step(llm, wrap, monkeypatch):
    monkeypatch.setattr(llm, "_lock", ImpatientLock())
    dropped = [wrap(llm.stream(STORY, greedy(500)))]
    next(dropped[0])

    def collect():
        dropped.clear()
        gc.collect()

    before_second_call(monkeypatch, engine_of(llm).runner, "verify", collect)
    assert_same(llm.generate([STORY], greedy(20)), plain([STORY], greedy(20), SMALL))
    assert_idle(llm)


@contextmanager
def no_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.gpu
def test_the_debug_mode_catches_a_wait_inside_a_step(llm, monkeypatch):
    before_second_call(
        monkeypatch, engine_of(llm).runner, "verify", engine_of(llm).runner.slots.sequences.lengths.tolist
    )
    with no_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        llm.generate([STORY], greedy(20))


@pytest.mark.gpu
@pytest.mark.parametrize("cuda_graphs", [True, False])
@pytest.mark.parametrize("drafter", [*DRAFTERS, "suffix"])
def test_the_host_waits_only_for_a_finished_step(drafter, cuda_graphs):
    busy = sampled(32, 1, top_k=9, top_p=0.9, logit_bias={7: 1}, min_tokens=4, logprobs=3, prompt_logprobs=2)
    params = [busy, greedy(32)] * 4
    draft = DRAFTERS.get(drafter, drafter)
    with make_llm(draft=draft, max_batch_tokens=128, cuda_graphs=cuda_graphs) as llm, no_waiting():
        completions = llm.generate(PROMPTS, params)
    assert_same(completions, plain(PROMPTS, params))
    assert_speculated(completions)


def test_the_steps_of_a_large_batch_do_not_set_the_collector_off():
    """What it finds alive counts towards a full collection. Python runs it after 700 new objects, or more."""
    with make_llm(SMALL, draft="none", tree="chain:1", max_requests=256, kv_cache_tokens=64 * 520) as llm:
        streams, step = [llm.stream([index], greedy(8)) for index in range(256)], engine_of(llm).step
        for _ in range(3):
            step()
        before, thresholds = gc.get_stats()[0]["collections"], gc.get_threshold()
        gc.set_threshold(700)
        try:
            gains = [len(step()) for _ in range(4)]
            count = gc.get_stats()[0]["collections"] - before
        finally:
            gc.set_threshold(*thresholds)
        assert gains == [len(streams)] * 4
        assert count <= 2  # for what earlier code had left
