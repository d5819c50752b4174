"""`TPGroup` by itself, with a thread for each rank, and inside an engine that has only one."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from ranks_support import token_ids
from torch import distributed

from harness import PROMPTS, assert_speculated, greedy, sampled
from support import DATA, engine_of, make_llm
from treedraft.distributed import group as ranks_module
from treedraft.distributed.driver import Driver
from treedraft.distributed.rendezvous import join_ranks
from treedraft.engine.startup import start_engine

COUNT = 4


def on_every_rank(work):
    store = distributed.HashStore()
    with ThreadPoolExecutor(COUNT) as pool:
        everyone = list(
            pool.map(lambda index: join_ranks(store, index, COUNT, torch.device("cpu"), True), range(COUNT))
        )
        return list(pool.map(work, everyone))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("width", [128, 127])
def test_a_sum_is_in_rank_order_at_any_row_count(dtype, width):
    counts = (1, 2, 3, 17, 500, 2047, 2048)  # from gathering to all-to-all, with cells that divide and that do not
    generator = torch.Generator().manual_seed(0)
    noise, exponents = torch.randn(2, COUNT, max(counts), width, generator=generator)
    parts = (noise * 2 ** (8 * exponents)).to(dtype)
    a, b, c, d = parts.float()
    expected = (a + b + c + d).to(dtype)
    assert not torch.equal(expected, (d + c + b + a).to(dtype))
    for sums in on_every_rank(lambda ranks: [ranks.all_reduce(parts[ranks.index, :count]) for count in counts]):
        for count, total in zip(counts, sums, strict=True):
            assert torch.equal(total, expected[:count])


def test_parts_are_joined_in_rank_order_and_rank_0_overrules():
    def work(ranks):
        part = torch.arange(6).view(3, 2) + 10 * ranks.index
        return ranks.all_gather(part), ranks.broadcast(part, part[:, 0])

    first = torch.arange(6).view(3, 2)
    for joined, (whole, column) in on_every_rank(work):
        assert torch.equal(joined, torch.cat([first + 10 * index for index in range(COUNT)], 1))
        assert (whole.tolist(), column.tolist()) == (first.tolist(), first[:, 0].tolist())


@pytest.mark.gpu
def test_collectives_replay_from_graphs_with_one_nccl_rank(monkeypatch):
    options = {"draft": DATA / "eagle3", "tree": "dynamic:3,2,6", "dtype": "float32", "max_requests": 4}
    prompts, params = PROMPTS[:4], [greedy(24), sampled(17, 1), greedy(9), sampled(30, 2, top_p=0.9)]
    with make_llm(**options) as llm:
        expected = llm.generate(prompts, params)

    calls = []  # each collective's name, and whether it was being captured

    def spy_on(owner, name):
        def spy(*arguments, **keywords):
            calls.append((name, torch.cuda.is_current_stream_capturing()))
            return collective(*arguments, **keywords)

        collective = getattr(owner, name)
        monkeypatch.setattr(owner, name, spy)

    spy_on(ranks_module, "_all_gather")
    spy_on(distributed, "all_to_all_single")
    spy_on(distributed, "broadcast")
    monkeypatch.setattr(ranks_module, "_MOST_GATHERED", 4096)  # 8 rows, so that graphs hold both kinds of sum
    monkeypatch.setattr("treedraft.llm.start_engine", lambda *arguments: start_engine(*arguments, Driver()))
    with make_llm(**options) as llm:
        driver = engine_of(llm).runner.driver
        assert driver.ranks.group.name() == "nccl"
        assert {name for name, captured in calls if captured} == {"_all_gather", "all_to_all_single", "broadcast"}
        streams = [llm.stream(prompt, one) for prompt, one in zip(prompts, params, strict=True)]
        engine_of(llm).step()  # the prefill, of which graphs hold only a part
        calls.clear()
        texts = ["".join(stream) for stream in streams]
        assert calls == []
    completions = [stream.completion for stream in streams]
    assert (token_ids(completions), texts) == (token_ids(expected), [each.text for each in expected])
    assert_speculated(completions)
    assert not driver._aborter.is_alive()  # NCCL has let go
