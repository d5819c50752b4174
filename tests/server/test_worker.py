"""The engine's loop, run in this process so that a compiler can be held up."""

import contextlib
import dataclasses
import socket
import threading
import time

import numpy as np
import pytest
from http_support import TEXT

from support import engine_of, jobs_of, watch_steps
from treedraft import SamplingParams
from treedraft.engine.grammar import Vocabulary
from treedraft.planner.chunking import PrefillCosts
from treedraft.planner.cost_model import LatencyTable
from treedraft.server import wire
from treedraft.server.compiler import Compiler
from treedraft.server.worker import _Worker


def test_a_slow_grammar_holds_up_no_other_request(llm, monkeypatch):
    settings = [{"regex": "slow+"}, {"regex": "slow+"}, {"regex": "[a-z]+"}, {}]
    params = [SamplingParams(seed=0, max_tokens=6, **each) for each in settings]
    expected = [each.token_ids for each in llm.generate([TEXT] * 4, params)]
    jobs = jobs_of(llm, [TEXT] * 4, params)
    requests = [dataclasses.replace(job.request, on_token=None) for job in jobs]
    ids = [request.id for request in requests]

    may_compile, matcher = threading.Event(), Vocabulary.matcher
    ours, theirs = socket.socketpair()
    ours.settimeout(600)  # only a failure takes this long
    unpacker, tokens, finished = wire.Unpacker(), [[] for _ in requests], set()

    def held_up(vocabulary, grammar):
        assert "slow" not in grammar or may_compile.wait()
        return matcher(vocabulary, grammar)

    def work():
        with theirs, contextlib.suppress(ConnectionError):
            _Worker(engine_of(llm), theirs).run()

    def read_until(keys):
        while not keys <= finished:
            for report in unpacker.feed(ours.recv(wire.READ_SIZE)):
                for update in report.updates:
                    tokens[index := ids.index(update.request_id)] += update.tokens
                    finished.update([index] if update.finish_reason else [])
        return report.status

    monkeypatch.setattr(Vocabulary, "matcher", held_up)
    (worker := threading.Thread(target=work)).start()
    try:
        ours.sendall(wire.pack(wire.Add(requests[:2])))
        ours.sendall(wire.pack(wire.Add(requests[2:])))
        ours.sendall(wire.pack(wire.Abort(ids[:1])))
        status = read_until({2, 3})
        assert (tokens, status.num_waiting, status.num_held_pages) == ([[], [], *expected[2:]], 1, 0)
        may_compile.set()
        assert read_until({1}).num_waiting == 0
        assert tokens == [[], *expected[1:]]
    finally:
        may_compile.set()
        ours.close()
        worker.join()


@pytest.mark.parametrize(("burst_seconds", "is_chunked"), [(600, False), (0, True)])
def test_a_burst_after_an_idle_spell_fills_whole_passes(llm, monkeypatch, burst_seconds, is_chunked):
    engine, params = engine_of(llm), SamplingParams(seed=0, max_tokens=20, ignore_eos=True, cache_salt=str(is_chunked))
    monkeypatch.setattr("treedraft.server.worker._BURST_SECONDS", burst_seconds)
    monkeypatch.setattr(engine, "overlap", True)
    monkeypatch.setattr(engine, "prefill_costs", PrefillCosts(LatencyTable({1: 1, 64: 64}), 0, np.arange(1, 65), 32))
    chunks = watch_steps(llm, monkeypatch, lambda step: [chunk.stop - chunk.start for chunk in step.chunks])
    ours, theirs = socket.socketpair()
    with ours, theirs:
        worker = _Worker(engine, theirs)
        for job in jobs_of(llm, [[70] * 5, [71] * 100], params):
            ours.sendall(wire.pack(wire.Add([dataclasses.replace(job.request, on_token=None)])))
            worker._receive()
            worker._step()
        while worker._can_step:
            worker._step()
    assert chunks[0] == [4]
    assert chunks[1][0] < 32 if is_chunked else chunks[1] == [99]


def test_few_of_a_groups_grammars_wait_compiled(llm):
    params = SamplingParams(regex="[a-z]+", seed=0, max_tokens=3, n=100)
    jobs, engine = jobs_of(llm, [TEXT], [params]), engine_of(llm)
    requests, compiler, counts = [job.request for job in jobs], Compiler(engine.vocabulary), []
    compiler.add(requests)
    while not all(request.finish_reason for request in requests):
        time.sleep(0.02)  # lets the compiler get ahead
        for request in compiler.take():
            engine.add(request)
        counts.append(sum(bool(each.grammar_state and not each.allocation) for each in requests))
        engine.step()
    assert 0 < max(counts) <= 16
    assert [job.completion().token_ids for job in jobs] == [each.token_ids for each in llm.generate(TEXT, params)]
